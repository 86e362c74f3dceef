"""Training through Pyro's own SVI."""

import copy
import pickle

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.infer.inspect import get_model_relations
from pyro.optim import Adam
from sklearn.metrics import adjusted_rand_score

from tests.planted import planted
from torchbnp import DPMixture, NaturalELBO


def natural_svi(model, **options):
    return SVI(model.model, model.guide, Adam({}), NaturalELBO(**options))


def enumerating_svi(model):
    return SVI(model.model, model.guide, Adam({"lr": 0.03}), TraceEnum_ELBO(max_plate_nesting=1))


def assert_estimates(elbo_class, model, exact, *args, **kwargs):
    """Five standard errors from twenty estimates: a false alarm once in 10,000 runs."""
    elbo = elbo_class(num_particles=100, vectorize_particles=True, max_plate_nesting=1)
    with torch.no_grad():
        estimates = np.array(
            [-elbo.loss(model.model, model.guide, *args, **kwargs) for _ in range(20)]
        )
    error = estimates.std(ddof=1) / 20**0.5
    assert error < 0.2
    assert abs(estimates.mean() - exact) < 5 * error + 1e-6


@pytest.mark.parametrize("options", [{}, {"truncation": 6, "discount": 0.3}])
def test_the_closed_form_is_pyros_enumerated_elbo(overlapping, covariance, options):
    model = DPMixture(covariance, **options).fit(overlapping, seed=0)
    x, weights = overlapping[:150], torch.rand(150) * 3 * (torch.rand(150) > 0.1)
    assert model.num_components > 1
    assert_estimates(TraceEnum_ELBO, model, float(model.elbo(overlapping)), overlapping)
    assert_estimates(TraceEnum_ELBO, model, float(model.elbo(x, weights)), x, weights)
    loss = natural_svi(model).evaluate_loss(x, weights)
    assert -loss == pytest.approx(float(model.elbo(x, weights)))


def test_the_rounding_term_is_in_pyros_model_too(overlapping):
    x, model = (overlapping / 5).round(), DPMixture(truncation=3)
    model.guide(x)  # an untrained model has the coarse prior, where rounding counts in full
    assert model.family.rounding.min() > 0.005
    assert_estimates(TraceEnum_ELBO, model, float(model.elbo(x)), x)


def test_mean_field_elbo_works_with_assignments_summed_out(blobs, covariance):
    x, model = blobs[0], DPMixture(covariance).fit(blobs[0], seed=0)
    elbo = TraceMeanField_ELBO(num_particles=2000, vectorize_particles=True, max_plate_nesting=1)
    loss = elbo.loss(model.model, model.guide, x, marginalize=True)
    assert -loss == pytest.approx(float(model.elbo(x)), abs=0.5)


@pytest.mark.parametrize("feed", ["whole", "subsampled", "minibatches"])
def test_natural_elbo_finds_the_clusters_from_cold(feed, device):
    x, labels = planted([500, 300, 200], dim=3)
    x, model = torch.tensor(x, device=device), DPMixture()
    svi = natural_svi(model)
    for step in range(40):
        if feed == "minibatches":
            svi.step(x[step % 5 :: 5], total=len(x))
        else:
            svi.step(x, batch_size=None if feed == "whole" else 200)
    assert model.num_components == 3
    assert adjusted_rand_score(labels, model.predict(x).cpu()) > 0.99
    assert model.elbo(x) > DPMixture().fit(x, seed=0).elbo(x) - 5


@pytest.mark.filterwarnings("ignore:the fit has not converged")
def test_a_natural_step_on_a_full_batch_is_a_step_of_fit(overlapping, covariance):
    first = DPMixture(covariance).fit(overlapping[:100], seed=0)
    second = copy.deepcopy(first)
    svi = natural_svi(first, moves_every=None)
    before = first.log_prob(overlapping)
    svi.evaluate_loss(overlapping)
    assert torch.equal(first.log_prob(overlapping), before)
    losses = [svi.step(overlapping) for _ in range(3)]
    second.fit(overlapping, warm_start=True, moves=False, max_steps=3, tolerance=0)
    assert losses == sorted(losses, reverse=True)
    torch.testing.assert_close(first.log_prob(overlapping), second.log_prob(overlapping))


def test_a_poor_first_batch_does_not_fix_the_units():
    x, labels = planted([60, 40], dim=2)
    x, model = 1e-5 * x, DPMixture()
    svi = natural_svi(model)
    for row in x:
        svi.step(row[None], total=len(x))
    assert adjusted_rand_score(labels, model.predict(x)) == 1
    assert pickle.loads(pickle.dumps(svi.loss.__self__)).moves_every == 10


def test_a_frozen_or_masked_mixture_is_not_trained(blobs):
    x, model = blobs[0], DPMixture().fit(blobs[0], seed=0)
    means = model.means
    with pyro.poutine.mask(mask=False):
        natural_svi(model).step(x + 5)
    model.requires_grad_(False)
    for make_svi in (natural_svi, enumerating_svi):
        make_svi(model).step(x + 5)
    assert torch.equal(model.means, means)


