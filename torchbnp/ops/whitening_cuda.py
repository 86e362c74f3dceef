"""The fused CUDA form of the reduction that ``whitening.py`` describes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchbnp.ops.launch import Pointer, Size, Tile, launch, segment_length
from torchbnp.ops.whitening import PRODUCT, TRIANGULAR, Centred

_MOST_NARROW = 6  # columns; the matrix units take no fewer than 16


def reduce(form: int, problem: Centred) -> Tensor:
    """``K x N``, in the dtype of the rows."""
    (rows, dim), count = problem.x.shape, len(problem.constants)
    out = problem.x.new_empty(count, rows)
    if form == TRIANGULAR and dim > _MOST_NARROW:
        tiles, is_single = triton.cdiv(rows, 128), out.dtype == torch.float32
        share = segment_length(count, tiles, 1)
        launch(
            _by_products, (tiles, triton.cdiv(count, share)), out, *problem, rows, count, share,
            DIM=dim, ROWS=128, SIDE=16 if dim <= 16 else 32,
            # Three TF32 products carry 21 bits, and are still far faster than one in float32.
            PRECISION="tf32x3" if is_single else "ieee",
            num_stages=3 if is_single else 1,  # within the 99 kB that smaller cards can share
        )  # fmt: skip
    else:
        launch(
            _by_columns, (triton.cdiv(rows, 128), triton.cdiv(count, 16)), out, *problem, rows,
            count, dim, IS_TRIANGULAR=form == TRIANGULAR, IS_PRODUCT=form == PRODUCT, ROWS=128,
            COMPONENTS=16,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows", "count", "share"])
def _by_products(
    out: Pointer, x: Pointer, centres: Pointer, whiteners: Pointer, offsets: Pointer,
    constants: Pointer, rows: Size, count: Size, share: Size, DIM: tl.constexpr,
    ROWS: tl.constexpr, SIDE: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of rows against ``share`` components, through the whiteners' lower blocks."""
    n = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    side, first = tl.arange(0, SIDE), tl.program_id(1) * share
    starts = x + tl.minimum(n, rows - 1)[:, None] * DIM
    leading = _columns(starts, side, DIM)
    for component in range(first, tl.minimum(first + share, count)):
        k = tl.cast(component, tl.int64)
        centre, whitener = centres + k * DIM, whiteners + k * DIM * DIM
        squares = tl.zeros((ROWS, SIDE), leading.dtype)
        for top in range(0, DIM, SIDE):
            i = top + side
            y = _columns(offsets + k * DIM, i, DIM).broadcast_to(ROWS, SIDE)
            y = _whiten(y, leading, centre, whitener, i, side, DIM, PRECISION)
            if DIM > SIDE:
                for left in range(SIDE, top + 1, SIDE):
                    j = left + side
                    y = _whiten(y, _columns(starts, j, DIM), centre, whitener, i, j, DIM, PRECISION)
            squares += y * y
        tl.store(out + k * rows + n, tl.load(constants + k) - tl.sum(squares, 1), n < rows)


@triton.jit
def _whiten(
    y: Tile, values: Tile, centre: Pointer, whitener: Pointer, i: Tile, j: Tile, DIM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Tile:  # fmt: skip
    """Add what the rows' columns ``j`` give to the coordinates ``i`` of ``y``."""
    inside = (i[None, :] < DIM) & (j[:, None] < DIM)
    block = tl.load(whitener + i[None, :] * DIM + j[:, None], inside, 0.0)
    return tl.dot(values - _columns(centre, j, DIM), block, y, PRECISION, out_dtype=y.dtype)


@triton.jit
def _columns(starts: Pointer, j: Tile, DIM: tl.constexpr) -> Tile:
    return tl.load(starts + j[None, :], j[None, :] < DIM, 0.0)


@triton.jit(do_not_specialize=["rows", "count", "dim"])
def _by_columns(
    out: Pointer, x: Pointer, centres: Pointer, whiteners: Pointer, offsets: Pointer,
    constants: Pointer, rows: Size, count: Size, dim: Size, IS_TRIANGULAR: tl.constexpr,
    IS_PRODUCT: tl.constexpr, ROWS: tl.constexpr, COMPONENTS: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of components against a tile of rows, one coordinate at a time."""
    n = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    k = tl.program_id(1).to(tl.int64) * COMPONENTS + tl.arange(0, COMPONENTS)[:, None]
    row, component = x + tl.minimum(n, rows - 1) * dim, tl.minimum(k, count - 1)
    total, at = tl.load(constants + component).broadcast_to(COMPONENTS, ROWS), component * dim
    for i in range(dim):
        y = tl.load(offsets + at + i).broadcast_to(COMPONENTS, ROWS)
        whitener = whiteners + ((at + i) * dim if IS_TRIANGULAR else at)
        for j in range(0 if IS_TRIANGULAR else i, i + 1):
            y += (tl.load(row + j) - tl.load(centres + at + j)) * tl.load(whitener + j)
        total += total * y * y if IS_PRODUCT else -y * y
    tl.store(out + k * rows + n, total, (k < count) & (n < rows))
