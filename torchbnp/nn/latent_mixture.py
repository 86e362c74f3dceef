"""A Gaussian mixture laid out so that scoring a batch takes a few matrix products."""

import math
from typing import Any, NamedTuple, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import (
    Distribution,
    Independent,
    LowRankMultivariateNormal,
    MultivariateNormal,
    Normal,
    constraints,
    register_kl,
)
from torch.nn.functional import pad

from torchbnp.distributions.normal_wishart import invert_tril
from torchbnp.nn.encodings import Encoding, read_gaussian, read_points

_LEAST_CAPACITY = 16
_HALF_LOG_2PI = math.log(2 * math.pi) / 2


class Slots(NamedTuple):
    """``S`` Gaussians with ``log N(z; k) = offsets_k + zᵀ linear_k + zᵀ quadratic_k z``.

    The first is the DP's new component, and unused slots have weight zero. So shapes change only
    when the number of components passes a power of two, and a compiled graph lasts until then.
    Everything is float64, which autocast and TF32 leave alone and in which the expanded square
    does not cancel. Matrices are ``S x D x D``, or ``S x D`` if they are diagonal.
    """

    log_weights: Tensor  # a row for each group, and a last one for rows of no group
    offsets: Tensor
    linear: Tensor
    quadratic: Tensor
    diagonal: Tensor  # of quadratic
    means: Tensor
    whiteners: Tensor  # lower triangular, with WᵀW the precision

    @classmethod
    def of(
        cls, log_weights: Tensor, means: Tensor, whiteners: Tensor, truncation: int | None
    ) -> Self:
        """Lay out Gaussians. With a ``truncation``, the shapes never change."""
        capacity = truncation or max(_LEAST_CAPACITY, 1 << (len(means) - 2).bit_length())
        spare = 1 + capacity - len(means)
        log_weights = pad(log_weights, (0, spare), value=-math.inf)
        means, whiteners = (
            torch.cat([part, part[:1].expand(spare, *part.shape[1:])])
            for part in (means, whiteners)
        )
        if whiteners.ndim == 2:
            precisions = diagonal = whiteners.square()
            linear, scales = precisions * means, whiteners
        else:
            precisions = whiteners.mT @ whiteners
            diagonal, scales = precisions.diagonal(0, 1, 2), whiteners.diagonal(0, 1, 2)
            linear = (precisions * means[:, None]).sum(-1)
        offsets = (scales.log() - _HALF_LOG_2PI - linear * means / 2).sum(-1)
        return cls(log_weights, offsets, linear, precisions / -2, diagonal / -2, means, whiteners)

    def log_joint(self, encoding: Encoding, groups: Tensor | None = None) -> Tensor:
        """``log π_k + E_q log N(z; k)``; ``... x S``."""
        (size, dim), batch = self.linear.shape, encoding.loc.shape[:-1]
        z = encoding.loc.reshape(-1, dim).double()
        terms = torch.addmm(self.offsets, z, self.linear.T)
        if self.quadratic.ndim == 2:
            terms = torch.addmm(terms, z * z, self.quadratic.T)
        elif dim <= 2 * size:
            terms = torch.addmm(terms, (z[..., None] @ z[:, None]).flatten(1), self._flat)
        else:  # the D² products of a row would outnumber its images under all the matrices
            images = (z @ self.quadratic.flatten(0, 1).T).view(-1, size, dim)
            terms = terms + (images @ z[..., None])[..., 0]

        if encoding.scale is not None and encoding.is_diagonal:
            scale = encoding.scale.reshape(-1, dim).double()
            terms = torch.addmm(terms, scale * scale, self.diagonal.T)
        elif encoding.scale is not None:
            factor = encoding.scale.reshape(-1, dim, dim).double()
            if self.quadratic.ndim == 2:
                terms = torch.addmm(terms, factor.square().sum(-1), self.diagonal.T)
            else:
                terms = torch.addmm(terms, (factor @ factor.mT).flatten(1), self._flat)
        return terms.view(*batch, size) + self.log_weights_of(groups)

    def log_prob(self, points: Encoding, groups: Tensor | None) -> Tensor:
        return self.log_joint(points, groups).logsumexp(-1).to(result_dtype(points.loc))

    def kl(self, encoding: Encoding, groups: Tensor | None) -> Tensor:
        """``−H(q) − log Σ_k π_k exp E_q log N(z; k)``, by Jensen at least ``KL(q ‖ p)``."""
        dim, (loc, scale) = self.linear.shape[1], encoding
        assert scale is not None
        dtype = result_dtype(loc)
        scales = scale if encoding.is_diagonal else scale.diagonal(0, -2, -1)
        bound = self.log_joint(encoding, groups).logsumexp(-1).to(dtype)
        return -dim * (_HALF_LOG_2PI + 0.5) - (bound + scales.to(dtype).log().sum(-1))

    def sample(
        self, shape: torch.Size, groups: Tensor | None, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """``shape x D`` draws, and the slot of each."""
        size, dim = self.linear.shape
        running = self.log_weights_of(groups).exp().cumsum(-1)
        uniform = running.new_empty(*shape, 1).uniform_(generator=generator)
        slots = (running < uniform * running[..., -1:]).sum(-1)
        noise = running.new_empty(*shape, dim).normal_(generator=generator)
        if self.whiteners.ndim == 2:
            return self.means[slots] + noise / self.whiteners[slots], slots
        factors, draws = self.factors(), self.means[slots]
        for column in range(dim):  # so that no row needs a matrix of its own
            draws.addcmul_(factors[:, :, column][slots], noise[..., column, None])
        return draws, slots

    def factors(self) -> Tensor:
        """The ``S x D x D`` Cholesky factors of the covariances."""
        if self.whiteners.ndim == 2:
            return self.whiteners.reciprocal().diag_embed()
        return invert_tril(self.whiteners)

    def log_weights_of(self, groups: Tensor | None) -> Tensor:
        if groups is None:
            return self.log_weights[-1]
        return torch.embedding(self.log_weights[:-1], groups)  # which refuses a negative label

    @property
    def _flat(self) -> Tensor:
        return self.quadratic.flatten(1).T


def result_dtype(like: Tensor) -> torch.dtype:
    """Half precision is too coarse for a log-density."""
    return torch.promote_types(like.dtype, torch.float32)


class LatentMixture(TorchDistribution):
    """A :class:`DPMixturePrior` at one moment, as a distribution. Later updates do not reach it.

    The KL that is registered from a Gaussian is the upper bound of :meth:`DPMixturePrior.kl`, so
    ``TraceMeanField_ELBO`` stays a lower bound on the evidence.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector

    def __init__(
        self, slots: Slots, groups: Tensor | None, dtype: torch.dtype, batch_shape: Any = ()
    ) -> None:
        self.slots, self.groups, self.dtype = slots, groups, dtype
        if groups is not None:
            batch_shape = torch.broadcast_shapes(batch_shape, groups.shape)
        super().__init__(torch.Size(batch_shape), slots.means.shape[1:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "LatentMixture":
        return LatentMixture(self.slots, self.groups, self.dtype, batch_shape)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = torch.Size([*sample_shape, *self.batch_shape])
        return self.slots.sample(shape, self.groups)[0].to(self.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._spread(
            self.slots.log_prob(read_points(value, self.event_shape[0]), self.groups)
        )

    @property
    def mean(self) -> Tensor:
        mean = self.slots.log_weights_of(self.groups).exp() @ self.slots.means
        return mean.to(self.dtype).expand(*self.batch_shape, -1)

    def _spread(self, values: Tensor) -> Tensor:
        if values.shape == self.batch_shape:
            return values
        return values.expand(torch.broadcast_shapes(values.shape, self.batch_shape))


@register_kl(Independent, LatentMixture)
@register_kl(MultivariateNormal, LatentMixture)
@register_kl(LowRankMultivariateNormal, LatentMixture)
def _kl_bound(q: Distribution, p: LatentMixture) -> Tensor:
    if isinstance(q, Independent) and not isinstance(q.base_dist, Normal):
        raise NotImplementedError  # on which Pyro falls back on draws
    return p._spread(p.slots.kl(read_gaussian(q, p.event_shape[0]), p.groups))
