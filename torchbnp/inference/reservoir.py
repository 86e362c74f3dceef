"""A bounded, weighted sample of each component's rows."""

from typing import NamedTuple

import torch
from torch import Tensor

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


def sample_members(
    mixture: Mixture, rows: Rows, state: State, size: int, generator: torch.Generator
) -> Members:
    """Up to ``size`` of the rows that each component explains best, in one pass.

    Rows that their component fits badly are favoured, so that a rare cluster hiding in a large
    one is in the sample. Priority sampling (Duffield, Lund and Thorup 2007) keeps the weights
    unbiased.
    """
    count, device = len(state), rows.x.device
    index = labels = torch.empty(0, dtype=torch.long, device=device)
    importance = priority = state.table.new_empty(0)
    cutoffs, seen = state.table.new_zeros(count), 0
    for chunk in rows.chunks(count):
        log_likelihood, log_weights = mixture.local_terms(state.posterior, chunk.x, chunk.groups)
        fit, best = log_likelihood.mT.add_(log_weights[:, None].to(log_likelihood.dtype)).max(0)
        interest = _interest(fit.double(), best, count)
        interest = interest if chunk.weights is None else interest * chunk.weights
        drawn = interest / uniform(interest.shape, generator)
        new = (drawn > cutoffs[best]).nonzero()[:, 0]
        index, labels = torch.cat([index, new + seen]), torch.cat([labels, best[new]])
        importance, priority = (
            torch.cat([importance, interest[new]]),
            torch.cat([priority, drawn[new]]),
        )
        seen += len(chunk)

        ranks = _ranks(labels, priority, count)
        cutoffs[labels[ranks == size]] = priority[ranks == size]
        kept = (ranks < size).nonzero()[:, 0]
        index, labels, importance, priority, ranks = (
            part[kept] for part in (index, labels, importance, priority, ranks)
        )

    shape, places = (count, int(ranks.max()) + 1), (labels, ranks)
    weights, inflation = importance.new_zeros(shape), importance.new_ones(shape)
    weights[places] = 1 if rows.weights is None else rows.weights[index]
    inflation[places] = (cutoffs[labels] / importance).clamp(min=1)
    chosen = rows[index[:1].repeat(shape).index_put_(places, index)]
    return Members(chosen.x, weights, inflation, chosen.groups)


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
