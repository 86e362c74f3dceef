"""Each family's formulas, against SciPy and quadrature."""

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

from tests.planted import planted
from torchbnp import DPMixture, families
from torchbnp.distributions.sphere import concentration_for, rsample_directions, sphere
from torchbnp.ops import gaps
from torchbnp.ops.student import draw_students

RNG = np.random.default_rng(0)


def one_component(family, x):
    return DPMixture(family, truncation=1).fit(x, seed=0)


def test_poisson_is_negative_binomial():
    x = RNG.poisson([2, 30], (25, 2))
    model = one_component("poisson", x)
    shape, mean = model.family.shape.numpy(), model.family.mean.numpy()
    sums, counts = x.cumsum(0) - x, np.arange(25)[:, None]
    rates = shape / mean + counts
    exact = stats.nbinom.logpmf(x, shape + sums, rates / (rates + 1)).sum()
    assert float(model.elbo(x)) == pytest.approx(exact)
    rate = shape[0] / mean[0] + 25
    wanted = stats.nbinom.logpmf(4, shape[0] + x[:, 0].sum(), rate / (rate + 1))
    assert float(model.log_prob([[4, np.nan]])) == pytest.approx(wanted)


def test_multinomial_is_dirichlet_multinomial_over_the_observed_columns():
    x = RNG.multinomial(12, [0.5, 0.3, 0.15, 0.05], 20)
    model = one_component("multinomial", x)
    prior = (model.family.strength * model.family.frequencies).numpy()
    exact = stats.dirichlet_multinomial.logpmf(x, prior + x.cumsum(0) - x, 12).sum()
    assert float(model.elbo(x)) == pytest.approx(exact)
    wanted = stats.dirichlet_multinomial.logpmf([3, 0, 4], (prior + x.sum(0))[[0, 2, 3]], 7)
    assert float(model.log_prob([[3, np.nan, 0, 4]])) == pytest.approx(wanted)


def test_categorical_probabilities_sum_to_one_over_all_rows():
    x = np.column_stack([RNG.integers(2, size=60), RNG.integers(3, size=60)])
    model = DPMixture("categorical").fit(x, seed=0)
    table = model.log_prob([[a, b] for a in range(2) for b in range(3)]).exp().view(2, 3)
    assert float(table.sum()) == pytest.approx(1)
    torch.testing.assert_close(model.log_prob([[0, None], [1, None]]).exp(), table.sum(1))
    found = model.conditional([[1]], target=1).probabilities[0]
    torch.testing.assert_close(found, table[1] / table[1].sum())


def test_a_fixed_covariance_gives_the_exact_marginal():
    covariance = np.array([[4.0, 1], [1, 2]])
    x = RNG.multivariate_normal([50, -3], covariance, 12)
    model = one_component(families.FixedGaussian(covariance), x)
    rows = np.eye(12) + 1 / float(model.family.mean_precision)
    exact = stats.matrix_normal(np.tile(x.mean(0), (12, 1)), rows, covariance).logpdf(x)
    assert float(model.elbo(x)) == pytest.approx(exact)
    np.testing.assert_allclose(model.covariances[0], covariance)


@pytest.mark.parametrize(
    ("family", "buffer", "x"),
    [
        ("poisson", "shape", RNG.poisson(np.repeat([[1, 9], [9, 30]], 40, 0))),
        ("bernoulli", "strength", RNG.random((80, 8)) < np.repeat([0.1, 0.9], 40)[:, None]),
        (families.FixedGaussian(), "mean_precision", planted([40, 40], 2)[0]),
        ("linear_regression", "noise", RNG.normal(size=(50, 2)) @ [[1, 3], [0, 1]]),
    ],
)
def test_the_learned_prior_maximises_the_objective(family, buffer, x):
    model = DPMixture(family).fit(x, seed=0, tolerance=1e-10)
    best, objectives = getattr(model.family, buffer), []
    for factor in (1, 0.97, 1.03):
        setattr(model.family, buffer, factor * best)
        objectives.append(float(model.elbo(x) + model.family.log_hyperprior()))
    assert objectives[0] > max(objectives[1:])


