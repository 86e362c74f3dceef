"""What a fit finds, and what a fitted model answers."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.topics.planted_topics import disjoint, distances, draw, planted
from torchbnp import HDPTopicModel
from torchbnp.inputs import NotFittedError

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def model():
    return HDPTopicModel().fit(disjoint(), vocabulary=[f"w{n}" for n in range(30)], seed=0)


def completion(topics, prior, seen, held):
    """Nats a held-out word, with proportions by plain fixed-point iteration."""
    seen, shares = seen.toarray(), np.ones((seen.shape[0], len(topics)))
    for _ in range(100):
        shares = prior + shares * ((seen / (shares @ topics + 1e-300)) @ topics.T)
    cells = shares / shares.sum(1, keepdims=True) @ topics
    return (held.toarray() * np.log(cells + 1e-300)).sum() / held.sum()


@pytest.mark.parametrize("size", [3, 10, 25])
def test_planted_topics_are_found_at_any_truncation(size):
    counts, topics, shares = planted(size, 300 + 40 * size, length=200)
    fits = [HDPTopicModel(truncation=t).fit(counts, seed=0) for t in (50, 200)]
    new = np.random.default_rng(1).dirichlet(np.full(size, 1.5 / size), 200)
    test = draw(new, topics, 80, 1), draw(new, topics, 40, 2)
    best = completion(topics, 1.5 / size, *test)
    for fit in fits:
        assert abs(fit.num_topics - size) <= 1
        prior = fit.group_concentration * fit.weights.numpy()
        assert completion(fit.topics.numpy(), prior, *test) > best - 0.02
        assert fit.score(*test) > best - 0.02
        assert 0.6 < fit.group_concentration < 3
        assert 0.02 < fit.smoothing < 0.2
        assert fit.converged


@pytest.mark.parametrize(
    "shape",
    [
        {"documents": 3000, "length": 5},
        {"documents": 80, "length": 10**6},
        {"documents": 300, "words": 25, "eta": 0.1},
    ],
    ids=["short documents", "huge counts", "few words"],
)
def test_other_kinds_of_corpus(shape):
    counts, topics, _ = planted(5, **shape)
    fit = HDPTopicModel().fit(counts, seed=0)
    assert fit.num_topics == 5
    assert distances(fit, topics).max() < 0.15


@pytest.mark.parametrize("scale", [0.37, 1e-4])
def test_fractional_counts(scale):
    counts, topics, _ = planted(5, 300)
    fit = HDPTopicModel().fit(counts * scale, seed=0)
    assert fit.num_topics == 5
    assert distances(fit, topics).max() < 0.1
    assert fit.transform(counts * scale).amax(1).mean() > 0.5


def test_counts_of_wildly_different_sizes():
    counts = np.full((120, 5), 1e-21)
    counts[0, 0] = 1
    fit = HDPTopicModel().fit(counts, seed=0)
    assert fit.transform(counts).isfinite().all()
    with pytest.raises(ValueError, match="rescale"):
        fit.score(counts * 1e14)


def test_a_vocabulary_as_large_as_the_corpus_does_not_smooth_the_topics_away():
    counts = planted(8, 100, words=6000, length=100, beta=0.3, eta=0.05).counts
    assert abs(HDPTopicModel().fit(counts, seed=0).num_topics - 8) <= 1


def test_words_with_no_structure_are_one_topic():
    assert HDPTopicModel().fit(planted(1, 200).counts, seed=0).num_topics == 1


def test_the_count_grows_beyond_the_start():
    fit = HDPTopicModel().fit(disjoint(24, 240, words=4), seed=0)
    assert fit.history[0].num_components < 23 <= fit.num_topics <= 25


def test_three_documents_with_words_of_their_own_are_three_topics():
    assert HDPTopicModel().fit(disjoint(documents=3, length=100), seed=0).num_topics == 3


def test_disjoint_groups_are_three_topics(model, device):
    fit = HDPTopicModel(truncation=150).to(device).fit(disjoint(), seed=1)
    assert fit.num_topics == model.num_topics == 3
    assert fit.topics.device.type == fit.transform(disjoint()).device.type == device.type
    assert sorted(map(sorted, fit.top_words(10))) == [list(range(n, n + 10)) for n in (0, 10, 20)]


def test_a_seed_repeats_a_fit_and_leaves_the_global_generator(device):
    counts, before = planted(20, 200).counts, torch.get_rng_state()
    first, second = (HDPTopicModel().to(device).fit(counts, seed=5) for _ in range(2))
    assert torch.equal(first.topics, second.topics)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "counts",
    [[[1]], [[2, 0, 1]], [[3], [1]], [[1, 1, 0], [0, 1, 1], [0, 0, 0], [1, 0, 0]], np.eye(4)],
)
@pytest.mark.parametrize("truncation", [None, 1])
def test_tiny_corpora_give_a_finite_fit(counts, truncation):
    fit = HDPTopicModel(truncation=truncation).fit(counts, seed=0)
    for rows in fit.topics, fit.transform(counts), fit.weights[None]:
        assert_close(rows.sum(1), torch.ones(len(rows)).double())
        assert (rows > 0).all()


def test_a_short_document_is_not_one_hot(model):
    shares = model.transform([[(0, 12), (15, 3)]])[0].sort(descending=True).values
    assert shares.tolist() == pytest.approx([0.8, 0.2, 0], abs=0.05)
    assert shares.min() > 0
    assert float(shares.sum()) == pytest.approx(1)


def test_empty_documents_and_unseen_words_get_the_prior():
    counts = np.pad(disjoint().toarray()[:-10], ((0, 1), (0, 1)))
    fit = HDPTopicModel().fit(counts, seed=0)
    assert_close(fit.transform([[], [(30, 4)], [(99, 1)]]), fit.weights.expand(3, -1))
    assert fit.transform(counts[:0]).shape == (0, 3)


def test_a_document_s_proportions_are_its_own(model, device):
    counts, model = planted(3, 20, words=30).counts, copy.deepcopy(model).to(device)
    assert_close(model.transform(counts[[7, 2]]), model(counts)[[7, 2]])


def test_results(model):
    counts = disjoint(seed=1)
    assert model.score(counts) == pytest.approx(-np.log(10), abs=0.05)
    for words, rows in zip(model.top_words(3, 0.5), model.top_documents(counts, 4), strict=True):
        assert {int(word[1:]) // 10 for word in words} == set((rows % 3).tolist())
    assert (model.weights.diff() <= 0).all()
    arrays = model.pyldavis(counts)
    assert arrays["doc_topic_dists"].shape == (60, 3)
    assert arrays["vocab"] == list(model.vocabulary)
    assert arrays["term_frequency"].tolist() == counts.sum(0).tolist()
    assert (arrays["doc_lengths"] == 30).all()


def test_given_values_stay():
    given = {"concentration": 2.0, "group_concentration": 0.5, "smoothing": 0.1}
    fit = HDPTopicModel(**given).fit(disjoint(), seed=0)
    assert {name: getattr(fit._topics(), name) for name in given} == given


def test_limits_are_reported():
    with pytest.warns(UserWarning, match="2 of the 2 topics allowed"):
        assert HDPTopicModel(truncation=2).fit(disjoint(), seed=0).num_topics == 2
    for limit in 1, 25:
        with pytest.warns(UserWarning, match=f"max_sweeps={limit} was"):
            fit = HDPTopicModel().fit(disjoint(), seed=0, max_sweeps=limit)
        assert (fit.converged, fit.history[-1].sweep) == (False, limit)
    with pytest.raises(MemoryError, match="2,000,000,001 words"):
        HDPTopicModel().fit([[(2 * 10**9, 1)]])
    with pytest.raises(NotFittedError):
        HDPTopicModel().transform(disjoint())


def test_a_warm_start_keeps_the_names(model, device):
    counts = torch.tensor(disjoint(seed=2).toarray(), device=device)
    warm = copy.deepcopy(model).fit(counts, warm_start=True, seed=0).cpu()
    assert_close(*(m.topics[m.component_ids.argsort()] for m in (warm, model)), atol=0.08, rtol=0)


def test_state_survives(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    loaded = HDPTopicModel()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(other.transform(disjoint()), model.transform(disjoint()))
        assert (other.vocabulary, other.history) == (model.vocabulary, model.history)
    assert loaded.half().topics.dtype == torch.half
    assert torch.equal(loaded.double().topics, model.topics)
    with pytest.raises(ValueError, match="lacks"):
        loaded.load_state_dict({"_extra_state": model.get_extra_state()}, strict=False)


def test_a_tight_truncation_is_filled_with_true_topics_and_never_passed(device):
    counts, topics, _ = planted(8, 400)
    with pytest.warns(UserWarning, match="8 of the 8 topics allowed"):
        fit = HDPTopicModel(truncation=8).to(device).fit(counts, seed=0)
    assert distances(fit, topics).max() < 0.1
    assert fit.truncation == max(record.num_components for record in fit.history) == 8
