"""The predictive law of a Dirichlet process that has seen data."""

from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution, constraints

from torchbnp.processes.atoms import as_query, mass_at, mass_up_to, pick
from torchbnp.processes.base_measure import base_cdf, draw_atoms
from torchbnp.processes.random_measure import RandomMeasure


class PosteriorBase(TorchDistribution):
    """``(α H + Σ_i δ(x_i))/(α + n)``: the law of the next draw, and the base of the posterior.

    Args:
        concentration: The prior's ``α``, with the whole batch shape.
        prior: The prior's base ``H``.
        data: ``n x batch x event``, with size one along batch dimensions that share it.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}

    def __init__(self, concentration: Tensor, prior: Distribution, data: Tensor) -> None:
        self.concentration, self.prior, self.data = concentration, prior, data
        super().__init__(concentration.shape, prior.event_shape, validate_args=False)

    def __repr__(self) -> str:
        return f"PosteriorBase({self.prior}, {len(self.data)} observations)"

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return self.prior.support

    @property
    def prior_weight(self) -> Tensor:
        """``α/(α + n)``, the chance that the next draw comes from the prior's base."""
        return self.concentration / (self.concentration + len(self.data))

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = torch.Size(sample_shape) + self.batch_shape
        fresh = draw_atoms(self.prior, 1, shape)[0]
        index = torch.randint(len(self.data), shape, device=fresh.device)
        seen = pick(self.data, index, len(self.event_shape))
        uniform = torch.rand(shape, dtype=torch.float64, device=fresh.device)
        is_fresh = self._per_event(uniform < self.prior_weight)
        return fresh.where(is_fresh, seen if fresh.is_floating_point() else seen.to(fresh.dtype))

    def cdf(self, value: Any) -> Tensor:
        value = as_query(value, self.data)
        alpha, prior = self.concentration.double(), base_cdf(self.prior, value)
        cdf = (alpha * prior + mass_up_to(self.data, self._ones(), value)) / (
            alpha + len(self.data)
        )
        return cdf.to(torch.promote_types(self.concentration.dtype, value.dtype))

    def log_prob(self, value: Any) -> Tensor:
        """The log of the mass at an observed value, and elsewhere of the weighted density."""
        value = as_query(value, self.data)
        alpha, prior = self.concentration.double(), self.prior.log_prob(value).double()
        count = mass_at(self.data, self._ones(), value, len(self.event_shape))
        seen, fresh = count.clamp(min=1).log(), alpha.log() + prior
        if self.prior.support.is_discrete or isinstance(self.prior, RandomMeasure):
            seen = seen.logaddexp(fresh)
        logs = seen.where(count > 0, fresh) - (alpha + len(self.data)).log()
        return logs.to(torch.promote_types(self.concentration.dtype, value.dtype))

    @property
    def mean(self) -> Tensor:
        weight = self._per_event(self.prior_weight)
        return weight * self.prior.mean + (1 - weight) * self.data.mean(0)

    @property
    def variance(self) -> Tensor:
        weight = self._per_event(self.prior_weight)
        within = weight * self.prior.variance + (1 - weight) * self.data.var(0, correction=0)
        return within + weight * (1 - weight) * (self.prior.mean - self.data.mean(0)).square()

    def _ones(self) -> Tensor:
        return self.data.new_ones(len(self.data), dtype=torch.float64)

    def _per_event(self, value: Tensor) -> Tensor:
        return value[..., *(None,) * len(self.event_shape)]
