"""What a fit finds."""

import math

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels
from torch import nn

from tests.gp.gp_reference import close, rmse, same_predictions, wave
from torchbnp import GPRegression
from torchbnp.gp import ConvergenceWarning, DeepKernel, WienerKernel
from torchbnp.gp.training.objective import Objective

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def coverage(model, x, y):
    normal = model.predict(x)
    return float(
        ((normal.mean - torch.tensor(y).to(normal.mean)).abs() < 1.96 * normal.stddev)
        .double()
        .mean()
    )


def test_defaults_are_calibrated_and_ignore_irrelevant_columns(device):
    x, y = wave(500, 3)
    model = GPRegression().fit(torch.tensor(x, device=device), y)
    assert model.converged
    assert model.jitter == 0
    assert model.predict(x).mean.device.type == device.type
    assert model.likelihood.noise.sqrt().item() == pytest.approx(0.1, rel=0.15)
    assert model.covar_module.lengthscale.argmax() == 1
    assert 0.93 < coverage(model, *wave(2000, 3, seed=1)) < 0.97


def test_the_fit_reaches_the_optimum():
    model = GPRegression().fit(*wave(450, 2))
    objective = Objective(model._process, model._data)
    point = objective.read()
    value = objective.value(point)
    for step in 0.2 * torch.eye(len(point)).double():
        assert max(objective.value(point + step), objective.value(point - step)) < value + 0.1


def test_smoothness_follows_the_data():
    rng = np.random.default_rng(0)
    x = np.linspace(0, 6, 200)
    walk = rng.normal(size=200).cumsum()
    assert GPRegression().fit(x, walk).covar_module.smoothness == 0.5
    smooth = np.sin(3 * x) + 0.01 * rng.normal(size=200)
    assert GPRegression().fit(x, smooth).covar_module.smoothness == math.inf


def test_a_weak_effect_gets_a_second_part():
    x, y = wave(900, 2, noise=0.01)
    y = 10 * np.sin(x[:, 0]) + y - np.sin(x[:, 0]) + 0.1 * np.sin(4 * x[:, 1])
    model = GPRegression().fit(x[:300], y[:300])
    assert len(model.covar_module.summands) == 2
    assert rmse(model, x[300:], y[300:]) < 0.02


def test_fine_structure_survives_the_subset():
    x = np.linspace(0, 1, 1500)
    y = np.sin(2 * np.pi * 150 * x) + 0.1 * np.random.default_rng(0).normal(size=1500)
    assert rmse(GPRegression().fit(x, y), x + 1e-4, np.sin(2 * np.pi * 150 * (x + 1e-4))) < 0.1


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: None,
        lambda: kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=2)),
        lambda: kernels.RQKernel(ard_num_dims=2),
    ],
)
def test_units_do_not_matter(kernel):
    x, y = wave(60, 2)
    units = np.array([1e-6, 1e7])
    plain, scaled = GPRegression(kernel()).fit(x, y), GPRegression(kernel())
    scaled.fit(x * units + units, 1e8 * y + 1e9)
    close((scaled.predict(x * units + units).mean - 1e9) / 1e8, plain.predict(x).mean, 1e-4)
    close(scaled.predict(x * units + units).stddev / 1e8, plain.predict(x).stddev, 1e-3)
    total = scaled.log_marginal_likelihood() + 60 * math.log(1e8)
    close(total, plain.log_marginal_likelihood(), 1e-3)


def test_the_users_mean_priors_and_frozen_values_hold():
    x, y = wave(80)
    prior = gpytorch.priors.NormalPrior(3.0, 1e-3)
    kernel = kernels.ScaleKernel(kernels.RBFKernel(lengthscale_prior=prior))
    kernel.raw_outputscale.requires_grad_(False)
    model = GPRegression(kernel, gpytorch.means.LinearMean(1))
    model.likelihood.noise = 4e4
    model.likelihood.requires_grad_(False)
    model.fit(x, 1e3 * y + 5e4 * x[:, 0])
    assert kernel.base_kernel.lengthscale.item() == pytest.approx(3.0, abs=0.01)
    assert kernel.raw_outputscale == 0
    assert model.likelihood.noise.item() == pytest.approx(4e4)
    assert model.predict([100.0]).mean.item() == pytest.approx(5e6, rel=0.1)


def test_a_wiener_process_has_its_rate_learned():
    steps = 3 * np.random.default_rng(0).normal(size=300)
    model = GPRegression(WienerKernel()).fit(np.arange(1, 301), steps.cumsum(), noise_variance=0)
    rate = model.covar_module.variance * model.target_scale**2
    assert rate.item() == pytest.approx(steps.var(), rel=0.05)


def test_outputs_are_independent_models():
    x, y = wave(50)
    targets = np.column_stack([y, 1e3 * wave(50, noise=1)[1]])
    targets[:5, 1] = np.nan
    model = GPRegression().fit(x[:40], targets[:40]).update(x[40:], targets[40:])
    singles = [GPRegression().fit(x[:40], t[:40]).update(x[40:], t[40:]) for t in targets.T]
    for place, single in enumerate(singles):
        close(model.predict(x).mean[:, place], single.predict(x).mean)
        close(model.predict(x, joint=True).variance[place], single.predict(x).variance)
    close(model.log_marginal_likelihood(), sum(s.log_marginal_likelihood() for s in singles))
    assert model.sample(x, 3).shape == (3, 50, 2)
    assert model.leave_one_out().mean.isnan().sum(0).tolist() == [0, 5]
    assert model.fit(x, y).predict(x).mean.shape == (50,)


def test_a_deep_kernel_is_stopped_before_it_overfits(device):
    (x, y), test = wave(150, 4, noise=0.3), wave(1000, 4, noise=0.3, seed=1)
    layers = nn.Linear(4, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2)
    model = GPRegression(nn.Sequential(*layers)).to(device).fit(x, y)
    assert isinstance(model.covar_module, DeepKernel)
    assert layers[0].weight.dtype == torch.float32
    assert model.converged
    assert 0.88 < coverage(model, *test) < 0.99
    assert rmse(model, *test) < 0.5
    close(model.train().predict(test[0]).mean[:1], model.predict(test[0][:1]).mean, 1e-4)


@pytest.mark.parametrize(("rows", "held_out"), [(50, 15), (200, 50), (400, 60)])
def test_small_data_gives_a_larger_share_to_validation(rows, held_out):
    sizes, network = [], nn.Linear(1, 1)
    network.register_forward_hook(lambda net, _, out: sizes.append((net.training, len(out))))
    with pytest.warns(ConvergenceWarning):
        GPRegression(network).fit(np.arange(rows), wave(rows)[1], max_steps=1)
    assert [size for training, size in sizes if training] == [rows - held_out]


@pytest.mark.parametrize(("kernel", "rows"), [(None, 420), ("deep", 30)])
def test_a_fit_is_repeatable_and_leaves_the_generator_alone(kernel, rows):
    x, y = wave(rows, noise=0.5)
    model, state = GPRegression(kernel), torch.get_rng_state()
    other = GPRegression(kernel).fit(x, y, seed=3)
    model.fit(x[:20], -y[:20])
    with torch.inference_mode():
        model.fit(x, y, seed=3)
    assert torch.equal(state, torch.get_rng_state())
    same_predictions(model, other, x, 0)


def test_a_fit_cut_short_says_so():
    with pytest.warns(ConvergenceWarning, match="max_steps"):
        assert not GPRegression().fit(*wave(40, noise=1e-3), max_steps=1).converged
