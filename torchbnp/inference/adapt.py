"""Learning the weights of new rows' groups, with the components held fixed."""

import torch
from torch import Tensor

from torchbnp.inference.mixture import Mixture, Posterior
from torchbnp.inference.rows import Rows

_MOST_STEPS = 200
_SETTLED = 1e-4  # the share of the rows that a step moves


def adapt(mixture: Mixture, rows: Rows, table: Tensor) -> Tensor:
    """``table`` with the rows added to its counts, and not to the family's statistics."""
    allocation, (known, statistics) = mixture.allocation, mixture.parts(table)
    components, counts = mixture.family.posterior(statistics), torch.zeros_like(known)
    for _ in range(_MOST_STEPS):
        posterior = Posterior(allocation.posterior(known + counts), components)
        before, counts = counts, torch.zeros_like(known)
        for chunk in rows.chunks(len(table)):
            responsibilities = mixture.assign(posterior, chunk).responsibilities
            allocation.statistics(responsibilities, chunk.groups, counts)
        if (counts - before).abs().sum() < _SETTLED * rows.mass:
            break
    return torch.cat([known + counts, statistics], -1)
