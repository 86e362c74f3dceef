"""Fits of GPyTorch's modules, whose defaults know nothing of the data."""

import gpytorch
import numpy as np
import pytest
from gpytorch import kernels

from tests.gp.gp_reference import rmse, wave
from torchbnp import GPRegression

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_gpytorchs_noise_starts_from_the_data():
    x, y = wave(130, 2, noise=0.3)
    model = GPRegression(likelihood=gpytorch.likelihoods.GaussianLikelihood()).fit(x, 1e5 * y)
    assert model.likelihood.noise.sqrt().item() == pytest.approx(3e4, rel=0.2)


def test_an_output_scale_allows_for_the_size_of_its_kernel():
    x, y = wave(60)
    model = GPRegression(kernels.ScaleKernel(kernels.PolynomialKernel(4))).fit(1e3 * x, y)
    assert rmse(model, 1e3 * x, y) < y.std()


@pytest.mark.parametrize(("low", "high", "best"), [(0.01, 0.75, 0.75), (4.0, 9.0, 4.0)])
def test_a_uniform_prior_bounds_the_fit(low, high, best):
    x, y = wave(80)
    y = y + np.sin(1.5 * x[:, 0])
    bounded = kernels.RBFKernel(lengthscale_prior=gpytorch.priors.UniformPrior(low, high))
    fixed = kernels.RBFKernel().initialize(lengthscale=best).requires_grad_(False)
    found, expected = (
        GPRegression(kernels.ScaleKernel(kernel)).fit(x, y).log_marginal_likelihood().item()
        for kernel in (bounded, fixed)
    )
    assert low <= bounded.lengthscale.item() <= high
    assert found == pytest.approx(expected, abs=0.5)
