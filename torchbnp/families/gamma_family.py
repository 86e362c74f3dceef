"""Independent columns whose parameter is a rate with a Gamma prior."""

from abc import abstractmethod
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution

from torchbnp.distributions.log_gamma import LogGamma
from torchbnp.families.exponential import ExponentialFamily
from torchbnp.families.row_law import RowLaw, drawing_from, select
from torchbnp.inputs import Schema

_SHAPE_STEPS = 5


class GammaFamily(ExponentialFamily):
    """``p(x_d | λ_kd) ∝ λ^events(x) exp(−λ exposure(x))``, with ``λ_kd ~ Gamma(a_d, a_d/m_d)``.

    ``m_d`` is the rate of all rows together. The shape ``a_d`` is learned under the hyperprior
    ``log a − a``. It grows for a column in which the components agree, so that such a column costs
    them little.
    """

    shape: Tensor
    mean: Tensor

    def __init__(self) -> None:
        super().__init__("shape", "mean")

    @abstractmethod
    def events_and_exposure(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Two numbers ``≥ 0`` for each cell."""

    @abstractmethod
    def emission(self, rate: Tensor) -> Distribution:
        """The law of each cell, given its ``λ``."""

    def width(self, dim: int) -> int:
        return 2 * dim + 1

    def prepare(self, x: Tensor, weights: Tensor | None) -> None:
        events, exposure = self.totals(x, weights).chunk(2)
        self.mean = events.where(events > 0, 0.5) / exposure.where(exposure > 0, 0.5)
        self.shape = torch.ones_like(self.mean)

    def embed(self, x: Tensor, whiten: bool) -> Tensor:
        """A difference of roots, whose variance is about the same at every rate."""
        x, observed = self.cells(x)
        events, exposure = self.events_and_exposure(x)
        return observed * (events.sqrt() - (self.mean * exposure).sqrt())

    def features(self, x: Tensor, observed: Tensor) -> Tensor:
        return torch.cat([observed * part for part in self.events_and_exposure(x)], -1)

    def update(self, sums: Tensor) -> LogGamma:
        events, exposure = sums.chunk(2, -1)
        return LogGamma(self.shape + events, self.shape / self.mean + exposure, False)

    def expected_natural_parameters(self, posterior: LogGamma) -> Tensor:
        return torch.cat([posterior.mean, -posterior.expected_exp], -1)

    def log_evidence(self, posterior: LogGamma) -> Tensor:
        prior = LogGamma(self.shape, self.shape / self.mean, False)
        return (posterior.log_normalizer - prior.log_normalizer).sum((-2, -1))

    def learn_prior(self, posterior: LogGamma) -> None:
        """Solves ``K (log a − ψ(a)) + 1/a − 1 = spread``, where ``a (log a − ψ(a))`` is slow."""
        relative = posterior.expected_exp / self.mean - posterior.mean + self.mean.log() - 1
        spread, shape = relative.sum(0), self.shape
        for _ in range(_SHAPE_STEPS):
            shape = (len(relative) * shape * (shape.log() - shape.digamma()) + 1) / (spread + 1)
        self.shape = shape

    def log_hyperprior(self) -> Tensor:
        return (self.shape.log() - self.shape).sum()

    def log_predictive(self, posterior: LogGamma, x: Tensor) -> Tensor:
        parts = []
        for cells in self.chunks(x, posterior.rate.numel()):
            events, exposure = self.features(*cells)[:, None].chunk(2, -1)
            found = self.log_marginals(posterior, events, exposure).sum(-1)
            parts.append(found + self.log_base_measure(*cells)[:, None])
        return torch.cat(parts)

    @staticmethod
    def log_marginals(posterior: LogGamma, events: Tensor, exposure: Tensor) -> Tensor:
        """``log E λ^events exp(−λ exposure)``, for each cell."""
        shape, rate = posterior.concentration, posterior.rate
        powers = shape * (exposure / rate).log1p() + events * (rate + exposure).log()
        return (shape + events).lgamma() - shape.lgamma() - powers

    def sample_predictive(
        self, posterior: LogGamma, labels: Tensor, generator: torch.Generator
    ) -> Tensor:
        with drawing_from(generator):
            return self.emission(posterior[labels].sample().exp()).sample()

    def likelihood(
        self, posterior: LogGamma, draw: Tensor, labels: Tensor | None
    ) -> TorchDistribution:
        law = self.emission(select(draw, labels).exp().clamp(min=1e-300))
        *batch, dim = law.batch_shape
        return RowLaw(
            lambda x: _log_density(law, *self.cells(x)),
            lambda shape: law.expand(shape + (dim,)).sample(),
            batch,
            dim,
        )

    def moments(self, posterior: LogGamma) -> tuple[Tensor, Tensor]:
        law = self.emission(posterior.expected_exp)
        return law.mean, law.variance

    def estimates(self, posterior: LogGamma, schema: Schema) -> dict[Any, Any]:
        return {"rates": posterior.expected_exp}


def _log_density(law: Distribution, x: Tensor, observed: Tensor) -> Tensor:
    return law.log_prob(x.where(observed > 0, 1)).where(observed > 0, 0).sum(-1)
