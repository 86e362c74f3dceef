"""The fused CUDA form of ``gaussian.moments``. Zero weights cost no arithmetic.

One kernel lists the rows to which each component gives weight, a segment of the rows at a time.
The other gathers those rows and multiplies them in float64.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchbnp.ops.launch import Pointer, Size, Tile, launch, segment_length

_SCANNED = 1024


def moments(x: Tensor, origin: Tensor, scale: Tensor, weights: Tensor, diagonal: bool) -> Tensor:
    """From ``K x N`` weights and ``u = [1, z]``: ``Σ w u uᵀ``, or ``Σ w u`` above ``Σ w u²``."""
    (rows, dim), count, weights = x.shape, len(weights), weights.contiguous()
    side = 16 if dim <= 16 else 32
    blocks = triton.cdiv(dim, side)
    length = segment_length(rows, count * blocks, _SCANNED)
    segments = triton.cdiv(rows, length)
    members = weights.new_empty(count, rows, dtype=torch.int32)
    sizes = members.new_empty(count, segments)
    launch(_list_members, (count, segments), weights, members, sizes, rows, length, ROWS=_SCANNED)

    out = origin.new_zeros(count, segments, 2 if diagonal else dim + 1, dim + 1)
    launch(
        _sum_members, (count * blocks, segments, 1 if diagonal else blocks), out, x.contiguous(),
        origin.contiguous(), 1 / scale, weights, members, sizes, rows, length, DIM=dim,
        IS_DIAGONAL=diagonal, ROWS=32, SIDE=side, num_warps=2,
    )  # fmt: skip
    total = out.sum(1)
    return total if diagonal else total.triu() + total.triu(1).mT


@triton.jit(do_not_specialize=["rows", "length"])
def _list_members(
    weights: Pointer, members: Pointer, sizes: Pointer, rows: Size, length: Size, ROWS: tl.constexpr
) -> None:
    k, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * length
    size = 0
    for start in range(first, tl.minimum(first + length, rows), ROWS):
        n = start + tl.arange(0, ROWS)
        is_member = tl.load(weights + k * rows + n, n < rows, 0.0) != 0
        places = tl.cumsum(is_member.to(tl.int32))
        tl.store(members + k * rows + first + size + places - 1, n, is_member)
        size += tl.max(places)
    tl.store(sizes + k * tl.num_programs(1) + tl.program_id(1), size)


@triton.jit(do_not_specialize=["rows", "length"])
def _sum_members(
    out: Pointer, x: Pointer, origin: Pointer, gain: Pointer, weights: Pointer, members: Pointer,
    sizes: Pointer, rows: Size, length: Size, DIM: tl.constexpr, IS_DIAGONAL: tl.constexpr,
    ROWS: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    """One upper block of one component's sums, over one segment."""
    BLOCKS: tl.constexpr = (DIM + SIDE - 1) // SIDE
    k, down = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(2)
    across = tl.program_id(0) % BLOCKS
    if down > across:
        return
    i, j = down * SIDE + tl.arange(0, SIDE), across * SIDE + tl.arange(0, SIDE)
    part = k * tl.num_programs(1) + tl.program_id(1)
    size, members = tl.load(sizes + part), members + k * rows + tl.program_id(1) * length

    mass, first = tl.zeros((ROWS,), tl.float64), tl.zeros((ROWS, SIDE), tl.float64)
    second = tl.zeros((ROWS if IS_DIAGONAL else SIDE, SIDE), tl.float64)
    for start in range(0, size, ROWS):
        m = start + tl.arange(0, ROWS)
        n = tl.load(members + tl.minimum(m, size - 1)).to(tl.int64)
        weight = tl.load(weights + k * rows + n, m < size, 0.0).to(tl.float64)
        z = _standardized(x, origin, gain, n, j, DIM)
        weighted = weight[:, None] * z
        mass, first = mass + weight, first + weighted
        if IS_DIAGONAL:
            second += weighted * z
        else:
            left = z if BLOCKS == 1 else _standardized(x, origin, gain, n, i, DIM)
            second = tl.dot(left.T, weighted, second, out_dtype=tl.float64)

    out += part * (2 if IS_DIAGONAL else DIM + 1) * (DIM + 1)
    if down == 0:
        tl.store(out, tl.sum(mass), across == 0)
        tl.store(out + 1 + j, tl.sum(first, 0), j < DIM)
    if IS_DIAGONAL:
        tl.store(out + DIM + 2 + j, tl.sum(second, 0), j < DIM)
    else:
        inside = (i[:, None] < DIM) & (j[None, :] < DIM)
        tl.store(out + (1 + i[:, None]) * (DIM + 1) + 1 + j[None, :], second, inside)


@triton.jit
def _standardized(
    x: Pointer, origin: Pointer, gain: Pointer, n: Tile, j: Tile, DIM: tl.constexpr
) -> Tile:
    j = j[None, :]
    values = tl.load(x + n[:, None] * DIM + j, j < DIM, 0.0).to(tl.float64)
    return (values - tl.load(origin + j, j < DIM, 0.0)) * tl.load(gain + j, j < DIM, 0.0)
