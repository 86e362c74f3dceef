import numpy as np
import pytest
import torch

from tests.gp.gp_reference import close, wave
from torchbnp import GPRegression

pytest.importorskip("botorch")
from botorch import acquisition  # noqa: E402
from botorch.optim import optimize_acqf  # noqa: E402

from torchbnp.gp.botorch import BoTorchModel  # noqa: E402


@pytest.fixture(scope="module")
def problem():
    x = torch.tensor([0.0, 0.1, 0.2, 0.5, 0.6, 0.8, 1.0]).double()[:, None]
    y = -((x[:, 0] - 0.35) ** 2)
    return x, y, BoTorchModel(GPRegression().fit(x, y, noise_variance=1e-6))


def test_log_ei_is_its_formula(problem):
    _, y, model = problem
    new = torch.tensor([[0.3], [0.4]]).double()
    function, unit = model.gp.predict(new, noise=False), torch.distributions.Normal(0, 1)
    z = (function.mean - y.max()) / function.stddev
    expected = function.stddev * (z * unit.cdf(z) + unit.log_prob(z).exp())
    close(acquisition.LogExpectedImprovement(model, y.max())(new[:, None]).exp(), expected, 1e-6)


@pytest.mark.parametrize("q", [1, 2])
def test_acquisitions_find_the_peak(problem, q):
    x, y, model = problem
    if q == 1:
        function = acquisition.LogExpectedImprovement(model, y.max())
    else:
        function = acquisition.qLogNoisyExpectedImprovement(model, x)
    bounds = torch.tensor([[0.0], [1.0]]).double()
    found, _ = optimize_acqf(function, bounds, q=q, num_restarts=2, raw_samples=32)
    assert (found - 0.35).abs().min() < 0.05


def test_outputs_noise_and_conditioning():
    x, y = wave(20, 2)
    model = BoTorchModel(GPRegression().fit(x, np.column_stack([y, -3 * y])))
    new = torch.rand(4, 3, 2).double()
    posterior, expected = model.posterior(new, observation_noise=True), model.gp.predict(new[1])
    close(posterior.mean[1], expected.mean)
    close(posterior.variance[1], expected.variance)
    close(model.posterior(new, output_indices=[1]).mean[1], expected.mean[:, 1:])
    later = model.condition_on_observations(new[1], expected.mean)
    assert (later.posterior(new[1]).variance < model.posterior(new[1]).variance).all()
