"""Euclidean distances that stay accurate far from the origin."""

from typing import Any

import torch
from torch import Tensor


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """``|aᵢ − bⱼ|²`` for ``... x M x D`` and ``... x N x D``, as ``... x M x N``.

    Sums squared differences. The usual ``|a|² + |b|² − 2ab`` cancels for close points that lie
    far from the origin, and the kernel matrix then has negative eigenvalues.
    """
    return _SquaredDistances.apply(a, b)


def root(squares: Tensor) -> Tensor:
    """The square root, with a gradient of zero rather than infinity where points coincide."""
    return squares.clamp_min(1e-60).sqrt()


class _SquaredDistances(torch.autograd.Function):
    """Holds no ``M x N x D`` array, in either direction."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        total = a[..., :0] @ b[..., :0].mT  # zeros of the broadcast shape
        for left, right in zip(a.unbind(-1), b.mT.contiguous().unbind(-2), strict=True):
            difference = left.unsqueeze(-1) - right.unsqueeze(-2)
            total.addcmul_(difference, difference)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        a, b = ctx.saved_tensors
        return (
            _pull(grad, a, b) if ctx.needs_input_grad[0] else None,
            _pull(grad.mT, b, a) if ctx.needs_input_grad[1] else None,
        )


def _pull(grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """``2 Σⱼ gᵢⱼ (aᵢ − bⱼ)``."""
    return (2 * (grad.sum(-1, keepdim=True) * a - grad @ b)).sum_to_size(a.shape)
