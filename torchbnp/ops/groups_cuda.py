"""The fused CUDA forms of the loops over rows in ``groups.py``."""

import triton
import triton.language as tl
from torch import Tensor

from torchbnp.ops.launch import Pointer, Size, launch

_ROWS = 512
_SPREAD_CELLS = 2**14  # for each component; additions to one cell wait for each other


def add_by_group(logits: Tensor, table: Tensor, groups: Tensor) -> None:
    """For contiguous ``K x N`` logits."""
    count, rows = logits.shape
    arguments = table.contiguous(), groups.contiguous(), rows, table.shape[1]
    launch(_add, (triton.cdiv(rows, _ROWS), count), logits, *arguments, ROWS=_ROWS)


def sum_by_group(total: Tensor, weights: Tensor, groups: Tensor) -> None:
    """For contiguous ``K x N`` weights. Few groups get many cells each, which are then summed."""
    (count, rows), size = weights.shape, total.shape[1]
    copies = max(1, _SPREAD_CELLS // size)
    cells = total.new_zeros(count, size, copies)
    arguments = weights, groups.contiguous(), rows, size, copies
    launch(_sum, (triton.cdiv(rows, _ROWS), count), cells, *arguments, ROWS=_ROWS)
    total += cells.sum(-1)


@triton.jit(do_not_specialize=["rows", "size"])
def _add(
    logits: Pointer, table: Pointer, groups: Pointer, rows: Size, size: Size, ROWS: tl.constexpr
) -> None:
    k, n = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    added = tl.load(table + k * size + tl.load(groups + n, n < rows, 0))
    tl.store(logits + k * rows + n, tl.load(logits + k * rows + n, n < rows) + added, n < rows)


@triton.jit(do_not_specialize=["rows", "size", "copies"])
def _sum(
    cells: Pointer, weights: Pointer, groups: Pointer, rows: Size, size: Size, copies: Size,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    k, n = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    weight = tl.load(weights + k * rows + n, n < rows, 0.0).to(tl.float64)
    place = (k * size + tl.load(groups + n, weight != 0, 0)) * copies + n % copies
    tl.atomic_add(cells + place, weight, weight != 0, sem="relaxed")
