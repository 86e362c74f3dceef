"""The fused CUDA form of the normalisation in ``softmax.py``."""

import triton
import triton.language as tl
from torch import Tensor

from torchbnp.ops.launch import Pointer, Size, Tile, launch


def normalize(logits: Tensor, log_weights: Tensor, weights: Tensor, cutoff: float) -> Tensor:
    """As ``softmax._normalize``, for contiguous ``B x K x N`` logits."""
    batch, count, rows = logits.shape
    summary = logits.new_empty(batch, 3, rows)
    others = (tensor.to(logits.dtype).contiguous() for tensor in (log_weights, weights))
    grid = (triton.cdiv(rows, 128), batch)
    launch(_normalize, grid, logits, *others, summary, count, rows, cutoff, ROWS=128, COMPONENTS=16)
    return summary.transpose(0, 1)


@triton.jit(do_not_specialize=["count", "rows"])
def _normalize(
    logits: Pointer, log_weights: Pointer, weights: Pointer, summary: Pointer, count: Size,
    rows: Size, CUTOFF: tl.constexpr, ROWS: tl.constexpr, COMPONENTS: tl.constexpr,
) -> None:  # fmt: skip
    """Three passes over a tile of rows, of which only the first misses the cache."""
    b = tl.program_id(1).to(tl.int64)
    n = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    some, last = tl.arange(0, COMPONENTS).to(tl.int64)[:, None], tl.minimum(n, rows - 1)
    logits, log_weights = logits + b * count * rows + last[None, :], log_weights + b * count

    weight = tl.load(weights + b * rows + last)
    largest = tl.full((ROWS,), -float("inf"), weight.dtype)
    for k in range(0, count, COMPONENTS):
        largest = tl.maximum(largest, tl.max(_read(logits, log_weights, k + some, count, rows), 0))

    total, moment = tl.zeros_like(weight), tl.zeros_like(weight)
    for k in range(0, count, COMPONENTS):
        t, odds = _odds(_read(logits, log_weights, k + some, count, rows), largest, CUTOFF)
        total, moment = total + tl.sum(odds, 0), moment + tl.sum(t * odds, 0)

    tl.debug_barrier()  # every read of the tile comes before any write
    for k in range(0, count, COMPONENTS):
        t, odds = _odds(_read(logits, log_weights, k + some, count, rows), largest, CUTOFF)
        inside = (k + some < count) & (n < rows)[None, :]
        tl.store(logits + (k + some) * rows, odds * (weight / total)[None, :], inside)
    summary += 3 * b * rows + n
    tl.store(summary, largest, n < rows)
    tl.store(summary + rows, total, n < rows)
    tl.store(summary + rows + rows, moment, n < rows)


@triton.jit
def _read(logits: Pointer, log_weights: Pointer, k: Tile, count: Size, rows: Size) -> Tile:
    return tl.load(logits + k * rows, k < count, -float("inf")) + tl.load(
        log_weights + k, k < count, 0.0
    )


@triton.jit
def _odds(logits: Tile, largest: Tile, CUTOFF: tl.constexpr) -> Tile:
    t = logits - largest[None, :]
    return tl.maximum(t, CUTOFF), tl.where(t <= CUTOFF, 0.0, tl.exp(t))
