"""Cholesky factorisation and inversion, for a few AVX-512 cores.

Both are triangular solves against a *panel*: a few columns, so narrow that each of its rows is
one SIMD vector. Every thread has a panel of its own, and the matrix is never copied or packed.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from torchbnp.ops.simd import NARROW, WIDE, load, store
from torchbnp.ops.threads import run_parallel

Array = np.ndarray

HAS_WIDE_VECTORS = WIDE > NARROW
_LANES = WIDE // 8
_ROWS = 6  # of a panel that are held in registers
_FORWARD, _CORNER, _SOLVE, _STORE = range(4)

_inner = njit(cache=True, error_model="numpy", fastmath={"contract", "reassoc"})


def factorize(matrix: Tensor) -> None:
    """As ``cholesky_``. A matrix that is not positive definite gets NaN on its diagonal."""
    run_parallel(_factorize, matrix.numpy(), _panels(matrix))


def invert(factor: Tensor) -> None:
    """As ``cholesky_inverse_``."""
    run_parallel(_invert, factor.numpy(), _panels(factor))


def whiten(factor: Tensor, rows: Tensor) -> None:
    """As ``whiten_rows_``."""
    run_parallel(_whiten, factor.numpy(), rows.numpy(), _panels(factor))


def _panels(matrix: Tensor) -> Array:
    return matrix.new_empty(torch.get_num_threads(), len(matrix), _LANES).numpy()  # aligned


@_inner
def _factorize(threads: int, matrix: Array, panels: Array) -> None:
    """New rows of the factor are ``L₂₁ = A₂₁ L₁₁⁻ᵀ``, then ``L₂₂ = chol(A₂₂ − L₂₁ L₂₁ᵀ)``."""
    for start in range(0, len(matrix), threads * _LANES):
        _on_each_panel(np.int64(_FORWARD), matrix, panels, start)
        _on_each_panel(np.int64(_CORNER), matrix, panels, start)
        for i in range(start, min(len(matrix), start + threads * _LANES)):
            row = matrix[i, start:]
            for j in range(i - start + 1):
                other, total = matrix[start + j, start:], row[j]
                for k in range(j):
                    total -= row[k] * other[k]
                row[j] = total / other[j] if start + j < i else math.sqrt(total)


@_inner
def _invert(threads: int, matrix: Array, panels: Array) -> None:
    """The inverse's columns from ``start`` on need only the factor's, so they can replace it."""
    for corner in range(0, len(matrix), _LANES):  # Lᵀ goes above the diagonal, to be read by rows
        for j in range(min(corner + _LANES, len(matrix))):
            for i in range(max(corner, j), min(corner + _LANES, len(matrix))):
                matrix[np.uint64(j), np.uint64(i)] = matrix[np.uint64(i), np.uint64(j)]
    for start in range(0, len(matrix), threads * _LANES):
        _on_each_panel(np.int64(_SOLVE), matrix, panels, start)
        _on_each_panel(np.int64(_STORE), matrix, panels, start)


@njit(cache=True, parallel=True)
def _whiten(threads: int, factor: Array, rows: Array, panels: Array) -> None:
    if threads == 1:
        _whiten_part(np.int64(0), threads, factor, rows, panels[0])
    else:
        for part in prange(threads):
            _whiten_part(np.int64(part), threads, factor, rows, panels[part])


@_inner
def _whiten_part(part: Any, parts: int, factor: Array, rows: Array, panel: Array) -> None:
    for first in range(part * _LANES, len(rows), parts * _LANES):
        for k in range(len(factor)):
            for lane in range(_LANES):
                panel[k, lane] = rows[np.uint64(first + lane), k] if first + lane < len(rows) else 0
        _substitute(factor, panel, 0, len(factor), True)
        _write_rows(rows, panel, first, 0, len(factor))


@njit(cache=True, parallel=True)
def _on_each_panel(job: Any, matrix: Array, panels: Array, start: int) -> None:
    if len(panels) == 1:
        _work(job, matrix, panels[0], start, start)
    else:
        for part in prange(len(panels)):
            _work(job, matrix, panels[part], start, start + np.int64(part) * _LANES)


@_inner
def _work(job: int, matrix: Array, panel: Array, start: int, first: Any) -> None:
    """One job on the panel of rows ``first`` onwards, among those that begin at ``start``."""
    size = len(matrix)
    stop = min(first + _LANES, size)
    if first >= size:
        return
    if job == _FORWARD:
        for k in range(stop):
            for lane in range(_LANES):
                is_lower = k <= first + lane < size
                panel[k, lane] = matrix[np.uint64(first + lane), k] if is_lower else 0.0
        _substitute(matrix, panel, 0, start, True)
        _write_rows(matrix, panel, first, 0, start)
    elif job == _CORNER:
        for top in range(start, stop, _ROWS):
            _eliminate(matrix, panel, top, min(top + _ROWS, stop) - 1, 0, start)
        _write_rows(matrix, panel, first, start, stop)
        for i in range(first, stop):
            matrix[i, i + 1 :] = 0.0
    elif job == _SOLVE:
        panel[first:] = 0.0
        for i in range(first, stop):
            panel[i, i - first] = 1.0
        _substitute(matrix, panel, first, size, True)
        _substitute(matrix, panel, first, size, False)
    else:
        _write_rows(matrix, panel, first, first, size)
        for i in range(stop, size):
            store(matrix, i * size + first, load(panel, i * _LANES, WIDE))


@_inner
def _write_rows(matrix: Array, panel: Array, first: int, low: int, high: int) -> None:
    for chunk in range(low, high, 64):
        piece = panel[chunk : min(chunk + 64, high)]
        for lane in range(min(_LANES, len(matrix) - first)):
            row = matrix[first + lane, chunk:]
            for k in range(len(piece)):
                row[k] = piece[k, lane]


@_inner
def _substitute(matrix: Array, panel: Array, low: Any, high: int, is_forward: Any) -> None:
    """Solve in place against the lower, or else the upper, triangle between these rows."""
    for done in range(0, high - low, _ROWS):
        count = min(_ROWS, high - low - done)
        top = low + done if is_forward else high - done - count
        solved = low if is_forward else top + count
        _eliminate(matrix, panel, top, top + count - 1, solved, solved + done)
        for step in range(count):
            i = top + step if is_forward else top + count - 1 - step
            total = load(panel, i * _LANES, WIDE)
            for earlier in range(step):
                k = top + earlier if is_forward else top + count - 1 - earlier
                total = total - load(panel, k * _LANES, WIDE) * matrix[i, k]
            store(panel, i * _LANES, total * (1 / matrix[i, i]))


@_inner
def _eliminate(matrix: Array, panel: Array, top: int, last: int, low: Any, high: int) -> None:
    """``panel[top:last + 1] −= matrix[top:last + 1, low:high] @ panel[low:high]``."""
    i0, i1, i2 = np.uint64(top), np.uint64(min(top + 1, last)), np.uint64(min(top + 2, last))
    i3, i4, i5 = np.uint64(min(top + 3, last)), np.uint64(min(top + 4, last)), np.uint64(last)
    t0, t1 = load(panel[i0], 0, WIDE), load(panel[i1], 0, WIDE)
    t2, t3 = load(panel[i2], 0, WIDE), load(panel[i3], 0, WIDE)
    t4, t5 = load(panel[i4], 0, WIDE), load(panel[i5], 0, WIDE)
    for step in range(low, high):
        known, k = load(panel, step * _LANES, WIDE), np.uint64(step)
        t0, t1 = t0 - known * matrix[i0, k], t1 - known * matrix[i1, k]
        t2, t3 = t2 - known * matrix[i2, k], t3 - known * matrix[i3, k]
        t4, t5 = t4 - known * matrix[i4, k], t5 - known * matrix[i5, k]
    store(panel[i0], 0, t0)
    store(panel[i1], 0, t1)
    store(panel[i2], 0, t2)
    store(panel[i3], 0, t3)
    store(panel[i4], 0, t4)
    store(panel[i5], 0, t5)
