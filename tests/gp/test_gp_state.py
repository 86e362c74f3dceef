"""Saving, loading and copying."""

import io
import pickle
from copy import deepcopy
from pathlib import Path

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels
from torch import nn

from tests.gp.gp_reference import close, same_predictions, wave
from torchbnp import GPRegression
from torchbnp.gp import DeepKernel

pytestmark = pytest.mark.filterwarnings("ignore::torchbnp.gp.ConvergenceWarning")


def through_a_file(module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")


@pytest.mark.parametrize(
    ("kernel", "outputs", "noise"),
    [(None, 1, None), ("auto", 1, 0.01), ("deep", 1, None), (None, 2, np.linspace(0.1, 1, 30))],
)
def test_a_state_loads_into_any_default_model(kernel, outputs, noise, device):
    x, y = wave(30, 2)
    frame, targets = pd.DataFrame(x, columns=["a", "b"]), np.column_stack([y, y**2])[:, :outputs]
    model = GPRegression(kernel).to(device)
    model.fit(frame, targets, noise_variance=noise, max_steps=5, verbose=False)
    used = GPRegression().condition(x[:5, 0], x[:5], noise_variance=1.0)
    copies = [GPRegression(), used, deepcopy(model), pickle.loads(pickle.dumps(model))]
    for other in copies[:2]:
        other.load_state_dict(through_a_file(model))
    for other in copies:
        same_predictions(other, model, frame[["b", "a"]], 1e-10)
        assert (str(other), other.converged) == (str(model), model.converged)
        other.update(frame, targets, noise_variance=noise)
    assert len(model.leave_one_out().mean) == 30


def own_model():
    prior = gpytorch.priors.GammaPrior(2.0, 1.0)
    kernel = DeepKernel(nn.Linear(2, 3)) + kernels.RQKernel(lengthscale_prior=prior)
    return GPRegression(kernel, gpytorch.means.LinearMean(2))


@pytest.mark.parametrize("outputs", [1, 2])
def test_the_users_modules_are_passed_back_in(outputs):
    x, y = wave(30, 2)
    model = own_model().fit(x, np.column_stack([y, -y])[:, :outputs], max_steps=5)
    parent = nn.ModuleList([own_model()])
    parent.load_state_dict(through_a_file(nn.ModuleList([model])))
    same_predictions(parent[0], model, x, 0)
    with pytest.raises(ValueError, match=r"GPRegression\(kernel=\.\.\.\)"):
        GPRegression().load_state_dict(model.state_dict())


def test_a_bad_state_is_refused_and_changes_nothing():
    x, y = wave(20)
    model, before = GPRegression().fit(x, y), GPRegression().fit(x, y)
    state = GPRegression().condition(x[:5], y[:5]).state_dict()
    with pytest.raises(ValueError, match="upgrade"):
        model.load_state_dict({**state, "_extra_state": {**state["_extra_state"], "format": 99}})
    with pytest.raises(ValueError, match="not the state"):
        model.load_state_dict(nn.Linear(1, 1).state_dict())
    del state["mean_module.offset"]
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(state)
    same_predictions(model, before, x, 0)


def test_a_model_without_data_round_trips():
    model = GPRegression().fit(*wave(20))
    model.load_state_dict(through_a_file(GPRegression("spectral")))
    assert str(model) == "GPRegression, without data"


@pytest.mark.parametrize("name", ["composite", "deep", "outputs"])
def test_format_1_still_opens(name):
    """Never regenerate this file: it stands for the models that users have saved."""
    saved = torch.load(Path(__file__).with_name("format-1.pt"), weights_only=True)[name]
    model = GPRegression()
    model.load_state_dict(saved["state"])
    close(model.predict(saved["x"]).mean, saved["mean"])
    close(model.predict(saved["x"]).variance, saved["variance"])
