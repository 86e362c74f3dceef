"""One step of coordinate ascent over all rows, and the state that it leaves."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.inference.data import Data
from torchbnp.inference.mixture import Mixture, Posterior
from torchbnp.inference.rows import Rows

Visitor = Callable[[Rows, Tensor], None]


class Totals(NamedTuple):
    """What a pass adds up. ``log_normalizer`` is the rows' part of the ELBO before the update."""

    table: Tensor
    entropy: float
    log_normalizer: Tensor


@dataclass(frozen=True)
class State:
    """Responsibilities, summarised by their table and entropy, and the best posterior for them.

    ``ids`` name the components. One that a move has just made has id -1.
    """

    table: Tensor
    entropy: float
    ids: Tensor
    posterior: Posterior
    elbo: float

    def __len__(self) -> int:
        return len(self.table)


def summarize(mixture: Mixture, table: Tensor, entropy: float, ids: Tensor) -> State:
    """The state of a table, with the components in the order that they have."""
    posterior = mixture.posterior(table)
    weights = mixture.allocation.log_evidence(posterior.weights)
    base = mixture.family.log_base(mixture.parts(table)[1])
    elbo = float(weights + mixture.family.log_evidence(posterior.components) + base) + entropy
    return State(table, entropy, ids, posterior, elbo)


def summarize_sorted(mixture: Mixture, table: Tensor, entropy: float, ids: Tensor) -> State:
    """The state of a table with the largest component first, as stick-breaking favours."""
    order = mixture.sizes(table).argsort(descending=True, stable=True)
    return summarize(mixture, table[order], entropy, ids[order])


def local_pass(
    mixture: Mixture, rows: Data, posterior: Posterior, size: int, visit: Visitor | None = None
) -> Totals:
    """Sum up the best responsibilities for ``size`` components.

    ``visit`` sees each chunk with its weighted responsibilities, which are not kept. What it
    gathers is this rank's part alone.
    """
    statistics = entropy = log_normalizer = torch.zeros((), dtype=torch.float64, device=rows.device)
    counts = statistics.new_zeros(size, mixture.allocation.width)
    for chunk in rows.chunks(size):
        assignment = mixture.assign(posterior, chunk)
        mixture.allocation.statistics(assignment.responsibilities, chunk.groups, counts)
        statistics = statistics + mixture.family.expected_statistics(
            posterior.components, chunk.x, assignment.responsibilities
        )
        entropy = entropy + assignment.entropy
        log_normalizer = log_normalizer + assignment.log_normalizer
        if visit is not None:
            visit(chunk, assignment.responsibilities)
    table, entropy, log_normalizer = rows.ranks.sum(
        torch.cat([counts, statistics], -1), entropy, log_normalizer
    )
    return Totals(table, float(entropy), log_normalizer)


def sweep(mixture: Mixture, rows: Data, state: State, visit: Visitor | None = None) -> State:
    """A local and a global step at a fixed prior. Components keep their places."""
    table, entropy, _ = local_pass(mixture, rows, state.posterior, len(state), visit)
    return summarize(mixture, rows.with_past(table, state.ids), entropy, state.ids)


def step(mixture: Mixture, rows: Data, state: State) -> State:
    """Update the responsibilities, the prior and the posterior, each given the others."""
    table, entropy, _ = local_pass(mixture, rows, state.posterior, len(state))
    table = rows.with_past(table, state.ids)
    mixture.learn_prior(state.posterior)
    # With every stick in use the last has a prior of its own, and sorting may lose.
    is_full = len(state) == mixture.allocation.truncation
    return (summarize if is_full else summarize_sorted)(mixture, table, entropy, state.ids)
