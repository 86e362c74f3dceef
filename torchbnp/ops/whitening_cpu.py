"""The fused CPU form of the reduction that ``whitening.py`` describes."""

from typing import Any

import numpy as np
from numba import njit, prange
from torch import Tensor
from torch.nn.functional import pad

from torchbnp.ops.simd import WIDE, aligned_zeros, load, splat, store
from torchbnp.ops.threads import run_parallel
from torchbnp.ops.whitening import DIAGONAL, TRIANGULAR, Centred

Array = np.ndarray[Any, Any]


def reduce(form: int, problem: Centred) -> Tensor:
    """``K x N``, in the dtype of the rows."""
    x, _, whiteners, offsets, constants = problem
    if form == TRIANGULAR and (spare := -x.shape[1] % 4):
        whiteners, offsets = pad(whiteners, (0, 0, 0, spare)), pad(offsets, (0, spare))
        problem = problem._replace(whiteners=whiteners, offsets=offsets)
    out = x.new_empty(len(constants), len(x))
    run_parallel(_reduce, form, tuple(tensor.numpy() for tensor in problem), out.numpy())
    return out


@njit(cache=True, parallel=True)
def _reduce(threads: int, form: int, arrays: Any, out: Array) -> None:
    x, centres, whiteners, offsets, constants = arrays
    if threads == 1:
        _reduce_part(np.int64(0), threads, form, x, centres, whiteners, offsets, constants, out)
    else:
        for part in prange(threads):
            _reduce_part(
                np.int64(part), threads, form, x, centres, whiteners, offsets, constants, out
            )


@njit(cache=True)
def _reduce_part(
    part: Any, parts: int, form: int, x: Array, centres: Array, whiteners: Array, offsets: Array,
    constants: Array, out: Array,
) -> None:  # fmt: skip
    """Each lane is a row. Four whitened coordinates at a time stay in registers."""
    rows, dim = x.shape
    lanes = WIDE // x.itemsize
    tiles = -(-rows // lanes)
    tile, tail = aligned_zeros(dim * lanes, x.dtype), aligned_zeros(lanes, x.dtype)
    for t in range(tiles * part // parts, tiles * (part + 1) // parts):
        block = x[t * lanes : min(rows, (t + 1) * lanes)]
        for j in range(dim):
            for n in range(len(block)):
                tile[np.uint64(j * lanes + n)] = block[n, j]
        for k in range(len(centres)):
            total = splat(constants[k], WIDE)
            if form == TRIANGULAR:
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
            else:
                for j in range(dim):
                    centred = load(tile, j * lanes, WIDE) - centres[k, j]
                    y = centred * whiteners[k, 0, j] + offsets[k, j]
                    total = total - y * y if form == DIAGONAL else total + total * (y * y)
            if len(block) == lanes:
                store(out, k * rows + t * lanes, total)
            else:
                store(tail, 0, total)
                for n in range(len(block)):
                    out[k, t * lanes + n] = tail[n]
