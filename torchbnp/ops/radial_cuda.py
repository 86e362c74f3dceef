"""The radial covariance and its gradient, fused for CUDA. ``radial`` gives the definition.

Rows come as a table with one line for each amplitude, then one for each coordinate. A tile has
the rows ``j`` down and the rows ``i`` across, so that each thread sums over ``j`` by itself.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchbnp.ops.launch import Pointer, Size, Tile, launch, segment_length

_DOWN, _ACROSS = 16, 128
_SIZES = ["size", "length", "rank", "lines", "order"]


def fill(
    out: Tensor, u1: Tensor, z1: Tensor, u2: Tensor, z2: Tensor, nu: float, lower: bool, add: bool
) -> None:
    """Write or add the covariance to a contiguous ``out``, or only to its lower triangle."""
    a, b = _table(u1, z1), _table(u2, z2)
    grid = (triton.cdiv(len(u1), _DOWN) * triton.cdiv(len(u2), _ACROSS),)
    sizes = len(u1), len(u2), u1.shape[1], len(a), _order(nu), int(lower), int(add)
    launch(_fill, grid, out, a, b, *sizes, _DOWN, _ACROSS)


def gradient(weights: Tensor, u: Tensor, z: Tensor, nu: float) -> tuple[Tensor, Tensor]:
    """The gradient of ``Σ Wᵢⱼ kᵢⱼ`` in ``u`` and ``z``, for a symmetric ``W``."""
    total = 2 * _sum_over_rows(_gradient, weights, u, z, nu, u.shape[1] + z.shape[1]).T
    return total[:, : u.shape[1]], total[:, u.shape[1] :]


def product(vector: Tensor, u: Tensor, z: Tensor, nu: float) -> Tensor:
    """``K v``, without storing ``K``."""
    return _sum_over_rows(_product, vector, u, z, nu, 1)[0]


def _sum_over_rows(
    kernel: triton.JITFunction, weights: Tensor, u: Tensor, z: Tensor, nu: float, lines: int
) -> Tensor:
    table, tiles = _table(u, z), triton.cdiv(len(u), _ACROSS)
    length = segment_length(len(u), tiles, _DOWN)
    out = table.new_zeros(triton.cdiv(len(u), length), lines, len(u))
    sizes = len(u), length, u.shape[1], len(table), _order(nu)
    launch(kernel, (tiles, len(out)), out, weights.contiguous(), table, *sizes, _DOWN, _ACROSS)
    return out.sum(0)


def _table(u: Tensor, z: Tensor) -> Tensor:
    return torch.cat([u.detach().T, z.detach().T]).contiguous()


def _order(nu: float) -> int:
    """``2ν``, or 0 for the RBF."""
    return 0 if nu == math.inf else round(2 * nu)


@triton.jit(do_not_specialize=[*_SIZES[2:], "height", "width", "lower", "add"])
def _fill(
    out: Pointer, a: Pointer, b: Pointer, height: Size, width: Size, rank: Size, lines: Size,
    order: Size, lower: Size, add: Size, DOWN: tl.constexpr, ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(width, ACROSS)
    top, left = tl.program_id(0) // tiles * DOWN, tl.program_id(0) % tiles * ACROSS
    if lower != 0 and left >= top + DOWN:
        return
    j, i = top + tl.arange(0, DOWN)[:, None], left + tl.arange(0, ACROSS)[None, :]
    down, across = a + tl.minimum(j, height - 1), b + tl.minimum(i, width - 1)
    amplitude, profile, _ = _tile(down, height, across, width, rank, lines, order)
    out, inside = out + j.to(tl.int64) * width + i, (j < height) & (i < width)
    tl.store(out, amplitude * profile + tl.load(out, inside & (add != 0), 0.0), inside)


@triton.jit(do_not_specialize=_SIZES)
def _gradient(
    out: Pointer, weights: Pointer, table: Pointer, size: Size, length: Size, rank: Size,
    lines: Size, order: Size, DOWN: tl.constexpr, ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    """Each sum is this program's alone, so its atomic additions come in a fixed order."""
    i, first = tl.program_id(0) * ACROSS + tl.arange(0, ACROSS), tl.program_id(1) * length
    out += tl.program_id(1).to(tl.int64) * lines * size + i
    column = tl.minimum(i, size - 1)[None, :]
    for top in range(first, tl.minimum(first + length, size), DOWN):
        j = top + tl.arange(0, DOWN)[:, None]
        down, across = table + tl.minimum(j, size - 1), table + column
        amplitude, profile, slope = _tile(down, size, across, size, rank, lines, order)
        weight = tl.load(weights + j.to(tl.int64) * size + column, j < size, 0.0)
        profile, slope = weight * profile, weight * amplitude * slope
        for line in range(rank):
            terms = profile * tl.load(down + line * size)
            tl.atomic_add(out + line * size, tl.sum(terms, 0), i < size, "relaxed")
        for line in range(rank, lines):
            terms = slope * (tl.load(across + line * size) - tl.load(down + line * size))
            tl.atomic_add(out + line * size, tl.sum(terms, 0), i < size, "relaxed")


@triton.jit(do_not_specialize=_SIZES)
def _product(
    out: Pointer, vector: Pointer, table: Pointer, size: Size, length: Size, rank: Size,
    lines: Size, order: Size, DOWN: tl.constexpr, ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    i, first = tl.program_id(0) * ACROSS + tl.arange(0, ACROSS), tl.program_id(1) * length
    across, total = table + tl.minimum(i, size - 1)[None, :], tl.zeros((ACROSS,), tl.float64)
    for top in range(first, tl.minimum(first + length, size), DOWN):
        j = top + tl.arange(0, DOWN)[:, None]
        down = table + tl.minimum(j, size - 1)
        amplitude, profile, _ = _tile(down, size, across, size, rank, lines, order)
        total += tl.sum(amplitude * profile * tl.load(vector + j, j < size, 0.0), 0)
    tl.store(out + tl.program_id(1) * size + i, total, i < size)


@triton.jit
def _tile(
    down: Pointer, height: Size, across: Pointer, width: Size, rank: Size, lines: Size, order: Size
) -> Tile:
    """``⟨u, u'⟩``, ``ρ(r)`` and ``ρ'(r)/r``, from the first line of each side's table."""
    amplitude = tl.zeros((down.shape[0], across.shape[1]), tl.float64)
    squares = amplitude
    for line in range(rank):
        amplitude += tl.load(down + line * height) * tl.load(across + line * width)
    for line in range(rank, lines):
        difference = tl.load(down + line * height) - tl.load(across + line * width)
        squares += difference * difference
    if order == 0:
        profile = tl.exp(-squares / 2)
        slope = -profile
    else:
        s = tl.sqrt(order * squares)
        profile = tl.exp(-s)
        if order == 1:
            slope = -profile / tl.where(s > 0, s, float("inf"))
        elif order == 3:
            profile, slope = (1 + s) * profile, -3 * profile
        else:
            profile, slope = (1 + s + s * s * (1 / 3)) * profile, -5 / 3 * (1 + s) * profile
    return amplitude, profile, slope
