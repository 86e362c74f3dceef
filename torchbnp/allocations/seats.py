"""The counts of one level of groups, as the Chinese restaurant franchise needs them.

A group that draws component ``k`` from a Dirichlet with parameter ``a`` a whole ``n`` times
contributes ``log a(a + 1)…(a + n − 1)``. Joining those values by straight lines gives

    F(a, n) = Σ_j clamp(n − j, 0, 1) log(a + j),

which is convex in ``n`` and in ``log a``. So by Jensen's inequality its value at their
expectations is a lower bound, and a tighter one than mean field's ``log Γ(a + n) − log Γ(a)``.
"""

import torch
from torch import Tensor

from torchbnp.ops.groups import tally

_MOST_STEPS = 64
_FEW_CELLS = 2**11


class Seats:
    """``Σ F`` over the groups of each parent, and its slope in ``log a``, for any ``a``.

    Siblings share ``a``, so the first terms of their sums are tallied once. What is left takes
    a gamma function for each large count only.

    Args:
        counts: ``... x G``.
        parents: Each group's parent, of ``size``.
    """

    def __init__(self, counts: Tensor, parents: Tensor, size: int) -> None:
        self.shape = (*counts.shape[:-1], size)
        counts = counts.reshape(-1, len(parents))
        is_large = counts.is_cpu and counts.numel() > _FEW_CELLS  # a GPU would wait for nonzero
        self.depth = max(1, min(_MOST_STEPS, len(parents) // (4 * size))) if is_large else 1
        self.steps = torch.arange(self.depth, dtype=counts.dtype, device=counts.device)
        self.tallies = tally(counts, parents, size, self.depth).flatten(0, 1)
        if is_large:
            rows = (counts.amax(1) > self.depth).nonzero()[:, 0]
            some, groups = (counts[rows] > self.depth).nonzero(as_tuple=True)
            self.cells = rows[some] * size + parents[groups]
            rest = counts[rows[some], groups] - self.depth
        else:
            rows = torch.arange(len(counts), device=counts.device)
            self.cells = (rows[:, None] * size + parents).flatten()
            rest = (counts - self.depth).clamp_(min=0).flatten()
        self.whole, self.fraction = rest.floor(), rest.frac()

    @property
    def fewest_tables(self) -> Tensor:
        """:meth:`tables` as ``a`` goes to zero."""
        return self.tallies[:, 0].view(self.shape)

    def tables(self, a: Tensor) -> Tensor:
        """The expected tables that each parent's groups lay, from ``... x size`` parameters."""
        a = a.flatten()
        first = a[self.cells] + self.depth
        last = first + self.whole
        rest = (last.digamma() - first.digamma()).addcdiv_(self.fraction, last)
        slopes = (self.tallies / (a[:, None] + self.steps)).sum(1).index_add_(0, self.cells, rest)
        return slopes.mul_(a).view(self.shape)

    def log_rising(self, a: Tensor) -> Tensor:
        """``Σ F`` for each component."""
        a = a.flatten()
        first = a[self.cells] + self.depth
        last = first + self.whole
        rest = (last.lgamma() - first.lgamma()).addcmul_(self.fraction, last.log())
        sums = (self.tallies * (a[:, None] + self.steps).log()).sum(1)
        return sums.index_add_(0, self.cells, rest).view(self.shape).sum(-1)


def seated(counts: Tensor) -> Tensor:
    """The ``j`` at which ``F`` has slope ``log(a + j)`` in ``n``: all the draws but the last."""
    return counts.ceil().sub_(1).clamp_(min=0)


def log_normalizer(concentration: Tensor, totals: Tensor) -> Tensor:
    """``log β(β + 1)…(β + n − 1)`` for each group's ``n`` draws in all."""
    rest = (concentration + totals.clamp(min=1)).lgamma() - (concentration + 1).lgamma()
    return rest.addcmul_(totals.clamp(max=1), concentration.log())
