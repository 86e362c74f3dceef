"""A whole fit, with its progress, its checkpoint and its passes over batches."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from torchbnp.inference.checkpoint import Checkpoint
from torchbnp.inference.topics.corpus import Corpus
from torchbnp.inference.topics.epochs import epochs
from torchbnp.inference.topics.posterior import Prior, Topics
from torchbnp.inference.topics.search import Record, Search, Settings

_QUIET_SECONDS = 5


@dataclass
class Fit:
    """A fit's latest state, which is usable whenever the fit stops.

    A fit resumes from its topics alone, so a checkpoint suits any number of processes.
    """

    checkpoint: Checkpoint
    seed: int
    topics: Topics | None = None
    history: list[Record] = field(default_factory=list)
    converged: bool = False
    is_finished: bool = False

    def run(
        self,
        corpus: Corpus,
        batches: Iterable[Corpus] | None,
        first: Topics | Prior,
        settings: Settings,
        progress: bool,
    ) -> None:
        """Search ``corpus``, and then pass over the ``batches`` of which it is a sample, if any."""
        ranks = self.checkpoint.ranks
        if (saved := self.checkpoint.load()) is not None:
            history = [Record(*record) for record in saved["history"]]
            vars(self).update(saved, topics=Topics.unpacked(saved["topics"]), history=history)
        earlier = self.history[-1].sweep if self.history else 0
        hidden = not progress or ranks.rank > 0
        with tqdm(desc="fit", unit=" sweeps", delay=_QUIET_SECONDS, disable=hidden) as bar:

            def report(topics: Topics, record: Record) -> None:
                self.topics = topics
                self.history.append(record)
                status = f"{len(topics)} topics, {record.score:.3f} nats a word"
                bar.set_postfix_str(status, refresh=False)
                bar.update(record.sweep - bar.n)
                self.save()

            if not self.converged:
                self.is_finished = False
                search = Search(corpus, self.topics or first, settings, self.seed, ranks, report)
                self.topics = search.run(earlier)
                self.converged = search.converged
            assert self.topics is not None
            if batches is not None and not self.is_finished:
                for topics in epochs(self.topics, batches, settings.tolerance, ranks):
                    last = self.history[-1]
                    report(topics, last._replace(sweep=last.sweep + 1, kind="epoch"))
        self.topics, self.is_finished = self.topics.heaviest_first(), True
        self.save(now=True)

    def save(self, now: bool = False) -> None:
        self.checkpoint.save(self._packed, now)

    def _packed(self) -> dict[str, Any]:
        assert self.topics is not None
        plain = {name: value for name, value in vars(self).items() if name != "checkpoint"}
        return plain | {"topics": self.topics.packed(), "history": list(map(tuple, self.history))}
