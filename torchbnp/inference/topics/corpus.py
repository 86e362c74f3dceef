"""Documents as sparse counts, and their division into seen and withheld tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbnp.ops.topics import Entries

_BLOCK = 2**20  # entries whose temporaries may be held at once
_MIXERS = (-0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)  # SplitMix64's


@dataclass(frozen=True)
class Corpus:
    """``D x V`` counts. ``first`` is the first document's number in the whole of the data."""

    entries: Entries
    num_words: int
    first: int = 0

    def __len__(self) -> int:
        return len(self.entries.starts) - 1

    def __getitem__(self, index: Tensor) -> "Corpus":
        starts, words, counts = self.entries
        sizes = starts.diff()[index]
        new = pad(sizes.cumsum(0), (1, 0))
        at = (starts[index] - new[:-1]).repeat_interleave(sizes)
        at += torch.arange(len(at), device=self.device)
        return Corpus(Entries(new, words[at], counts[at]), self.num_words)

    @staticmethod
    def join(parts: Sequence["Corpus"]) -> "Corpus":
        if len(parts) == 1:
            return parts[0]
        starts, words, counts = zip(*(part.entries for part in parts), strict=True)
        new = pad(torch.cat([each.diff() for each in starts]).cumsum(0), (1, 0))
        width = max(part.num_words for part in parts)
        return Corpus(Entries(new, torch.cat(words), torch.cat(counts)), width, parts[0].first)

    @property
    def device(self) -> torch.device:
        return self.entries.counts.device

    @property
    def size(self) -> int:
        """The number of entries."""
        return len(self.entries.words)

    def to(self, device: torch.device) -> "Corpus":
        return replace(self, entries=Entries(*(tensor.to(device) for tensor in self.entries)))

    def with_counts(self, counts: Tensor) -> "Corpus":
        return replace(self, entries=self.entries._replace(counts=counts))

    def keeping(self, is_kept: Tensor) -> "Corpus":
        """With only some of the entries."""
        if is_kept.all():
            return self
        starts, words, counts = self.entries
        new = pad(is_kept.cumsum(0), (1, 0))[starts]
        return replace(self, entries=Entries(new, words[is_kept], counts[is_kept]))

    def divided(self, fraction: float, seed: int) -> tuple["Corpus", "Corpus"]:
        """The rest of the tokens, and a random ``fraction`` of them."""
        held = self.draw_tokens(fraction, seed)
        rest = self.entries.counts - held
        return self.with_counts(rest).keeping(rest > 0), self.with_counts(held).keeping(held > 0)

    def fingerprint(self) -> float:
        """A number that other counts would change, and that adds up over shards."""
        sums = (
            _uniform(_mix(b.entries.words.long())) @ b.entries.counts.double()
            for b in self.blocks()
        )
        return sum(map(float, sums))

    def lengths(self) -> Tensor:
        """Each document's tokens; float64."""
        starts, _, counts = self.entries
        return torch.segment_reduce(counts.double(), "sum", offsets=starts, unsafe=True)

    def frequencies(self) -> Tensor:
        """Each word's tokens; float64."""
        _, words, counts = self.entries
        blank = counts.new_zeros(self.num_words, dtype=torch.float64)
        return blank.index_put_((words,), counts.double(), accumulate=True)

    def blocks(self, size: int = _BLOCK) -> Iterator["Corpus"]:
        """Runs of whole documents, of about ``size`` entries and documents together."""
        starts, words, counts = self.entries
        if self.size + len(self) <= size:
            yield self
            return
        on_host = starts.cpu()
        ends = on_host + torch.arange(len(on_host))
        cuts = torch.searchsorted(ends, torch.arange(0, int(ends[-1]), size)).tolist()
        cuts = sorted({*cuts, len(self)})
        for first, stop in zip(cuts, cuts[1:], strict=False):
            low, high = int(on_host[first]), int(on_host[stop])
            part = Entries(starts[first : stop + 1] - low, words[low:high], counts[low:high])
            yield Corpus(part, self.num_words, self.first + first)

    def draw_tokens(self, fraction: float, seed: int, documents: float = 1.0) -> Tensor:
        """Each entry's count of a random ``fraction`` of the tokens of some of the ``documents``.

        A count's fractional part goes as one token. The draws depend only on the seed, the word
        and the document's number, so they are the same however the documents are shared out.
        """
        parts = []
        for block in self.blocks():
            _, words, counts = block.entries
            keys = _mix(block.entries.documents() + block.first + _mix(torch.tensor(seed % 2**63)))
            is_open, levels = _uniform(keys) < documents, _uniform(_mix(keys + words))
            whole = counts.floor().double()
            drawn = _binomial(levels * is_open, whole, fraction)
            is_drawn = is_open & ((levels * 2**26).frac_() < fraction)
            parts.append((drawn + is_drawn * (counts - whole)).float())
        return torch.cat(parts)


def _mix(keys: Tensor) -> Tensor:
    for multiplier in _MIXERS:
        keys = (keys + 1) * multiplier
        keys = keys ^ (keys >> 31) & (2**33 - 1)
    return keys


def _uniform(keys: Tensor) -> Tensor:
    return (keys & (2**52 - 1)).double() / 2**52


def _binomial(levels: Tensor, trials: Tensor, chance: float) -> Tensor:
    """Quantiles. Nearly all are 0 or 1, and only the rest are left to SciPy."""
    none = (1 - chance) ** trials
    drawn = (levels > none).double()
    more = (levels > none * (1 + trials * chance / (1 - chance))).nonzero()[:, 0]
    if len(more):
        from scipy import stats  # slow to import

        found = stats.binom.ppf(levels[more].cpu().numpy(), trials[more].cpu().numpy(), chance)
        drawn[more] = torch.from_numpy(found).to(drawn)
    return drawn
