"""The radial covariance and its gradient, fused for the CPU. ``radial`` gives the definition.

The columns are taken a tile at a time, stored by coordinate, so that every inner loop is a
vectorised pass over data in the L1 cache.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from torchbnp.ops.threads import run_parallel

Array = np.ndarray

_TILE = 256
_LARGEST_EXPONENT = 100.0  # e⁻¹⁰⁰ becomes zero, which keeps slow denormals out of the factor
_TAYLOR = tuple(1 / math.factorial(power) for power in range(12, -1, -1))
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10

_inner = njit(cache=True, error_model="numpy", fastmath={"contract"})
_reduction = njit(cache=True, error_model="numpy", fastmath={"contract", "reassoc", "nsz"})


def fill(
    out: Tensor, u1: Tensor, z1: Tensor, u2: Tensor, z2: Tensor, nu: float, lower: bool, add: bool
) -> None:
    """Write or add the covariance to a contiguous ``out``, or only to its lower triangle."""
    run_parallel(_fill, out.numpy(), *_arrays(u1, z1, u2, z2), nu, lower, add)


def gradient(weights: Tensor, u: Tensor, z: Tensor, nu: float) -> tuple[Tensor, Tensor]:
    """The gradient of ``Σ Wᵢⱼ kᵢⱼ`` in ``u`` and ``z``, from the lower triangle of ``W``."""
    parts = torch.get_num_threads()
    grad_u, grad_z = np.zeros((parts, *u.shape)), np.zeros((parts, *z.shape))
    run_parallel(_gradient, *_arrays(weights, u, z), nu, grad_u, grad_z)
    return torch.from_numpy(grad_u.sum(0)), torch.from_numpy(grad_z.sum(0))


def product(vector: Tensor, u: Tensor, z: Tensor, nu: float) -> Tensor:
    """``K v``, without storing ``K``."""
    totals = np.zeros((torch.get_num_threads(), len(vector), 1))
    run_parallel(_product, *_arrays(vector[:, None], u, z), nu, totals)
    return torch.from_numpy(totals.sum(0)[:, 0])


def _arrays(*tensors: Tensor) -> list[Array]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


@njit(cache=True, parallel=True)
def _fill(
    threads: int, out: Array, u1: Array, z1: Array, u2: Array, z2: Array, nu: float, lower: bool,
    add: bool,
) -> None:  # fmt: skip
    if threads == 1:
        _fill_part(np.int64(0), threads, out, u1, z1, u2, z2, nu, lower, add)
    else:
        for part in prange(threads):
            _fill_part(np.int64(part), threads, out, u1, z1, u2, z2, nu, lower, add)


@njit(cache=True, parallel=True)
def _gradient(
    threads: int, weights: Array, u: Array, z: Array, nu: float, grad_u: Array, grad_z: Array
) -> None:
    if threads == 1:
        _gradient_part(np.int64(0), weights, u, z, nu, grad_u, grad_z)
    else:
        for part in prange(threads):
            _gradient_part(np.int64(part), weights, u, z, nu, grad_u, grad_z)


@njit(cache=True, parallel=True)
def _product(threads: int, vector: Array, u: Array, z: Array, nu: float, totals: Array) -> None:
    if threads == 1:
        _product_part(np.int64(0), vector, u, z, nu, totals)
    else:
        for part in prange(threads):
            _product_part(np.int64(part), vector, u, z, nu, totals)


@_inner
def _fill_part(
    part: Any, parts: int, out: Array, u1: Array, z1: Array, u2: Array, z2: Array, nu: float,
    lower: bool, add: bool,
) -> None:  # fmt: skip
    amplitudes, squares, profile, slope = _scratch()
    for start in range(0, len(z2), _TILE):
        stop = min(start + _TILE, len(z2))
        tile_u, tile_z = _by_coordinate(u2, start, stop), _by_coordinate(z2, start, stop)
        for i in range(part + (start if lower else 0), len(z1), parts):
            width = (min(stop, i + 1) if lower else stop) - start
            _compare(u1[i], z1[i], tile_u, tile_z, width, amplitudes, squares)
            _profile(squares, width, nu, profile, slope)
            row = out[i, start:]
            for j in range(width):
                row[j] = amplitudes[j] * profile[j] + (row[j] if add else 0.0)


@_inner
def _gradient_part(
    part: Any, weights: Array, u: Array, z: Array, nu: float, grad_u: Array, grad_z: Array
) -> None:
    amplitudes, squares, profile, slope = _scratch()
    for start in range(0, len(z), _TILE):
        stop = min(start + _TILE, len(z))
        tile_u, tile_z = _by_coordinate(u, start, stop), _by_coordinate(z, start, stop)
        tile_grad_u, tile_grad_z = np.zeros(tile_u.shape), np.zeros(tile_z.shape)
        for i in range(part + start, len(z), len(grad_z)):
            width = min(stop, i + 1) - start
            _compare(u[i], z[i], tile_u, tile_z, width, amplitudes, squares)
            _profile(squares, width, nu, profile, slope)
            row = weights[i, start:]
            for j in range(width):  # an entry below the diagonal stands for its mirror image too
                profile[j] *= 2 * row[j]
                slope[j] *= 2 * row[j] * amplitudes[j]
            if i < stop:
                profile[width - 1] /= 2
            _pull(u[i], tile_u, profile, width, grad_u[part, i], tile_grad_u, False)
            _pull(z[i], tile_z, slope, width, grad_z[part, i], tile_grad_z, True)
        _add_by_row(grad_u[part], tile_grad_u, start, stop)
        _add_by_row(grad_z[part], tile_grad_z, start, stop)


@_inner
def _product_part(part: Any, vector: Array, u: Array, z: Array, nu: float, totals: Array) -> None:
    amplitudes, squares, profile, slope = _scratch()
    for start in range(0, len(z), _TILE):
        stop = min(start + _TILE, len(z))
        tile_u, tile_z = _by_coordinate(u, start, stop), _by_coordinate(z, start, stop)
        tile_vector, tile_total = _by_coordinate(vector, start, stop), np.zeros((1, _TILE))
        for i in range(part + start, len(z), len(totals)):
            width = min(stop, i + 1) - start
            _compare(u[i], z[i], tile_u, tile_z, width, amplitudes, squares)
            _profile(squares, width, nu, profile, slope)
            for j in range(width):
                profile[j] *= amplitudes[j]
            if i < stop:
                profile[width - 1] /= 2
            _pull(vector[i], tile_vector, profile, width, totals[part, i], tile_total, False)
        _add_by_row(totals[part], tile_total, start, stop)


@_inner
def _scratch() -> tuple[Array, Array, Array, Array]:
    return np.empty(_TILE), np.empty(_TILE), np.empty(_TILE), np.empty(_TILE)


@_inner
def _add_by_row(rows: Array, tile: Array, start: int, stop: int) -> None:
    for j in range(stop - start):
        for k in range(rows.shape[1]):
            rows[start + j, k] += tile[k, j]


@_inner
def _by_coordinate(rows: Array, start: int, stop: int) -> Array:
    tile = np.empty((rows.shape[1], _TILE))
    for j in range(stop - start):
        for k in range(rows.shape[1]):
            tile[k, j] = rows[start + j, k]
    return tile


@_inner
def _compare(
    u: Array, z: Array, tile_u: Array, tile_z: Array, width: int, amplitudes: Array, squares: Array
) -> None:
    """``⟨u, uⱼ⟩`` and ``|z − zⱼ|²`` between one row and a tile."""
    for j in range(width):
        amplitudes[j] = squares[j] = 0.0
    for k in range(len(u)):
        own = u[k]
        for j in range(width):
            amplitudes[j] += own * tile_u[k, j]
    for k in range(len(z)):
        own = z[k]
        for j in range(width):
            difference = own - tile_z[k, j]
            squares[j] += difference * difference


@_inner
def _profile(squares: Array, width: int, nu: float, profile: Array, slope: Array) -> None:
    """``ρ(r)`` and ``ρ'(r)/r``."""
    if nu == 0.5:
        for j in range(width):
            s = math.sqrt(squares[j])
            profile[j] = decay = _decay(s)
            slope[j] = -decay / s if s > 0 else 0.0
    elif nu == 1.5:
        for j in range(width):
            s = math.sqrt(3 * squares[j])
            decay = _decay(s)
            profile[j], slope[j] = (1 + s) * decay, -3 * decay
    elif nu == 2.5:
        for j in range(width):
            s = math.sqrt(5 * squares[j])
            decay = _decay(s)
            profile[j], slope[j] = (1 + s * (1 + s * (1 / 3))) * decay, -5 / 3 * (1 + s) * decay
    else:
        for j in range(width):
            profile[j] = decay = _decay(0.5 * squares[j])
            slope[j] = -decay


