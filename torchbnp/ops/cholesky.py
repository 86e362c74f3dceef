"""Cholesky factorisation and inversion that overwrite their argument."""

from types import ModuleType

import torch
from torch import Tensor

LEAST_FUSED_ROWS = 100  # below this, a whole GP fit takes less time than loading Numba does
_LEAST_WHITENED = 16  # fewer rows would leave most of a panel empty
_MOST_FUSED_THREADS = 4  # the fused form has a serial part that grows with the threads


def cholesky_(matrix: Tensor) -> bool:
    """Overwrite a contiguous ``N x N`` matrix with its lower factor, reading the lower triangle.

    Returns whether the matrix was positive definite. If not, its contents are lost.
    """
    if (fused := _fused(matrix)) is None:
        return plain_cholesky_(matrix)
    fused.factorize(matrix)
    return bool(matrix.diagonal().log().sum().isfinite())


def cholesky_inverse_(factor: Tensor) -> Tensor:
    """Overwrite a contiguous lower factor ``L`` with the whole of ``(L Lᵀ)⁻¹``."""
    if (fused := _fused(factor)) is None:
        return plain_cholesky_inverse_(factor)
    fused.invert(factor)
    return factor


def whiten_rows_(factor: Tensor, rows: Tensor) -> Tensor:
    """``L⁻¹v`` for each of ``M x N`` rows, which are overwritten unless they carry a gradient."""
    suits = len(rows) >= _LEAST_WHITENED and rows.is_contiguous() and not rows.requires_grad
    if not suits or (fused := _fused(factor)) is None:
        return torch.linalg.solve_triangular(factor, rows.mT, upper=False).mT
    fused.whiten(factor, rows)
    return rows


def plain_cholesky_(matrix: Tensor) -> bool:
    """:func:`cholesky_` by torch, on any device."""
    # LAPACK works in place on column-major storage, where our lower triangle is the upper one.
    info = matrix.new_empty((), dtype=torch.int32)
    torch.linalg.cholesky_ex(matrix.mT, upper=True, out=(matrix.mT, info))
    return bool((info == 0) & matrix.diagonal().sum().isfinite())


def plain_cholesky_inverse_(factor: Tensor) -> Tensor:
    """:func:`cholesky_inverse_` by torch, on any device. Call the inverse ``S``.

    Works from the last block to the first by Takahashi's recurrence: with ``B = L₂₁ L₁₁⁻¹``,
    ``S₂₁ = −S₂₂ B`` and ``S₁₁ = L₁₁⁻ᵀ L₁₁⁻¹ − Bᵀ S₂₁``. That takes LAPACK's ``2N³/3`` flops, but
    nearly all of them in large matrix products, and no second ``N x N`` array.
    """
    size = len(factor)
    step = 1024 if factor.is_cuda else 48 if size < 1500 else 192
    for start in reversed(range(0, size, step)):
        head, tail = slice(start, start + step), slice(start + step, size)
        pivot, below = factor[head, head], factor[tail, head]
        scaled = torch.linalg.solve_triangular(pivot, below, upper=False, left=False)
        below.addmm_(factor[tail, tail], scaled, beta=0, alpha=-1)
        factor[head, tail] = below.mT
        corner = torch.cholesky_inverse(pivot).addmm_(scaled.mT, below, alpha=-1)
        # Any asymmetry that rounding leaves here would grow exponentially from block to block.
        factor[head, head] = (corner + corner.mT) / 2
    return factor


def _fused(matrix: Tensor) -> ModuleType | None:
    suits = matrix.is_cpu and matrix.dtype == torch.float64 and matrix.is_contiguous()
    if not suits or len(matrix) < LEAST_FUSED_ROWS or torch.get_num_threads() > _MOST_FUSED_THREADS:
        return None
    from torchbnp.ops import cholesky_cpu  # Numba is slow to import

    return cholesky_cpu if cholesky_cpu.HAS_WIDE_VECTORS else None
