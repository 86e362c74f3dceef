"""The fused CPU form of the sweep in ``topics.py``, with a topic in each lane of a vector."""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from torchbnp.ops.simd import (
    aligned_zeros,
    bits_of,
    from_bits,
    load,
    prefetch,
    splat,
    store,
    total,
    truncate,
    where,
)
from torchbnp.ops.threads import run_parallel
from torchbnp.ops.topics import CIRCLE, LANES, PHASES, ROWS, SETTLED, STRIDES, Entries, Sweep

Array = np.ndarray[Any, Any]
_BYTES = 4 * LANES
_AHEAD = 4  # entries between the request for a word's counts and their use
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


def sweep(entries: Entries, shares: Tensor, document_counts: Tensor, given: Sweep) -> Tensor:
    """As ``topics.sweep``."""
    # Each thread sums into a table of its own, which must be worth clearing.
    worthwhile = len(shares) * given.passes // max(2 * len(given.scales), 4096)
    parts = max(1, min(torch.get_num_threads(), worthwhile))
    sums = shares.new_zeros(parts, *given.word_counts.shape)
    arrays = tuple(tensor.numpy() for tensor in (*entries, shares, document_counts, *given[:4]))
    numbers = np.float32(given.smoothing), np.float32(given.burst), given.offset
    run_parallel(_sweep, arrays, (*numbers, given.fresh, given.passes), sums.numpy())
    for other in sums[1:]:
        sums[0] += other
    return sums[0]


@njit(cache=True, parallel=True)
def _sweep(threads: int, arrays: Any, numbers: Any, sums: Array) -> None:
    starts, parts = arrays[0], len(sums)
    bounds = np.full(parts + 1, len(starts) - 1)
    for part in range(parts):
        bounds[part] = np.searchsorted(starts, starts[-1] * part // parts)
    if parts == 1:
        _sweep_part(bounds[0], bounds[1], arrays, numbers, sums[0])
    else:
        for part in prange(parts):
            _sweep_part(bounds[part], bounds[part + 1], arrays, numbers, sums[part])


@njit(inline="always")
def _at_least(vector: Any, floor: Any) -> Any:
    return where(vector > floor, vector, floor)


@njit(cache=True, error_model="numpy")
def _sweep_part(first: Any, stop: Any, arrays: Any, numbers: Any, sums: Array) -> None:
    depth = sums.shape[1] // arrays[3].shape[1]
    if depth == 1:  # given as a constant, it compiles the folding away
        _sweep_documents(first, stop, arrays, numbers, sums, 1)
    else:
        _sweep_documents(first, stop, arrays, numbers, sums, depth)


@njit(inline="always")
def _sweep_documents(
    first: Any, stop: Any, arrays: Any, numbers: Any, sums: Array, depth: int
) -> None:
    starts, words, counts, shares, document_counts, word_counts, totals, prior, scales = arrays
    smoothing, burst, offset, fresh, passes = numbers
    topics, width, zeros = len(prior), shares.shape[1], splat(_ZERO, _BYTES)
    running = aligned_zeros(topics, np.float32)
    # What this phase's entries gave their document before and give it now, and the latter's total.
    lost, gained = aligned_zeros(topics, np.float32), aligned_zeros(topics, np.float32)
    renewed, before = aligned_zeros(topics, np.float32), aligned_zeros(topics, np.float32)

    for d in range(first, stop):
        start, length, here = starts[d], starts[d + 1] - starts[d], d * topics
        last_turns = (passes - 1) * PHASES
        for turn in range(passes * PHASES):
            phase, is_fresh = turn % PHASES, fresh and turn < PHASES
            is_last, kept = turn >= last_turns, np.int32(0 if is_fresh else -ROWS)
            low, high = -(-length * phase // PHASES), -(-length * (phase + 1) // PHASES)
            for e in range(start + low, start + high):
                w, c = np.int64(words[e]), counts[e]
                there, coming = w * topics, words[min(e + _AHEAD, len(words) - 1)] * topics
                token, tokens, mass = min(c, _ONE), min(c, burst), zeros
                for lane in range(0, width, LANES):
                    packed = load(shares, e * width + lane, _BYTES)
                    rows, value, odds = packed & (ROWS - 1), from_bits(packed & kept), zeros
                    for row in range(depth):
                        k = row * width + lane
                        prefetch(word_counts, coming + k)
                        if is_last:
                            prefetch(sums, coming + k)
                        old = value if depth == 1 else where(rows == row, value, _ZERO)
                        own = old * tokens
                        document = load(document_counts, here + k, _BYTES) - old * token
                        document = _at_least(document, _ZERO) + load(prior, k, _BYTES)
                        word = _at_least(load(word_counts, there + k, _BYTES) - own, _ZERO)
                        size = _at_least(load(totals, k, _BYTES) - own, smoothing)
                        odds = odds + document * (word + smoothing) / size
                        store(running, k, odds)
                        store(lost, k, load(lost, k, _BYTES) + old * c)
                    mass = mass + odds

                draw = np.float32((d * STRIDES[0] + w * STRIDES[1] + offset) & (CIRCLE - 1))
                draw, share = draw * np.float32(1 / CIRCLE), _ONE / total(mass)
                for lane in range(0, width, LANES):
                    odds = load(running, topics - width + lane, _BYTES)
                    rows, threshold = bits_of(zeros), odds * draw
                    for row in range(depth - 1):
                        passed = load(running, row * width + lane, _BYTES) < threshold
                        rows = where(passed, rows + 1, rows)
                    packed = bits_of(odds * share) & -ROWS
                    store(shares, e * width + lane, packed | rows)
                    new = from_bits(packed) * c
                    units = truncate(new * scales[w] + _HALF)
                    for row in range(depth):
                        k, chosen = row * width + lane, rows == row
                        store(gained, k, load(gained, k, _BYTES) + where(chosen, new, _ZERO))
                        if is_last:
                            sum_ = load(sums, there + k, _BYTES)
                            store(sums, there + k, where(chosen, sum_ + units, sum_))

            moved, held = zeros, zeros
            for k in range(0, topics, LANES):
                gain, current = load(gained, k, _BYTES), load(document_counts, here + k, _BYTES)
                if phase == 0:
                    store(before, k, current)
                so_far = load(renewed, k, _BYTES) + gain if phase else gain
                if phase == PHASES - 1:
                    change = so_far - load(before, k, _BYTES)
                    moved, held = moved + _at_least(change, zeros - change), held + so_far
                    store(document_counts, here + k, so_far)
                elif not is_fresh:
                    store(document_counts, here + k, current + (gain - load(lost, k, _BYTES)))
                store(renewed, k, so_far)
                store(gained, k, zeros)
                store(lost, k, zeros)
            if phase == PHASES - 1:
                if is_last:
                    break
                if total(moved) <= SETTLED * total(held):
                    last_turns = turn + 1
