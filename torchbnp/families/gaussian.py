"""Gaussian components."""

from typing import Any, get_args

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Independent, MultivariateNormal, Normal

from torchbnp.distributions.normal_wishart import NormalWishart, invert_tril
from torchbnp.families.base import Cells
from torchbnp.families.columns import column_units, fine_rounding, rounding_variance
from torchbnp.families.covariance import Kind, Layout
from torchbnp.families.gaussian_prior import GaussianPrior
from torchbnp.families.quadratic import Quadratic, QuadraticFamily
from torchbnp.families.rounded_normal import RoundedNormal
from torchbnp.families.row_law import select
from torchbnp.families.student import Student
from torchbnp.inputs import Schema


class Gaussian(QuadraticFamily):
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

    settings = ("covariance", "is_coarse")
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
        super().__init__("coarse_rounding", "fine_rounding")
        if covariance not in get_args(Kind):
            raise ValueError(f"the covariance must be one of {get_args(Kind)}, not {covariance!r}")
        self.covariance = covariance
        self.prior = GaussianPrior(
            mean_prior=mean_prior,
            mean_precision_prior=mean_precision_prior,
            degrees_of_freedom_prior=degrees_of_freedom_prior,
            covariance_prior=covariance_prior,
        )

    @property
    def is_diagonal(self) -> bool:
        return self.layout.is_diagonal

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
        self.coarse_rounding = rounding
        self.fine_rounding = fine_rounding(rounding, len(x) if weights is None else weights.sum())
        self.is_coarse = True
        pooled = self.from_moments(self.pooled_moments(x, weights))
        self.prior.prepare(self.layout, self.units, pooled)
        if not self.prior.learns_scatter:
            self.fine_rounding = self.coarse_rounding = torch.zeros_like(rounding)

    def typical_whitener(self) -> Tensor:
        whitener = invert_tril(self.prior.scatter_tril) * self.prior.df.sqrt()
        return whitener.flatten().expand_as(self.scale) if self.is_diagonal else whitener[0]

    def from_moments(self, moments: Tensor) -> Tensor:
        return self.layout.add_rounding(moments, self.rounding)

    def posterior(self, statistics: Tensor) -> NormalWishart:
        return self.prior.update(*self.layout.blocks(statistics))

    def quadratic(self, posterior: NormalWishart) -> Quadratic:
        """``½ (E log|Λ| − D log 2π − D/κ − (x − m)ᵀ E Λ (x − m) − tr(E Λ R))``."""
        layout = self.layout
        means = layout.means(posterior.loc)
        halves = posterior.whitener * (posterior.df / 2).sqrt()[..., None, None]
        whiteners = layout.matrices(halves, means)
        log_det = layout.log_dets(posterior.expected_log_det_precision)
        constants = (log_det - layout.dim / layout.counts(posterior.mean_precision)) / 2
        constants = constants - self._rounding_trace(whiteners) - self.log_volume()
        return Quadratic(means, whiteners, constants)

    def log_evidence(self, posterior: NormalWishart) -> Tensor:
        rows = (self.layout.counts(posterior.mean_precision) - self.prior.mean_precision).sum(-1)
        prior = self.prior.distribution(posterior.loc.shape[-2])
        ratio = (posterior.log_normalizer - prior.log_normalizer).sum((-2, -1))
        return ratio - rows * self.log_volume()

    def evidence_gain(self, statistics: Tensor, removed: Tensor, added: Tensor) -> Tensor:
        if self.covariance != "tied":
            return super().evidence_gain(statistics, removed, added)
        whole, old, new = map(self.posterior, (statistics, statistics[removed], added))
        scatter, less, more = (p.scatter_tril @ p.scatter_tril.mT for p in (whole, old, new))
        log_det = (scatter - less + more).logdet() - whole.log_det_scatter
        before, after = (
            (p.mean_precision / self.prior.mean_precision).log().sum(-1) for p in (old, new)
        )
        gain = -(whole.df * log_det + whole.dim * (after - before))[..., 0, 0] / 2
        return gain + self.log_base(added) - self.log_base(statistics[removed])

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
        student = self._student(posterior)
        return self.by_rows(x, student.log_density, student.log_marginal)

    def sample_predictive(
        self, posterior: NormalWishart, labels: Tensor, generator: torch.Generator
    ) -> Tensor:
        return self._student(posterior).sample(labels, generator)

    def impute(self, posterior: NormalWishart, x: Tensor, shares: Tensor) -> Cells:
        return self._student(posterior).impute(x, shares)

    def likelihood(
        self, posterior: NormalWishart, draw: Tensor, labels: Tensor | None
    ) -> TorchDistribution:
        layout = self.layout
        means, factors = posterior.unpack(draw)
        means = layout.means(means)
        factors = layout.matrices(factors, means)
        penalty = self._rounding_trace(factors) / 2
        loc, penalty = select(self.origin + self.scale * means, labels), select(penalty, labels, 0)
        if layout.is_diagonal:
            normal = Independent(Normal(loc, select(self.scale / factors, labels)), 1)
            return RoundedNormal(normal, penalty)
        spread = select(self.scale[:, None] * invert_tril(factors), labels, 2)
        return RoundedNormal(MultivariateNormal(loc, scale_tril=spread), penalty)

    def unconstrain(self, statistics: Tensor) -> Tensor:
        return self.layout.unconstrain(statistics)

    def constrain(self, free: Tensor) -> Tensor:
        return self.layout.constrain(free)

    def means(self, posterior: NormalWishart) -> Tensor:
        """``E μ`` in the user's units; ``K x D``."""
        return self.origin + self.scale * self.layout.means(posterior.loc)

    def covariances(self, posterior: NormalWishart) -> Tensor:
        """``(E Λ)⁻¹`` in the user's units: ``K x D x D``, or ``K x D`` if they are diagonal."""
        blocks = posterior.scatter_tril @ posterior.scatter_tril.mT / posterior.df[..., None, None]
        matrices = self.layout.matrices(blocks, self.layout.means(posterior.loc))
        rows = self.scale if self.layout.is_diagonal else self.scale[:, None]
        return rows * matrices * self.scale

    def moments(self, posterior: NormalWishart) -> tuple[Tensor, Tensor]:
        return self.means(posterior), self.layout.diagonal(self.covariances(posterior))

    def estimates(self, posterior: NormalWishart, schema: Schema) -> dict[Any, Any]:
        spread = "variances" if self.is_diagonal else "covariances"
        return {"means": self.means(posterior), spread: self.covariances(posterior)}

    def _student(self, posterior: Any) -> Student:
        """Kept on the posterior, since it takes longer than scoring a row."""
        if not hasattr(posterior, "student"):
            posterior.student = Student(posterior, self.layout, self.units)
        return posterior.student

    def _rounding_trace(self, whiteners: Tensor) -> Tensor:
        """``tr(WᵀW R)``, where ``R`` is the diagonal covariance of the rounding."""
        traces = whiteners.square() @ self.rounding
        return traces if self.layout.is_diagonal else traces.sum(-1)

    def extra_repr(self) -> str:
        return repr(self.covariance)
