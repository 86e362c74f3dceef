"""Four kinds of covariance as four ways to batch one :class:`NormalWishart`.

============ ============ ========================== ==================
kind         batch shape  means to a precision (G)   size of each (d)
============ ============ ========================== ==================
full         ``K x 1``    1                          D
tied         ``1 x 1``    K                          D
diag         ``K x D``    1                          1
spherical    ``K x 1``    D                          1
============ ============ ========================== ==================

So the mathematics is written once, on *blocks* of that shape.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from torchbnp.distributions.normal_wishart import pack_tril, unpack_tril

_JITTER = 1e-12  # of each second moment, which outweighs the rounding error of its sum
_TINY = 1e-30

Kind = Literal["full", "tied", "diag", "spherical"]


@dataclass(frozen=True)
class Layout:
    """Converts between components with ``dim`` columns and blocks."""

    kind: Kind
    dim: int

    @property
    def is_diagonal(self) -> bool:
        return self.kind in ("diag", "spherical")

    @property
    def size(self) -> int:
        """``d``."""
        return 1 if self.is_diagonal else self.dim

    @property
    def width(self) -> int:
        """The number of statistics of a component. The last is the entropy of its gaps."""
        return 2 + self.dim + self.dim * self.size

    def unpack(self, statistics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views of each count (``1``), sum (``D``) and second moment (``D x D``, or ``D``)."""
        count, first, second, _ = statistics.split([1, self.dim, self.dim * self.size, 1], -1)
        return count, first, second if self.is_diagonal else second.unflatten(-1, (self.dim, -1))

    def add_rounding(self, statistics: Tensor, rounding: Tensor) -> Tensor:
        """Add each column's ``rounding`` variance to its second moment, in place."""
        count, _, second = self.unpack(statistics)
        self.diagonal(second).mul_(1 + _JITTER).add_(count * rounding)
        return statistics

    def unconstrain(self, statistics: Tensor) -> Tensor:
        """The log-count, the mean, and the covariance's Cholesky factor with a log-diagonal."""
        count = statistics[:, :1].clamp(min=_TINY)
        _, mean, second = self.unpack(statistics / count)
        self.diagonal(second).mul_(1 + _JITTER / 10).add_(_TINY)
        if self.is_diagonal:
            spread = (second - mean.square()).log() / 2
        else:
            spread = pack_tril(torch.linalg.cholesky(second - mean[:, :, None] * mean[:, None]))
        return torch.cat([count.log(), mean, spread], -1)

    def constrain(self, free: Tensor) -> Tensor:
        """The inverse of :meth:`unconstrain`, but for the entropy, which no posterior needs."""
        mean, spread = free[:, 1 : 1 + self.dim], free[:, 1 + self.dim :]
        if self.is_diagonal:
            second = (2 * spread).exp() + mean.square()
        else:
            factor = torch.cat([unpack_tril(spread, self.dim), mean[..., None]], -1)
            second = (factor @ factor.mT).flatten(1)
        one = torch.ones_like(free[:, :1])
        return free[:, :1].exp() * torch.cat([one, mean, second, 0 * one], -1)

    def diagonal(self, matrices: Tensor) -> Tensor:
        """A view of the ``D`` diagonal entries of each component's matrix."""
        return matrices if self.is_diagonal else matrices.diagonal(0, -2, -1)

    def blocks(self, statistics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each block's counts (``G``), sums (``G x d``) and second moment (``d x d``)."""
        count, first, second = self.unpack(statistics)
        counts = self.block_means(count.expand_as(first))[..., 0]
        if self.kind == "tied":
            second = second.sum(-3, keepdim=True)
        elif self.kind == "spherical":
            second = second.sum(-1, keepdim=True)
        second = second[..., None, None] if self.is_diagonal else second[..., None, :, :]
        return counts, self.block_means(first), second

    def block_means(self, means: Tensor) -> Tensor:
        """From ``... x K x D`` to each block's ``G x d``."""
        if self.kind == "full":
            return means[..., None, None, :]
        if self.kind == "tied":
            return means[..., None, None, :, :]
        return means[..., None, None] if self.kind == "diag" else means[..., None, :, None]

    def means(self, blocks: Tensor) -> Tensor:
        """The inverse of :meth:`block_means`."""
        return blocks.reshape(*blocks.shape[:-4], -1, self.dim)

    def counts(self, blocks: Tensor) -> Tensor:
        """From each block's ``G`` numbers to the one that a component's columns share."""
        return blocks[..., 0, 0, :] if self.kind == "tied" else blocks[..., 0, 0]

    def matrices(self, blocks: Tensor, means: Tensor) -> Tensor:
        """From each block's ``d x d`` to each component's ``D x D``, or its diagonal."""
        if self.is_diagonal:
            return blocks[..., 0, 0].expand_as(means)
        return blocks[..., 0, :, :].expand(*means.shape, -1)

    def log_dets(self, blocks: Tensor) -> Tensor:
        """From each block's log-determinant to that of each component's ``D x D`` matrix."""
        return blocks.sum(-1) * self.dim if self.kind == "spherical" else blocks.sum(-1)
