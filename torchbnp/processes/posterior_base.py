"""The predictive law of a Dirichlet process that has seen data."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchbnp.processes.atoms import as_draws, log_mass_at, mass_up_to, pick
from torchbnp.processes.base_measure import AtomicDistribution, base_cdf, draw_atoms, support_of
from torchbnp.processes.random_measure import RandomMeasure


class PosteriorBase(AtomicDistribution):
    """``(α H + Σ_i δ(x_i))/(α + n)``: the law of the next draw, and the base of the posterior.

    Args:
        concentration: The prior's ``α``, with the whole batch shape.
        base: The prior's base ``H``.
        data: ``n x batch x event``, with size one along batch dimensions that share it.
    """

    def __init__(self, concentration: Tensor, base: Distribution, data: Tensor) -> None:
        super().__init__(concentration, base, concentration.shape)
        self.data = data

    def __repr__(self) -> str:
        return f"PosteriorBase({self.base}, {len(self.data)} observations)"

    @property
    def prior_weight(self) -> Tensor:
        """``α/(α + n)``, the chance that the next draw comes from the prior's base."""
        return self.concentration / (self.concentration + len(self.data))

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = torch.Size(sample_shape) + self.batch_shape
        fresh = draw_atoms(self.base, 1, shape, self.data.device)[0]
        index = torch.randint(len(self.data), shape, device=fresh.device)
        seen = pick(self.data, index, len(self.event_shape))
        uniform = torch.rand(shape, dtype=torch.float64, device=fresh.device)
        is_fresh = self._per_event(uniform < self.prior_weight)
        return fresh.where(is_fresh, as_draws(seen, fresh))

    def log_prob(self, value: Any) -> Tensor:
        """The log of the mass at an atom, and elsewhere of the weighted density."""
        value = self._query(value)
        alpha, mass = self.concentration.double(), self._log_atom(value)
        density = self.base.log_prob(value).double() + (alpha / (alpha + len(self.data))).log()
        return self._cast(mass.where(mass > -torch.inf, density))

    @property
    def mean(self) -> Tensor:
        weight = self._per_event(self.prior_weight)
        return weight * self.base.mean + (1 - weight) * self.data.mean(0)

    @property
    def variance(self) -> Tensor:
        weight = self._per_event(self.prior_weight)
        within = weight * self.base.variance + (1 - weight) * self.data.var(0, correction=0)
        return within + weight * (1 - weight) * (self.base.mean - self.data.mean(0)).square()

    def _log_atom(self, value: Tensor) -> Tensor:
        """The log of the mass at ``value``, from the data and from any atom of the base."""
        alpha, base = self.concentration.double(), self.base
        mass = log_mass_at(self.data, self._ones().log(), value, len(self.event_shape))
        if isinstance(base, PosteriorBase):
            prior = base._log_atom(value)
        elif support_of(base).is_discrete or isinstance(base, RandomMeasure):
            prior = base.log_prob(value).double()
        else:
            prior = torch.full_like(mass, -torch.inf)
        absent = prior == -torch.inf  # two of which would give a NaN gradient
        mass = mass.where(absent, mass.logaddexp(alpha.log() + prior.masked_fill(absent, 0)))
        return mass - (alpha + len(self.data)).log()

    def _precise_cdf(self, value: Tensor) -> Tensor:
        alpha, count = self.concentration.double(), mass_up_to(self.data, self._ones(), value)
        return (alpha * base_cdf(self.base, value) + count) / (alpha + len(self.data))

    def _ones(self) -> Tensor:
        return self.data.new_ones(len(self.data), dtype=torch.float64)

    def _per_event(self, value: Tensor) -> Tensor:
        return value[..., *(None,) * len(self.event_shape)]
