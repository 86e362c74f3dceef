"""The fused CPU forms of the loops in ``groups.py``. Threads share out the components."""

from typing import Any

import numpy as np
from numba import njit, prange
from torch import Tensor

from torchbnp.ops.threads import run_parallel

Array = np.ndarray[Any, Any]
_TILE = 1024


def add_by_group(logits: Tensor, table: Tensor, groups: Tensor) -> None:
    """For contiguous ``K x N`` logits."""
    run_parallel(_add, logits.numpy(), table.contiguous().numpy(), _indices(groups))


def sum_by_group(total: Tensor, weights: Tensor, groups: Tensor) -> None:
    """For contiguous ``K x N`` weights."""
    run_parallel(_sum, total.numpy(), weights.numpy(), _indices(groups))


def bin_counts(counts: Tensor, parents: Tensor, size: int, depth: int) -> Tensor:
    """The groups at each whole count up to ``depth``, and the sums of their fractions."""
    bins = counts.new_zeros(len(counts), size * (depth + 1), 2)
    _bin(bins.numpy(), counts.numpy(), _indices(parents * (depth + 1)), float(depth))
    return bins.permute(2, 0, 1)


def _indices(values: Tensor) -> Array:
    """Unsigned, which spares each access a test for a negative index."""
    return values.numpy().astype(np.uint32)


@njit(cache=True, parallel=True)
def _add(threads: int, logits: Array, table: Array, groups: Array) -> None:
    if threads == 1:
        for k in range(len(logits)):
            _add_row(logits[k], table[k], groups)
    else:
        for k in prange(len(logits)):
            _add_row(logits[k], table[k], groups)


@njit(cache=True)
def _add_row(logits: Array, table: Array, groups: Array) -> None:
    gathered = np.empty(_TILE, table.dtype)  # apart from the addition, which then vectorises
    for first in range(0, len(logits), _TILE):
        tile, some = logits[first : first + _TILE], groups[first : first + _TILE]
        for n in range(len(tile)):
            gathered[n] = table[some[n]]
        for n in range(len(tile)):
            tile[n] += gathered[n]


@njit(cache=True, parallel=True)
def _sum(threads: int, total: Array, weights: Array, groups: Array) -> None:
    if threads == 1:
        for k in range(len(total)):
            _sum_row(total[k], weights[k], groups)
    else:
        for k in prange(len(total)):
            _sum_row(total[k], weights[k], groups)


@njit(cache=True)
def _sum_row(total: Array, weights: Array, groups: Array) -> None:
    """Most weights are zero. The others are listed with no branch, and then added."""
    listed = np.empty(_TILE, np.uint32)
    for first in range(0, len(weights), _TILE):
        tile, some, count = (
            weights[first : first + _TILE],
            groups[first : first + _TILE],
            np.uint32(0),
        )
        for n in range(len(tile)):
            listed[count] = n
            count += np.uint32(tile[n] != 0)
        for n in listed[:count]:
            total[some[n]] += tile[n]


@njit(cache=True)
def _bin(bins: Array, counts: Array, offsets: Array, depth: float) -> None:
    for k in range(len(counts)):
        for g in range(len(offsets)):
            whole = np.uint32(min(counts[k, g], depth))
            bins[k, offsets[g] + whole, 0] += 1
            bins[k, offsets[g] + whole, 1] += counts[k, g] - whole
