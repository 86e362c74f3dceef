"""The mixture as a module: state, casts, inputs and errors."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tests.planted import planted
from torchbnp import DPMixture
from torchbnp.families import Gaussian
from torchbnp.inputs import NotFittedError


def test_a_saved_state_opens_whole_in_any_instance(blobs, covariance):
    x = pd.DataFrame(blobs[0].float().numpy(), columns=["u", "v"])
    family = Gaussian(covariance, mean_precision_prior=0.1)
    saved = DPMixture(family, truncation=9, discount=0.2).fit(x, seed=0)
    file = io.BytesIO()
    torch.save(torch.nn.Sequential(saved).state_dict(), file)
    for model in (DPMixture(), DPMixture("diag").fit(planted([50] * 20, 3)[0], seed=0)):
        file.seek(0)
        torch.nn.Sequential(model).load_state_dict(torch.load(file, weights_only=True))
        assert torch.equal(model.log_prob(x[["v", "u"]]), saved.log_prob(x))
        assert torch.equal(model.weights, saved.weights)
        assert (model.history, model.stop_reason) == (saved.history, saved.stop_reason)
        assert repr(model.allocation) == repr(saved.allocation)
        assert model.fit(x, seed=0).history == saved.history


def test_format_1_still_opens():
    saved = torch.load(Path(__file__).with_name("format-1.pt"), weights_only=True)
    model = DPMixture()
    model.load_state_dict(saved["state"])
    torch.testing.assert_close(model.log_prob(saved["x"]), saved["log_prob"])
    assert model.fit(saved["x"], warm_start=True, seed=0).num_components == 3


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state["_extra_state"].update(format=99), "upgrade torchbnp"),
        (lambda state: state["_extra_state"].update(model="Other"), "state of a Other"),
        (lambda state: state.pop("_extra_state"), "no format header"),
        (lambda state: state.pop("family.scale"), "lacks"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(blobs, spoil, message):
    model = DPMixture().fit(blobs[0], seed=0)
    means, state = model.means, DPMixture().fit(blobs[0][:, 0], seed=0).state_dict()
    spoil(state)
    with pytest.raises(ValueError, match=message):
        model.load_state_dict(state)
    assert torch.equal(model.means, means)


def test_casts_change_the_results_dtype_and_lose_no_precision(blobs, device):
    x = blobs[0] + 1.7e9
    model = DPMixture().fit(x, seed=0)
    before = model.log_prob(x)
    model.to(device, torch.float32)
    assert (model.weights.dtype, model.weights.device.type) == (torch.float32, device.type)
    torch.testing.assert_close(model.log_prob(x).cpu(), before)


@pytest.mark.parametrize("rows", [200, 3000])
def test_autocast_does_not_reach_the_statistics(rows, covariance):
    x = 100 + torch.randn(rows, 2)
    with torch.autocast("cpu", torch.bfloat16):
        covariances = DPMixture(covariance).fit(x, seed=0).covariances
    torch.testing.assert_close(covariances, DPMixture(covariance).fit(x, seed=0).covariances)
    torch.testing.assert_close(covariances[0].diagonal(), torch.ones(2), atol=0.25, rtol=0)


def test_densities_are_differentiable_in_the_rows(blobs, covariance):
    model = DPMixture(covariance).fit(blobs[0].requires_grad_(), seed=0)
    x = blobs[0][:3].detach().requires_grad_()
    for score in (model.log_prob, model.elbo, model.predict_proba):
        assert torch.autograd.gradcheck(score, x)
    assert not model.log_prob(x.detach()).requires_grad


def test_results_follow_the_parameters_however_they_are_changed(blobs):
    x = blobs[0]
    with torch.inference_mode():
        model, opened = DPMixture().fit(x, seed=0), DPMixture()
        before = model.log_prob(x)
        opened.load_state_dict(model.state_dict())
    for each in (model, opened):
        each.log_prob(x.clone().requires_grad_()).sum().backward()
    next(model.parameters()).data.add_(0.1)  # as Pyro's ClippedAdam does, unseen by autograd
    assert not torch.allclose(model.log_prob(x), before)


def test_a_family_is_not_shared_between_models(blobs):
    family = Gaussian("diag")
    first = DPMixture(family).fit(blobs[0], seed=0)
    means = first.means
    DPMixture(family).fit(-blobs[0], seed=0)
    assert torch.equal(first.means, means)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": [[1, np.inf]]}, "infinite value in row 0, column 1"),
        ({"x": [[np.nan, 2], [np.nan, 3]]}, "column 0 is missing in every row"),
        ({"x": np.empty((0, 2))}, "empty"),
        ({"x": np.ones((2, 2, 2))}, "must have shape"),
        ({"x": [1e308, -1e308]}, "overflows"),
        ({"x": [1, 2], "sample_weight": [1, -1]}, "negative in row 1"),
        ({"x": [1, 2], "sample_weight": [0, 0]}, "zero in every row"),
        ({"x": [1, 2], "sample_weight": [1]}, "1 entries for 2 rows"),
        ({"x": [1, 2], "restarts": 0}, "restarts"),
        ({"x": [1, 2], "batch_size": 0.5}, "batch_size"),
        ({"x": [1, 2], "tolerance": -1}, "tolerance"),
        ({"x": [1, 2, 3], "warm_start": True}, "2 column"),
    ],
)
def test_a_bad_fit_names_its_cause_and_changes_nothing(blobs, arguments, message):
    model = DPMixture().fit(blobs[0], seed=0)
    before = model.log_prob(blobs[0])
    with pytest.raises(ValueError, match=message):
        model.fit(**arguments)
    assert torch.equal(model.log_prob(blobs[0]), before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DPMixture("round"), "must be one of"),
        (lambda: DPMixture(truncation=0), "truncation"),
        (lambda: DPMixture(concentration=0), "concentration"),
        (lambda: DPMixture(discount=1), "discount"),
        (lambda: DPMixture(Gaussian(mean_prior=[0, 0, 0])), "mean_prior must have shape"),
        (lambda: DPMixture(Gaussian(mean_precision_prior=0)), "must be positive"),
        (lambda: DPMixture(Gaussian(degrees_of_freedom_prior=1)), "must exceed 1"),
        (lambda: DPMixture(Gaussian(covariance_prior=[[1, 2], [2, 1]])), "positive definite"),
    ],
)
def test_bad_settings_name_their_cause(blobs, make, message):
    with pytest.raises(ValueError, match=message):
        make().fit(blobs[0])


def test_use_before_fitting_is_refused():
    model = DPMixture()
    for use in (lambda: model.weights, lambda: model.predict([1]), model.sample, model.model):
        with pytest.raises(NotFittedError, match="call fit"):
            use()


def test_work_too_large_for_memory_is_refused(blobs):
    with pytest.raises(MemoryError, match=r'GB.*family="diag"'):
        DPMixture("full").fit(torch.randn(4, 300_000))
    with pytest.raises(MemoryError, match="fewer at a time"):
        DPMixture().fit(blobs[0], seed=0).sample(10**13)
