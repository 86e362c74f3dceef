"""Results against independent float64 formulas."""

import gpytorch
import numpy as np
import pytest
import scipy.linalg
import torch
from gpytorch import kernels

from tests.gp.gp_reference import close, condition, fixed_model, matern52, same_predictions, wave
from torchbnp import GPRegression
from torchbnp.gp import BasisKernel, WienerKernel


def test_three_thousand_low_noise_float32_rows(device):
    x, y = (torch.tensor(a, dtype=torch.float32) for a in wave(3050, 2, noise=0.02))
    lengthscale, noise = np.array([1.5, 4.0]), 0.02**2
    model = fixed_model(x[:3000].to(device), y[:3000].to(device), lengthscale, noise, 2.0)
    x, y, new = x[:3000].double().numpy(), y[:3000].double().numpy(), x[3000:]

    def kernel(a, b):
        return matern52(np.asarray(a, float), np.asarray(b, float), lengthscale, 2.0)

    gram = kernel(x, x)
    covariance = gram + noise * np.eye(3000)
    total, mean, spread = condition(covariance, kernel(new, x), kernel(new, new), y)
    function, found = model.predict(new, noise=False), model.log_marginal_likelihood()
    close(found, total)
    close(function.mean, mean)
    close(function.variance / torch.tensor(spread.diagonal(), device=device), np.ones(50), 1e-6)

    inverse = scipy.linalg.inv(covariance, assume_a="pos")
    weights = (np.outer(inverse @ y, inverse @ y) - inverse) / 2
    squares = ((x[:, None] - x) / lengthscale) ** 2
    s = np.sqrt(5 * squares.sum(-1))
    by_lengthscale = np.einsum("ij,ijd->d", weights * 10 / 3 * (1 + s) * np.exp(-s), squares)
    found.backward()
    scale, base = model.covar_module, model.covar_module.base_kernel
    for raw, expected in [
        (base.raw_lengthscale, (by_lengthscale / lengthscale)[None]),
        (scale.raw_outputscale, (weights * gram).sum() / 2.0),
    ]:
        close(raw.grad / raw.sigmoid(), expected, 1e-6)  # less the softplus
    close(model.likelihood.noise_covar.log_noise.grad, [weights.trace() * noise], 1e-6)


def test_every_prediction_agrees_with_the_formula(device):
    (x, y), new = wave(120, 2), wave(7, 2, seed=1)[0]
    model = fixed_model(x, y, 1.3, 0.05).to(device)
    prior = matern52(new, new, 1.3)
    gram = matern52(x, x, 1.3) + 0.05 * np.eye(120)
    _, mean, covariance = condition(gram, matern52(new, x, 1.3), prior, y)
    for noise in (False, True):
        expected = covariance + noise * 0.05 * np.eye(7)
        marginal, joint = (model.predict(new, noise=noise, joint=j) for j in (False, True))
        close(marginal.mean, mean)
        close(marginal.variance, expected.diagonal())
        close(joint.mean, mean)
        close(joint.covariance_matrix, expected)
        close(joint.scale_tril @ joint.scale_tril.T, expected)
    close(model.prior(new, joint=True).covariance_matrix, prior)
    close(model.prior(new, noise=True).variance, prior.diagonal() + 0.05)
    close(model.eval()(new).covariance_matrix, covariance)
    close(model.likelihood(model(new)).variance, covariance.diagonal() + 0.05)
    with gpytorch.settings.prior_mode():
        close(model(new).covariance_matrix, prior)


@pytest.mark.parametrize("prior", [False, True])
def test_samples_have_the_joint_moments(prior):
    model, new = fixed_model(*wave(20), 1.0, 0.1), np.array([0.5, 0.6, 0.6, 9.0])
    joint = (model.prior if prior else model.predict)(new, noise=False, joint=True)
    state = torch.get_rng_state()
    draws = model.sample(new, 20_000, prior=prior, seed=1)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(draws, model.sample(new, 20_000, prior=prior, seed=1))
    assert ((draws.mean(0) - joint.mean).abs() < 5 * joint.stddev / 20_000**0.5).all()
    close(draws.T.cov(), joint.covariance_matrix, 0.05)  # five standard errors


def test_leave_one_out_equals_leaving_one_out(device):
    x, y = wave(110)
    y[3] = np.nan
    left_out = fixed_model(x, y, 1.0, 0.05).to(device).leave_one_out()
    assert left_out.mean.isnan().nonzero().tolist() == [[3]]
    for row in (0, 50, 109):
        rest = fixed_model(np.delete(x, row, 0), np.delete(y, row), 1.0, 0.05).predict(x[[row]])
        close(left_out.mean[[row]], rest.mean)
        close(left_out.variance[[row]], rest.variance)


