import itertools
import math

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

from torchbnp.processes import (
    HierarchicalDirichletProcess,
    log_tail_approximation,
    log_tail_probability,
)


@pytest.mark.parametrize(
    ("alpha", "dp", "hdp"),
    [(10, -3.687490, -2.528606), (100, -21.204632, -11.773741), (1000, -187.739025, -96.459330)],
)
def test_reference_values(alpha, dp, hdp, device):
    mass = torch.tensor(0.6, dtype=torch.float64, device=device)
    assert log_tail_probability(mass, 0.3, alpha).item() == pytest.approx(dp, abs=1e-6)
    assert log_tail_probability(mass, 0.3, [alpha, alpha]).item() == pytest.approx(hdp, abs=1e-6)


def test_convergence_to_the_large_deviation_limit():
    for depth, limit in [(1, -0.183786897), (2, -0.092866526), (3, None)]:
        approximation = log_tail_approximation(0.6, 0.3, [1e6] * depth).item()
        assert limit is None or approximation / 1e6 == pytest.approx(limit, abs=1e-9)
        # What is left is the logarithm of a factor like that of a Gaussian tail.
        gap = approximation - log_tail_probability(0.6, 0.3, [1e6] * depth).item()
        assert gap == pytest.approx(math.log(1e6) / 2, abs=1)
    assert log_tail_approximation(0.2, 0.3, [5, 5]) == 0


def test_one_level_against_scipy():
    masses = [1e-12, 1e-3, 0.2995, 0.3, 0.7, 1 - 1e-9]
    m, p, alpha = np.array(list(itertools.product(masses, masses, [1e-4, 0.5, 30, 1e3, 1e6]))).T
    expected = special.betaincc(alpha * p, alpha * (1 - p), m)
    result, known = log_tail_probability(m, p, alpha[:, None]).numpy(), expected > 1e-300
    np.testing.assert_allclose(result[known], np.log(expected[known]), atol=2e-8)
    assert (result[~known] < -690).all()
    assert np.isfinite(result).all()


@pytest.mark.parametrize("alpha", [1e-3, 2, 300, 1e6])
@pytest.mark.parametrize("beta", [1e-3, 2, 300, 1e6])
@pytest.mark.parametrize(("m", "p"), [(0.302, 0.3), (0.01, 1e-4), (0.5, 0.9)])
def test_two_levels_against_adaptive_quadrature(alpha, beta, m, p):
    a, b = alpha * p, alpha * (1 - p)

    def integrand(t):
        density = a * special.log_expit(t) + b * special.log_expit(-t) - special.betaln(a, b)
        tail = special.betaincc(beta * special.expit(t), beta * special.expit(-t), m)
        return np.exp(density) * tail

    cuts = np.linspace(special.logit(m), special.logit(p), 20)[:, None] + [-1, -0.02, 0, 0.02, 1]
    expected = integrate.quad(integrand, -60, 60, points=cuts.ravel(), epsabs=0, limit=400)[0]
    expected += special.betainc(b, a, special.expit(-60))
    result = log_tail_probability(m, p, [alpha, beta]).item()
    assert result == pytest.approx(math.log(expected), abs=1e-6) if expected else result < -700


def test_three_levels_against_simulation():
    """A false-alarm rate of 1e-5."""
    hdp = HierarchicalDirichletProcess([3.0, 0.5, 20.0], torch.distributions.Normal(0, 1))
    hits = int((hdp.partition(masses=[0.3, 0.7]).sample((100_000,))[:, 0] >= 0.6).sum())
    exact = log_tail_probability(0.6, 0.3, [3, 0.5, 20]).exp().item()
    assert stats.binomtest(hits, 100_000, exact).pvalue > 1e-5


def test_the_two_tails_of_three_levels_sum_to_one():
    tails = log_tail_probability([0.4, 0.6], [0.3, 0.7], [200, 1e4, 30]).exp()
    assert tails.sum().item() == pytest.approx(1, abs=1e-8)


@pytest.mark.parametrize("concentrations", [[4.0], [4.0, 9.0], [4.0, 9.0, 2.0]])
def test_gradients(concentrations):
    inputs = [torch.tensor(x).double().requires_grad_() for x in (0.6, 0.25, concentrations)]
    assert torch.autograd.gradcheck(log_tail_probability, inputs, fast_mode=True)


@pytest.mark.parametrize("concentrations", [2, [2, 3]])
@pytest.mark.parametrize("function", [log_tail_probability, log_tail_approximation])
def test_certain_and_impossible_events(function, concentrations):
    result = function([0, 0, 1, 0.5, 1, 0.5], [0.3, 0, 1, 1, 0.3, 0], concentrations)
    assert result.tolist() == [0, 0, 0, 0, -math.inf, -math.inf]
    with pytest.raises(ValueError, match="mass must lie between 0 and 1"):
        function(1.2, 0.3, concentrations)
