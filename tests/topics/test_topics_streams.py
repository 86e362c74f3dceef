"""Streams, batches, checkpoints and interruptions."""

import copy

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.topics.planted_topics import disjoint, distances, draw, planted
from torchbnp import HDPTopicModel
from torchbnp.inference.topics import chain, epochs, stream


def batch_of(topics, live, seed, documents=100):
    shares = np.random.default_rng(seed).dirichlet(np.full(len(live), 0.3), documents)
    return draw(shares, topics[list(live)], 80, seed)


def test_an_update_uses_every_document():
    counts = planted(3, 1000, length=20).counts
    model = HDPTopicModel().fit(counts[:100], seed=0).partial_fit(counts)
    assert float(model.log_counts.detach().exp().sum()) == pytest.approx(1100 * 20, rel=1e-3)


@pytest.mark.parametrize("window", [2**19, 4000])
def test_topics_are_added_as_they_appear_and_old_ones_stay(window, monkeypatch, device):
    monkeypatch.setattr(stream, "_WINDOW", window)
    topics, model = planted(8).topics, HDPTopicModel().to(device)
    for step in range(14):
        model.partial_fit(batch_of(topics, (step // 2, step // 2 + 1), step), seed=step)
        assert abs(model.num_topics - (step // 2 + 2)) <= 1
        if step == 1:
            first = set(model.component_ids.tolist())
    assert first <= set(model.component_ids.tolist())
    assert distances(model, topics).max() < 0.15


def test_a_late_topic_in_one_small_batch_is_noticed():
    topics, model = planted(4).topics, HDPTopicModel()
    model.partial_fit(batch_of(topics, range(3), 0, 500), seed=0)
    assert model.partial_fit(batch_of(topics, range(3), 1, 30)).num_topics == 3
    assert model.partial_fit(batch_of(topics, range(4), 2, 30)).num_topics == 4


def test_single_documents_and_a_growing_vocabulary():
    model = HDPTopicModel().partial_fit([[]])
    for row in disjoint().toarray():
        model.partial_fit([[(word, row[word]) for word in row.nonzero()[0]]], seed=0)
    assert model.topics.shape == (3, 30)
    words = [f"w{n}" for n in range(31)]
    assert model.partial_fit([[(30, 1)]], vocabulary=words).topics.shape == (3, 31)
    with pytest.raises(ValueError, match="must begin with the 31 words"):
        model.partial_fit([[(30, 1)]], vocabulary=words[::-1])


def test_a_half_life_forgets():
    topics, model = planted(4).topics, HDPTopicModel()
    for step in range(10):
        model.partial_fit(batch_of(topics, (2, 3) if step else (0, 1), step), half_life=80, seed=0)
    assert model.num_topics == 2
    assert distances(model, topics[2:]).max() < 0.1


def test_a_saved_stream_goes_on_as_the_original():
    topics = planted(4).topics
    model = HDPTopicModel().fit(batch_of(topics, range(3), 0), seed=0)
    model.partial_fit(batch_of(topics, range(3), 1))
    loaded = HDPTopicModel()
    loaded.load_state_dict(copy.deepcopy(model.state_dict()))
    last = batch_of(topics, range(4), 2)
    assert torch.equal(loaded.partial_fit(last).topics, model.partial_fit(last).topics)


def test_batches_that_fit_in_memory_are_one_corpus():
    counts = torch.tensor(disjoint().toarray())
    bags = [[list(enumerate(row)) for row in part.tolist()] for part in counts.split(25)]
    expected = HDPTopicModel().fit(counts, seed=0).topics
    for batches in DataLoader(TensorDataset(counts), batch_size=25), counts.split(7), bags:
        assert torch.equal(HDPTopicModel().fit(batches, seed=0).topics, expected)


def test_more_batches_than_are_held(monkeypatch, device):
    monkeypatch.setattr(epochs, "SAMPLE", 5000)
    counts, topics, _ = planted(5, 1500)
    batches = [counts[first : first + 200] for first in range(0, 1500, 200)]
    model = HDPTopicModel().to(device).fit(batches, seed=0)
    assert (model.num_topics, model.history[-1].kind) == (5, "epoch")
    assert float(model.log_counts.detach().exp().sum()) == pytest.approx(counts.sum(), rel=1e-3)
    assert distances(model, topics).max() < 0.05

    class Spent:
        once = iter(batches)

        def __iter__(self):
            yield from self.once

    with pytest.raises(ValueError, match="must start afresh"):
        model.fit(Spent())


def test_an_interrupted_fit_is_usable_and_resumes(monkeypatch, tmp_path):
    counts, topics, _ = planted(5, 300)
    sweep, path, model = chain.sweep, tmp_path / "fit.pt", HDPTopicModel()

    def interrupted(*args):
        if args[-1].step == 45:
            raise KeyboardInterrupt
        return sweep(*args)

    with monkeypatch.context() as patch:
        patch.setattr(chain, "sweep", interrupted)
        with pytest.raises(KeyboardInterrupt):
            model.fit(counts, seed=0, checkpoint=path)
    assert not model.converged
    assert model.score(counts) > -4

    resumed = HDPTopicModel().fit(counts, seed=0, checkpoint=path)
    assert resumed.history[: len(model.history)] == model.history
    assert (resumed.num_topics, resumed.converged) == (5, True)
    assert distances(resumed, topics).max() < 0.1
    assert torch.equal(HDPTopicModel().fit(counts, seed=0, checkpoint=path).topics, resumed.topics)
    with pytest.raises(ValueError, match="checkpoint of another fit"):
        HDPTopicModel().fit(counts * 2, seed=0, checkpoint=path)
