import math
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special
from torch.testing import assert_close

from torchbnp.processes import measure_rate, weights_rate

BASE, MU, Z = (0.2, 0.3, 0.5), (0.6, 0.3, 0.1), (0.3, 0.2, 0.1)
DEPTHS = [(2.0,), (1.0, 2.0), (3.0, 1.0, 2.0), (1.0, 50.0, 2.0, 0.1)]

examples = settings(derandomize=True, deadline=None, database=None, max_examples=60)
concentration = st.floats(-4, 6).map(lambda power: 10**power)
logits = st.lists(st.floats(-200, 0), min_size=4, max_size=4).map(special.softmax)


@pytest.mark.parametrize(
    ("concentrations", "measure", "weights"),
    [
        (1, 0.584996498, 0.916290732),
        ((1, 1), 0.277870889, 0.538201246),
        ((1, 2), 0.183241854, 0.336460651),
        ((4, 1), 0.115331368, 0.222626540),
        ((1, 1, 1), 0.182425652, None),
    ],
)
def test_reference_values(concentrations, measure, weights, device):
    assert measure_rate(MU, BASE, concentrations).item() == pytest.approx(measure, abs=1e-9)
    single = measure_rate(torch.tensor(MU, device=device), BASE, concentrations)
    assert (single.dtype, single.device.type) == (torch.float32, device.type)
    assert single.item() == pytest.approx(measure, abs=1e-6)
    if weights:
        assert weights_rate(Z, concentrations).item() == pytest.approx(weights, abs=1e-9)


def chain_cost(chain, concentrations):
    costs = np.array(concentrations) / max(concentrations)
    return costs @ special.rel_entr(chain[:-1], chain[1:]).sum(-1)


@pytest.mark.parametrize("concentrations", DEPTHS[1:])
def test_measure_rate_against_a_generic_optimiser(concentrations):
    base, mu = np.random.default_rng(0).dirichlet(np.full(4, 0.7), 2)

    def cost(x):
        middle = special.softmax(x.reshape(-1, 4), -1)
        return chain_cost(np.vstack([base, middle, mu]), concentrations)

    best = optimize.minimize(cost, np.zeros(4 * len(concentrations) - 4), jac="3-point", tol=1e-12)
    rate, middle = measure_rate(mu, base, concentrations, return_intermediates=True)
    assert rate.item() == pytest.approx(best.fun, rel=1e-7)
    np.testing.assert_allclose(middle, special.softmax(best.x.reshape(-1, 4), -1), atol=1e-5)


@pytest.mark.parametrize(("a", "b"), [(1, 1), (0.2, 1), (1, 0.3)])
def test_weights_rate_against_its_definition_on_sticks(a, b):
    z = np.array([0.1, 0.4, 0.05, 0.25])
    w = z / (1 - z.cumsum() + z)

    def left(u):
        return np.cumprod(np.r_[1, 1 - u[:-1]])

    def cost(x):
        u = special.expit(x)
        h = special.rel_entr(u, w) + special.rel_entr(1 - u, 1 - w)
        return np.sum(-a * np.log1p(-u) + b * left(u) * h)

    best = optimize.minimize(cost, np.zeros(4), jac="3-point", tol=1e-12)
    rate, top = weights_rate(z, (a, b), return_intermediates=True)
    u = special.expit(best.x)
    assert rate.item() == pytest.approx(best.fun, rel=1e-8)
    np.testing.assert_allclose(top[0], u * left(u), atol=1e-6)


@examples
@given(logits, logits, st.lists(concentration, min_size=2, max_size=5))
def test_a_hierarchy_strays_more_easily(mu, base, concentrations):
    """I4 ≤ I2 and I3 ≤ I1, strictly where those are positive."""
    for flat, nested in [
        (measure_rate(mu, base), measure_rate(mu, base, concentrations)),
        (weights_rate(mu[:2] * 0.999), weights_rate(mu[:2] * 0.999, concentrations)),
    ]:
        assert -1e-15 <= nested <= flat + 1e-15
        assert flat < 1e-6 or 0 < nested < flat


@examples
@given(logits, logits, st.lists(concentration, min_size=2, max_size=5))
def test_the_intermediates_are_stationary(mu, base, concentrations):
    """The problem is convex, so a gradient that is equal across atoms proves the minimum."""
    rate, middle = measure_rate(mu, base, concentrations, return_intermediates=True)
    chain, c = np.vstack([base, middle, mu]), np.array(concentrations)[:, None]
    assert rate.item() == pytest.approx(chain_cost(chain, concentrations), rel=1e-8, abs=1e-14)
    ratios = chain[:-1] / chain[1:]
    gradient = -c[:-1] * ratios[:-1] + c[1:] * np.log(ratios[1:])
    assert (np.ptp(gradient, axis=-1) < 1e-8 * (c[:-1] + c[1:])[:, 0]).all()


