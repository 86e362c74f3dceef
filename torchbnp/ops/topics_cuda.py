"""The Triton form of the sweep in ``topics.py``.

A program takes one document, and holds its counts in registers as ``rows x lanes``. The only
atomic additions are of integers, so a sweep repeats exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchbnp.ops.launch import Pointer, Size, Tile, launch
from torchbnp.ops.topics import CIRCLE, PHASES, ROWS, SETTLED, STRIDES, Entries, Sweep

_CELLS, _CELLS_PER_WARP = 1024, 256  # entries x topics in a tile
_CIRCLE, _ROWS, _SETTLED = map(tl.constexpr, (CIRCLE, ROWS, SETTLED))
_DOCUMENT_STRIDE, _WORD_STRIDE = map(tl.constexpr, STRIDES[:2])


def sweep(entries: Entries, shares: Tensor, document_counts: Tensor, given: Sweep) -> Tensor:
    """As ``topics.sweep``."""
    sums = torch.zeros_like(given.word_counts, dtype=torch.int32)
    topics, width = len(given.prior), shares.shape[1]
    rows, lanes = map(triton.next_power_of_2, (topics // width, width))
    block = max(1, _CELLS // max(rows * lanes, 64))
    if not len(shares):
        document_counts.zero_()
        return sums
    launch(
        _sweep, (len(document_counts),), *entries, shares, document_counts, *given[:4], sums,
        given.smoothing, float(given.burst), given.offset, int(given.fresh), given.passes, topics,
        width, RUNS=PHASES, BLOCK=block, DEPTH=rows, LANES=lanes,
        num_warps=min(16, max(1, block * rows * lanes // _CELLS_PER_WARP)),
    )  # fmt: skip
    return sums


@triton.jit(do_not_specialize=["offset", "fresh", "passes"])
def _sweep(
    starts: Pointer, words: Pointer, counts: Pointer, shares: Pointer, document_counts: Pointer,
    word_counts: Pointer, totals: Pointer, priors: Pointer, scales: Pointer, sums: Pointer,
    smoothing: Tile, burst: Tile, offset: Size, fresh: Size, passes: Size, topics: Size,
    width: Size, RUNS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    d = tl.program_id(0).to(tl.int64)
    start = tl.load(starts + d)
    length = tl.load(starts + d + 1) - start
    row, lane = tl.arange(0, DEPTH)[None, :, None], tl.arange(0, LANES)[None, None, :]
    k = row * width + lane
    is_topic = (lane < width) & (k < topics)
    document = tl.load(document_counts + d * topics + k, is_topic, 0.0)
    prior, size = tl.load(priors + k, is_topic, 0.0), tl.load(totals + k, is_topic, 1.0)
    renewed, before = tl.zeros_like(document), document
    turn, turns = passes * 0, passes * RUNS

    while turn < turns:
        phase, is_fresh = turn % RUNS, (fresh != 0) & (turn < RUNS)
        low = ((length * phase + RUNS - 1) // RUNS).to(tl.int32)
        high = ((length * (phase + 1) + RUNS - 1) // RUNS).to(tl.int32)
        lost = tl.zeros((BLOCK, DEPTH, LANES), tl.float32)
        gained = tl.zeros((BLOCK, DEPTH, LANES), tl.float32)
        for first in range(low, high, BLOCK):
            position = first + tl.arange(0, BLOCK)[:, None, None]
            e, is_entry = start + position, position < high
            w, c = tl.load(words + e, is_entry, 0).to(tl.int64), tl.load(counts + e, is_entry, 0.0)
            is_share = is_entry & (lane < width)
            packed = tl.load(shares + e * width + lane, is_share & (is_fresh == 0), 0)
            value = (packed & -_ROWS).to(tl.float32, bitcast=True)
            old = tl.where((packed & (_ROWS - 1)) == row, value, 0.0)
            own = old * tl.minimum(c, burst)
            word = tl.load(word_counts + w * topics + k, is_topic, 0.0)
            odds = tl.maximum(document - old * tl.minimum(c, 1.0), 0.0) + prior
            odds *= tl.maximum(word - own, 0.0) + smoothing
            odds /= tl.maximum(size - own, smoothing)

            draw = (d * _DOCUMENT_STRIDE + w * _WORD_STRIDE + offset) & (_CIRCLE - 1)
            running = tl.cumsum(odds, 1)
            mass = tl.max(running, 1, keep_dims=True)
            # A parallel scan rounds unevenly, and must not land on a topic that pads.
            is_reached = (running >= mass * (draw.to(tl.float32) / _CIRCLE)) & (odds > 0)
            chosen = tl.min(tl.where(is_reached, row, DEPTH), 1, keep_dims=True) & (DEPTH - 1)
            packed = (mass / tl.sum(mass, 2, keep_dims=True)).to(tl.int32, bitcast=True) & -_ROWS
            tl.store(shares + e * width + lane, packed | chosen, is_share)

            new = packed.to(tl.float32, bitcast=True) * c
            lost += old * c
            gained += tl.where(chosen == row, new, 0.0)
            units = (new * tl.load(scales + w, is_entry, 0.0) + 0.5).to(tl.int32)
            is_summed = is_share & (units > 0) & (turn >= turns - RUNS)
            tl.atomic_add(sums + w * topics + chosen * width + lane, units, is_summed, "relaxed")

        gain = tl.sum(gained, 0, keep_dims=True)
        renewed = tl.where(phase == 0, 0.0, renewed) + gain
        change = tl.where(is_fresh, 0.0, gain - tl.sum(lost, 0, keep_dims=True))
        document = tl.where(phase == RUNS - 1, renewed, document + change)
        turn += 1
        if phase == RUNS - 1:
            is_settled = tl.sum(tl.abs(document - before)) <= tl.sum(document) * _SETTLED
            turns, before = tl.where(is_settled, tl.minimum(turns, turn + RUNS), turns), document
        tl.debug_barrier()  # the next pass reads the shares that this one wrote
    tl.store(document_counts + d * topics + k, document, is_topic)
