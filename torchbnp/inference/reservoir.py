"""A bounded, weighted sample of each component's rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.inference.data import Data
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.rows import Rows, uniform
from torchbnp.inference.sweep import State


class Members(NamedTuple):
    """``K x M x D`` rows, with their own ``K x M`` weights, which are zero for padding.

    Each row stands for ``inflation`` times its weight.
    """

    x: Tensor
    weights: Tensor
    inflation: Tensor
    groups: Tensor | None

    def of(self, components: Tensor) -> "Members":
        groups = None if self.groups is None else self.groups[components]
        return Members(
            self.x[components], self.weights[components], self.inflation[components], groups
        )


class _Pool(NamedTuple):
    """Candidates for the sample, with their components."""

    rows: Rows
    labels: Tensor
    importance: Tensor
    priority: Tensor

    def take(self, index: Tensor) -> "_Pool":
        return _Pool(self.rows[index], *(part[index] for part in self[1:]))


def sample_members(
    mixture: Mixture, rows: Data, state: State, size: int, generator: torch.Generator
) -> Members:
    """Up to ``size`` of the rows that each component explains best, in one pass.

    Rows that their component fits badly are favoured, so that a rare cluster hiding in a large
    one is in the sample. Priority sampling (Duffield, Lund and Thorup 2007) keeps the weights
    unbiased: a row stands for the priority of the first that was left out, over its importance.
    """
    count, pools = len(state), []
    cutoffs = state.table.new_zeros(count)

    def best_of(pools: list[_Pool]) -> tuple[_Pool, Tensor]:
        """One more than ``size`` of each component, with their ranks. The last is its cutoff."""
        parts, *columns = zip(*pools, strict=True)
        pool = _Pool(Rows.join(parts), *map(torch.cat, columns))
        ranks = _ranks(pool.labels, pool.priority, count)
        cutoffs.scatter_reduce_(0, pool.labels, pool.priority * (ranks == size), "amax")
        kept = (ranks <= size).nonzero()[:, 0]
        return pool.take(kept), ranks[kept]

    for chunk in rows.chunks(count):
        log_likelihood, log_weights = mixture.local_terms(state.posterior, chunk.x, chunk.groups)
        fit, best = log_likelihood.mT.add_(log_weights[:, None].to(log_likelihood.dtype)).max(0)
        interest = _interest(fit.double(), best, count)
        interest = interest if chunk.weights is None else interest * chunk.weights
        drawn = interest / uniform(interest.shape, generator)
        new = (drawn > cutoffs[best]).nonzero()[:, 0]
        pools.append(_Pool(chunk, best, interest, drawn).take(new))
        if sum(len(pool.labels) for pool in pools) > 2 * count * (size + 1):
            pools = [best_of(pools)[0]]
    pool, ranks = best_of(pools if rows.ranks.size == 1 else rows.ranks.gather(best_of(pools)[0]))

    index = ranks.new_full((count, int(ranks.max()) + 1), -1)
    index[pool.labels, ranks] = torch.arange(len(ranks), device=ranks.device)
    index, is_row = index[:, :size].clamp(min=0), index[:, :size] >= 0
    inflation = (cutoffs[:, None] / pool.importance[index]).clamp(min=1).where(is_row, 1)
    chosen = pool.rows[index]
    return Members(chosen.x, pool.rows.dense_weights()[index] * is_row, inflation, chosen.groups)


def _interest(fit: Tensor, labels: Tensor, count: int) -> Tensor:
    """One, plus the square of how many deviations a row's fit lies below its component's mean."""
    means = fit.new_zeros(count).index_add_(0, labels, fit) / labels.bincount(minlength=count)
    shortfall = means[labels] - fit
    return 1 + shortfall.clamp(min=0).square() / (shortfall.square().mean() + 1e-30)


def _ranks(labels: Tensor, priority: Tensor, count: int) -> Tensor:
    """Each item's place among those with its label, the highest priority first."""
    order = priority.argsort(descending=True)
    order = order[labels[order].argsort(stable=True)]
    sizes = labels.bincount(minlength=count)
    places = (
        torch.arange(len(order), device=order.device) - (sizes.cumsum(0) - sizes)[labels[order]]
    )
    return torch.empty_like(order).scatter_(0, order, places)
