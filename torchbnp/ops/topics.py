"""The collapsed sweep of a topic model (CVB0: Asuncion, Welling, Smyth and Teh 2009).

An entry is a word ``w`` of a document ``d``, with count ``c``. Its responsibilities are::

    r_k ∝ (n_dk − min(c, 1) r_k + a_k) (n_wk − min(c, b) r_k + η) / (n_k − min(c, b) r_k + V η)

where the ``r_k`` on the right are those of the last sweep, which the counts ``n`` include. Leaving
out up to ``b`` tokens of the word keeps a burst in one document from vouching for itself.

Responsibilities are stored folded. Topic ``k`` is in lane ``k mod W`` and row ``k div W``. A lane
keeps the sum of its topics' responsibilities, and gives it all to one of them, drawn in
proportion. That is unbiased, exact if ``W ≥ K``, and takes ``W`` numbers an entry at any ``K``.

The words' counts are read as they were before the sweep and summed as integers, so the result
does not depend on how documents are shared among threads or processes. A document's counts are
updated after each of ``PHASES`` runs of its entries.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.ops.dispatch import can_fuse, fused_module, rows_per_chunk

LANES = 16  # ``W`` is a multiple of this
ROWS = 256  # a share is a float32 whose lowest byte holds its row
PHASES = 4
# Multiples of these, modulo 2²⁴, spread the draws evenly over documents, words and sweeps.
STRIDES = (12664745, 9560333, 10368889)
CIRCLE = 2**24
SETTLED = 1e-3  # of a document's tokens: after a pass that moves fewer, it gets only one more


class Entries(NamedTuple):
    """Compressed sparse rows: ``D + 1`` int64 ``starts``, ``E`` int32 words and float32 counts."""

    starts: Tensor
    words: Tensor
    counts: Tensor

    def documents(self) -> Tensor:
        """The document of each entry."""
        return torch.repeat_interleave(self.starts.diff(), output_size=len(self.words))


class Sweep(NamedTuple):
    """What a sweep reads. Tensors are float32, and ``K`` is a multiple of ``W``.

    Attributes:
        word_counts: ``V x K``.
        totals: ``K``: each topic's count, plus ``V η``.
        prior: ``K``: ``a``, which is zero for the topics that pad.
        scales: ``V``: the integer that stands for one token of each word.
        smoothing: ``η``.
        burst: ``b``.
        first: The number of the first document, among those of all processes.
        step: The number of the sweep. With ``first``, it fixes the draws.
        fresh: Whether the shares are stale, so that the first pass is to leave nothing out.
        passes: The most over each document, all with the same words' counts.
    """

    word_counts: Tensor
    totals: Tensor
    prior: Tensor
    scales: Tensor
    smoothing: float
    burst: float
    first: int
    step: int
    fresh: bool
    passes: int = 1

    @property
    def offset(self) -> int:
        return (self.first * STRIDES[0] + self.step * STRIDES[2]) % CIRCLE


def sweep(entries: Entries, shares: Tensor, document_counts: Tensor, given: Sweep) -> Tensor:
    """Update the ``E x W`` int32 ``shares`` and the ``D x K`` document counts in place.

    Returns:
        The new ``V x K`` word counts as int32, in the units of ``given.scales``.
    """
    if can_fuse(shares.device):
        return fused_module("topics", shares.device).sweep(entries, shares, document_counts, given)
    return plain_sweep(entries, shares, document_counts, given)


def scales_for(frequencies: Tensor) -> Tensor:
    """Powers of two that bring each word's tokens in all to just within 2³⁰."""
    return (30 - frequencies.float().clamp(min=1e-20).frexp().exponent).float().exp2()


def unfold(shares: Tensor, topics: int) -> Tensor:
    """``E x K`` responsibilities from ``E x W`` shares."""
    chosen, values = _unpack(shares)
    return values.new_zeros(len(shares), topics).scatter_(1, chosen, values)


