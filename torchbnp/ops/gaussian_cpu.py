"""Fused CPU forms of the functions in ``gaussian.py``."""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from torchbnp.ops.simd import NARROW, WIDE, load, splat, store
from torchbnp.ops.threads import run_parallel

Array = np.ndarray[Any, Any]
_LANES = NARROW // 8
_BLOCK_BYTES = 2**18  # standardised rows that stay in the L2 cache while each component reads them
_GATHER_BYTES = 2**14  # one component's rows that stay in the L1 cache during its product


def log_kernels(
    x: Tensor, origin: Tensor, scale: Tensor, means: Tensor, whiteners: Tensor, constants: Tensor
) -> Tensor:
    """``K x N``, in the dtype of ``x``.

    Each row is centred on each mean before anything is multiplied, so float32 loses nothing
    to clusters that are tight and far apart.
    """
    padding = -x.shape[1] % 4
    centres = torch.addcmul(origin, means, scale).to(x.dtype)
    rounding = (centres - origin) / scale - means
    offsets = torch.nn.functional.pad((whiteners @ rounding[..., None])[..., 0], (0, padding))
    whiteners = torch.nn.functional.pad(whiteners / scale, (0, 0, 0, padding))
    out = x.new_empty(len(means), len(x))
    arrays = (
        t.to(x.dtype).contiguous().numpy() for t in (x, centres, whiteners, offsets, constants)
    )
    run_parallel(_log_kernels, *arrays, out.numpy())
    return out


def moments(x: Tensor, origin: Tensor, scale: Tensor, weights: Tensor) -> Tensor:
    """``K x (D + 1) x (D + 1)`` in float64, from ``K x N`` weights. Zero weights cost no flops."""
    size = x.shape[1] + 1
    padded = size + -size % _LANES
    arrays = (t.contiguous().numpy() for t in (x, origin, 1 / scale, weights.to(x.dtype)))
    lower = torch.from_numpy(run_parallel(_moments, *arrays, padded)).sum(0)[:, :size, :size]
    return lower.tril() + lower.tril(-1).mT


@njit(cache=True)
def _aligned_zeros(size: int, dtype: Any) -> Array:
    buffer = np.zeros(size + 16, dtype)
    skip = (64 - np.int64(buffer.ctypes.data) % 64) // buffer.itemsize
    return buffer[skip : skip + size]


@njit(cache=True, parallel=True)
def _log_kernels(
    threads: int, x: Array, centres: Array, whiteners: Array, offsets: Array, constants: Array,
    out: Array,
) -> None:  # fmt: skip
    if threads == 1:
        _log_kernels_part(np.int64(0), threads, x, centres, whiteners, offsets, constants, out)
    else:
        for part in prange(threads):
            _log_kernels_part(
                np.int64(part), threads, x, centres, whiteners, offsets, constants, out
            )


