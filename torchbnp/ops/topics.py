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
TRITON = False  # until it has passed its tests on a GPU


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
        passes: Over each document, all with the same words' counts.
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
    if can_fuse(shares.device) and (shares.is_cpu or TRITON):
        return fused_module("topics", shares.device).sweep(entries, shares, document_counts, given)
    return plain_sweep(entries, shares, document_counts, given)


def scales_for(frequencies: Tensor) -> Tensor:
    """Powers of two that bring each word's tokens in all to just within 2³⁰."""
    return (30 - frequencies.float().clamp(min=1e-20).frexp().exponent).float().exp2()


def unfold(shares: Tensor, topics: int) -> Tensor:
    """``E x K`` responsibilities from ``E x W`` shares."""
    rows, values = (shares & (ROWS - 1)).long(), (shares & -ROWS).view(torch.float32)
    blank = values.new_zeros(len(shares), topics // shares.shape[1], shares.shape[1])
    return blank.scatter_(1, rows[:, None], values[:, None]).flatten(1)


def plain_sweep(entries: Entries, shares: Tensor, document_counts: Tensor, given: Sweep) -> Tensor:
    """:func:`sweep` in plain torch."""
    for _ in range(given.passes):
        sums, given = _pass(entries, shares, document_counts, given), given._replace(fresh=False)
    return sums


def _pass(entries: Entries, shares: Tensor, document_counts: Tensor, given: Sweep) -> Tensor:
    topics, documents = len(given.prior), entries.documents()
    position = torch.arange(len(shares), device=shares.device) - entries.starts[documents]
    phases = position * PHASES // entries.starts.diff()[documents]
    sums = torch.zeros_like(given.word_counts, dtype=torch.int32)
    renewed = torch.zeros_like(document_counts)
    for phase in range(PHASES):
        change = torch.zeros_like(document_counts)
        for index in (phases == phase).nonzero()[:, 0].split(rows_per_chunk(topics, shares.device)):
            d, w, c = documents[index], entries.words[index].long(), entries.counts[index, None]
            old = unfold(shares[index] * (not given.fresh), topics)
            own = c.clamp(max=given.burst) * old
            odds = (document_counts[d] - c.clamp(max=1) * old).clamp_(min=0) + given.prior
            odds *= (given.word_counts[w] - own).clamp_(min=0) + given.smoothing
            odds /= (given.totals - own).clamp_(min=given.smoothing)
            draws = (d * STRIDES[0] + w * STRIDES[1] + given.offset) % CIRCLE / CIRCLE
            shares[index] = folded = _fold(odds, draws, shares.shape[1])
            new = c * unfold(folded, topics)
            sums.index_add_(0, w, (new * given.scales[w, None] + 0.5).int())
            # Unlike index_add_, this adds floats in a fixed order on a GPU.
            change.index_put_((d,), new - c * old, accumulate=True)
            renewed.index_put_((d,), new, accumulate=True)
        if not given.fresh:
            document_counts += change
    document_counts.copy_(renewed)
    return sums


def _fold(odds: Tensor, draws: Tensor, width: int) -> Tensor:
    running = odds.unflatten(1, (-1, width)).cumsum(1)
    lanes = running[:, -1]
    rows = (running[:, :-1] < (draws[:, None] * lanes)[:, None]).sum(1, dtype=torch.int32)
    return (lanes / lanes.sum(1, keepdim=True)).view(torch.int32) & -ROWS | rows
