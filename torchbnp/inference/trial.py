"""Moves that lose at first: run a few steps from the proposal, then judge it."""

import torch
from torch import Tensor

from torchbnp.inference.data import Data
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.sweep import State, step, summarize

_STEPS = 8


def trial(
    mixture: Mixture, rows: Data, state: State, table: Tensor, ids: Tensor, margin: float = 0
) -> State:
    """The state reached from ``table`` if its objective passes that of ``state`` by ``margin``.

    Otherwise ``state`` itself, with the prior as it was.
    """
    if not rows.is_steady():  # the difference would be that between two draws of the rows
        return state
    target, restore_prior = state.elbo + mixture.log_hyperprior() + margin, mixture.save_prior()
    if len(table) > len(state):
        mixture.family.loosen()
    proposal, before = summarize(mixture, table, 0.0, ids), -torch.inf
    for left in reversed(range(_STEPS)):
        proposal = step(mixture, rows, proposal)
        objective = proposal.elbo + mixture.log_hyperprior()
        if objective > target:
            return proposal
        if objective + left * (objective - before) < target:  # later steps gain less
            break
        before = objective
    restore_prior()
    return state