@pytest.mark.parametrize("dim", [1, 2, 3, 10, 384])
def test_the_spheres_integral_is_bessels(dim):
    kappa, order = np.logspace(1 if dim > 100 else -3, 8, 30), dim / 2 - 1
    exact = np.log(special.ive(order, kappa)) - order * np.log(kappa) + dim / 2 * np.log(2 * np.pi)
    lengths = special.ive(order + 1, kappa) / special.ive(order, kappa)
    for given in (dim, torch.tensor(float(dim), dtype=torch.float64)):
        found = sphere(given, torch.tensor(kappa))
        np.testing.assert_allclose(found.log_integral, exact, atol=1e-6)
        np.testing.assert_allclose(found.ratio.numpy() * kappa, lengths, rtol=1e-7)
    if dim > 1:
        np.testing.assert_allclose(concentration_for(dim, torch.tensor(lengths)), kappa, rtol=1e-4)


@pytest.mark.parametrize(("dim", "kappa"), [(2, 0.5), (3, 40.0), (50, 30.0)])
def test_directions_are_drawn_as_scipy_draws_them(dim, kappa):
    """A false alarm in 10⁴ seeds."""
    axis = np.ones(dim) / dim**0.5
    ours = rsample_directions(torch.tensor(kappa * axis).expand(4000, -1)).numpy()
    theirs = stats.vonmises_fisher(axis, kappa, seed=0).rvs(4000)
    assert stats.ks_2samp(ours @ axis, theirs @ axis).pvalue > 1e-4


def test_directions_have_scipys_estimates_and_a_density_on_the_sphere():
    x = stats.vonmises_fisher([0.6, 0, 0.8], 9, seed=0).rvs(3000)
    model = one_component("von_mises_fisher", x)
    axis, kappa = stats.vonmises_fisher.fit(x)
    np.testing.assert_allclose(model.estimates["directions"][0], axis, atol=1e-4)
    assert float(model.estimates["concentrations"]) == pytest.approx(kappa, rel=0.01)
    wanted = stats.vonmises_fisher(axis, kappa).logpdf(x[:9])
    np.testing.assert_allclose(model.log_prob(x[:9]), wanted, atol=0.02)
    heights = np.linspace(-1, 1, 2001)
    marginal = model.log_prob(np.column_stack([heights * np.nan, heights * np.nan, heights])).exp()
    assert integrate.simpson(marginal.numpy(), x=heights) == pytest.approx(1, abs=1e-5)


def test_a_regression_gives_least_squares_and_a_density_of_y():
    x = RNG.normal(size=(2000, 2)) * [3, 0.1] + [100, 5]
    y = 7 + x @ [2, -30] + 0.5 * RNG.normal(size=2000)
    model = DPMixture("linear_regression").fit(np.column_stack([x, y]), seed=0)
    *slopes, intercept = np.linalg.lstsq(np.column_stack([x, np.ones(2000)]), y)[0]
    np.testing.assert_allclose(model.estimates["coefficients"], [slopes], rtol=2e-3)
    assert float(model.estimates["intercepts"]) == pytest.approx(intercept, abs=0.1)
    assert float(model.estimates["noise_variances"]) == pytest.approx(0.25, rel=0.15)
    for row in (x[:1], [[101, np.nan]]):
        law = model.conditional(row)
        grid = float(law.mean) + np.linspace(-60, 60, 6001)
        density = law.log_prob(grid).exp().numpy()
        assert integrate.simpson(density, x=grid) == pytest.approx(1, abs=1e-3)
        assert integrate.simpson(grid * density, x=grid) == pytest.approx(float(law.mean), abs=0.1)


