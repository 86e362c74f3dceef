"""Data, and float64 formulas that share no code with the library."""

import math

import numpy as np
import scipy.linalg
import torch
from gpytorch import kernels, means

from torchbnp import GPRegression


def wave(rows, width=1, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 6, (rows, width))
    return x, np.sin(x[:, 0]) + 0.2 * x[:, -1] + noise * rng.normal(size=rows)


def matern52(a, b, lengthscale, variance=1.0):
    differences = (a[:, None] - b[None]) / lengthscale
    s = np.sqrt(5 * (differences**2).sum(-1))
    return variance * (1 + s + s**2 / 3) * np.exp(-s)


def condition(covariance, cross, prior, y):
    """The log marginal likelihood, and the posterior mean and covariance, for a zero mean."""
    factor = scipy.linalg.cho_factor(covariance, lower=True)
    alpha = scipy.linalg.cho_solve(factor, y)
    total = -y @ alpha / 2 - np.log(factor[0].diagonal()).sum() - len(y) * math.log(2 * math.pi) / 2
    return total, cross @ alpha, prior - cross @ scipy.linalg.cho_solve(factor, cross.T)


def fixed_model(x, y, lengthscale, noise, variance=1.0):
    """A zero-mean Matérn-5/2 model with exactly these hyperparameters."""
    kernel = kernels.ScaleKernel(kernels.MaternKernel(ard_num_dims=x.shape[1]))
    model = GPRegression(kernel, means.ZeroMean(), standardize=False)
    kernel.base_kernel.lengthscale = torch.as_tensor(lengthscale, dtype=torch.float64)
    kernel.outputscale = torch.tensor(variance, dtype=torch.float64)
    model.likelihood.noise = noise
    return model.condition(x, y)


def close(actual, expected, tolerance=1e-9):
    """Agreement relative to the largest expected value."""
    actual, expected = (
        np.asarray(v.detach().cpu() if isinstance(v, torch.Tensor) else v)
        for v in (actual, expected)
    )
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def same_predictions(a, b, x, tolerance=1e-9):
    first, second = a.predict(x), b.predict(x)
    close(first.mean, second.mean, tolerance)
    close(first.variance, second.variance, tolerance)


def rmse(model, x, y):
    return float((model.predict(x).mean.cpu() - torch.as_tensor(y)).square().mean().sqrt())
