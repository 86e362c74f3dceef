"""Topics for documents that keep coming.

The latest documents are kept in a window and fitted as a corpus would be, beside the fixed counts
of all before them. A search runs when the window has doubled or new documents are a surprise.
Between searches a batch is only added in. A full window joins the past.
"""

import math
from dataclasses import dataclass, replace

from torchbnp.inference.ranks import ALONE
from torchbnp.inference.topics.corpus import Corpus
from torchbnp.inference.topics.local import QUICK, infer, log_likelihood, tally
from torchbnp.inference.topics.posterior import Prior, Topics
from torchbnp.inference.topics.search import Search, Settings

_WINDOW = 2**19  # entries
_FEWEST = 2**10  # entries on which a search is worthwhile beside a past
_PROBED = 0.1  # of a batch's tokens
_MARGIN, _ALARM = 0.1, 100.0  # nats a word, and nats (Page's cumulative sum test, 1954)
_SETTINGS = Settings(max_sweeps=600, tolerance=3e-3)


@dataclass(frozen=True)
class Stream:
    """What ``partial_fit`` carries from one call to the next.

    Attributes:
        window: The documents of the topics' active tally.
        searched: The window's entries at the last search.
        score: That search's nats a withheld word.
        surprise: The nats by which later documents have fallen short of it.
    """

    topics: Topics
    window: Corpus | None = None
    searched: int = 0
    score: float = -math.inf
    surprise: float = 0.0


def follow(stream: Stream | Prior, batch: Corpus, half_life: float | None, seed: int) -> Stream:
    """The stream after one more batch. ``half_life`` is in documents."""
    if isinstance(stream, Prior):
        stream = _searched(stream, batch, seed)
    else:
        topics = stream.topics.widened(batch.num_words)
        if stream.window is None:
            topics = replace(topics, active=topics.whole.scaled(0), past=topics.whole)
        if half_life is not None and topics.past is not None:
            topics = replace(topics, past=topics.past.scaled(0.5 ** (len(batch) / half_life)))
        stream = _taken_in(replace(stream, topics=topics), batch, seed)

    window, topics = stream.window, stream.topics
    assert window is not None
    if window.size < _WINDOW and (half_life is None or len(window) < half_life / 2):
        return stream
    return Stream(replace(topics, active=topics.whole, past=None), score=stream.score)


def _taken_in(stream: Stream, batch: Corpus, seed: int) -> Stream:
    topics = stream.topics
    window = batch if stream.window is None else Corpus.join([stream.window, batch])
    surprise = max(0.0, stream.surprise + _shortfall(topics, batch, stream.score, seed))
    topics = topics.with_active(topics.active.plus(tally(topics, infer(topics, batch))))
    is_doubled = window.size >= 2 * stream.searched
    if topics.past is not None:
        is_much = 4 * float(topics.active.tables.sum()) > float(topics.past.tables.sum())
        is_doubled = is_doubled and is_much and window.size >= _FEWEST
    is_full = window.size >= _WINDOW and window.size > 1.25 * stream.searched
    if is_doubled or is_full or (surprise > _ALARM and window.size > stream.searched * 1.03):
        return _searched(topics, window, seed)
    return replace(stream, topics=topics.heaviest_first(), window=window, surprise=surprise)


def _searched(before: Topics | Prior, window: Corpus, seed: int) -> Stream:
    """With no past to keep, a search starts afresh, so that few early documents do not bind it."""
    named = before if isinstance(before, Topics) else None
    search = Search(window, named.prior if named and not named.past else before, _SETTINGS, seed)
    topics = search.run()
    topics = topics if topics.past else topics.named_after(named, ALONE)
    return Stream(topics, window, window.size, search.history[-1].score)


def _shortfall(topics: Topics, batch: Corpus, expected: float, seed: int) -> float:
    if not math.isfinite(expected):
        return 0.0
    seen, held = batch.divided(_PROBED, seed)
    tokens = float(held.entries.counts.sum())
    return (expected - _MARGIN) * tokens - log_likelihood(topics, seen, held, QUICK)
