"""The hot loops of Gaussian components: log-kernels and weighted moments.

Rows come in the user's units, and everything else is in the standard units
``z = (x - origin) / scale``, so that the data is never copied whole. The plain forms work in
float64 on any device, with batch dimensions and gradients. The fused forms take large
two-dimensional data.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.ops.dispatch import fused_form, rows_per_chunk
from torchbnp.ops.whitening import DIAGONAL, PRODUCT, TRIANGULAR, centred


class Units(NamedTuple):
    """Each column's ``origin`` and ``scale``, in float64."""

    origin: Tensor
    scale: Tensor

    def standardize(self, x: Tensor) -> Tensor:
        return (x - self.origin) / self.scale


def log_kernels(
    x: Tensor, units: Units, means: Tensor, whiteners: Tensor, constants: Tensor
) -> Tensor:
    """``constant_k - |W_k (z_n - mean_k)|²`` for every row and component.

    Args:
        x: ``... x N x D``.
        units: What turns ``x`` into ``z``.
        means: ``... x K x D``.
        whiteners: ``... x K x D x D`` and lower triangular, or ``... x K x D`` for diagonals.
        constants: ``... x K``.

    Returns:
        ``... x N x K``, stored with the rows contiguous.
    """
    (count, dim), diagonal = means.shape[-2:], whiteners.ndim == means.ndim
    if fused := fused_form("whitening", x, whiteners.numel(), means, whiteners, constants):
        flat = (part.flatten(0, constants.ndim - 1) for part in (means, whiteners, constants))
        kernels = fused.reduce(DIAGONAL if diagonal else TRIANGULAR, centred(x, *units, *flat))
        return kernels.unflatten(0, constants.shape).mT
    if diagonal:
        z, precisions = units.standardize(x).mT, whiteners.square()
        constants = constants - (precisions * means.square()).sum(-1)
        linear = _product(2 * precisions * means, z)
        return (constants[..., None] + linear - _product(precisions, z.square())).mT
    affine = torch.cat([-whiteners @ means[..., None], whiteners], -1).flatten(-3, -2)
    parts = [
        (affine @ _augment(rows, units).mT).square().unflatten(-2, (count, dim)).sum(-2)
        for rows in x.split(rows_per_chunk(means.numel(), x.device), -2)
    ]
    return (constants[..., None] - torch.cat(parts, -1)).mT


def log1p_squares(x: Tensor, units: Units, means: Tensor, whiteners: Tensor) -> Tensor:
    """``Σ_d log(1 + w_kd² (z_nd − mean_kd)²)``, from ``N x D`` and ``K x D``; ``N x K``."""

    def plain(x: Tensor) -> Tensor:
        parts = units.standardize(x).split(rows_per_chunk(means.numel(), x.device))
        return torch.cat(
            [((z[:, None] - means) * whiteners).square().log1p().sum(-1) for z in parts]
        )

    if not (fused := fused_form("whitening", x, 8 * means.numel(), means, whiteners)):
        return plain(x)
    ones = means.new_ones(len(means))
    sums = fused.reduce(PRODUCT, centred(x.double(), *units, means, whiteners, ones)).log_().T
    overflowed = ~sums.sum(1).isfinite()
    sums[overflowed] = plain(x[overflowed])
    return sums


def moments(x: Tensor, units: Units, weights: Tensor, diagonal: bool) -> Tensor:
    """Each component's ``Σ w``, ``Σ w z`` and ``Σ w z zᵀ`` (or its diagonal), side by side.

    Args:
        x: ``... x N x D``.
        units: What turns ``x`` into ``z``.
        weights: ``... x N x K``.
        diagonal: Whether to leave out the products of different columns.

    Returns:
        ``... x K x (1 + D + D²)``, or ``... x K x (1 + 2 D)``, in float64.
    """
    weights, size = weights.mT, x.shape[-1] + 1
    count = weights[..., 0].numel()
    if fused := fused_form("moments", x, count * size * (1 if diagonal else size), weights):
        total = fused.moments(x, *units, weights.flatten(0, -2), diagonal)
    elif diagonal:
        z = _augment(x, units)
        total = torch.cat([_product(weights.double(), part) for part in (z, z.square())], -1)
    else:
        step = rows_per_chunk(count * size, x.device)
        total = x.new_zeros((), dtype=torch.float64)
        for rows, part in zip(x.split(step, -2), weights.split(step, -1), strict=True):
            z = _augment(rows, units)
            weighted = part[..., None, :] * z.mT.contiguous()[..., None, :, :]
            total = total + weighted.flatten(-3, -2) @ z
    total = total.reshape(*weights.shape[:-1], -1, size)
    return torch.cat([total[..., 0, :], total[..., 1:, 1:].flatten(-2)], -1)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right``, which would copy ``right`` along each dimension that it broadcasts in."""
    return left @ right if right.ndim == 2 else torch.einsum("...ij,...jk", left, right)


def _augment(x: Tensor, units: Units) -> Tensor:
    """``[1, z]``."""
    return torch.nn.functional.pad(units.standardize(x), (1, 0), value=1.0)
