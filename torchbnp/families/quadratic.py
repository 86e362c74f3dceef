"""What families share whose expected log-likelihood is quadratic in the row.

Given its component, a row's missing cells are then Gaussian under the best variational posterior.
Their moments enter the statistics, and their entropy is the last statistic.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbnp.distributions.normal_wishart import invert_tril
from torchbnp.families.base import Family
from torchbnp.families.columns import sample_index
from torchbnp.ops.dispatch import rows_per_chunk
from torchbnp.ops.gaps import completed_moments, conditionals, marginal_forms
from torchbnp.ops.gaussian import Units, log_kernels, moments

_POOLED_STEPS, _POOLED_ROWS = 6, 4096
_RIDGE = 1e-3


class Quadratic(NamedTuple):
    """``constant_k − |W_k (z − mean_k)|²`` in standard units, as ``log_kernels`` takes it."""

    means: Tensor
    whiteners: Tensor
    constants: Tensor

    @property
    def precisions(self) -> Tensor:
        """``WᵀW``, which is half the precision of the normal law with this kernel."""
        whiteners = self.whiteners
        return whiteners.square() if whiteners.ndim == self.means.ndim else whiteners.mT @ whiteners


class QuadraticFamily(Family):
    """Statistics, expected log-likelihoods and starts, with or without gaps."""

    origin: Tensor
    scale: Tensor

    def __init__(self, *buffers: str) -> None:
        super().__init__("origin", "scale", *buffers)

    @property
    def units(self) -> Units:
        return Units(self.origin, self.scale)

    @property
    @abstractmethod
    def is_diagonal(self) -> bool:
        """Whether the whiteners and the second moments are diagonals."""

    @abstractmethod
    def quadratic(self, posterior: Any) -> Quadratic:
        """``E log p(x | θ_k)``."""

    @abstractmethod
    def typical_whitener(self) -> Tensor:
        """``W``, or its diagonal, such that ``WᵀW`` is the precision of a typical component."""

    @abstractmethod
    def from_moments(self, moments: Tensor) -> Tensor:
        """The statistics, from new counts, sums, second moments and entropies side by side."""

    def embed(self, x: Tensor, whiten: bool) -> Tensor:
        z = self.units.standardize(x)
        if self.has_gaps(x):
            typical = self._typical(z, torch.ones_like(z[..., :1]))
            z = conditionals(z, typical.means, typical.precisions)[0][..., 0, :, :]
        if not whiten:
            return z
        return z * self.typical_whitener() if self.is_diagonal else z @ self.typical_whitener().mT

    def statistics(self, x: Tensor, responsibilities: Tensor) -> Tensor:
        def typical() -> Quadratic:
            return self._typical(self.units.standardize(x), responsibilities)

        return self._statistics(typical, x, responsibilities)

    def expected_statistics(self, posterior: Any, x: Tensor, responsibilities: Tensor) -> Tensor:
        return self._statistics(lambda: self.quadratic(posterior), x, responsibilities)

    def complete_statistics(self, x: Tensor, responsibilities: Tensor) -> Tensor:
        """Those of rows without gaps."""
        return self.from_moments(self._moments(x, responsibilities))

    def log_base(self, statistics: Tensor) -> Tensor:
        return statistics[..., -1].sum(-1)

    def expected_log_likelihood(self, posterior: Any, x: Tensor) -> Tensor:
        return self.log_kernels(self.quadratic(posterior), x)

    def log_kernels(self, quadratic: Quadratic, x: Tensor) -> Tensor:
        """``log ∫ exp(quadratic)`` over each row's gaps, in the user's units; ``... x N x K``."""

        def with_gaps(x: Tensor) -> Tensor:
            z = self.units.standardize(x)
            distances, log_dets = marginal_forms(z, quadratic.means, quadratic.precisions)
            volumes = z.isnan().to(z) @ (self.scale.log() + math.log(math.pi) / 2)
            return quadratic.constants[..., None, :] + volumes[..., None] - distances - log_dets / 2

        return self.by_rows(x, lambda x: log_kernels(x, self.units, *quadratic), with_gaps)

    def by_rows(
        self, x: Tensor, complete: Callable[[Tensor], Tensor], with_gaps: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """``... x N x K`` results, from one function for complete rows and one for the others."""
        if not self.has_gaps(x):
            return complete(x)
        whole, broken = _partition(x)
        found = with_gaps(x[..., broken, :])
        if len(whole) == 0:
            return found
        result = found.new_empty(*found.shape[:-2], x.shape[-2], found.shape[-1])
        result[..., broken, :] = found
        result[..., whole, :] = complete(x[..., whole, :]).to(found)
        return result

    def pooled_moments(self, x: Tensor, weights: Tensor | None) -> Tensor:
        """Those of all rows, ``1 x S``. A single Gaussian fills the gaps."""
        size = rows_per_chunk(x.shape[1], x.device)
        shares = (x.new_ones(()).expand(len(x)) if weights is None else weights)[:, None]
        moments_of = self._moments
        if self.has_gaps(x):
            index = sample_index(x, _POOLED_ROWS)
            fitted = self.one_gaussian(x[index], shares[index])
            moments_of = functools.partial(self._completed_moments, fitted)
        return functools.reduce(torch.add, map(moments_of, x.split(size), shares.split(size)))

    def log_volume(self) -> Tensor:
        """``D/2 log 2π``, plus the log-Jacobian from standard units to the user's."""
        return self.scale.log().sum() + len(self.scale) / 2 * math.log(2 * math.pi)

    def one_gaussian(self, x: Tensor, shares: Tensor) -> Quadratic:
        """The kernel of a single Gaussian, fitted by EM to rows with gaps."""
        dim, zero = x.shape[1], self.scale.new_zeros(1)
        identity = self.scale.new_ones(1, dim)
        identity = identity if self.is_diagonal else identity.diag_embed()
        fitted = Quadratic(zero.expand(1, dim), identity / math.sqrt(2), zero)
        for _ in range(_POOLED_STEPS):
            found = self._completed_moments(fitted, x, shares)
            _, mean, second, _ = (found / found[:, :1]).split([1, dim, identity.numel(), 1], -1)
            second = second.view_as(identity) * (1 + _RIDGE * identity) + _RIDGE**2 * identity
            if self.is_diagonal:
                whitener = (second - mean.square()).rsqrt()
            else:
                whitener = invert_tril(torch.linalg.cholesky(second - mean.T @ mean))
            fitted = Quadratic(mean, whitener / math.sqrt(2), zero)
        return fitted

    def _typical(self, z: Tensor, responsibilities: Tensor) -> Quadratic:
        """Components at their rows' observed means, for when there is no posterior yet."""
        weights = responsibilities.mT.double()
        means = (weights @ z.nan_to_num() / (weights @ z.isfinite().to(z))).nan_to_num()
        whitener = self.typical_whitener() / math.sqrt(2)
        return Quadratic(means, whitener.expand(*means.shape[:-1], *whitener.shape), means[..., 0])

    def _moments(self, x: Tensor, responsibilities: Tensor) -> Tensor:
        return pad(moments(x, self.units, responsibilities, self.is_diagonal), (0, 1))

    def _statistics(self, quadratic: Callable[[], Quadratic], x: Tensor, shares: Tensor) -> Tensor:
        if not self.has_gaps(x):
            return self.complete_statistics(x, shares)
        whole, broken = _partition(x)
        found = self._completed_moments(quadratic(), x[..., broken, :], shares[..., broken, :])
        found = self.from_moments(found)
        if len(whole):
            found = found + self.complete_statistics(x[..., whole, :], shares[..., whole, :])
        return found

    def _completed_moments(self, quadratic: Quadratic, x: Tensor, shares: Tensor) -> Tensor:
        z, weights = self.units.standardize(x), shares.double()
        found = completed_moments(z, quadratic.means, quadratic.precisions, weights)
        volumes = z.isnan().to(z) @ (self.scale.log() + (1 + math.log(math.pi)) / 2)
        found[..., -1] = (volumes[..., None, :] @ weights)[..., 0, :] - found[..., -1] / 2
        return found


def _partition(x: Tensor) -> tuple[Tensor, Tensor]:
    """The places of the rows that are complete throughout the batch, and of the others."""
    is_broken = x.isnan().any(-1).reshape(-1, x.shape[-2]).any(0)
    return (~is_broken).nonzero()[:, 0], is_broken.nonzero()[:, 0]
