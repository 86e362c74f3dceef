"""Inference for documents under fixed topics."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbnp.inference.topics.corpus import Corpus
from torchbnp.inference.topics.posterior import Tally, Topics, seat
from torchbnp.ops.dispatch import rows_per_chunk
from torchbnp.ops.topics import LANES, Sweep, scales_for, sweep, unfold

QUICK, _PASSES = 10, 50  # the most passes for training, and for results
_CHUNKS = 4  # a document's passes stay in cache, so a block need not


class Local(NamedTuple):
    """The posterior of a block of documents.

    Attributes:
        document_counts: ``D x K``.
        words: The ``U`` distinct words of the block.
        word_counts: ``U x K``.
        shares: Each entry's responsibilities, packed. The next block overwrites them.
    """

    block: Corpus
    document_counts: Tensor
    words: Tensor
    word_counts: Tensor
    shares: Tensor

    def entropy(self) -> Tensor:
        each = torch.special.entr(unfold(self.shares, self.shares.shape[1])).sum(1)
        return (each * self.block.entries.counts).sum(dtype=torch.float64)


def infer(topics: Topics, corpus: Corpus, passes: int = QUICK, burst: float = 0) -> Iterator[Local]:
    """Collapsed updates with unfolded shares, so that a document's result is its own alone.

    With a ``burst``, the topics are taken to count these documents already, much as they now fall.
    """
    size, extra = len(topics), (0, -len(topics) % LANES)
    width, prior = size + extra[1], pad(topics.document_prior, extra)
    totals = pad(topics.sizes, extra) + corpus.num_words * topics.smoothing
    room = corpus.entries.words.new_empty(0, width)  # reused, since fresh pages are slow
    for block in corpus.blocks(_CHUNKS * rows_per_chunk(width, corpus.device)):
        words, inverse = block.entries.words.unique(return_inverse=True)
        block = Corpus(block.entries._replace(words=inverse.int()), len(words), block.first)
        scales = scales_for(block.frequencies())
        counts = pad(topics.whole.counts[words], extra)
        given = Sweep(counts, totals, prior, scales, topics.smoothing, burst, 0, 0, True, passes)
        if len(room) < block.size:
            room = room.new_empty(block.size + block.size // 8, width)
        shares = room[: block.size]
        document_counts = prior.new_zeros(len(block), width)
        sums = sweep(block.entries, shares, document_counts, given)[:, :size]
        yield Local(block, document_counts[:, :size], words, sums / scales[:, None], shares)


def tally(topics: Topics, blocks: Iterable[Local]) -> Tally:
    """What documents add to the posterior."""
    counts = torch.zeros_like(topics.whole.counts, memory_format=torch.contiguous_format)
    tables = counts.new_zeros(len(topics), dtype=torch.float64)
    for local in blocks:
        counts.index_add_(0, local.words, local.word_counts)
        tables += seat(topics, local.document_counts)
    return Tally(counts, tables.cpu())


def document_counts(topics: Topics, corpus: Corpus, passes: int = _PASSES) -> Tensor:
    """``D x K`` expected tokens. A word that the topics have never seen says nothing."""
    _, words, counts = corpus.entries
    known = corpus.with_counts(counts * topics.is_seen[words])
    return torch.cat([local.document_counts for local in infer(topics, known, passes)])


def proportions(topics: Topics, counts: Tensor) -> Tensor:
    """The posterior mean of each document's weights, from its ``... x K`` expected tokens."""
    shares = counts + topics.document_prior
    return shares.div_(shares.sum(-1, keepdim=True))


def log_likelihood(topics: Topics, seen: Corpus, corpus: Corpus, passes: int = _PASSES) -> float:
    """Of the tokens of ``corpus``, with each document's weights inferred from its ``seen`` ones."""
    weights = proportions(topics, document_counts(topics, seen, passes))
    total = weights.new_zeros((), dtype=torch.float64)
    for block in corpus.blocks(rows_per_chunk(len(topics), corpus.device)):
        _, words, counts = block.entries
        shares = weights[block.entries.documents() + (block.first - corpus.first)]
        total += (counts * (shares * topics.probabilities(words)).sum(1).double().log()).sum()
    return float(total)
