"""The stick-breaking layer and the density head."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch import nn

from torchbnp.nn import DensityHead, StickBreaking


def test_the_sticks_kl_is_the_sum_of_the_betas():
    layer = StickBreaking(3, 4, concentration=2.5, discount=0.2).double()
    q = layer(torch.randn(3).double())
    expected = 0.0
    for k, (a, b) in enumerate(
        zip(q.concentration1.tolist(), q.concentration0.tolist(), strict=True)
    ):
        mine, prior = stats.beta(a, b), stats.beta(0.8, 2.5 + 0.2 * (k + 1))
        cross = integrate.quad(lambda u, mine=mine, prior=prior: prior.logpdf(mine.ppf(u)), 0, 1)[0]
        expected -= mine.entropy() + cross
    assert layer.kl(q).item() == pytest.approx(expected, rel=1e-5)


def test_untrained_sticks_start_at_the_prior():
    layer = StickBreaking(3, 50, concentration=200.0)
    assert layer.kl(layer(torch.zeros(3))) < 1e-4


@pytest.mark.parametrize("free", [-1e4, math.log(1e-3), 1e6])
def test_extreme_sticks_have_a_finite_non_negative_kl_and_gradient(free, device):
    layer = StickBreaking(2, 200, concentration=5.0).to(device)
    nn.init.constant_(layer.linear.bias, free)
    q = layer(torch.randn(64, 2, device=device))
    weights, kl = q.rsample(), layer.kl(q)
    (kl.sum() + weights.square().sum() + q.rsample_log().mean()).backward()
    assert kl.isfinite().all()
    assert kl.min() >= 0
    assert layer.linear.weight.grad.isfinite().all()
    torch.testing.assert_close(weights.sum(-1), torch.ones_like(kl))


@pytest.mark.parametrize("covariance", ["diag", "full"])
def test_the_heads_density_integrates_to_one_and_its_draws_follow_it(covariance):
    head = DensityHead(3, 2, 4, covariance=covariance).double().requires_grad_(False)
    nn.init.normal_(head.linear.weight, std=0.3)
    law = head(torch.randn(2, 3).double() / 2)
    axis = torch.linspace(-20, 20, 201).double()
    grid = torch.cartesian_prod(axis, axis)[:, None]
    mass = law.log_prob(grid).exp()[..., None] * 0.2**2
    np.testing.assert_allclose(mass.sum(0), 1, atol=1e-4)
    np.testing.assert_allclose((mass * grid).sum(0), law.mean, atol=1e-3)
    np.testing.assert_allclose((mass * (grid - law.mean) ** 2).sum(0), law.variance, rtol=1e-2)
    draws = law.sample((20_000,))
    assert draws.shape == (20_000, 2, 2)
    np.testing.assert_allclose(draws.mean(0), law.mean, atol=0.06)
    product = (mass[..., 0] * grid.prod(-1)).sum(0)
    np.testing.assert_allclose(draws.prod(-1).mean(0), product, atol=0.15)


def test_the_head_beats_one_gaussian_on_two_modes():
    x = 2 * torch.rand(1000, 1) - 1
    y = torch.randn_like(x).sign() * (1 + x) + 0.1 * torch.randn_like(x)
    scores = []
    for truncation in (16, 1):
        network = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), DensityHead(16, 1, truncation))
        optimizer = torch.optim.Adam(network.parameters(), 0.02)
        for _ in range(200):
            optimizer.zero_grad()
            network(x[:500]).log_prob(y[:500]).mean().neg().backward()
            optimizer.step()
        scores.append(network(x[500:]).log_prob(y[500:]).mean())
    assert scores[0] > scores[1] + 1


def test_a_flat_target_is_refused_rather_than_broadcast():
    with pytest.raises(ValueError, match=r"not \(5,\); for one column, pass y\[\.\.\., None\]"):
        DensityHead(2)(torch.zeros(5, 2)).log_prob(torch.zeros(5))