@pytest.mark.parametrize("kernel", [None, "deep", kernels.RQKernel()], ids=str)
def test_update_equals_conditioning_on_everything(kernel, device):
    x, y = wave(130, 2)
    y[120] = np.nan
    model = GPRegression(kernel).condition(x[:90], y[:90]).to(device)
    everything = model.get_fantasy_model(x[:1], y[:1]).condition(x, y)
    model.update(x[90:91], y[90:91]).update(x[91:], y[91:]).update(x[:1], [np.nan])
    same_predictions(model, everything, wave(9, 2, seed=1)[0])
    close(model.log_marginal_likelihood(), everything.log_marginal_likelihood())


def test_update_does_not_factorise_again(monkeypatch):
    x, y = wave(60)
    model = GPRegression().fit(x[:50], y[:50])
    monkeypatch.setattr("torchbnp.gp.posterior.factorize", None)
    assert model.update(x[50:], y[50:]).train().predict(x).mean.isfinite().all()


def test_predictions_do_not_depend_on_each_other():
    model, new = GPRegression().fit(*wave(30)), torch.rand(30_000, 1).double() * 6
    together, alone = model.predict(new), model.predict(new[-1:])
    close(together.mean[-1:], alone.mean)
    close(together.variance[-1:], alone.variance)


def test_predictions_are_differentiable_in_x():
    model, new = fixed_model(*wave(120, 2), 1.3, 0.05), torch.rand(3, 2).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: model.predict(x).entropy(), new)
    assert torch.autograd.gradcheck(lambda x: model.predict(x, joint=True).log_prob(x[:, 0]), new)
    model.predict(new).mean.sum().backward()
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert not model.predict(new.detach()).mean.requires_grad


def cubic(x):
    return x ** torch.arange(4)


@pytest.mark.parametrize("standardize", [False, True])
def test_basis_kernel_is_bayesian_linear_regression(standardize):
    x, y = wave(40)
    kernel = BasisKernel(cubic, variance=0.5)
    model = GPRegression(kernel, gpytorch.means.ZeroMean(), standardize=standardize)
    model.likelihood.noise = 0.04
    model.condition(x, y)
    features, variance = x ** np.arange(4), 0.5 * (y.var() if standardize else 1)
    covariance = np.linalg.inv(features.T @ features / 0.04 + np.eye(4) / variance)
    weights = covariance @ features.T @ y / 0.04
    close(model.weight_posterior().mean, weights, 1e-7)
    close(model.weight_posterior().covariance_matrix, covariance, 1e-7)
    close(model.predict(x).mean, features @ weights, 1e-7)


def test_weights_are_found_beside_another_kernel():
    x, y = wave(150)
    kernel = BasisKernel(lambda x: x) + kernels.ScaleKernel(kernels.PeriodicKernel())
    kernel.kernels[1].base_kernel.period_length = 2 * np.pi
    weights = GPRegression(kernel).fit(5 * x, np.sin(5 * x[:, 0]) + y - np.sin(x[:, 0]))
    assert weights.weight_posterior().mean.item() == pytest.approx(0.04, abs=0.005)
    with pytest.raises(ValueError, match="one BasisKernel"):
        GPRegression().condition(x, y).weight_posterior()


def test_wiener_kernel_gives_a_brownian_bridge():
    times = torch.tensor([-2.0, -1.0, 1.0, 3.0])
    expected = [[2.0, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 1], [0, 0, 1, 3]]
    close(WienerKernel()(times).to_dense(), expected)
    model = GPRegression(WienerKernel(variance=2.0), gpytorch.means.ZeroMean(), standardize=False)
    bridge = model.condition([4.0], [2.0], noise_variance=0).predict([1.0, 2.0, 6.0])
    close(bridge.mean, [0.5, 1.0, 2.0])
    close(bridge.variance, [1.5, 2.0, 4.0])


def test_a_called_kernel_predicts_the_same_in_blocks():
    x, new = torch.rand(2, 400, 2, dtype=torch.float64)
    model = GPRegression(kernels.RQKernel()).condition(x, x.sum(1).sin())
    in_blocks, whole = model.predict(new), [model.predict(part) for part in new.split(100)]
    torch.testing.assert_close(in_blocks.mean, torch.cat([normal.mean for normal in whole]))
    torch.testing.assert_close(in_blocks.stddev, torch.cat([normal.stddev for normal in whole]))
