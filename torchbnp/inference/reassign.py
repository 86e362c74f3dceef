"""A move for components with few rows for their parameters.

Such a component fits its own rows so closely that none ever leaves. Assigning each row by a
posterior that has not seen it frees them.
"""

import torch

from torchbnp.inference.mixture import Mixture
from torchbnp.inference.rows import Rows
from torchbnp.inference.sweep import State, local_pass
from torchbnp.inference.trial import trial

_FOLDS = 4
_LEAST_GAIN = 0.003  # nats a row; ordinary steps give less than this


def reassign(mixture: Mixture, rows: Rows, state: State, generator: torch.Generator) -> State:
    """Reassign each fold of the rows given the others, and keep the result if it is better."""
    if len(state) == 1 or not _FOLDS <= len(rows) <= 2 * len(state) * mixture.width(state.table):
        return state
    folds = torch.randperm(len(rows), generator=generator, device=generator.device).tensor_split(
        _FOLDS
    )
    tables = [local_pass(mixture, rows[fold], state.posterior, len(state)).table for fold in folds]
    for fold in folds:
        others = mixture.posterior(torch.stack(tables[1:]).sum(0))
        tables = [*tables[1:], local_pass(mixture, rows[fold], others, len(state)).table]
    margin = _LEAST_GAIN * rows.mass + 1
    return trial(mixture, rows, state, torch.stack(tables).sum(0), state.ids, margin)
