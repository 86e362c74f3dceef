"""A move for components with few rows for their parameters.

Such a component fits its own rows so closely that none ever leaves. Assigning each row by a
posterior that has not seen it frees them.
"""

import torch
from torch import Tensor

from torchbnp.inference.data import Data
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.rows import Rows
from torchbnp.inference.sweep import State, local_pass
from torchbnp.inference.trial import trial

_FOLDS = 4
_LEAST_GAIN = 0.003  # nats a row; ordinary steps give less than this


def reassign(mixture: Mixture, rows: Data, state: State, generator: torch.Generator) -> State:
    """Reassign each fold of the rows given the others, and keep the result if it is better."""
    if len(state) == 1 or not _FOLDS <= len(rows) <= 2 * len(state) * mixture.width(state.table):
        return state
    whole = rows.gathered(len(rows), generator)
    if len(whole) < len(rows):
        return state
    table = rows.ranks.from_first(lambda: _cross_assign(mixture, whole, state, generator))
    return trial(mixture, rows, state, table, state.ids, margin=_LEAST_GAIN * rows.mass + 1)


def _cross_assign(mixture: Mixture, rows: Rows, state: State, generator: torch.Generator) -> Tensor:
    order = torch.randperm(len(rows), generator=generator, device=generator.device)
    folds = order.tensor_split(_FOLDS)
    tables = [local_pass(mixture, rows[fold], state.posterior, len(state)).table for fold in folds]
    for fold in folds:
        others = mixture.posterior(torch.stack(tables[1:]).sum(0))
        tables = [*tables[1:], local_pass(mixture, rows[fold], others, len(state)).table]
    return torch.stack(tables).sum(0)
