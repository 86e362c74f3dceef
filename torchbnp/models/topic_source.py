"""What a topic model trains on: whole or in batches, and shared among ranks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from torchbnp.inference.ranks import Ranks
from torchbnp.inference.topics import epochs
from torchbnp.inference.topics.chain import require_room
from torchbnp.inference.topics.corpus import Corpus
from torchbnp.models.documents import Lexicon, as_batches, as_documents, as_vocabulary
from torchbnp.ops.topics import LANES


class Loaded(NamedTuple):
    """This rank's documents, or a sample of them; and what names the data of all ranks."""

    corpus: Corpus
    is_all: bool
    identity: dict[str, Any]


@dataclass
class Source:
    """The user's documents, read again on each pass. New words extend the lexicon.

    Data on an accelerator stays there, and other data goes to ``device``.
    """

    data: Any
    vocabulary: Any
    lexicon: Lexicon
    device: torch.device
    dtype: torch.dtype = torch.float64
    _documents: int = 0
    _fingerprint: float = 0.0

    def load(self, ranks: Ranks, seed: int) -> Loaded:
        """Make the first pass."""
        is_new = not self.lexicon.num_words
        with ranks.together():
            data, are_batches = as_batches(self.data)
            self.data = data if are_batches else [data]
            self.vocabulary = as_vocabulary(self.vocabulary)
            size = epochs.SAMPLE if are_batches else math.inf
            corpus, is_all = epochs.sample(map(self._noted, self), size, seed)
        corpus, self.lexicon = agreed(corpus, self.lexicon, is_new, ranks)
        shards = ranks.gather((is_all, self._documents, self._fingerprint))
        wholes, documents, fingerprint = map(sum, zip(*shards, strict=True))
        identity = {"documents": documents, "words": corpus.num_words, "data": fingerprint}
        return Loaded(corpus, wholes == ranks.size, identity)

    def __iter__(self) -> Iterator[Corpus]:
        documents = 0
        for batch in self.data:
            found = as_documents(batch)
            self.lexicon = self.lexicon.extended(found, self.vocabulary)
            self.device = self.device if found.corpus.device.type == "cpu" else found.corpus.device
            self.dtype, documents = found.dtype, documents + len(found.corpus)
            yield self.lexicon.conform(found, drop_unknown=False).to(self.device)
        if 2 * documents < self._documents:
            raise ValueError(
                f"counts gave {self._documents:,} documents at first, but {documents:,} on a later "
                "pass; each iteration over it must start afresh"
            )

    def _noted(self, batch: Corpus) -> Corpus:
        self._documents += len(batch)
        self._fingerprint += batch.fingerprint()
        return batch


def agreed(corpus: Corpus, lexicon: Lexicon, is_new: bool, ranks: Ranks) -> tuple[Corpus, Lexicon]:
    """A shard with its place among all, and the lexicon that they share.

    An entry that is present was seen at least once, so if the mean count is below one, as for
    tf-idf weights and frequencies, it becomes a new model's unit.
    """
    mass = float(corpus.entries.counts.sum(dtype=torch.float64))
    shards = ranks.gather((lexicon, len(corpus), corpus.size, mass))
    lexicons, sizes, entries, masses = zip(*shards, strict=True)
    if not sum(entries):
        raise ValueError(f"counts has no words in any of its {sum(sizes):,} documents")
    if len({each.vocabulary for each in lexicons}) > 1:
        raise ValueError("the ranks have different vocabularies; pass the same one on each")
    lexicon = replace(lexicon, num_words=max(each.num_words for each in lexicons))
    corpus = replace(corpus, num_words=lexicon.num_words, first=sum(sizes[: ranks.rank]))
    with ranks.together():
        require_room(corpus, LANES)
    if is_new and sum(masses) < sum(entries):
        # Rounded, so that it does not depend on the order of the sum.
        unit = float(f"{sum(masses) / sum(entries):.3g}")
        return corpus.with_counts(corpus.entries.counts / unit), replace(lexicon, unit=unit)
    return corpus, lexicon
