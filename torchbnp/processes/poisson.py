"""The Poisson process on a base measure."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pyro.distributions
import torch
from torch import Tensor
from torch.distributions import Distribution

from torchbnp.distributions.parameters import require
from torchbnp.memory import require_memory
from torchbnp.processes.arguments import as_array, common_batch
from torchbnp.processes.base_measure import base_placement, cell_masses, draw_atoms


class PointPattern(NamedTuple):
    """Sets of points ``... x M x event``, padded to one length with any points of the support.

    ``mask`` marks the real ones.
    """

    points: Tensor
    mask: Tensor

    def number(self, contains: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """How many points each pattern has: in all, or for which ``contains`` is true."""
        return (self.mask if contains is None else self.mask & contains(self.points)).sum(-1)


class PoissonProcess:
    """Points whose numbers in disjoint sets ``A`` are independent and ``Poisson(rate · H(A))``.

    Args:
        rate: The expected number of points in the whole space.
        base: ``H``, the law of each point.
    """

    def __init__(self, rate: Any, base: Distribution) -> None:
        total = as_array(rate, "rate").to(**base_placement(base, rate))
        require(total >= 0, total, "rate must not be negative")
        self.batch_shape = common_batch(rate=total.shape, base=base.batch_shape)
        self.rate, self.base = total.expand(self.batch_shape), base

    def __repr__(self) -> str:
        return f"PoissonProcess(rate={self.rate}, base={self.base})"

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> PointPattern:
        """A Poisson number of independent points. A single pattern has no padding."""
        shape = torch.Size(sample_shape) + self.batch_shape
        numbers = torch.poisson(self.rate.double().expand(shape))
        most = int(numbers.max())
        size = 24 * most * shape.numel() * self.base.event_shape.numel()
        require_memory(
            size, numbers.device, f"Drawing {most:,} points", "Use partition for counts."
        )
        points = draw_atoms(self.base, max(most, 1), shape, numbers.device)
        points = points[:most].movedim(0, len(shape))
        return PointPattern(points, torch.arange(most, device=points.device) < numbers[..., None])

    def log_prob(self, pattern: PointPattern | Any) -> Tensor:
        """``Σ_i log(rate · h(x_i)) − rate``, for a pattern or points ``... x M x event``."""
        event_dim = len(self.base.event_shape)
        if not isinstance(pattern, PointPattern):
            if len(pattern) == 0:
                return -self.rate
            points = as_array(pattern, "points").to(self.rate.device)
            shape = points.shape[: points.ndim - event_dim]
            pattern = PointPattern(points, points.new_ones(shape, dtype=torch.bool))
        shape = common_batch(points=pattern.mask.shape[:-1], process=self.batch_shape)
        points = pattern.points.expand(*shape, *pattern.points.shape[-1 - event_dim :])
        logs = self.base.log_prob(points.movedim(len(shape), 0)).movedim(0, -1)
        return logs.where(pattern.mask, 0).sum(-1) + pattern.number().xlogy(self.rate) - self.rate

    def partition(self, edges: Any = None, *, masses: Any = None) -> Distribution:
        """The law of the counts on a partition, given as for :class:`DirichletProcess`."""
        rates = self.rate[..., None] * cell_masses(self.base, edges, masses).to(self.rate)
        return pyro.distributions.Poisson(rates).to_event(1)
