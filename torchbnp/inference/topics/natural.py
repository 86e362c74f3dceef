"""A topic model's bound and steps under ``NaturalELBO``."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.distributions import kl_divergence

from torchbnp.allocations.seats import Seats, log_normalizer
from torchbnp.distributions import Dirichlet
from torchbnp.inference.learner import check_step_size
from torchbnp.inference.natural_elbo import NaturalELBO
from torchbnp.inference.stochastic import step_size
from torchbnp.inference.topics.chain import burst_for
from torchbnp.inference.topics.corpus import Corpus
from torchbnp.inference.topics.epochs import sample
from torchbnp.inference.topics.local import Local, infer, tally
from torchbnp.inference.topics.posterior import Prior, Tally, Topics
from torchbnp.inference.topics.search import Search, Settings
from torchbnp.inputs import as_seed

_FIRST, _REMEMBERED = 2**16, 2**19  # entries on which the first search runs, and later ones


def bound(topics: Topics, batch: Corpus, total: int) -> tuple[Tensor, Tally]:
    """A lower bound on the log-probability of ``total`` such documents, and their tally.

    Assignments, topics and top sticks are independent, and documents' weights are integrated out.
    """
    eta, sticks, scale = topics.smoothing, topics.sticks(), total / len(batch)
    top = sticks.posterior(topics.whole.tables[:, None])
    priors = topics.group_concentration * top.expected_log_weights[: len(topics), None].exp()
    priors = priors.clamp(min=1e-300).to(batch.device)
    lengths = batch.lengths()
    terms = [-log_normalizer(lengths.new_tensor(topics.group_concentration), lengths).sum()]

    def scored(local: Local) -> Local:
        counts = local.document_counts.double().T
        seats = Seats(counts, counts.new_zeros(counts.shape[1], dtype=torch.long), 1)
        terms.append(seats.log_rising(priors).sum() + local.entropy())
        return local

    target = tally(topics, map(scored, infer(topics, batch, burst=burst_for(total)))).scaled(scale)
    words = Dirichlet(topics.whole.counts.T.double() + eta, validate_args=False)
    prior = Dirichlet(lengths.new_full((batch.num_words,), eta), validate_args=False)
    emitted = (target.counts.T * words.expected_log_weights).sum()
    divergence = kl_divergence(words, prior).sum() + float(sticks.kl(top))
    return scale * torch.stack(terms).sum() + emitted - divergence, target


def start(prior: Prior, corpus: Corpus, total: int) -> tuple[Topics, int]:
    """Topics for ``total`` documents like these, and how many the search saw."""
    return _searched(prior, corpus, total, _FIRST)


class Learner:
    """The schedule of one topic model's steps and searches.

    A search waits for as many documents as the last one saw, since fewer support fewer topics.
    """

    def __init__(self) -> None:
        self.steps, self.remembered, self.has_searched_all = 0, list[Corpus](), False

    def learn(
        self, elbo: NaturalELBO, topics: Topics, target: Tally, batch: Corpus, total: int
    ) -> Topics:
        size = elbo.step_size(self.steps) if callable(elbo.step_size) else elbo.step_size
        size = check_step_size(step_size(self.steps, len(batch) / total) if size is None else size)
        self.steps += 1
        mean = topics.whole.scaled(1 - size).plus(target.scaled(size))
        return replace(topics, past=None).with_active(mean).heaviest_first()

    def search(
        self, elbo: NaturalELBO, topics: Topics, given: Corpus, total: int, searched: int
    ) -> tuple[Topics, int]:
        """The topics after a search, if one is due, and the most documents that any has seen."""
        if elbo.moves_every is None or self.has_searched_all:
            return topics, searched
        documents, entries = sum(map(len, self.remembered)), sum(p.size for p in self.remembered)
        if documents < total and entries < _REMEMBERED:
            self.remembered.append(given)
            documents, entries = documents + len(given), entries + given.size
        is_all = documents >= total or entries >= _REMEMBERED
        if self.steps % elbo.moves_every or not (is_all or documents >= 2 * searched):
            return topics, searched
        corpus, self.has_searched_all = Corpus.join(self.remembered), is_all
        if is_all:
            self.remembered = []
        if not entries or min(documents, documents * _REMEMBERED / entries) < min(searched, total):
            return topics, searched
        return _searched(topics, corpus, total, _REMEMBERED)


def _searched(first: Topics | Prior, corpus: Corpus, total: int, size: int) -> tuple[Topics, int]:
    seed = as_seed(None)
    corpus = sample([corpus], size, seed)[0]
    share = len(corpus) / total
    if isinstance(first, Topics):
        first = replace(first, active=first.whole.scaled(share), past=None)
    topics = Search(corpus, first, Settings(), seed).run()
    return replace(topics, active=topics.active.scaled(1 / share)), len(corpus)
