"""The fused CPU form of ``gaussian.moments``. Zero weights cost no arithmetic."""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from torchbnp.ops.simd import NARROW, aligned_zeros, load, splat, store
from torchbnp.ops.threads import run_parallel

Array = np.ndarray[Any, Any]
_LANES = NARROW // 8
_BLOCK_BYTES = 2**18  # standardised rows that stay in the L2 cache while each component reads them
_GATHER_BYTES = 2**14  # one component's rows that stay in the L1 cache during its product


def moments(x: Tensor, origin: Tensor, scale: Tensor, weights: Tensor, diagonal: bool) -> Tensor:
    """From ``K x N`` weights and ``u = [1, z]``: ``Σ w u uᵀ``, or ``Σ w u`` above ``Σ w u²``."""
    size = x.shape[1] + 1
    padded = size + -size % _LANES
    arrays = [t.contiguous().numpy() for t in (x, origin, 1 / scale, weights.to(x.dtype))]
    out = np.zeros((torch.get_num_threads(), len(weights), 2 if diagonal else padded, padded))
    run_parallel(_moments, *arrays, out)
    total = torch.from_numpy(out).sum(0)[:, :size, :size]
    return total if diagonal else total.tril() + total.tril(-1).mT


@njit(cache=True, parallel=True)
def _moments(
    threads: int, x: Array, origin: Array, gain: Array, weights: Array, out: Array
) -> None:
    if threads == 1:
        _moments_part(np.int64(0), x, origin, gain, weights, out)
    else:
        for part in prange(threads):
            _moments_part(np.int64(part), x, origin, gain, weights, out)


@njit(cache=True)
def _moments_part(
    part: Any, x: Array, origin: Array, gain: Array, weights: Array, out: Array
) -> None:
    """For each block of rows and each component, gather the rows with weight and multiply."""
    rows, dim = x.shape
    parts, components, height, padded = out.shape
    block_rows = max(128 if height == 2 else 1024, _BLOCK_BYTES // (8 * padded))
    gather_rows = max(32, _GATHER_BYTES // (16 * padded))
    block = aligned_zeros(block_rows * padded, np.float64)
    plain = aligned_zeros(gather_rows * padded, np.float64)
    weighted = aligned_zeros(gather_rows * padded, np.float64)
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
            if height == 2:
                _add_squares(block, weight, members[:count], out[part, k])
                continue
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


@njit(cache=True)
def _add_squares(block: Array, weight: Array, chosen: Array, out: Array) -> None:
    """Add the chosen rows' weighted sum, and that of their squares, to the two rows of ``out``."""
    size = out.shape[1]
    for j in range(0, size, _LANES):
        first, second = load(out, j, NARROW), load(out, size + j, NARROW)
        for n in chosen:
            values = load(block, n * size + j, NARROW)
            weighted = values * weight[n]
            first, second = first + weighted, second + weighted * values
        store(out, j, first)
        store(out, size + j, second)