@njit(inline="always")
def _decay(t: float) -> float:
    """``exp(−t)`` for ``t ≥ 0``, to rounding. Unlike the C library's, it vectorises."""
    bounded = min(t, _LARGEST_EXPONENT)
    halvings = np.floor(bounded * (1 / math.log(2)) + 0.5)
    rest = (halvings * _LN2_HIGH - bounded) + halvings * _LN2_LOW
    series = 0.0
    for coefficient in _TAYLOR:
        series = series * rest + coefficient
    power_of_two = np.int64((1023 - np.int64(np.int32(halvings))) << 52).view(np.float64)
    return 0.0 if t > _LARGEST_EXPONENT else series * power_of_two


@_reduction
def _pull(
    row: Array, tile: Array, gains: Array, width: int, grad_row: Array, grad_tile: Array,
    is_position: bool,
) -> None:  # fmt: skip
    """Add the gradients of ``Σⱼ gⱼ |row − tileⱼ|²/2``, or else of ``Σⱼ gⱼ ⟨row, tileⱼ⟩``."""
    for k in range(len(row)):
        own, total = row[k], 0.0
        if is_position:
            for j in range(width):
                force = gains[j] * (own - tile[k, j])
                total += force
                grad_tile[k, j] -= force
        else:
            for j in range(width):
                total += gains[j] * tile[k, j]
                grad_tile[k, j] += gains[j] * own
        grad_row[k] += total
