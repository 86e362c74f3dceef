"""The fused CPU form of the normalisation in ``softmax.py``."""

import math
from typing import Any

import numpy as np
from numba import njit, prange
from torch import Tensor

from torchbnp.ops.threads import run_parallel

Array = np.ndarray[Any, Any]
_TILE = 256
# exp(t) = p(t)³², where p is the Taylor series of exp(t/32). Unlike a call of exp, it vectorises.
_SERIES = tuple(32.0**-n / math.factorial(n) for n in reversed(range(13)))


def normalize(logits: Tensor, log_weights: Tensor, weights: Tensor, cutoff: float) -> Tensor:
    """As ``softmax._normalize``, for contiguous ``B x K x N`` logits and ``cutoff ≥ −25``."""
    summary = logits.new_empty(3, len(logits), logits.shape[-1])
    arrays = (t.to(logits.dtype).contiguous().numpy() for t in (log_weights, weights))
    series = tuple(map(logits.numpy().dtype.type, _SERIES))
    run_parallel(
        _normalize, logits.numpy(), *arrays, type(series[0])(cutoff), series, summary.numpy()
    )
    return summary


@njit(cache=True, parallel=True)
def _normalize(
    threads: int, logits: Array, log_weights: Array, weights: Array, cutoff: Any, series: Any,
    summary: Array,
) -> None:  # fmt: skip
    if threads == 1:
        _normalize_part(np.int64(0), threads, logits, log_weights, weights, cutoff, series, summary)
    else:
        for part in prange(threads):
            _normalize_part(
                np.int64(part), threads, logits, log_weights, weights, cutoff, series, summary
            )


@njit(cache=True, fastmath={"contract"}, error_model="numpy")
def _normalize_part(
    part: Any, parts: int, logits: Array, log_weights: Array, weights: Array, cutoff: Any,
    series: Any, summary: Array,
) -> None:  # fmt: skip
    batch, components, rows = logits.shape
    zero, stop = cutoff - cutoff, rows * (part + 1) // parts
    for b in range(batch):
        for first in range(rows * part // parts, stop, _TILE):
            tile = slice(first, min(first + _TILE, stop))
            largest, total, moment = summary[0, b, tile], summary[1, b, tile], summary[2, b, tile]
            largest[:], total[:], moment[:] = -np.inf, 0, 0
            for k in range(components):
                row, shift = logits[b, k, tile], log_weights[b, k]
                for n in range(len(row)):
                    largest[n] = max(largest[n], row[n] + shift)
            for k in range(components):
                row, shift = logits[b, k, tile], log_weights[b, k]
                for n in range(len(row)):
                    t, odds = max(row[n] + shift - largest[n], cutoff), zero
                    for term in range(len(_SERIES)):
                        odds = odds * t + series[term]
                    for _ in range(5):
                        odds *= odds
                    row[n] = odds = odds if t > cutoff else zero
                    total[n] += odds
                    moment[n] += odds * t
            shares = weights[b, tile] / total
            for k in range(components):
                row = logits[b, k, tile]
                for n in range(len(row)):
                    row[n] *= shares[n]
