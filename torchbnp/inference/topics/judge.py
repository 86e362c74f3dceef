"""Withheld tokens, on which the smoothing is learned and moves are judged."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.distributions.special import harmonic
from torchbnp.inference.ranks import Ranks
from torchbnp.inference.topics.chain import Chain, total
from torchbnp.inference.topics.corpus import Corpus
from torchbnp.inference.topics.local import proportions
from torchbnp.inference.topics.posterior import Topics
from torchbnp.ops.dispatch import rows_per_chunk
from torchbnp.ops.topics import unfold

_FRACTION, _LARGEST_FRACTION = 0.1, 0.25
_FEW_TOKENS, _MOST_ENTRIES = 200, 2**17
_LONGEST_STEP = 0.7
_TRUST = 10.0  # the information that the tables' estimate of log β is given
_LEAST_SMOOTHING = 1e-4


class Gain(NamedTuple):
    """Nats gained on the withheld tokens, and their standard error."""

    nats: float
    error: float


class Assessment(NamedTuple):
    """Each withheld entry's log-probability; and their slopes and information in ``log (η, β)``."""

    logs: Tensor
    slopes: list[float]
    information: list[float]

    def step(self, which: int, pull: float, stiffness: float) -> float:
        """Of Fisher scoring, with a penalty that has this slope and curvature."""
        step = (self.slopes[which] + pull) / (self.information[which] + stiffness)
        return min(max(step, -_LONGEST_STEP), _LONGEST_STEP)


class _Block(NamedTuple):
    """Some withheld entries. ``weights`` and ``words`` are ``H x K``, the others ``H``."""

    documents: Tensor
    counts: Tensor
    weights: Tensor
    words: Tensor
    probabilities: Tensor


class Judge:
    """A random part of the tokens.

    A withheld token is scored with the rest of its entry left out of the topics, as it would be
    in a new document. Otherwise a topic could gain by learning one document by heart.

    Attributes:
        seen: The corpus less these tokens, with the same entries.
        tokens: Their number, over all processes.
    """

    def __init__(self, corpus: Corpus, seed: int, ranks: Ranks) -> None:
        counts = corpus.entries.counts
        sums = [counts, 1 - (1 - _FRACTION) ** counts.ceil()]
        tokens, entries = total(
            ranks, torch.stack([s.sum(dtype=torch.float64) for s in sums])
        ).tolist()
        fraction = min(max(_FRACTION, _FEW_TOKENS / tokens), _LARGEST_FRACTION)
        withheld = corpus.draw_tokens(fraction, seed, _MOST_ENTRIES / entries)
        self.seen, self.ranks = corpus.with_counts(counts - withheld), ranks
        self._index = withheld.nonzero()[:, 0]
        self._counts = withheld[self._index]
        self._documents = torch.searchsorted(corpus.entries.starts, self._index, right=True) - 1
        self.tokens = float(total(ranks, self._counts.sum(dtype=torch.float64)))

    def assess(self, chain: Chain) -> Assessment:
        """Score the tokens at the chain's state."""
        topics, num_words, logs = chain.topics, chain.corpus.num_words, []
        eta, beta = topics.smoothing, topics.group_concentration
        totals, sums = topics.sizes + num_words * eta, chain.lengths.new_zeros(2, 2)
        for documents, counts, weights, words, probabilities in self._blocks(chain, len(topics)):
            logs.append(probabilities.log())
            by_eta = (weights * (eta / totals)).mul_(1 - num_words * words).sum(1) / probabilities
            by_beta = (words * topics.document_prior).sum(1) / probabilities - beta
            slopes = torch.stack([by_eta, by_beta / (chain.lengths[documents] + beta)])
            sums += (torch.stack([slopes, slopes.square()]) * counts).sum(-1)
        return Assessment(torch.cat(logs), *total(self.ranks, sums).tolist())

    def learn(self, chain: Chain, found: Assessment) -> Topics:
        """The topics, with a step of the smoothing and of the group concentration.

        ``η ~ Gamma(1, 1)`` climbs the withheld tokens' score. ``β`` takes Minka's (2000) step from
        the tables. Expected counts are more even than true ones, so that overstates it, and the
        tokens may pull it lower. Past documents vote for the present values.
        """
        topics, lengths = chain.topics, chain.lengths
        eta, beta = topics.smoothing, topics.group_concentration
        tables = float(topics.active.tables.sum())
        say = (tables + 1) / (float(topics.whole.tables.sum()) + 1)
        if topics.prior.smoothing is None:
            eta = max(eta * math.exp(say * found.step(0, 1 - eta, 2 + eta)), _LEAST_SMOOTHING)
        if topics.prior.group_concentration is None and len(topics) > 1:
            later = harmonic(lengths.new_tensor(beta + 1), (lengths - 1).clamp(min=0))
            expected = float(total(self.ranks, (lengths.clamp(max=1) + beta * later).sum()))
            step = math.log((tables + 1) / (expected + 1))
            beta *= math.exp(say * min(step, found.step(1, _TRUST * step, _TRUST)))
        return replace(topics, smoothing=eta, group_concentration=beta)

    def score(self, logs: Tensor) -> float:
        """Nats a withheld token."""
        return float(total(self.ranks, logs.double() @ self._counts.double())) / (self.tokens or 1)

    def compare(self, logs: Tensor, before: Tensor) -> Gain:
        change, counts = (logs - before).double(), self._counts.double()
        sums = torch.stack([change @ counts, change.square() @ (counts * counts.clamp(max=1))])
        nats, variance = total(self.ranks, sums).tolist()
        return Gain(nats, variance**0.5)

    def merges(self, chain: Chain, pairs: Tensor) -> Tensor:
        """The nats that each of ``2 x P`` merges would gain by itself, before any sweep."""
        (a, b), eta, num_words = pairs, chain.topics.smoothing, chain.corpus.num_words
        totals, nats = chain.topics.sizes + num_words * eta, chain.lengths.new_zeros(len(a))
        joined = (totals[a] + totals[b] - num_words * eta)[:, None]
        for _, counts, weights, words, probabilities in self._blocks(chain, len(a)):
            weights = (weights / probabilities[:, None]).T.contiguous()
            terms, words = weights * words.T, (words * totals - eta / 2).T.contiguous()
            change = _pair_sums(weights, pairs).mul_(_pair_sums(words, pairs)).div_(joined)
            change = change.sub_(_pair_sums(terms, pairs)).add_(1).clamp_(min=1e-6).log_()
            nats += change.mul_(counts).sum(1, dtype=torch.float64)
        return total(self.ranks, nats).cpu()

    def _blocks(self, chain: Chain, width: int) -> Iterator[_Block]:
        topics, (_, words, seen) = chain.topics, chain.corpus.entries
        size, lanes = len(topics), chain.shares.shape[1]
        totals = topics.sizes + chain.corpus.num_words * topics.smoothing
        step = rows_per_chunk(4 * max(width, size), seen.device)
        parts = (each.split(step) for each in (self._index, self._documents, self._counts))
        for index, documents, counts in zip(*parts, strict=True):
            own = unfold(chain.shares[index], size + -size % lanes)[:, :size]
            own *= seen[index, None].clamp(max=chain.burst)
            found = topics.whole.counts[words[index]].sub_(own).clamp_(min=0)
            found = found.add_(topics.smoothing).div_(totals)
            weights = proportions(topics, chain.document_counts[documents])
            yield _Block(documents, counts, weights, found, (weights * found).sum(1))


def _pair_sums(rows: Tensor, pairs: Tensor) -> Tensor:
    return rows.index_select(0, pairs[0]).add_(rows.index_select(0, pairs[1]))
