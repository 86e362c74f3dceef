"""A Gaussian mixture laid out so that scoring a batch takes a few matrix products."""

import math
from itertools import repeat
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
from torch.nn.functional import linear, pad

from torchbnp.distributions.eager import is_eager, worth_a_branch
from torchbnp.distributions.normal_wishart import invert_tril
from torchbnp.nn.encodings import Encoding, read_gaussian, read_points
from torchbnp.ops.dispatch import fused_module, rows_per_chunk

_LEAST_CAPACITY = 16
_HALF_LOG_2PI = math.log(2 * math.pi) / 2


class Slots(NamedTuple):
    """``S`` weighted Gaussians, whose expected log-densities are linear in a row's moments.

    The first is the DP's new component, and unused slots have weight zero. So shapes change only
    when the number of components passes a power of two, and a compiled graph lasts until then.
    Everything is float64, which autocast and TF32 leave alone and in which the expanded square
    does not cancel.

    Attributes:
        log_weights: A row for each group, and a last one for rows of no group.
        intercepts: Those, plus each Gaussian's log-density at zero.
        slopes: For each precision ``Λ``, side by side: ``−diag(Λ)/2`` for a row's variances,
            ``Λ mean`` for the row, and ``−Λ/2`` for its products.
        means: ``S x D``.
        whiteners: Lower-triangular ``W`` with ``WᵀW = Λ``; ``S x D x D``, or ``S x D`` diagonals.
    """

    log_weights: Tensor
    intercepts: Tensor
    slopes: Tensor
    means: Tensor
    whiteners: Tensor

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
            pulls, scales = precisions * means, whiteners
        else:
            precisions = whiteners.mT @ whiteners
            diagonal, scales = precisions.diagonal(0, 1, 2), whiteners.diagonal(0, 1, 2)
            pulls = (precisions * means[:, None]).sum(-1)
        at_zero = (scales.log() - _HALF_LOG_2PI - pulls * means / 2).sum(-1)
        slopes = torch.cat([diagonal / -2, pulls, precisions.flatten(1) / -2], 1)
        return cls(log_weights, log_weights + at_zero, slopes, means, whiteners)

    def log_joint(self, encoding: Encoding, groups: Tensor | None = None) -> Tensor:
        """``log π_k + E_q log N(z; k)``; ``... x S``."""
        (loc, scale), (size, dim) = encoding, self.means.shape
        rows, step = loc.shape[:-1], rows_per_chunk(dim * min(size, dim), loc.device)
        if not is_eager() or math.prod(rows) <= step or not _fits(groups, rows):
            return self._log_joint(encoding, groups)
        if groups is not None:
            groups = groups.expand(rows)
        pieces = [
            repeat(None) if part is None else part.flatten(0, len(rows) - 1).split(step)
            for part in (loc, scale, groups)
        ]
        parts = [self._log_joint(Encoding(m, s), g) for m, s, g in zip(*pieces, strict=False)]
        return torch.cat(parts).view(*rows, size)

    def _log_joint(self, encoding: Encoding, groups: Tensor | None) -> Tensor:
        (size, dim), z, slopes = self.means.shape, encoding.loc.double(), self.slopes
        scale = None if encoding.scale is None else encoding.scale.double()
        intercepts = _of_groups(self.intercepts, groups)
        if scale is not None and encoding.is_diagonal:
            moments = [scale * scale, z]
        else:
            moments, slopes = [z], slopes[:, dim:]

        if scale is not None and not encoding.is_diagonal:
            root = torch.cat([z[..., None], scale], -1)
            is_full = self.whiteners.ndim == 3
            moments.append((root @ root.mT).flatten(-2) if is_full else root.square().sum(-1))
        elif self.whiteners.ndim == 2:
            moments.append(z * z)
        elif dim <= size:
            moments.append((z.unsqueeze(-1) * z.unsqueeze(-2)).flatten(-2))
        else:  # the D² products of a row would outnumber its images under all the matrices
            slopes, halves = slopes[:, : -dim * dim], slopes[:, -dim * dim :].reshape(-1, dim)
            images = linear(z, halves).unflatten(-1, (size, dim))
            intercepts = intercepts + (images @ z[..., None])[..., 0]
        if intercepts.ndim == 1:
            return linear(torch.cat(moments, -1), slopes, intercepts)
        return linear(torch.cat(moments, -1), slopes) + intercepts

    def log_prob(self, points: Encoding, groups: Tensor | None) -> Tensor:
        return -self.kl(points, groups)

    def kl(self, encoding: Encoding, groups: Tensor | None) -> Tensor:
        """``−H(q) − log Σ_k π_k exp E_q log N(z; k)``, by Jensen at least ``KL(q ‖ p)``.

        Points have no entropy term.
        """
        loc, scale = encoding
        if (
            is_eager()
            and type(loc) is Tensor
            and loc.ndim == 2
            and worth_a_branch(loc, loc.shape[0] * self.slopes.numel())
            and loc.requires_grad
            and self.slopes.is_cpu
            and loc.dtype == result_dtype(loc)
            and (scale is None or (scale.shape, scale.dtype) == (loc.shape, loc.dtype))
            and _fits(groups, loc.shape[:1])
        ):
            return _FusedKL.apply(loc, scale, groups, self)
        return self.plain_kl(encoding, groups)

    def plain_kl(self, encoding: Encoding, groups: Tensor | None) -> Tensor:
        dim, (loc, scale) = self.means.shape[1], encoding
        dtype = result_dtype(loc)
        bound = self.log_joint(encoding, groups).logsumexp(-1).to(dtype)
        if scale is None:
            return -bound
        scales = scale if encoding.is_diagonal else scale.diagonal(0, -2, -1)
        return -dim * (_HALF_LOG_2PI + 0.5) - (bound + scales.to(dtype).log().sum(-1))

    def sample(
        self, shape: torch.Size, groups: Tensor | None, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """``shape x D`` draws, and the slot of each."""
        dim = self.means.shape[1]
        running = _of_groups(self.log_weights, groups).exp().cumsum(-1)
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


class _FusedKL(torch.autograd.Function):
    """One pass gives the values and their gradients. Higher derivatives take the plain form."""

    @staticmethod
    def forward(
        ctx: Any, loc: Tensor, scale: Tensor | None, groups: Tensor | None, slots: Slots
    ) -> Tensor:
        ctx.groups, ctx.slots = None if groups is None else groups.expand(len(loc)), slots
        values, gradients = fused_module("divergence", loc.device).divergence(
            loc, scale, ctx.groups, slots.intercepts, slots.slopes
        )
        ctx.save_for_backward(loc, scale, gradients)
        return values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        loc, scale, gradients = ctx.saved_tensors
        if torch.is_grad_enabled():
            inputs = [part for part in (loc, scale) if part is not None]
            _, pull_back, *_ = torch.func.vjp(
                lambda *parts: ctx.slots.plain_kl(Encoding(*parts), ctx.groups), *inputs
            )
            results = pull_back(upstream)
        else:
            results = (gradients * upstream[:, None]).unbind()
        return *results, *[None] * (4 - len(results))


def _fits(groups: Tensor | None, rows: torch.Size) -> bool:
    """Whether ``groups`` broadcasts to ``rows``, and makes no more of them."""
    return groups is None or groups.shape == rows[max(0, len(rows) - groups.ndim) :]


def _of_groups(table: Tensor, groups: Tensor | None) -> Tensor:
    """Each group's row, or else the last. Unlike indexing, this refuses a negative label."""
    return table[-1] if groups is None else torch.embedding(table[:-1], groups)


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
        mean = _of_groups(self.slots.log_weights, self.groups).exp() @ self.slots.means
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
