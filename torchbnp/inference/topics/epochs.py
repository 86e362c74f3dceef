"""A corpus that comes in batches: a sample of it to search, and passes over all of it."""

import math
from collections.abc import Iterable, Iterator

import torch

from torchbnp.inference.ranks import Ranks
from torchbnp.inference.topics.chain import burst_for
from torchbnp.inference.topics.corpus import Corpus
from torchbnp.inference.topics.local import infer, tally
from torchbnp.inference.topics.posterior import Tally, Topics

SAMPLE = 2**22  # entries
_MOST_EPOCHS = 10
_SETTLED = 10  # times the tolerance: the share of the tokens that may still change topic


def sample(batches: Iterable[Corpus], size: float, seed: int) -> tuple[Corpus, bool]:
    """Documents drawn evenly, with at most about ``size`` entries; and whether they are all."""
    generator, chance, held = torch.Generator().manual_seed(seed), 1.0, 0

    def thinned(part: Corpus, chance: float) -> Corpus:
        index = (torch.rand(len(part), generator=generator) < chance).nonzero()[:, 0]
        return part if chance == 1 else part[index.to(part.device)]

    parts: list[Corpus] = []
    for batch in batches:
        parts.append(thinned(batch, chance))
        held += parts[-1].size
        while held > size and sum(map(len, parts)) > 64:
            parts, chance = [thinned(Corpus.join(parts), 0.75)], 0.75 * chance
            held = parts[0].size
    return Corpus.join(parts), chance == 1


def epochs(
    topics: Topics, batches: Iterable[Corpus], tolerance: float, ranks: Ranks
) -> Iterator[Topics]:
    """The topics after each pass. Nothing is kept of a document from one pass to the next."""
    for done in range(_MOST_EPOCHS):
        burst = burst_for(math.inf) if done else 0  # at first the counts are only a sample's
        blocks = (local for batch in batches for local in infer(topics, batch, burst=burst))
        new = Tally(*(ranks.sum(part)[0] for part in tally(topics, blocks)))
        moved = (new.counts - topics.whole.counts).abs_().sum() / new.counts.sum() / 2
        topics = topics.with_active(new)
        yield topics
        if ranks.from_first((moved <= _SETTLED * tolerance).item):
            return