def test_a_call_inside_a_plate_of_rows_is_refused(blobs):
    x, model = blobs[0], DPMixture().fit(blobs[0], seed=0)
    with (
        pyro.plate("data", 180, subsample_size=20) as index,
        pytest.raises(ValueError, match="total="),
    ):
        model.model(x[index])


def test_pyro_can_inspect_the_model_and_the_guide(blobs):
    x, model = blobs[0], DPMixture().fit(blobs[0], seed=0)
    relations = get_model_relations(model.model, (x,))
    assert set(relations["sample_sample"]["dp.x"]) == {"dp.assignments", "dp.components"}
    assert "dp.sticks" in get_model_relations(model.guide, (x,))["sample_dist"]


def test_small_batches_do_not_undo_a_fit():
    x, labels = planted([2000, 1000, 60], dim=2)
    model = DPMixture().fit(x, seed=0)
    svi, ids = natural_svi(model), model.component_ids
    for _ in range(60):
        svi.step(x, batch_size=64)
    assert torch.equal(model.component_ids, ids)
    assert adjusted_rand_score(labels, model.predict(x)) > 0.99


def test_the_optimiser_trains_other_parameters_through_the_bound(blobs):
    x, model = blobs[0], DPMixture().fit(blobs[0], seed=0)

    def program():
        shift = pyro.param("shift", torch.tensor(6.0, dtype=torch.float64))
        model.model(torch.cat([x[:90], x[90:] + shift]))

    svi = SVI(program, lambda: None, Adam({"lr": 0.2}), NaturalELBO(moves_every=None))
    for _ in range(80):
        svi.step()
    assert abs(pyro.param("shift").item()) < 1.5


def test_enumeration_with_adam_trains_the_same_state(blobs, covariance):
    x = blobs[0]
    model = DPMixture(covariance).fit(x, seed=0)
    before, means = model.elbo(x + 5), model.means
    svi = enumerating_svi(model)
    for _ in range(60):
        svi.step(x + 5)
    assert model.elbo(x + 5) > before + 50
    torch.testing.assert_close(model.means, means + 5, atol=2, rtol=0)
    model.fit(x, seed=0)
    torch.testing.assert_close(model.means, means)
    svi.step(x + 5)
    assert not torch.equal(model.means, means)


def test_enumeration_trains_from_cold(blobs):
    x, model = blobs[0].float(), DPMixture(truncation=8)
    svi = enumerating_svi(model)
    svi.step(x)
    before = model.elbo(x)
    for _ in range(100):
        svi.step(x, batch_size=90)
    assert model.elbo(x) > before + 2


@pytest.mark.parametrize("make_svi", [natural_svi, enumerating_svi])
def test_instances_copies_and_reloads_stay_independent(blobs, make_svi):
    x = blobs[0]
    first = DPMixture().fit(x, seed=0)
    make_svi(first).step(x)
    reloaded = DPMixture()
    reloaded.load_state_dict(first.state_dict())
    models = [first, DPMixture().fit(x, seed=0), copy.deepcopy(first), reloaded]
    models.append(pickle.loads(pickle.dumps(first)))
    for trained in models:
        before = [model.means for model in models]
        make_svi(trained).step(x + 1)
        for model, means in zip(models, before, strict=True):
            assert torch.equal(model.means, means) == (model is not trained)


def test_two_named_models_train_in_one_program(blobs):
    x, first, second = blobs[0], DPMixture(name="a"), DPMixture("diag", name="b")
    svi = SVI(lambda: (first.model(x), second.model(-x)), lambda: None, Adam({}), NaturalELBO())
    for _ in range(12):
        svi.step()
    torch.testing.assert_close(first.means, -second.means, atol=0.1, rtol=0)


def test_a_torch_optimiser_survives_more_components():
    x, labels = planted([50] * 20, dim=2)
    x, model = torch.tensor(x), DPMixture()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    elbo = TraceEnum_ELBO(max_plate_nesting=1)
    for rows in (x[labels < 3], x):
        means = model.fit(rows, seed=0).means
        optimiser.zero_grad()
        elbo.differentiable_loss(model.model, model.guide, rows).backward()
        optimiser.step()
        assert torch.cdist(model.means, means).min() > 0
    assert model.num_components == 20


def test_predictive_autoguides_and_nuts_run_on_the_model(blobs, covariance):
    x, model = blobs[0], DPMixture(covariance).fit(blobs[0], seed=0)
    draws = Predictive(model.model, guide=model.guide, num_samples=20)(total=200)
    assert draws["dp.x"].shape == (20, 200, 2)
    assert model.log_prob(draws["dp.x"].flatten(0, 1)).median() > model.log_prob(x).median() - 0.5

    svi = SVI(model.model, AutoNormal(model.model), Adam({"lr": 0.05}), Trace_ELBO())
    losses = [svi.step(x, marginalize=True) for _ in range(30)]
    assert losses[-1] < losses[0]
    mcmc = MCMC(NUTS(model.model, max_tree_depth=2), 3, 3, disable_progbar=True)
    mcmc.run(x, marginalize=True)
    assert mcmc.get_samples()["dp.components"].isfinite().all()