@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical", "shaped"])
def test_a_gap_is_integrated_out_of_the_predictive(kind):
    x = planted([25, 15], 3, correlation=0.6)[0] * [1, 5, 2] + 10
    model = DPMixture(kind).fit(x, seed=0)
    angles = np.linspace(-np.pi / 2, np.pi / 2, 4002)[1:-1]
    rows = np.tile(x[0], (4000, 1))
    rows[:, 1] = grid = x[0, 1] + 10 * np.tan(angles)
    density = model.log_prob(rows).exp().numpy() * 10 / np.cos(angles) ** 2
    mass, first, second = (integrate.trapezoid(density * grid**n, angles) for n in range(3))
    row = [[x[0, 0], np.nan, x[0, 2]]]
    found = model.impute(row)
    assert float(model.log_prob(row)) == pytest.approx(np.log(mass), abs=1e-6)
    assert float(found.values[0, 1]) == pytest.approx(first / mass, abs=1e-4)
    assert float(found.stddev[0, 1] ** 2) == pytest.approx(
        second / mass - (first / mass) ** 2, 1e-3
    )


@pytest.mark.parametrize("is_fused", [False, True])
def test_gaps_are_conditioned_as_by_the_covariance(is_fused, monkeypatch, device):
    monkeypatch.setattr(gaps, "_is_fusable", lambda z, *_: is_fused and z.is_cpu)
    z, means, weights = RNG.normal(size=(30, 11)), RNG.normal(size=(2, 3, 11)), RNG.random((30, 3))
    z[RNG.random(z.shape) < np.linspace(0, 1.1, 30)[:, None]] = np.nan
    covariances = stats.wishart(14, np.eye(11), seed=0).rvs((2, 3))
    precisions = np.linalg.inv(covariances) / 2
    arguments = [torch.tensor(part, device=device) for part in (z, means, precisions)]
    distances, log_dets = (part.cpu() for part in gaps.marginal_forms(*arguments))
    moments = gaps.completed_moments(
        *arguments, torch.tensor(weights, device=device).expand(2, -1, -1)
    )

    mean, covariance, total = means[1, 2], covariances[1, 2], 0
    for n, row in enumerate(z):
        seen = ~np.isnan(row)
        inverse, offset = np.linalg.inv(covariance[np.ix_(seen, seen)]), (row - mean)[seen]
        filled = mean + covariance[:, seen] @ inverse @ offset
        rest = covariance - covariance[:, seen] @ inverse @ covariance[seen]
        log_det = -np.linalg.slogdet(2 * rest[np.ix_(~seen, ~seen)])[1]
        assert float(distances[1, n, 2]) == pytest.approx(offset @ inverse @ offset / 2, abs=1e-9)
        assert float(log_dets[1, n, 2]) == pytest.approx(log_det, abs=1e-9)
        total += (
            weights[n, 2] * np.r_[1, filled, (np.outer(filled, filled) + rest).ravel(), log_det]
        )
    np.testing.assert_allclose(moments[1, 2].cpu(), total, atol=1e-8)


@pytest.mark.parametrize("size", [4000, 20_000], ids=["plain", "fused"])
@pytest.mark.parametrize("factors", [[[2.0, 0], [1, 3]], [2.0, 3]])
def test_students_are_drawn_with_their_law(factors, size):
    """A false alarm in 10⁴ seeds."""
    factors, labels = torch.tensor([factors] * 2).double(), torch.arange(size) % 2
    centres, dof = torch.tensor([[0.0, 0], [5, 7]]).double(), torch.tensor([1.5, 4]).double()
    generator = torch.Generator().manual_seed(0)
    draws = draw_students(centres, factors, dof, False, labels, generator)[1::2] - centres[1]
    root = factors[1] if factors.ndim == 3 else factors[1].diag()
    ratios = (draws @ root.inverse().T).square().sum(1) * 4 / 2
    assert stats.kstest(ratios, stats.f(2, 4).cdf).pvalue > 1e-4
