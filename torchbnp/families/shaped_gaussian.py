"""Gaussian components that share the shape of their covariance, for hundreds of columns."""

import copy
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import MultivariateNormal

from torchbnp.distributions.normal_wishart import NormalWishart, invert_tril
from torchbnp.families.base import Cells, Family
from torchbnp.families.columns import column_units, sample_index
from torchbnp.families.covariance import Layout
from torchbnp.families.gaussian import Gaussian
from torchbnp.families.noise_shape import narrowing, noise_shape
from torchbnp.families.quadratic import Quadratic, QuadraticFamily
from torchbnp.families.rounded_normal import RoundedNormal
from torchbnp.families.row_law import select
from torchbnp.families.student import Student
from torchbnp.memory import require_memory
from torchbnp.ops.dispatch import rows_per_chunk
from torchbnp.ops.gaps import conditionals

_SHAPE_ROWS = 8192
_BLUR, _BLURRED_ROWS = 2.0, 24  # a whitened variance, and the rows a column from which all is added
_MOST_COPIED_BYTES = 2**28
_EMPTY = 0.01  # the variance of a whitened direction


class ShapedGaussian(QuadraticFamily):
    """``x ~ N(μ_k, S/τ_k)``: a spherical :class:`Gaussian` after whitening by one matrix ``S``.

    ``S`` comes from the rows' offsets from their neighbours and from the first cells of k-means,
    once, when training starts. A complete row costs ``D² + K D``, where a full covariance costs
    ``K D²``; one with gaps costs that too.

    No cluster has quite that shape, and on many rows even a slight excess along one direction pays
    for a split. So the search sees the rows blurred, by up to twice the noise's variance.
    """

    root: Tensor  # the Cholesky factor of S, in standard units
    whitener: Tensor
    _takes_whitened = False

    def __init__(self) -> None:
        super().__init__("root", "whitener")
        self.spherical = Gaussian("spherical")

    @property
    def is_diagonal(self) -> bool:
        return False

    @property
    def is_coarse(self) -> bool:
        return self.spherical.is_coarse

    @is_coarse.setter
    def is_coarse(self, value: bool) -> None:
        self.spherical.is_coarse = value

    def width(self, dim: int) -> int:
        return self.spherical.width(dim)

    def prepare(self, x: Tensor, weights: Tensor | None) -> None:
        work = f"a shape for {x.shape[1]:,} columns"
        require_memory(64 * x.shape[1] ** 2, x.device, work, 'Use family="diag".')
        self.origin, deviation = column_units(x, weights)
        self.scale = deviation.where(deviation > 0, 1.0)
        index = sample_index(x, _SHAPE_ROWS)
        z = self.units.standardize(x[index])
        if self.has_gaps(z):
            pooled = self.one_gaussian(x[index], torch.ones_like(z[:, :1]))
            z = conditionals(z, pooled.means, pooled.precisions)[0][0]
        root, inner = torch.linalg.cholesky(noise_shape(z)[0]), self.spherical
        whitened = z @ invert_tril(root).T
        inner.prepare(whitened, None if weights is None else weights[index])
        blur = _BLUR * min(1, len(x) / (_BLURRED_ROWS * x.shape[1])) ** 2 + _padding(whitened)
        inner.coarse_rounding = inner.coarse_rounding + blur / inner.scale.square()
        # The inner units are folded into ours, so that whitened rows are in its standard units.
        self.origin = self.origin + self.scale * (root @ inner.origin)
        self.root = root * inner.scale
        self.whitener = invert_tril(self.root)
        inner.origin, inner.scale = torch.zeros_like(inner.origin), torch.ones_like(inner.scale)

    def adjust(self, x: Tensor, members: Tensor) -> None:
        factor = torch.linalg.cholesky(narrowing(self.embed(x, whiten=True), members))
        self.root, prior = self.root @ factor, self.spherical.prior
        self.whitener = invert_tril(self.root)
        prior.loc = (invert_tril(factor) @ prior.loc.flatten()).view_as(prior.loc)

    def for_passes(self, x: Tensor) -> tuple[Family, Tensor]:
        """Whitening is most of a pass, so complete rows of a bounded size are whitened once."""
        if x.nbytes > _MOST_COPIED_BYTES or self.has_gaps(x):
            return self, x
        twin = copy.copy(self)
        twin._takes_whitened, twin.expects_gaps = True, False
        parts = x.split(rows_per_chunk(x.shape[1], x.device))
        return twin, torch.cat(list(map(self._whiten, parts)))

    def typical_whitener(self) -> Tensor:
        return self.spherical.typical_whitener()[:, None] * self.whitener

    def embed(self, x: Tensor, whiten: bool) -> Tensor:
        return self._whiten(
            x.where(~x.isnan(), self.origin.to(x)) if self.has_gaps(x) else x
        ).double()

    def from_moments(self, moments: Tensor) -> Tensor:
        """Only the sum of the second moments counts, so each gets an equal share of the scatter."""
        count, first, second = Layout("full", len(self.scale)).unpack(moments)
        first = first @ self.whitener.T
        squares = first.square() / count.clamp(min=1e-300)
        trace = second.flatten(-2) @ (self.whitener.T @ self.whitener).view(-1, 1)
        second = squares + (trace / len(self.scale) - squares.mean(-1, keepdim=True)).clamp(min=0)
        return self.spherical.from_moments(torch.cat([count, first, second, moments[..., -1:]], -1))

    def complete_statistics(self, x: Tensor, responsibilities: Tensor) -> Tensor:
        return self.spherical.statistics(self._whiten(x), responsibilities)

    def log_base(self, statistics: Tensor) -> Tensor:
        return super().log_base(statistics) + statistics[..., 0].sum(-1) * self._log_gain()

    def posterior(self, statistics: Tensor) -> NormalWishart:
        return self.spherical.posterior(statistics)

    def quadratic(self, posterior: NormalWishart) -> Quadratic:
        means, gains, constants = self.spherical.quadratic(posterior)
        whiteners = gains[..., None] * self.whitener
        return Quadratic(means @ self.root.T, whiteners, constants + self._log_gain())

    def expected_log_likelihood(self, posterior: NormalWishart, x: Tensor) -> Tensor:
        def complete(x: Tensor) -> Tensor:
            found = self.spherical.expected_log_likelihood(posterior, self._whiten(x))
            return found + self._log_gain()

        return self.by_rows(x, complete, lambda x: self.log_kernels(self.quadratic(posterior), x))

    def log_evidence(self, posterior: NormalWishart) -> Tensor:
        return self.spherical.log_evidence(posterior)

    def learn_prior(self, posterior: NormalWishart) -> None:
        self.spherical.learn_prior(posterior)

    def coarsen(self) -> None:
        self.spherical.coarsen()

    def log_hyperprior(self) -> Tensor | float:
        return self.spherical.log_hyperprior()

    def log_predictive(self, posterior: NormalWishart, x: Tensor) -> Tensor:
        def complete(x: Tensor) -> Tensor:
            return self.spherical.log_predictive(posterior, self._whiten(x)) + self._log_gain()

        return self.by_rows(x, complete, lambda x: self._student(posterior).log_marginal(x))

    def sample_predictive(
        self, posterior: NormalWishart, labels: Tensor, generator: torch.Generator
    ) -> Tensor:
        return self._in_units(self.spherical.sample_predictive(posterior, labels, generator))

    def impute(self, posterior: NormalWishart, x: Tensor, shares: Tensor) -> Cells:
        return self._student(posterior).impute(x, shares)

    def likelihood(
        self, posterior: NormalWishart, draw: Tensor, labels: Tensor | None
    ) -> TorchDistribution:
        inner: Any = self.spherical.likelihood(posterior, draw, None)
        normal = inner.normal.base_dist
        tril = select(normal.scale[..., :1, None] * self.scale[:, None] * self.root, labels, 2)
        law = MultivariateNormal(select(self._in_units(normal.loc), labels), scale_tril=tril)
        return RoundedNormal(law, select(inner.penalty, labels, 0))

    def unconstrain(self, statistics: Tensor) -> Tensor:
        return self.spherical.unconstrain(statistics)

    def constrain(self, free: Tensor) -> Tensor:
        return self.spherical.constrain(free)

    def moments(self, posterior: NormalWishart) -> tuple[Tensor, Tensor]:
        means, variances = self.spherical.moments(posterior)
        return self._in_units(means), variances * self.scale**2 * self.root.square().sum(-1)

    def covariances(self, posterior: NormalWishart) -> Tensor:
        """``K x D x D``."""
        root = self.scale[:, None] * self.root
        return self.spherical.covariances(posterior)[..., None] * (root @ root.T)

    def _whiten(self, x: Tensor) -> Tensor:
        """In the dtype of ``x``: it is centred first, so float32 is enough."""
        if self._takes_whitened:
            return x
        origin = self.origin.to(x)
        rest = self.whitener @ ((origin - self.origin) / self.scale)
        return torch.nn.functional.linear(
            x - origin, (self.whitener / self.scale).to(x), rest.to(x)
        )

    def _in_units(self, whitened: Tensor) -> Tensor:
        return self.origin + self.scale * (whitened @ self.root.T)

    def _log_gain(self) -> Tensor:
        """The log-Jacobian of the whitening."""
        return (self.whitener.diagonal() / self.scale).log().sum()

    def _student(self, posterior: Any) -> Student:
        """The same predictive, written with a full covariance. It is kept on the posterior."""
        if not hasattr(posterior, "full_student"):
            dim = len(self.scale)
            full = NormalWishart(
                posterior.loc.mT @ self.root.T,
                posterior.mean_precision[..., :1],
                posterior.df + dim - 1,
                posterior.scatter_tril * self.root,
                validate_args=False,
            )
            full.whitener = posterior.whitener * self.whitener
            posterior.full_student = Student(full, Layout("full", dim), self.units)
        return posterior.full_student


def _padding(whitened: Tensor) -> Tensor:
    """The variance for each column that would make empty directions as wide as the narrowest other.

    Constant and copied columns leave such directions. Without it they would make every component
    seem narrow, and the search would cut it up along the rest.
    """
    (rows, dim), centred = whitened.shape, whitened - whitened.mean(0)
    values = torch.linalg.eigvalsh(centred.T @ centred / rows)
    is_empty = values < _EMPTY
    if rows < 2 * (~is_empty).sum() or is_empty.all():
        return values.new_zeros(())
    return values[~is_empty][0] * is_empty.sum() / dim
