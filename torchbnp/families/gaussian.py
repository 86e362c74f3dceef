"""Gaussian components."""

import functools
import math
from typing import Any, get_args

import torch
from pyro.distributions import TorchDistribution
from pyro.ops.indexing import Vindex
from torch import Tensor
from torch.distributions import Independent, MultivariateNormal, Normal

from torchbnp.distributions.normal_wishart import (
    NormalWishart,
    invert_tril,
    pack_tril,
    unpack_tril,
)
from torchbnp.families.base import Family
from torchbnp.families.columns import SLIGHT_VARIANCE, column_units, rounding_variance
from torchbnp.families.covariance import Kind, Layout
from torchbnp.families.gaussian_prior import GaussianPrior
from torchbnp.families.rounded_normal import RoundedNormal
from torchbnp.ops.dispatch import rows_per_chunk
from torchbnp.ops.gaussian import Units, log1p_squares, log_kernels, moments

_JITTER = 1e-12  # of each second moment, which outweighs the rounding error of its sum
_TINY = 1e-30


class Gaussian(Family):
    """``x ~ N(μ_k, Λ_k⁻¹)``, with ``Λ ~ Wishart(ν, Ψ⁻¹)`` and ``μ_k ~ N(m, (κ Λ_k)⁻¹)``.

    The prior's arguments are in the user's units, and mean what they do in scikit-learn. Unless
    ``Ψ`` is given, values are taken as rounded to their column's resolution (see
    :class:`RoundedNormal`), so that constant, copied and discrete columns have a finite fit.

    Args:
        covariance: ``"full"``, ``"tied"``, ``"diag"`` or ``"spherical"``.
        mean_prior: ``m``; the data's mean if left out.
        mean_precision_prior: ``κ``; learned if left out.
        degrees_of_freedom_prior: ``ν``; if left out, 3 for a variance and D + 2 for a matrix,
            but learned for full matrices of more than 20 columns.
        covariance_prior: ``Ψ``, as a matrix, a diagonal or a number; learned if left out.
    """

    origin: Tensor
    scale: Tensor
    coarse_rounding: Tensor
    fine_rounding: Tensor

    def __init__(
        self,
        covariance: Kind = "full",
        *,
        mean_prior: Any = None,
        mean_precision_prior: float | None = None,
        degrees_of_freedom_prior: float | None = None,
        covariance_prior: Any = None,
    ) -> None:
        super().__init__()
        if covariance not in get_args(Kind):
            raise ValueError(f"the covariance must be one of {get_args(Kind)}, not {covariance!r}")
        self.covariance = covariance
        self.prior = GaussianPrior(
            mean_prior=mean_prior,
            mean_precision_prior=mean_precision_prior,
            degrees_of_freedom_prior=degrees_of_freedom_prior,
            covariance_prior=covariance_prior,
        )
        for name in Gaussian.__annotations__:
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))

    @property
    def units(self) -> Units:
        return Units(self.origin, self.scale)

    @property
    def layout(self) -> Layout:
        return Layout(self.covariance, self.origin.shape[0])

    @property
    def rounding(self) -> Tensor:
        """``R``: the variance that rounding adds to each column, in standard units."""
        return self.coarse_rounding if self.is_coarse else self.fine_rounding

    def width(self, dim: int) -> int:
        return Layout(self.covariance, dim).width

    def prepare(self, x: Tensor, weights: Tensor | None) -> None:
        self.origin, deviation = column_units(x, weights)
        if self.covariance == "spherical":
            deviation = deviation.max().repeat(len(deviation))
        self.scale = deviation.where(deviation > 0, 1.0)
        rounding = rounding_variance(x, weights, self.scale)
        mass = len(x) if weights is None else weights.sum()
        self.coarse_rounding = rounding
        self.fine_rounding = (rounding / mass).clamp(min=SLIGHT_VARIANCE).minimum(rounding)
        self.is_coarse = True

        size = rows_per_chunk(x.shape[1], x.device)
        shares = x.new_ones(()).expand(len(x)) if weights is None else weights
        parts = map(self.statistics, x.split(size), shares[:, None].split(size))
        self.prior.prepare(self.layout, self.units, functools.reduce(torch.add, parts))
        if not self.prior.learns_scatter:
            self.fine_rounding = self.coarse_rounding = torch.zeros_like(rounding)

    def embed(self, x: Tensor, whiten: bool) -> Tensor:
        z = self.units.standardize(x)
        if not whiten:
            return z
        whitener = invert_tril(self.prior.scatter_tril)
        return z * whitener.flatten() if self.layout.is_diagonal else z @ whitener[0].mT

    def statistics(self, x: Tensor, responsibilities: Tensor) -> Tensor:
        layout = self.layout
        statistics = moments(x, self.units, responsibilities, layout.is_diagonal)
        count, _, second = layout.unpack(statistics)
        layout.diagonal(second).mul_(1 + _JITTER).add_(count * self.rounding)
        return statistics

    def posterior(self, statistics: Tensor) -> NormalWishart:
        return self.prior.update(*self.layout.blocks(statistics))

    def expected_log_likelihood(self, posterior: NormalWishart, x: Tensor) -> Tensor:
        """``½ (E log|Λ| − D log 2π − D/κ − (x − m)ᵀ E Λ (x − m) − tr(E Λ R))``."""
        layout = self.layout
        means = layout.means(posterior.loc)
        halves = posterior.whitener * (posterior.df / 2).sqrt()[..., None, None]
        whiteners = layout.matrices(halves, means)
        log_det = layout.log_dets(posterior.expected_log_det_precision)
        constants = (log_det - layout.dim / layout.counts(posterior.mean_precision)) / 2
        constants = constants - self._rounding_trace(whiteners) - self._log_volume()
        return log_kernels(x, self.units, means, whiteners, constants)

    def log_evidence(self, posterior: NormalWishart) -> Tensor:
        rows = (self.layout.counts(posterior.mean_precision) - self.prior.mean_precision).sum(-1)
        prior = self.prior.distribution(posterior.loc.shape[-2])
        ratio = (posterior.log_normalizer - prior.log_normalizer).sum((-2, -1))
        return ratio - rows * self._log_volume()

    def evidence_gain(self, statistics: Tensor, removed: Tensor, added: Tensor) -> Tensor:
        if self.covariance != "tied":
            return super().evidence_gain(statistics, removed, added)
        whole, old, new = map(self.posterior, (statistics, statistics[removed], added))
        scatter, less, more = (p.scatter_tril @ p.scatter_tril.mT for p in (whole, old, new))
        log_det = (scatter - less + more).logdet() - whole.log_det_scatter
        before, after = (
            (p.mean_precision / self.prior.mean_precision).log().sum(-1) for p in (old, new)
        )
        return -(whole.df * log_det + whole.dim * (after - before))[..., 0, 0] / 2

    def learn_prior(self, posterior: NormalWishart) -> None:
        self.prior.learn(posterior, self.is_coarse)

    def coarsen(self) -> None:
        super().coarsen()
        self.prior.coarsen()

    def loosen(self) -> bool:
        return self.prior.loosen()

    def log_hyperprior(self) -> Tensor | float:
        return self.prior.log_hyperprior()

    def log_predictive(self, posterior: NormalWishart, x: Tensor) -> Tensor:
        """Student's t with ``ν − d + 1`` degrees of freedom; for ``"diag"``, one to a column."""
        layout = self.layout
        means, dof, shrinkage = self._student(posterior)
        whiteners = layout.matrices(posterior.whitener, means)
        whiteners = whiteners * shrinkage.view(-1, *[1] * (whiteners.ndim - 1))
        if self.covariance == "diag":
            size = 1
            decay = log1p_squares(x, self.units, means, whiteners)
        else:
            size = layout.dim
            kernels = log_kernels(x, self.units, means, whiteners, torch.zeros_like(shrinkage))
            decay = kernels.neg_().clamp_(0, torch.finfo(kernels.dtype).max).log1p_()
        gammas = ((dof + size) / 2).lgamma() - (dof / 2).lgamma() + size / 2 * math.log(2)
        log_det = layout.diagonal(whiteners).log().sum(-1)
        constants = layout.dim / size * gammas + log_det - self._log_volume()
        return decay.mul_((-(dof + size) / 2).to(decay)).add_(constants.to(decay))

    def sample_predictive(
        self, posterior: NormalWishart, labels: Tensor, generator: torch.Generator
    ) -> Tensor:
        layout = self.layout
        means, dof, shrinkage = self._student(posterior)
        factors = layout.matrices(posterior.scatter_tril, means)
        factors = factors / shrinkage.view(-1, *[1] * (factors.ndim - 1))
        sizes = labels.bincount(minlength=len(means)).tolist()
        rows = means.new_empty(len(labels), layout.dim)
        for k, places in enumerate(labels.argsort(stable=True).split(sizes)):
            if sizes[k]:
                half_dofs = (dof[k] / 2).repeat(sizes[k], posterior.batch_shape[-1])
                chi = (2 * torch._standard_gamma(half_dofs, generator)).sqrt()
                noise = means.new_empty(sizes[k], layout.dim).normal_(generator=generator) / chi
                offsets = noise * factors[k] if layout.is_diagonal else noise @ factors[k].T
                rows[places] = torch.addcmul(self.origin, self.scale, offsets + means[k])
        return rows

    def likelihood(
        self, posterior: NormalWishart, draw: Tensor, labels: Tensor | None
    ) -> TorchDistribution:
        layout = self.layout
        means, factors = posterior.unpack(draw)
        means = layout.means(means)
        factors = layout.matrices(factors, means)
        penalty = self._rounding_trace(factors) / 2
        loc = self.origin + self.scale * means
        spread = (
            self.scale / factors
            if layout.is_diagonal
            else self.scale[:, None] * invert_tril(factors)
        )
        if labels is not None:
            loc, penalty = Vindex(loc)[..., labels, :], Vindex(penalty)[..., labels]
            spread = Vindex(spread)[
                (..., labels) + (slice(None),) * (factors.ndim - means.ndim + 1)
            ]
        if layout.is_diagonal:
            return RoundedNormal(Independent(Normal(loc, spread), 1), penalty)
        return RoundedNormal(MultivariateNormal(loc, scale_tril=spread), penalty)

    def unconstrain(self, statistics: Tensor) -> Tensor:
        """The log-count, the mean, and the covariance's Cholesky factor with a log-diagonal."""
        layout = self.layout
        count = statistics[:, :1].clamp(min=_TINY)
        _, mean, second = layout.unpack(statistics / count)
        layout.diagonal(second).mul_(1 + _JITTER / 10).add_(_TINY)
        if layout.is_diagonal:
            spread = (second - mean.square()).log() / 2
        else:
            spread = pack_tril(torch.linalg.cholesky(second - mean[:, :, None] * mean[:, None]))
        return torch.cat([count.log(), mean, spread], -1)

    def constrain(self, free: Tensor) -> Tensor:
        dim = self.layout.dim
        mean, spread = free[:, 1 : 1 + dim], free[:, 1 + dim :]
        if self.layout.is_diagonal:
            second = (2 * spread).exp() + mean.square()
        else:
            factor = torch.cat([unpack_tril(spread, dim), mean[..., None]], -1)
            second = (factor @ factor.mT).flatten(1)
        return free[:, :1].exp() * torch.cat([torch.ones_like(free[:, :1]), mean, second], -1)

    def means(self, posterior: NormalWishart) -> Tensor:
        """``E μ`` in the user's units; ``K x D``."""
        return self.origin + self.scale * self.layout.means(posterior.loc)

    def covariances(self, posterior: NormalWishart) -> Tensor:
        """``(E Λ)⁻¹`` in the user's units: ``K x D x D``, or ``K x D`` if they are diagonal."""
        blocks = posterior.scatter_tril @ posterior.scatter_tril.mT / posterior.df[..., None, None]
        matrices = self.layout.matrices(blocks, self.layout.means(posterior.loc))
        rows = self.scale if self.layout.is_diagonal else self.scale[:, None]
        return rows * matrices * self.scale

    def _student(self, posterior: NormalWishart) -> tuple[Tensor, Tensor, Tensor]:
        """Each predictive's centre, degrees of freedom and ``√(κ / (κ + 1))``."""
        mean_precision = self.layout.counts(posterior.mean_precision)
        dof = (posterior.df[:, 0] - posterior.dim + 1).expand_as(mean_precision)
        return self.layout.means(posterior.loc), dof, (mean_precision / (mean_precision + 1)).sqrt()

    def _rounding_trace(self, whiteners: Tensor) -> Tensor:
        """``tr(WᵀW R)``, where ``R`` is the diagonal covariance of the rounding."""
        traces = whiteners.square() @ self.rounding
        return traces if self.layout.is_diagonal else traces.sum(-1)

    def _log_volume(self) -> Tensor:
        """``D/2 log 2π``, plus the log-Jacobian from standard units to the user's."""
        return self.scale.log().sum() + len(self.scale) / 2 * math.log(2 * math.pi)

    def get_extra_state(self) -> dict[str, Any]:
        return {"covariance": self.covariance, "is_coarse": self.is_coarse}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.covariance, self.is_coarse = state["covariance"], state["is_coarse"]

    def extra_repr(self) -> str:
        return repr(self.covariance)
