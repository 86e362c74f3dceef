"""The radial covariance ``k(x, x') = ⟨u, u'⟩ ρ(|z − z'|)``, and its gradient.

``u`` is a row's amplitude and ``z`` its position, in lengthscales. ``ρ`` is the Matérn profile
of smoothness ``ν`` (Rasmussen and Williams 2006, section 4.2). With ``s = √(2ν) r``:

=====  ========================
ν      ρ(r)
=====  ========================
1/2    ``exp(−s)``
3/2    ``(1 + s) exp(−s)``
5/2    ``(1 + s + s²/3) exp(−s)``
∞      ``exp(−r²/2)``, the RBF
=====  ========================
"""

import math
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.ops.cholesky import LEAST_FUSED_ROWS
from torchbnp.ops.dispatch import can_fuse, fused_module
from torchbnp.ops.distance import root, squared_distances

SMOOTHNESSES = (0.5, 1.5, 2.5, math.inf)

_MOST_FUSED_AMPLITUDES = 16  # beyond this, a matrix product is faster


class Radial(NamedTuple):
    """Rows as a radial covariance sees them: ``... x N x R`` and ``... x N x D``; D may be 0."""

    amplitude: Tensor
    position: Tensor
    smoothness: float = math.inf


def radial_covariance(a: Radial, b: Radial) -> Tensor:
    """``k`` between all rows of ``a`` and all of ``b``, as ``... x M x N``. Differentiable."""
    tensors = (a.amplitude, a.position, b.amplitude, b.position)
    tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if tracked or a.position.ndim > 2 or not is_fused(b):
        return plain_radial_covariance(a, b)
    out = a.position.new_empty(len(a.position), len(b.position))
    _fused(b).fill(out, *tensors, a.smoothness, lower=False, add=False)
    return out


def plain_radial_covariance(a: Radial, b: Radial) -> Tensor:
    """The definition, in torch, for any device and batch shape."""
    amplitudes = a.amplitude @ b.amplitude.mT
    if a.position.shape[-1] == 0:
        return amplitudes
    squares = squared_distances(a.position, b.position)
    if a.smoothness == math.inf:
        return amplitudes * torch.exp(-0.5 * squares)
    s = math.sqrt(2 * a.smoothness) * root(squares)
    if a.smoothness == 0.5:
        return amplitudes * torch.exp(-s)
    polynomial = 1 + s if a.smoothness == 1.5 else 1 + s * (1 + s / 3)
    return amplitudes * polynomial * torch.exp(-s)


def is_fused(rows: Radial) -> bool:
    """Whether the fused functions below take these rows."""
    *batch, count, rank = rows.amplitude.shape
    suits = not batch and count >= LEAST_FUSED_ROWS and rank <= _MOST_FUSED_AMPLITUDES
    return suits and can_fuse(rows.amplitude.device)


def write_lower(out: Tensor, rows: Radial, add: bool) -> None:
    """Write or add ``k`` among ``rows`` to the lower triangle of ``out``."""
    _fused(rows).fill(out, *rows[:2], *rows[:2], rows.smoothness, lower=True, add=add)


def weighted_gradient(weights: Tensor, rows: Radial) -> tuple[Tensor, Tensor]:
    """The gradient of ``Σ Wᵢⱼ kᵢⱼ`` in the amplitudes and positions, for a symmetric ``W``."""
    return _fused(rows).gradient(weights, *rows)


def product(rows: Radial, vector: Tensor) -> Tensor:
    """``K v``, for ``k`` among ``rows``."""
    return _fused(rows).product(vector, *rows)


def _fused(rows: Radial) -> ModuleType:
    return fused_module("radial", rows.amplitude.device)
