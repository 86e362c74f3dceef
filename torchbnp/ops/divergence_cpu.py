"""The fused CPU form of a Gaussian's divergence from a mixture, with its gradient.

The plain form is ``nn.latent_mixture.Slots``, which also describes the arguments.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from torchbnp.ops.simd import load, splat, store
from torchbnp.ops.threads import run_parallel

Array = np.ndarray[Any, Any]

_BYTES, _LANES = 256, 32
_PARALLEL_PRODUCTS = 2**22
_NO_GROUPS = np.empty(0, np.int64)
_NEGLIGIBLE = -40.0  # nats, below which a slot's share is lost in rounding
_UNIT_ENTROPY = math.log(2 * math.pi * math.e) / 2


def divergence(
    loc: Tensor, scale: Tensor | None, groups: Tensor | None, intercepts: Tensor, slopes: Tensor
) -> tuple[Tensor, Tensor]:
    """``N`` values of ``−H(q) − log Σ_k π_k exp E_q log N(z; k)``, with no entropy for points.

    Call it with autograd off. Also returns their gradients in ``loc``, and in ``scale``
    if there is one; ``(1 or 2) x N x D``.
    """
    # After a network's layers NumPy's code is out of the cache, and each call of it costs as much
    # as the loop does. So the loop does all of the work.
    moments = torch.stack([loc] if scale is None else [loc, scale]).contiguous()
    places = _NO_GROUPS if groups is None else groups.contiguous().numpy()
    values, gradients = loc.new_empty(loc.shape[0]), torch.empty_like(moments)
    arrays = places, *(t.numpy() for t in (moments, intercepts, slopes, values, gradients))
    if loc.shape[0] * slopes.numel() < _PARALLEL_PRODUCTS or torch.get_num_threads() == 1:
        _part(0, 1, *arrays)
    else:
        run_parallel(_parts, *arrays)
    return values, gradients


@njit(cache=True, parallel=True)
def _parts(
    threads: int, places: Array, moments: Array, intercepts: Array, slopes: Array, values: Array,
    gradients: Array,
) -> None:  # fmt: skip
    for part in prange(threads):
        _part(np.int64(part), threads, places, moments, intercepts, slopes, values, gradients)


@njit(cache=True, error_model="numpy")
def _part(
    part: Any, parts: int, places: Array, moments: Array, intercepts: Array, slopes: Array,
    values: Array, gradients: Array,
) -> None:  # fmt: skip
    """Each lane is a row."""
    (count, rows, dim), size = moments.shape, len(slopes)
    while size > 1 and intercepts[-1, size - 1] == -np.inf:  # unused slots
        size -= 1
    inputs = np.zeros((2, dim, _LANES))
    sums = np.zeros((2, dim, _LANES))
    pulls = np.zeros((size, dim, _LANES))
    shares = np.zeros((size, _LANES))
    tiles = -(-rows // _LANES)
    for tile in range(tiles * part // parts, tiles * (part + 1) // parts):
        first = tile * _LANES
        lanes = min(_LANES, rows - first)
        for moment in range(count):
            for n in range(lanes):
                for i in range(dim):
                    inputs[moment, i, n] = moments[moment, first + n, i]
        _score(inputs, slopes[:size], shares, pulls)
        for n in range(lanes):
            value = _normalise(shares, n, intercepts[places[first + n] if len(places) else -1])
            for i in range(dim if count == 2 else 0):
                value += _UNIT_ENTROPY + math.log(inputs[1, i, n])
            values[first + n] = -value
        _average(shares, pulls, slopes, sums)
        for n in range(lanes):
            for i in range(dim):
                gradients[0, first + n, i] = -sums[0, i, n]
                if count == 2:
                    scale = inputs[1, i, n]
                    gradients[1, first + n, i] = -2 * sums[1, i, n] * scale - 1 / scale


@njit(cache=True)
def _score(inputs: Array, slopes: Array, scores: Array, pulls: Array) -> None:
    """Each slot's expected log-density less its intercept, and that one's gradient in the mean."""
    dim = inputs.shape[1]
    is_full = slopes.shape[1] > 3 * dim
    for k in range(len(slopes)):
        score = splat(0.0, _BYTES)
        for i in range(dim):
            image = splat(0.0, _BYTES)
            if is_full:
                for j in range(dim):
                    entry = slopes[k, np.uint64((2 + i) * dim + j)]
                    image = image + load(inputs, j * _LANES, _BYTES) * entry
            else:
                image = load(inputs, i * _LANES, _BYTES) * slopes[k, i]
            store(pulls, (k * dim + i) * _LANES, image * 2.0 + slopes[k, dim + i])
            score = score + (image + slopes[k, dim + i]) * load(inputs, i * _LANES, _BYTES)
            scale = load(inputs, (dim + i) * _LANES, _BYTES)
            score = score + scale * scale * slopes[k, i]
        store(scores, k * _LANES, score)


@njit(cache=True, error_model="numpy", inline="always")
def _normalise(scores: Array, lane: int, intercepts: Array) -> float:
    """Turn one row's scores into shares, and return their log-sum-exp."""
    top, total = -np.inf, 0.0
    for k in range(len(scores)):
        scores[k, lane] += intercepts[k]
        top = max(top, scores[k, lane])
    for k in range(len(scores)):
        gap = scores[k, lane] - top
        scores[k, lane] = 0.0 if gap < _NEGLIGIBLE else math.exp(gap)
        total += scores[k, lane]
    for k in range(len(scores)):
        scores[k, lane] *= 1 / total
    return top + math.log(total)


@njit(cache=True)
def _average(shares: Array, pulls: Array, slopes: Array, sums: Array) -> None:
    """The slots' gradients in the mean and in the variances, weighted by their shares."""
    dim = sums.shape[1]
    for i in range(dim):
        pull = curvature = splat(0.0, _BYTES)
        for k in range(len(shares)):
            share = load(shares, k * _LANES, _BYTES)
            pull = pull + share * load(pulls, (k * dim + i) * _LANES, _BYTES)
            curvature = curvature + share * slopes[k, i]
        store(sums, i * _LANES, pull)
        store(sums, (dim + i) * _LANES, curvature)
