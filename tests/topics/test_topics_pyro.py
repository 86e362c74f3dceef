"""The topic model under Pyro's own SVI."""

import copy
import itertools

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceEnum_ELBO
from scipy import integrate, special

from tests.topics.planted_topics import disjoint, distances, planted
from torchbnp import HDPTopicModel, NaturalELBO

ADAM = {"lr": 0.1}


def train(model, elbo, steps, *args, **options):
    svi = SVI(model.model, model.guide, pyro.optim.Adam(ADAM), elbo)
    return [svi.step(*args, **options) for _ in range(steps)]


def test_both_losses_bound_the_enumerated_evidence():
    documents, words = np.array([0, 0, 0, 1, 1, 1]), np.array([0, 0, 1, 2, 2, 1])

    def joint(pi):
        prior, total = 2 * np.array([pi, 1 - pi]), 0
        for z in itertools.product(range(2), repeat=6):
            n, m = np.zeros((2, 2)), np.zeros((3, 2))
            np.add.at(n, (documents, z), 1)
            np.add.at(m, (words, z), 1)
            shares = special.poch(prior, n).prod() / special.poch(2, 3) ** 2
            total += shares * special.poch(1, m).prod() / special.poch(3, m.sum(0)).prod()
        return total

    exact, counts = np.log(integrate.quad(joint, 0, 1)[0]), [[2, 1, 0], [0, 1, 2]]
    model = HDPTopicModel(truncation=2, concentration=1, group_concentration=2, smoothing=1)
    sampled = Trace_ELBO(4000, max_plate_nesting=1, vectorize_particles=True)
    for elbo in NaturalELBO(), sampled:
        assert exact - 4 < -elbo.loss(model.model, model.guide, counts) < exact


@pytest.mark.parametrize("batch_size", [None, 50])
def test_natural_steps_find_the_topics(batch_size, device):
    counts, topics, _ = planted(5, 300)
    model = HDPTopicModel().to(device)
    losses = train(model, NaturalELBO(), 15, counts, batch_size=batch_size)
    assert np.isfinite(losses).all()
    assert model.num_topics == 5
    assert distances(model, topics).max() < 0.1


def test_minibatches_of_a_loader_add_the_topics_that_the_first_lacks():
    counts, topics, _ = planted(8, 400)
    model = HDPTopicModel()
    svi = SVI(model.model, model.guide, pyro.optim.Adam(ADAM), NaturalELBO())
    svi.step(counts[:3], total=400)
    assert model.num_topics < 7
    for first in range(0, 400, 20):
        svi.step(counts[first : first + 20], total=400)
    assert model.num_topics == 8
    assert distances(model, topics).max() < 0.15


@pytest.mark.parametrize(
    "elbo", [NaturalELBO(moves_every=None), TraceEnum_ELBO(max_plate_nesting=1)]
)
def test_svi_goes_on_from_a_fit(elbo, device):
    counts, topics, _ = planted(3, 200, words=40)
    model = HDPTopicModel().to(device).fit(counts[:12], seed=0)
    before = distances(model, topics).mean()
    losses = train(model, elbo, 30, counts[:120])
    assert np.mean(losses[-5:]) < losses[0]
    assert distances(model, topics).mean() < 0.7 * before


def test_evaluation_and_frozen_models_change_nothing():
    model = HDPTopicModel().fit(disjoint(), seed=0)
    before, twin = model.topics, copy.deepcopy(model)
    NaturalELBO().loss(model.model, model.guide, disjoint(seed=1))
    train(twin, Trace_ELBO(), 2, disjoint(seed=1), batch_size=10)
    train(model.requires_grad_(False), NaturalELBO(), 2, disjoint(seed=1))
    assert torch.equal(model.topics, before)
    assert not torch.equal(twin.topics, before)


@pytest.mark.parametrize("parallel", [False, True])
def test_the_posterior_draws_documents(parallel):
    model = HDPTopicModel(truncation=60).fit(disjoint(), seed=0)
    predictive = Predictive(model.model, guide=model.guide, num_samples=2, parallel=parallel)
    draws = predictive(total=20, length=50)
    counts = draws["topics.counts"]
    assert counts.shape == (2, 20, 30)
    assert (counts.sum(-1) == 50).all()
    assert counts.view(40, 3, 10).sum(-1).amax(-1).median() > 45
    with pyro.plate("outer", 2), pytest.raises(ValueError, match="own plate"):
        model.model(disjoint())
