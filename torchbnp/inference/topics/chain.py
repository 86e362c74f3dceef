"""Repeated sweeps over a corpus in memory."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbnp.inference.ranks import Ranks
from torchbnp.inference.topics.corpus import Corpus
from torchbnp.inference.topics.posterior import Tally, Topics, seat
from torchbnp.memory import require_memory
from torchbnp.ops.topics import LANES, ROWS, Sweep, scales_for, sweep

_BURST, _WITNESSES = 16.0, 8  # tokens, and documents for each of them
# A zero-order update is too sure of a rare word's topics, so sweeps smooth more than results do.
_CAUTION, _MOST_ADDED = 3.0, 0.2  # a factor, and the most that it adds, as a share of the tokens
_MOMENTUM = 0.8
_ROOMY = 2**28  # bytes of shares worth spending to quieten heavy entries
_WORD_TABLES, _DOCUMENT_TABLES = 10, 4  # held at once, at the most


class State(NamedTuple):
    """The topics, and the ``D x K`` expected tokens of this process's documents."""

    topics: Topics
    document_counts: Tensor


class Chain:
    """The state of a fit, with the responsibilities that it sums.

    Args:
        corpus: This process's documents.
        ranks: The processes that share the fit.
    """

    def __init__(self, corpus: Corpus, state: State, ranks: Ranks) -> None:
        self.ranks, self.sweeps = ranks, 0
        self.shares = corpus.entries.words.new_empty(0, LANES)
        self.read(corpus)
        self.restart(state)

    def read(self, corpus: Corpus) -> None:
        """Go on with other counts for the same entries."""
        self.corpus, self.lengths, self._is_fresh = corpus, corpus.lengths(), True
        self._scales = scales_for(total(self.ranks, corpus.frequencies()))
        sums = self.lengths.new_tensor([len(corpus), corpus.size, float(self.lengths.sum())])
        documents, self._size, self._tokens = total(self.ranks, sums).tolist()
        self.burst = burst_for(documents)

    def restart(self, state: State) -> None:
        """Go on from other counts. The next sweep derives the responsibilities from them."""
        self.topics, width = state.topics, self._width(len(state.topics))
        self._extra, self._is_fresh = (0, -len(self.topics) % width), True
        require_room(self.corpus, len(self.topics) + self._extra[1], width - self.shares.shape[1])
        if self.shares.shape != (self.corpus.size, width):
            self.shares = self.corpus.entries.words.new_empty(self.corpus.size, width)
        self._document_counts = torch.cat(
            [state.document_counts, self.shares.new_zeros(len(self.corpus), self._extra[1])], 1
        )
        self._past = self.topics.past and pad(self.topics.past.counts, self._extra)
        self._counts = self._before = pad(self.topics.whole.counts, self._extra).contiguous()

    @property
    def document_counts(self) -> Tensor:
        """A view, which the next sweep overwrites."""
        return self._document_counts[:, : len(self.topics)]

    @property
    def state(self) -> State:
        return State(self.topics, self.document_counts)

    def advance(self, sweeps: int, *, calm: bool = False, bold: bool = False) -> None:
        """Sweep, and then update the top weights.

        Args:
            sweeps: How many times.
            calm: Whether to average the sweeps' counts, and use no momentum.
            bold: Whether to add no smoothing, as suits topics that have yet to grow apart.
        """
        topics, size = self.topics, len(self.topics)
        eta, prior = topics.smoothing, pad(topics.document_prior, self._extra)
        if not bold and topics.prior.smoothing is None:
            room = _MOST_ADDED * self._tokens / (size * self.corpus.num_words)
            eta += min((_CAUTION - 1) * eta, room)
        units, mean = 1 / self._scales[:, None], None
        for done in range(sweeps):
            # Words are updated all at once, which is slow to converge without momentum.
            ahead = self._counts if calm else self._counts.lerp(self._before, -_MOMENTUM)
            totals = self._counts.sum(0).add_(len(ahead) * eta)
            given = Sweep(
                ahead, totals, prior, self._scales, eta, self.burst, self.corpus.first, self.sweeps,
                self._is_fresh,
            )  # fmt: skip
            sums = sweep(self.corpus.entries, self.shares, self._document_counts, given)
            active = total(self.ranks, sums).float().mul_(units)
            counts = active if self._past is None else active + self._past
            self._before, self._counts = counts if self._is_fresh else self._counts, counts
            mean = mean.lerp(active, 1 / (done + 1)) if calm and mean is not None else active
            self.sweeps, self._is_fresh = self.sweeps + 1, False
        assert mean is not None
        tables = total(self.ranks, seat(topics, self.document_counts)).cpu()
        self.topics = topics.with_active(Tally(mean[:, :size], tables))

    def _width(self, topics: int) -> int:
        """Folding adds noise in proportion to an entry's count, so heavy entries get more lanes."""
        wanted = min(
            self._tokens / max(self._size, 1) / 2, _ROOMY / (4 * LANES * max(self._size, 1))
        )
        vectors = -(-topics // LANES)
        depth = min(ROWS, -(-vectors // max(1, int(wanted))))
        return LANES * -(-vectors // depth)


def burst_for(documents: float) -> float:
    """The most tokens of an entry to leave out of their word's counts.

    A few documents cannot vouch for each other's words, so a small corpus leaves out only one.
    """
    return min(max(1.0, documents / _WITNESSES), _BURST)


def total(ranks: Ranks, tensor: Tensor) -> Tensor:
    return ranks.sum(tensor)[0]


def require_room(corpus: Corpus, topics: int, lanes: int = LANES) -> None:
    """Refuse a fit whose tables, and ``lanes`` more shares for each entry, would not fit."""
    rows = _WORD_TABLES * corpus.num_words + _DOCUMENT_TABLES * len(corpus)
    require_memory(
        4 * (rows * topics + corpus.size * lanes),
        corpus.device,
        f"fitting {topics:,} topics to {len(corpus):,} documents over {corpus.num_words:,} words",
        "Set a lower truncation, drop rare words, or pass the documents as a list of batches.",
    )