def plain_sweep(entries: Entries, shares: Tensor, document_counts: Tensor, given: Sweep) -> Tensor:
    """:func:`sweep` in plain torch. It sums only integers, whose order does not matter."""
    documents, (words, counts), topics = entries.documents(), entries[1:], len(given.prior)
    position = torch.arange(len(shares), device=shares.device) - entries.starts[documents]
    phases = position * PHASES // entries.starts.diff()[documents]
    lengths = torch.segment_reduce(counts, "sum", offsets=entries.starts, unsafe=True)
    scales, step = scales_for(lengths), rows_per_chunk(topics, shares.device)
    is_live = goes_on = torch.ones_like(lengths, dtype=torch.bool)

    def add(sums: Tensor, rows: Tensor, scales: Tensor, index: Tensor | slice) -> None:
        chosen, values = _unpack(shares[index])
        units = (values * (counts[index] * scales[rows[index]])[:, None] + 0.5).int()
        places = chosen + rows[index, None].long() * topics
        sums.view(-1).index_add_(0, places.flatten(), units.flatten())

    for done in range(given.passes):
        is_fresh, before = given.fresh and not done, document_counts.clone()
        lost, gained = (torch.zeros_like(before, dtype=torch.int32) for _ in range(2))
        current, due = before, phases.where(is_live[documents], PHASES)
        for phase in range(PHASES):
            for index in (due == phase).nonzero()[:, 0].split(step):
                if not is_fresh:
                    add(lost, documents, scales, index)
                old = shares[index] * (not is_fresh)
                shares[index] = _update(
                    documents[index], words[index].long(), counts[index, None], old, current, given
                )
                add(gained, documents, scales, index)
            current = before if is_fresh else before + (gained - lost).float() / scales[:, None]
        torch.where(is_live[:, None], gained.float() / scales[:, None], before, out=document_counts)
        moved = (document_counts - before).abs_().sum(1)
        is_live, goes_on = goes_on, goes_on & (moved > SETTLED * lengths)

    sums = torch.zeros_like(given.word_counts, dtype=torch.int32)
    for first in range(0, len(shares), step):
        add(sums, words, given.scales, slice(first, first + step))
    return sums


def _update(d: Tensor, w: Tensor, c: Tensor, old: Tensor, counts: Tensor, given: Sweep) -> Tensor:
    """New shares. Only the ``W`` topics that an entry chose have anything to leave out."""
    prior, eta, (k, values) = given.prior, given.smoothing, _unpack(old)
    odds = (counts.clamp(min=0) + prior).index_select(0, d)
    odds *= ((given.word_counts.clamp(min=0) + eta) / given.totals).index_select(0, w)
    own = c.clamp(max=given.burst) * values
    less = (counts[d[:, None], k] - c.clamp(max=1) * values).clamp_(min=0) + prior[k]
    less *= (given.word_counts[w[:, None], k] - own).clamp_(min=0) + eta
    odds.scatter_(1, k, less / (given.totals[k] - own).clamp_(min=eta))
    draws = ((d * STRIDES[0] + w * STRIDES[1] + given.offset) % CIRCLE).float() / CIRCLE
    return _fold(odds, draws, old.shape[1])


def _unpack(shares: Tensor) -> tuple[Tensor, Tensor]:
    """Each lane's topic and responsibility."""
    lanes = torch.arange(shares.shape[1], device=shares.device)
    return (shares & (ROWS - 1)) * len(lanes) + lanes, (shares & -ROWS).view(torch.float32)


def _fold(odds: Tensor, draws: Tensor, width: int) -> Tensor:
    running = odds.unflatten(1, (-1, width)).cumsum(1)
    lanes = running[:, -1]
    rows = (running[:, :-1] < (draws[:, None] * lanes)[:, None]).sum(1, dtype=torch.int32)
    return (lanes / lanes.sum(1, keepdim=True)).view(torch.int32) & -ROWS | rows