@pytest.mark.parametrize("concentrations", DEPTHS)
def test_infinite_and_zero_rates_are_exact(concentrations):
    base = [0.5, 0.5, 0.0]
    mu = torch.tensor([[0.5, 0.4, 0.1], [1, 0, 0], base, [0.3, 0.7, 0]], requires_grad=True)
    rates, middle = measure_rate(mu, base, concentrations, return_intermediates=True)
    assert rates[:3].tolist() == [math.inf, math.inf, 0]
    assert_close(rates[3], measure_rate([0.3, 0.7], base[:2], concentrations).float())
    assert middle[:2].isnan().all()
    assert (middle[2:, :, 2] == 0).all()
    assert torch.autograd.grad(rates[2:].sum(), mu)[0].isfinite().all()
    assert measure_rate([1e-300, 1], base[:2], concentrations).isfinite()

    for whole in [[0.1] * 10, [0.7, 0.2, 0.1], torch.tensor([0.7, 0.2, 0.1]), [1]]:
        assert weights_rate(whole, concentrations) == math.inf
    assert weights_rate([0, 0], concentrations) == 0
    assert weights_rate([1 - 1e-12], concentrations).isfinite()


@pytest.mark.parametrize("depth", [2, 3, 6])
@pytest.mark.parametrize("spread", [3, 30, 300])
def test_convergence_at_wild_masses_and_concentrations(depth, spread):
    mu, base = (spread * torch.randn(2, 1000, 3).double()).softmax(-1).clamp(min=1e-300)
    concentrations = 10 ** (12 * torch.rand(1000, depth).double() - 6)
    for rate in [partial(measure_rate, mu, base), partial(weights_rate, 0.99 * mu[:, :1])]:
        nested = rate(concentrations)
        assert ((nested >= 0) & (nested <= rate(1.0) + 1e-15)).all()


def test_small_rates_keep_their_digits():
    step = 1e-7  # near the base the rate is χ²/2 over the sum of the inverse costs
    rate = measure_rate([0.5 + step, 0.5 - step], [0.5, 0.5], (1, 2))
    assert rate.item() == pytest.approx(2 * step**2 / 3, rel=1e-6, abs=0)


@pytest.mark.parametrize("concentrations", DEPTHS)
def test_first_and_second_derivatives(concentrations):
    def rates(mu, base, c):
        return (
            *measure_rate(mu.softmax(-1), base.softmax(-1), c, return_intermediates=True),
            *weights_rate(mu.softmax(-1)[:2], c, return_intermediates=True),
        )

    inputs = [torch.tensor(x).double().requires_grad_() for x in (MU, BASE, concentrations)]
    assert torch.autograd.gradcheck(rates, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda *x: rates(*x)[::2], inputs, fast_mode=True)


def test_batches_broadcast():
    mu, concentrations = torch.randn(700, 1, 50).double().softmax(-1), torch.rand(2, 3).double()
    base = torch.distributions.Categorical(torch.ones(50).double())
    rates, middle = measure_rate(mu, base, concentrations, return_intermediates=True)
    assert (rates.shape, middle.shape) == ((700, 2), (700, 2, 2, 50))
    assert_close(rates[-1, 1], measure_rate(mu[-1, 0], base, concentrations[1]))
    listed = weights_rate(pd.Series(Z), [torch.tensor([1.0, 4.0]), 1.0])
    assert_close(listed, torch.tensor([0.538201246, 0.222626540]))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: measure_rate([0.5, 0.6], [0.5, 0.5]), "mu must sum to 1"),
        (lambda: measure_rate(MU, [1.5, -0.5, 0]), "base must not be negative"),
        (lambda: measure_rate([math.nan, 1], [0.5, 0.5]), "mu has a missing value"),
        (lambda: measure_rate(MU, [1]), "3 atoms, but base has 1"),
        (lambda: measure_rate([MU] * 2, [BASE] * 3), "do not broadcast"),
        (lambda: measure_rate(MU, BASE, [1, 0]), "concentrations must be positive"),
        (lambda: measure_rate(MU, BASE, []), "concentrations is empty"),
        (lambda: weights_rate([0.7, 0.7]), "at most 1"),
        (lambda: weights_rate([-0.1, 0.7]), "negative"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize("size", [50, 1000])
def test_normalised_weights_have_an_infinite_rate(size):
    weights = np.random.default_rng(0).dirichlet(np.ones(size), 500)
    assert weights_rate(weights, [1, 1]).isinf().all()
    assert weights_rate(torch.randn(500, size).mul(3).softmax(-1)).isinf().all()
    assert_close(weights_rate(weights * (1 - 1e-12)).mean().item(), 27.631, rtol=1e-4, atol=0)


def test_a_categorical_keeps_its_zeros_and_its_smallest_masses():
    categorical = torch.distributions.Categorical
    tiny = categorical(logits=torch.tensor([0.0, -200.0]))
    assert_close(measure_rate(tiny, [0.5, 0.5]), torch.tensor(100 - math.log(2)))
    lacking = categorical(torch.tensor([1.0, 0.0]))
    assert measure_rate(lacking, [0.5, 0.5]) == measure_rate(lacking, [0.5, 0.5]) == math.inf


@pytest.mark.parametrize(
    ("atoms", "spread", "depth"), [(2, 1, 3), (2, 30, 3), (3, 10, 4), (50, 1, 3)]
)
def test_a_rate_alone_is_as_exact_as_with_its_intermediates(atoms, spread, depth):
    mu, base = (spread * torch.randn(2, 300, atoms, dtype=torch.float64)).softmax(-1)
    levels = 10 ** (4 * torch.rand(300, depth, dtype=torch.float64) - 2)
    exact, _ = measure_rate(mu, base, levels, return_intermediates=True)
    found = measure_rate(mu, base, levels)
    assert_close(found, exact, rtol=5e-7, atol=1e-15)
    assert_close(found, exact, rtol=0, atol=1e-8)
