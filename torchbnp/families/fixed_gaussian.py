"""Gaussian components with a covariance that is known."""

from typing import Any

import torch
from pyro.distributions import Normal, TorchDistribution
from torch import Tensor
from torch.distributions import Independent, MultivariateNormal

from torchbnp.distributions.normal_wishart import invert_tril
from torchbnp.families.base import Cells, mix_cells
from torchbnp.families.columns import column_units
from torchbnp.families.quadratic import Quadratic, QuadraticFamily
from torchbnp.families.rounded_normal import RoundedNormal
from torchbnp.families.row_law import select
from torchbnp.families.student import in_units
from torchbnp.inputs import Schema
from torchbnp.ops.gaps import conditionals


class FixedGaussian(QuadraticFamily):
    """``x ~ N(μ_k, Σ)`` for a given ``Σ``, with ``μ_k ~ N(m, Σ/κ)`` about the data's mean ``m``.

    ``κ`` is learned, under a flat hyperprior on (0, 1]. The posterior is that of the whitened
    ``u = L⁻¹(μ − m)`` for ``Σ = L Lᵀ``, and the statistics are the count, ``Σ u`` and the base.

    Args:
        covariance: ``Σ`` in the user's units, as a matrix, a diagonal or one variance.
    """

    settings = ("covariance",)
    root: Tensor  # of the correlation matrix, or ones if that is the identity
    whitener: Tensor
    mean_precision: Tensor

    def __init__(self, covariance: Any = 1.0) -> None:
        super().__init__("root", "whitener", "mean_precision")
        given = torch.as_tensor(covariance, dtype=torch.float64).detach().cpu().clone()
        if not _is_covariance(given):
            raise ValueError("covariance must be positive, or symmetric and positive definite")
        self.covariance = given

    @property
    def is_diagonal(self) -> bool:
        return self.covariance.ndim < 2

    def bind(self, schema: Schema) -> None:
        super().bind(schema)
        if self.covariance.ndim and len(self.covariance) != schema.width:
            shape = tuple(self.covariance.shape)
            raise ValueError(f"covariance has shape {shape}, for {schema.width} column(s)")

    def width(self, dim: int) -> int:
        return dim + 2

    def prepare(self, x: Tensor, weights: Tensor | None) -> None:
        given, dim = self.covariance.to(x.device), x.shape[1]
        self.origin, deviation = column_units(x, weights)
        self.scale = (given.expand(dim) if self.is_diagonal else given.diagonal()).sqrt()
        if self.is_diagonal:
            self.root, self.whitener = torch.ones_like(self.scale), torch.ones_like(self.scale)
        else:
            self.root = torch.linalg.cholesky(given / self.scale.outer(self.scale))
            self.whitener = invert_tril(self.root)
        pooled = self.pooled_moments(x, weights)[0]
        self.origin = self.origin + self.scale * pooled[1 : 1 + dim] / pooled[0]
        self.mean_precision = 1 / (deviation / self.scale).square().mean().clamp(min=1)

    def typical_whitener(self) -> Tensor:
        return self.whitener

    def from_moments(self, moments: Tensor) -> Tensor:
        dim = len(self.scale)
        precision = self.whitener if self.is_diagonal else self.whitener.T @ self.whitener
        count, first, second, entropy = moments.split([1, dim, precision.numel(), 1], -1)
        squares = second @ precision.view(-1, 1)
        base = entropy - squares / 2 + count * self._log_constant()
        return torch.cat([count, self._apply_matrix(self.whitener, first), base], -1)

    def posterior(self, statistics: Tensor) -> Normal:
        precision = statistics[..., :1] + self.mean_precision
        return Normal(statistics[..., 1:-1] / precision, precision.rsqrt(), validate_args=False)

    def quadratic(self, posterior: Normal) -> Quadratic:
        form = self._normals(posterior, torch.ones_like(posterior.scale[..., 0]))
        return form._replace(constants=form.constants - posterior.variance.sum(-1) / 2)

    def log_evidence(self, posterior: Normal) -> Tensor:
        spread = (posterior.scale * self.mean_precision.sqrt()).log()
        return (spread + (posterior.loc / posterior.scale).square() / 2).sum((-2, -1))

    def learn_prior(self, posterior: Normal) -> None:
        self.mean_precision = 1 / (posterior.loc.square() + posterior.variance).mean().clamp(min=1)

    def log_hyperprior(self) -> float:
        return 0.0

    def log_predictive(self, posterior: Normal, x: Tensor) -> Tensor:
        return self.log_kernels(self._normals(posterior, 1 + posterior.variance[:, 0]), x)

    def sample_predictive(
        self, posterior: Normal, labels: Tensor, generator: torch.Generator
    ) -> Tensor:
        means, spreads = posterior.loc[labels], (1 + posterior.variance[labels, :1]).sqrt()
        return self._in_units(
            means + spreads * torch.empty_like(means).normal_(generator=generator)
        )

    def impute(self, posterior: Normal, x: Tensor, shares: Tensor) -> Cells:
        form = self._normals(posterior, 1 + posterior.variance[:, 0])
        found = conditionals(self.units.standardize(x), form.means, form.precisions)
        return in_units(mix_cells(*found, shares), self.units)

    def likelihood(
        self, posterior: Normal, draw: Tensor, labels: Tensor | None
    ) -> TorchDistribution:
        loc, penalty = select(self._in_units(draw), labels), draw.new_zeros(())
        if self.is_diagonal:
            return RoundedNormal(Independent(Normal(loc, self.scale), 1), penalty)
        tril = self.scale[:, None] * self.root
        return RoundedNormal(MultivariateNormal(loc, scale_tril=tril), penalty)

    def unconstrain(self, statistics: Tensor) -> Tensor:
        count = statistics[:, :1].clamp(min=1e-30)
        return torch.cat([count.log(), statistics[:, 1:-1] / count], -1)

    def constrain(self, free: Tensor) -> Tensor:
        one = torch.ones_like(free[:, :1])
        return free[:, :1].exp() * torch.cat([one, free[:, 1:], 0 * one], -1)

    def moments(self, posterior: Normal) -> tuple[Tensor, Tensor]:
        return self._in_units(posterior.loc), self.scale.square().expand_as(posterior.loc)

    def covariances(self, posterior: Normal) -> Tensor:
        """``K x D x D``, or ``K x D`` if they are diagonal."""
        if self.is_diagonal:
            return self.moments(posterior)[1]
        return self.covariance.to(self.scale).expand(len(posterior.loc), -1, -1)

    def estimates(self, posterior: Normal, schema: Schema) -> dict[Any, Any]:
        return {"means": self._in_units(posterior.loc)}

    def _normals(self, posterior: Normal, widening: Tensor) -> Quadratic:
        """The log-densities of ``N(E μ_k, widening_k Σ)``."""
        gains = (2 * widening).rsqrt().view(*widening.shape, *[1] * self.whitener.ndim)
        constants = self._log_constant() - len(self.scale) / 2 * widening.log()
        means = self._apply_matrix(self.root, posterior.loc)
        return Quadratic(means, gains * self.whitener, constants)

    def _log_constant(self) -> Tensor:
        log_det = 0 if self.is_diagonal else self.root.diagonal().log().sum()
        return -self.log_volume() - log_det

    def _in_units(self, whitened: Tensor) -> Tensor:
        return self.origin + self.scale * self._apply_matrix(self.root, whitened)

    def _apply_matrix(self, matrix: Tensor, vectors: Tensor) -> Tensor:
        return vectors if self.is_diagonal else vectors @ matrix.T


def _is_covariance(given: Tensor) -> bool:
    if given.ndim < 2:
        return bool(((given > 0) & given.isfinite()).all())
    if given.shape != (len(given),) * 2 or not given.isfinite().all():
        return False
    is_symmetric = torch.allclose(given, given.T, atol=1e-8 * float(given.abs().max()))
    return is_symmetric and not torch.linalg.cholesky_ex(given).info
