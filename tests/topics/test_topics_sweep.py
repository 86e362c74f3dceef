"""The collapsed updates against enumeration, and each fused sweep against the plain one."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import sparse, special, stats
from torch.testing import assert_close

from torchbnp import HDPTopicModel
from torchbnp.inference.topics.local import document_counts
from torchbnp.inference.topics.posterior import Prior, Tally, Topics, seat
from torchbnp.models.documents import as_documents
from torchbnp.ops import topics as ops

ETA = 0.3


def corpus_of(counts):
    return as_documents(counts).corpus


def given_for(corpus, counts, prior, burst=1.0, step=0, fresh=False, passes=1):
    totals, scales = counts.sum(0) + len(counts) * ETA, ops.scales_for(corpus.frequencies())
    return ops.Sweep(counts, totals, prior, scales, ETA, burst, 0, step, fresh, passes)


def sums_of(corpus, shares, size):
    each = ops.unfold(shares, size) * corpus.entries.counts[:, None]
    by_document = torch.zeros(len(corpus), size).index_add_(0, corpus.entries.documents(), each)
    return by_document, torch.zeros(corpus.num_words, size).index_add_(
        0, corpus.entries.words, each
    )


def log_joint(z, documents, words, prior, num_words):
    """The collapsed probability of tokens and their topics, up to a constant."""
    by_document, by_word = (
        np.zeros((max(documents) + 1, len(prior))),
        np.zeros((num_words, len(prior))),
    )
    np.add.at(by_document, (documents, z), 1)
    np.add.at(by_word, (words, z), 1)
    normalizers = special.gammaln(by_word.sum(0) + num_words * ETA).sum()
    return (
        special.gammaln(by_document + prior).sum()
        + special.gammaln(by_word + ETA).sum()
        - normalizers
    )


@pytest.mark.parametrize("sweep", [ops.sweep, ops.plain_sweep])
def test_an_update_from_known_assignments_is_the_exact_conditional(sweep):
    corpus = corpus_of([[1, 1, 0, 1], [0, 1, 1, 0], [1, 0, 1, 1]])
    documents, words = corpus.entries.documents().numpy(), corpus.entries.words.numpy()
    z, prior = np.array([0, 1, 0, 2, 1, 0, 1, 1]), np.array([0.7, 0.2, 1.1])
    shares = torch.eye(16)[z].view(torch.int32)
    by_document, by_word = sums_of(corpus, shares, 16)
    padded = torch.tensor([*prior, *[0] * 13]).float()
    sweep(corpus.entries, shares, by_document, given_for(corpus, by_word, padded))
    for token in corpus.entries.starts[:-1].tolist():  # the later ones see updated documents
        choices = [np.where(np.arange(len(z)) == token, k, z) for k in range(3)]
        exact = special.softmax([log_joint(c, documents, words, prior, 4) for c in choices])
        assert ops.unfold(shares, 16)[token, :3].numpy() == pytest.approx(exact, abs=1e-4)


def test_the_fixed_point_is_near_the_enumerated_marginals():
    corpus = corpus_of([[1, 1, 0, 1], [0, 1, 1, 0], [1, 0, 1, 1]])
    documents, words = corpus.entries.documents().numpy(), corpus.entries.words.numpy()
    prior, every = np.array([2.0, 0.8]), np.array(list(itertools.product(range(2), repeat=8)))
    exact = special.softmax([log_joint(z, documents, words, prior, 4) for z in every]) @ every
    shares, by_document, by_word = torch.zeros(8, 16).int(), torch.zeros(3, 16), torch.zeros(4, 16)
    for step in range(50):
        given = given_for(corpus, by_word, torch.tensor([*prior, *[0] * 14]).float(), step=step)
        by_word = ops.sweep(corpus.entries, shares, by_document, given) / given.scales[:, None]
    assert ops.unfold(shares, 16)[:, 1].numpy() == pytest.approx(exact, abs=0.05)


def fixed_topics(counts, tables, beta):
    tally = Tally(torch.tensor(counts).float(), torch.tensor(tables).double())
    return Topics(Prior(), tally, None, torch.arange(len(tables)), len(tables), 1.0, beta, ETA)


@pytest.mark.parametrize(("words", "tolerance"), [([1], 1e-4), ([0, 0, 1, 2, 2, 2], 0.1)])
def test_a_new_document_gets_its_enumerated_posterior_mean(words, tolerance):
    topics = fixed_topics([[9, 1, 0], [4, 5, 1], [0, 3, 9]], [5, 3, 2], 1.5)
    prior, phi = topics.document_prior.numpy(), topics.probabilities().numpy()
    every = np.array(list(itertools.product(range(3), repeat=len(words))))
    counts = np.eye(3)[every].sum(1)
    logs = np.log(phi[words, every]).sum(1) + special.gammaln(counts + prior).sum(1)
    found = document_counts(topics, corpus_of([np.bincount(words, minlength=3)]))[0].numpy()
    assert found == pytest.approx(special.softmax(logs) @ counts, abs=tolerance * len(words))


def test_tables_are_those_of_the_chinese_restaurant():
    topics = fixed_topics([[1, 1]], [3, 1], 2.0)
    counts = torch.tensor([[5.0, 0.25], [1.0, 3.0]])
    a, b = topics.document_prior.tolist()
    exact = [sum(a / (a + i) for i in range(5)) + 1, 0.25 + sum(b / (b + i) for i in range(3))]
    assert seat(topics, counts).tolist() == pytest.approx(exact, rel=1e-5)


def problem(size, width, documents=5):
    counts = torch.poisson(torch.rand(documents, 40) ** 4 * 6) * (torch.rand(documents, 1) + 0.5)
    counts[1], counts[2, 2:] = 0, 0
    corpus, prior = corpus_of(counts), torch.rand(size) * (torch.arange(size) < size - 3)
    shares = ops._fold(torch.rand(corpus.size, size) ** 8 * prior, torch.rand(corpus.size), width)
    return corpus, shares, *sums_of(corpus, shares, size), prior


CASES = [(16, 16, {}), (80, 16, {"burst": 4.0}), (96, 48, {"fresh": True, "step": 9})]
CASES += [(48, 48, {"burst": 0.0, "fresh": True, "passes": 5})]


def check_against_plain(sweep, device, size, width, options):
    corpus, shares, by_document, by_word, prior = problem(size, width)
    given = given_for(corpus, by_word, prior, **options)._replace(first=7)
    moved = ops.Sweep(*(x.to(device) if torch.is_tensor(x) else x for x in given))
    state = shares.to(device, copy=True), by_document.to(device, copy=True)
    found = sweep(corpus.to(device).entries, *state, moved).cpu() / given.scales[:, None]
    expected = ops.plain_sweep(corpus.entries, shares, by_document, given) / given.scales[:, None]
    assert_close(ops.unfold(state[0].cpu(), size), ops.unfold(shares, size), rtol=1e-3, atol=1e-6)
    assert_close((state[1].cpu(), found), (by_document, expected), rtol=1e-3, atol=1e-5)
    assert_close((by_document, expected), sums_of(corpus, shares, size))


@pytest.mark.parametrize("case", CASES)
def test_the_sweep_matches_its_plain_form(device, case):
    check_against_plain(ops.sweep, device, *case)


@pytest.mark.parametrize("case", CASES)
def test_the_triton_sweep_matches_the_plain_form(triton_device, case):
    from torchbnp.ops import topics_cuda

    check_against_plain(topics_cuda.sweep, triton_device, *case)


def test_folding_is_unbiased():
    odds, draws = torch.rand(1, 64) ** 4, (torch.arange(4000) + 0.5) / 4000
    mean = ops.unfold(ops._fold(odds.expand(4000, -1), draws, 16), 64).mean(0)
    assert_close(mean, odds[0] / odds.sum(), rtol=0, atol=1e-4)


def test_threads_do_not_change_a_sweep():
    corpus, shares, by_document, by_word, prior = problem(48, 16, documents=900)
    results = []
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            state = shares.clone(), by_document.clone()
            results.append(
                (ops.sweep(corpus.entries, *state, given_for(corpus, by_word, prior)), *state)
            )
    finally:
        torch.set_num_threads(1)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("count", [1, 4, 10**6])
def test_withheld_tokens_are_binomial_however_documents_are_divided(count):
    corpus = corpus_of(sparse.csr_array(np.full((200, 50), count)))
    drawn = corpus.draw_tokens(0.1, seed=3)
    assert torch.equal(drawn, torch.cat([b.draw_tokens(0.1, seed=3) for b in corpus.blocks(700)]))
    law = stats.binom(count, 0.1)
    assert abs(drawn.double().mean() - law.mean()) < 4 * law.std() / math.sqrt(len(drawn))
    assert float(drawn.double().var()) == pytest.approx(law.var(), rel=0.1)


def test_proportions_do_not_depend_on_the_blocks(monkeypatch):
    counts = torch.poisson(20 * torch.rand(60, 3) ** 4 @ torch.rand(3, 40) ** 8)
    counts[30] += 1  # a later block is the largest
    model = HDPTopicModel().fit(counts, seed=0)
    whole = model.transform(counts)
    monkeypatch.setattr("torchbnp.inference.topics.local.rows_per_chunk", lambda *_: 5)
    torch.testing.assert_close(model.transform(counts), whole)