@njit(cache=True)
def _log_kernels_part(
    part: Any, parts: int, x: Array, centres: Array, whiteners: Array, offsets: Array,
    constants: Array, out: Array,
) -> None:  # fmt: skip
    """Each lane is a row. Four whitened coordinates at a time stay in registers."""
    rows, dim = x.shape
    lanes = WIDE // x.itemsize
    tiles = -(-rows // lanes)
    tile, tail = _aligned_zeros(dim * lanes, x.dtype), _aligned_zeros(lanes, x.dtype)
    for t in range(tiles * part // parts, tiles * (part + 1) // parts):
        block = x[t * lanes : min(rows, (t + 1) * lanes)]
        for j in range(dim):
            for n in range(len(block)):
                tile[np.uint64(j * lanes + n)] = block[n, j]
        for k in range(len(centres)):
            total = splat(constants[k], WIDE)
            for quad in range(offsets.shape[1] // 4):
                i = 4 * quad
                y0, y1 = splat(offsets[k, i], WIDE), splat(offsets[k, i + 1], WIDE)
                y2, y3 = splat(offsets[k, i + 2], WIDE), splat(offsets[k, i + 3], WIDE)
                for j in range(min(i + 4, dim)):
                    centred = load(tile, j * lanes, WIDE) - centres[k, j]
                    y0 = y0 + centred * whiteners[k, i, j]
                    y1 = y1 + centred * whiteners[k, i + 1, j]
                    y2 = y2 + centred * whiteners[k, i + 2, j]
                    y3 = y3 + centred * whiteners[k, i + 3, j]
                total = total - y0 * y0 - y1 * y1 - y2 * y2 - y3 * y3
            if len(block) == lanes:
                store(out, k * rows + t * lanes, total)
            else:
                store(tail, 0, total)
                for n in range(len(block)):
                    out[k, t * lanes + n] = tail[n]


@njit(cache=True, parallel=True)
def _moments(
    threads: int, x: Array, origin: Array, gain: Array, weights: Array, padded: int
) -> Array:
    out = _zero_moments(threads, len(weights), padded)
    if threads == 1:
        _moments_part(np.int64(0), x, origin, gain, weights, out)
    else:
        for part in prange(threads):
            _moments_part(np.int64(part), x, origin, gain, weights, out)
    return out


@njit(cache=True)
def _zero_moments(parts: int, components: int, padded: int) -> Array:
    """Allocates outside the parallel function, where ``np.zeros`` would itself be a ``prange``."""
    return np.zeros((parts, components, padded, padded))


@njit(cache=True)
def _moments_part(
    part: Any, x: Array, origin: Array, gain: Array, weights: Array, out: Array
) -> None:
    """For each block of rows and each component, gather the rows with weight and multiply."""
    rows, dim = x.shape
    parts, components, padded, _ = out.shape
    block_rows = max(1024, _BLOCK_BYTES // (8 * padded))
    gather_rows = max(32, _GATHER_BYTES // (16 * padded))
    block = _aligned_zeros(block_rows * padded, np.float64)
    plain = _aligned_zeros(gather_rows * padded, np.float64)
    weighted = _aligned_zeros(gather_rows * padded, np.float64)
    members = np.empty(block_rows, np.uint32)
    stop = rows * (part + 1) // parts
    for first in range(rows * part // parts, stop, block_rows):
        source = x[first : min(first + block_rows, stop)]
        for n in range(len(source)):
            block[np.uint64(n * padded)] = 1.0
            for j in range(dim):
                block[np.uint64(n * padded + 1 + j)] = (source[n, j] - origin[j]) * gain[j]
        for k in range(components):
            weight = weights[k, first : first + len(source)]
            count = 0
            for n in range(len(source)):
                members[np.uint64(count)] = n
                count += weight[n] != 0
            for start in range(0, count, gather_rows):
                chosen = members[start : min(start + gather_rows, count)]
                for j in range(0, padded, _LANES):
                    for m in range(len(chosen)):
                        values = load(block, chosen[m] * padded + j, NARROW)
                        store(plain, j * gather_rows + m * _LANES, values)
                        store(weighted, j * gather_rows + m * _LANES, values * weight[chosen[m]])
                _add_products(plain, weighted, len(chosen), gather_rows, out[part, k])


@njit(cache=True)
def _add_products(plain: Array, weighted: Array, count: int, stride: int, out: Array) -> None:
    """Add ``weighted.T @ plain`` to the lower 8 x 8 blocks of ``out``.

    Both inputs are panels of eight columns, each panel ``stride`` rows long.
    """
    size = len(out)
    for i in range(0, size, _LANES):
        for j in range(0, i + 1, _LANES):
            s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = splat(0.0, NARROW)
            left = weighted[i * stride :]
            for m in range(count):
                at = m * _LANES
                right = load(plain, j * stride + at, NARROW)
                s0, s1 = s0 + right * left[at], s1 + right * left[at + 1]
                s2, s3 = s2 + right * left[at + 2], s3 + right * left[at + 3]
                s4, s5 = s4 + right * left[at + 4], s5 + right * left[at + 5]
                s6, s7 = s6 + right * left[at + 6], s7 + right * left[at + 7]
            for row, total in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
                at = (i + row) * size + j
                store(out, at, load(out, at, NARROW) + total)
