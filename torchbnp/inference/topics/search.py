"""A whole fit: sweeps and moves judged on withheld tokens, and then a polish on all of them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.inference.ranks import ALONE, Ranks
from torchbnp.inference.topics import moves
from torchbnp.inference.topics.chain import Chain, State
from torchbnp.inference.topics.corpus import Corpus
from torchbnp.inference.topics.judge import Judge
from torchbnp.inference.topics.local import document_counts
from torchbnp.inference.topics.posterior import Prior, Topics

_ROUND = 10  # sweeps
_GRACE = 3  # rounds in which new topics may grow apart before they are judged
_THINNING = 0.4, 0.5, 0.5, 0.6, 1.0  # of a crowd's excess: what each round merges away
_POLISH, _AVERAGED = 80, 20  # sweeps
_TRICKLE = 0.03  # of the topics: among many, a few merges a round pass by chance
_FEW = 4  # merges, of which one is tried alone if together they fail
_CLEAR = 0.75  # a fit that ends with more of the topics that it tried has no clear number
_WORTH = 0.1  # of the tolerance: the nats a word that each added topic must gain


class Record(NamedTuple):
    """One event of a fit: ``"sweeps"``, ``"merge"``, ``"split"``, ``"undo"`` or ``"epoch"``.

    ``score`` is the latest in nats a withheld word.
    """

    sweep: int
    kind: str
    num_components: int
    score: float


class Settings(NamedTuple):
    max_sweeps: int = 2000
    tolerance: float = 1e-3


Report = Callable[[Topics, Record], None]


class _Mark(NamedTuple):
    """A state to compare with or go back to."""

    state: State
    logs: Tensor
    score: float


class _OutOfSweeps(Exception):
    pass


class Search:
    """Settles the topics, then splits them and settles again for as long as that gains.

    Attributes:
        history: What it has done.
        converged: Whether it stopped by itself.
    """

    def __init__(
        self,
        corpus: Corpus,
        first: Topics | Prior,
        settings: Settings,
        seed: int,
        ranks: Ranks = ALONE,
        report: Report = lambda topics, record: None,
    ) -> None:
        self.corpus, self.settings, self._report = corpus, settings, report
        self._generator = torch.Generator().manual_seed(seed)
        self._judge = Judge(corpus, seed, ranks)
        self._before = first if isinstance(first, Topics) else None
        self._prior = first.prior if isinstance(first, Topics) else first
        self._polish = min(_POLISH, (settings.max_sweeps + 2) // 3)
        if isinstance(first, Topics):
            state = State(first, document_counts(first, self._judge.seen, _ROUND))
        else:
            has_time = settings.max_sweeps - self._polish >= (_GRACE + len(_THINNING)) * _ROUND
            state = moves.start(corpus, first, self._generator, ranks, may_crowd=has_time)
        self.chain = Chain(self._judge.seen, state, ranks)
        self._worth = _WORTH * settings.tolerance * self._judge.tokens
        self.history: list[Record] = []
        self.converged, self._score, self._logs = False, -math.inf, torch.empty(0)

    def run(self, sweeps_done: int = 0) -> Topics:
        """The fitted topics, heaviest first."""
        chain = self.chain
        chain.sweeps = sweeps_done
        try:
            if chain.topics.prior != self._prior:
                self._thin()
            self._settle(_GRACE if self._before is None and not self.history else 1)
            if self._grow():
                self._prune()
            self.converged = True
        except _OutOfSweeps:
            pass
        chain.read(self.corpus)
        averaged = min(_AVERAGED, (self._polish + 1) // 2)
        for done in range(averaged, self._polish, _ROUND):
            chain.advance(min(_ROUND, self._polish - done))
        chain.advance(averaged, calm=True)
        self._note("sweeps")
        return chain.topics.heaviest_first().named_after(self._before, chain.ranks)

    def _thin(self) -> None:
        """Let a crowd of topics grow apart, and force the cheapest merges down to the truncation.

        Topics that start within it stay of like sizes. Text is served better by a few broad ones
        and many narrow ones, and only a crowd has room to find the narrow ones.
        """
        assert self._prior.truncation is not None
        for _ in range(_GRACE - 1):
            self._round()
        for share in _THINNING:
            self._round()
            number = math.ceil(share * (len(self.chain.topics) - self._prior.truncation))
            pairs, _ = moves.rank_merges(self.chain, self._judge)
            state = moves.merge(self.chain.state, pairs[:, :number])
            self._move("merge", state if share < 1 else moves.within(state, self._prior))
        self._round()

    def _grow(self) -> bool:
        """Double the topics, or fill the truncation, while the new ones earn their keep.

        Returns:
            Whether the data have a clear number of topics: one that splitting hardly raised.
        """
        added = 0
        while moves.room_to_split(self.chain.topics):
            before, size = self._mark(), len(self.chain.topics)
            self._move("split", moves.split(before.state, self._generator))
            self._settle(_GRACE)
            gain = self._judge.compare(self._logs, before.logs)
            added = len(self.chain.topics) - size
            if gain.nats < self._worth * max(added, 0):
                self._undo(before)
                added = 0
            if added <= 0 or gain.nats < max(2 * gain.error, _FEW * self._worth * added):
                break
        most = max(record.num_components for record in self.history)
        return len(self.chain.topics) <= _CLEAR * most and added <= max(8, most / 16)

    def _prune(self) -> None:
        """Try the cheapest merges that lose at first: a blend of other topics goes only so."""
        if self.history[-1].kind == "undo":
            self._round()
        best, most = self._mark(), len(self.chain.topics)
        while True:
            pairs, margins = moves.rank_merges(self.chain, self._judge)
            if not len(margins):
                return
            number = min(most, max(1, int((margins > margins.median() / 2).sum())))
            before = self._mark()
            self._move("merge", moves.merge(before.state, pairs[:, :number]))
            self._settle(_GRACE - 1)
            removed = len(best.state.topics) - len(self.chain.topics)
            gain = self._judge.compare(self._logs, best.logs)
            if gain.nats + gain.error + 1 < -(self._worth + 1) * removed:
                self._undo(before)
                if not 1 < number <= _FEW:
                    return
                most = 1
                self._round()
            elif self._score > best.score:
                best = self._mark()

    def _settle(self, grace: int) -> None:
        """Sweep, and after ``grace`` rounds merge too, until neither changes much."""
        for _ in range(grace - 1):
            self._round()
        is_trickle = False
        while True:
            previous, size = self._score, len(self.chain.topics)
            self._round()
            pairs, margins = moves.rank_merges(self.chain, self._judge)
            state, pairs = self.chain.state, pairs[:, margins > 0]
            state = moves.without_empty(moves.merge(state, pairs) if pairs.shape[1] else state)
            removed = size - len(state.topics)
            was_trickle, is_trickle = is_trickle, removed <= _TRICKLE * size
            is_quiet = not removed or (was_trickle and is_trickle)
            if is_quiet and self._score - previous < self.settings.tolerance:
                return
            if removed:
                self._move("merge", state)

    def _round(self) -> None:
        chain, judge = self.chain, self._judge
        left = self.settings.max_sweeps - self._polish - chain.sweeps
        if left <= 0:
            raise _OutOfSweeps
        is_young = self._before is None and chain.sweeps < _GRACE * _ROUND
        chain.advance(min(left, _ROUND), bold=is_young)
        found = judge.assess(chain)
        chain.topics = judge.learn(chain, found)
        self._logs, self._score = found.logs, judge.score(found.logs)
        self._note("sweeps")

    def _mark(self) -> _Mark:
        state = State(self.chain.topics, self.chain.document_counts.clone())
        return _Mark(state, self._logs, self._score)

    def _undo(self, mark: _Mark) -> None:
        self._logs, self._score = mark.logs, mark.score
        self._move("undo", mark.state)

    def _move(self, kind: str, state: State) -> None:
        self.chain.restart(state)
        self._note(kind)

    def _note(self, kind: str) -> None:
        topics = self.chain.topics
        if topics.prior != self._prior:  # a fit may be stopped at any report
            topics = moves.within(self.chain.state, self._prior).topics
        self.history.append(Record(self.chain.sweeps, kind, len(topics), self._score))
        self._report(topics, self.history[-1])
