"""The ELBO, the predictive and the updates, against independent formulas."""

import copy
import itertools

import numpy as np
import pytest
import torch
from scipy import integrate, optimize, special, stats
from sklearn.datasets import load_breast_cancer, load_iris

from tests.planted import planted
from torchbnp import DPMixture
from torchbnp.allocations import Sticks
from torchbnp.families import Gaussian

MEAN, KAPPA, DF = np.array([95.0, 104.0]), 0.3, 4.5
SCATTER = {
    "full": np.array([[90.0, 20], [20, 50]]),
    "tied": np.array([[90.0, 20], [20, 50]]),
    "diag": np.array([90.0, 50]),
    "spherical": np.array(70.0),
}


def fixed(covariance):
    return Gaussian(
        covariance,
        mean_prior=MEAN,
        mean_precision_prior=KAPPA,
        degrees_of_freedom_prior=DF,
        covariance_prior=SCATTER[covariance],
    )


def exact_log_marginal(x, covariance):
    """With the mean and precision integrated out, the rows are jointly Student's t."""
    rows, centred = np.eye(len(x)) + 1 / KAPPA, x - MEAN
    if covariance == "diag":
        pairs = zip(centred.T, SCATTER["diag"], strict=True)
        return sum(stats.multivariate_t(shape=rows * s / DF, df=DF).logpdf(c) for c, s in pairs)
    if covariance == "spherical":
        shape = np.kron(rows, np.eye(2)) * SCATTER["spherical"] / DF
        return stats.multivariate_t(shape=shape, df=DF).logpdf(centred.ravel())
    return stats.matrix_t(row_spread=rows, col_spread=SCATTER["full"], df=DF - 1).logpdf(centred)


def test_one_component_gives_the_exact_marginal_and_predictive(blobs, covariance):
    x = blobs[0][:25].numpy()
    model = DPMixture(fixed(covariance), truncation=1, concentration=1).fit(x[:-1], seed=0)
    exact = exact_log_marginal(x[:-1], covariance)
    assert float(model.elbo(x[:-1])) == pytest.approx(exact, rel=1e-8)
    assert model.history[-1].objective == pytest.approx(exact, rel=1e-8)
    assert float(model.log_prob(x[-1:])) == pytest.approx(exact_log_marginal(x, covariance) - exact)


@pytest.mark.parametrize("discount", [0, 0.3])
def test_the_bound_is_below_the_enumerated_evidence(discount):
    x = np.array([[90.0, 100], [92, 103], [91, 99], [150, 60], [152, 63]])
    model = DPMixture(fixed("full"), truncation=3, concentration=1.5, discount=discount)
    terms = {}
    for labels in map(np.array, itertools.product(range(3), repeat=len(x))):
        term = sum(exact_log_marginal(x[labels == k], "full") for k in set(labels))
        for k in range(2):
            a, b = 1 - discount, 1.5 + (k + 1) * discount
            term += special.betaln(a + sum(labels == k), b + sum(labels > k)) - special.betaln(a, b)
        terms[tuple(labels)] = term
    elbo = float(model.fit(x, seed=0).elbo(x))
    assert terms[0, 0, 0, 1, 1] - 1e-6 <= elbo <= special.logsumexp(list(terms.values()))


@pytest.mark.parametrize("options", [{}, {"discount": 0.4}, {"batch_size": 40}, {"truncation": 4}])
@pytest.mark.filterwarnings("ignore:all 4 components")
def test_no_step_or_move_lowers_the_objective(covariance, options):
    options = dict(options)
    batch_size = options.pop("batch_size", None)
    x = load_breast_cancer().data[:250, :4]
    model = DPMixture(covariance, **options).fit(x, seed=0, batch_size=batch_size)
    assert np.diff([record.objective for record in model.history]).min() > -1e-5
    assert float(model.elbo(x)) == pytest.approx(model.history[-1].elbo, abs=0.1)


def test_moves_of_each_kind_are_made_and_gain():
    gains = {}
    for seed in range(3):
        history = DPMixture().fit(load_breast_cancer().data[:, :12], seed=seed).history
        for before, after in itertools.pairwise(history):
            gains.setdefault(after.action, []).append(after.objective - before.objective)
    assert set(gains) >= {"step", "merge", "split", "delete", "reassign"}
    assert min(itertools.chain(*gains.values())) > -1e-5


def test_the_objective_rises_on_the_fused_float32_path():
    x, _ = planted([3000, 2000, 1000], dim=3, separation=3)
    model = DPMixture().fit(x.astype(np.float32), seed=0)
    assert np.diff([record.objective for record in model.history]).min() > -0.01
    assert float(model.elbo(x)) == pytest.approx(model.history[-1].elbo, abs=1)


@pytest.mark.filterwarnings("ignore:the fit has not converged")
def test_a_weight_equals_that_many_copies(overlapping, covariance):
    weights = torch.randint(4, (len(overlapping),))
    copies = overlapping.repeat_interleave(weights, 0)
    first = DPMixture(covariance).fit(overlapping, seed=0)
    second = copy.deepcopy(first)
    steps = {"warm_start": True, "moves": False, "max_steps": 5, "tolerance": 0}
    first.fit(overlapping, sample_weight=weights, **steps)
    second.fit(copies, **steps)
    for name in ("weights", "means", "covariances"):
        torch.testing.assert_close(getattr(first, name), getattr(second, name))
    torch.testing.assert_close(first.elbo(overlapping, weights), second.elbo(copies))


def test_weights_and_copies_give_the_same_units_and_prior(overlapping, covariance):
    x, weights = overlapping, torch.randint(4, (len(overlapping),))
    first = DPMixture(covariance, truncation=1).fit(x, sample_weight=weights, seed=0)
    second = DPMixture(covariance, truncation=1).fit(x.repeat_interleave(weights, 0), seed=0)
    torch.testing.assert_close(first.family.coarse_rounding, second.family.coarse_rounding)
    torch.testing.assert_close(first.log_prob(x), second.log_prob(x))


@pytest.mark.parametrize("truncation", [None, 2])
@pytest.mark.filterwarnings("ignore:all 2 components")
def test_the_predictive_integrates_to_one(covariance, truncation):
    x = 7 * planted([9, 6], dim=2)[0] + 100
    model = DPMixture(covariance, truncation=truncation).fit(x, seed=0)
    angles = np.linspace(-np.pi / 2, np.pi / 2, 802)[
        1:-1
    ]  # x = 100 + 40 tan(angle) covers the line
    axis, jacobian = 100 + 40 * np.tan(angles), 40 / np.cos(angles) ** 2
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    density = model.log_prob(grid).exp().view(800, 800).numpy() * np.outer(jacobian, jacobian)
    assert integrate.trapezoid(integrate.trapezoid(density, angles), angles) == pytest.approx(
        1, abs=1e-4
    )


def test_samples_follow_the_predictive(covariance):
    x = planted([9, 6], dim=2)[0] * [1, 2] + 5
    model = DPMixture(covariance).fit(x, seed=0)
    draws, labels = model.sample(40_000, seed=0, labels=True)
    # E 1{box} / p(x) is the box's area. Five standard errors: a false alarm in 10⁶ runs.
    for centre in model.means:
        ratios = ((draws - centre).abs() < 2).all(1) / model.log_prob(draws).exp()
        assert abs(ratios.mean() - 16) < 5 * ratios.std() / 200
    new = model.new_component_proba(draws).mean()
    assert float((labels == -1).double().mean()) == pytest.approx(float(new), abs=0.006)


@pytest.mark.parametrize("discount", [0, 0.5])
def test_the_learned_concentration_maximises_the_objective(discount):
    counts = np.array([40.0, 25, 9, 3, 1])

    def loss(log_alpha):
        a, b = 1 - discount, np.exp(log_alpha) + discount * np.arange(1, 6)
        evidence = special.betaln(a + counts, b + counts.sum() - counts.cumsum()) - special.betaln(
            a, b
        )
        return -(evidence.sum() + log_alpha - np.exp(log_alpha))

    sticks = Sticks(discount=discount)
    for _ in range(200):
        sticks.learn_prior(sticks.posterior(torch.tensor(counts)[:, None]))
    best = np.exp(optimize.minimize_scalar(loss, (-2, 1)).x)
    assert float(sticks.concentration) == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize("name", ["scatter_tril", "mean_precision"])
def test_the_learned_prior_maximises_the_objective(covariance, name):
    x = load_iris().data
    model = DPMixture(covariance).fit(x, seed=0, tolerance=1e-10)
    prior, best = model.family.prior, getattr(model.family.prior, name)
    objectives = []
    for factor in (1, 0.98, 1.02):
        setattr(prior, name, factor * best)
        objectives.append(float(model.elbo(x) + prior.log_hyperprior()))
    assert objectives[0] > max(objectives[1:])


def test_the_learned_degrees_of_freedom_maximise_the_objective():
    x, labels = planted([150] * 3, dim=21, separation=30)
    x = x * (1 + 0.3 * labels[:, None])  # unlike enough for a finite optimum
    model = DPMixture().fit(x, seed=0, tolerance=1e-10)
    assert np.diff([record.objective for record in model.history]).min() > -1e-5
    prior, objectives = model.family.prior, []
    df, tril = prior.df, prior.scatter_tril
    for factor in (1, 0.98, 1.02):
        prior.df, prior.scatter_tril = factor * df, factor**0.5 * tril
        objectives.append(float(model.elbo(x) + prior.log_hyperprior()))
    assert 23 < df < 1000
    assert objectives[0] > max(objectives[1:])


def test_what_the_user_fixes_is_left_alone(blobs):
    model = DPMixture(fixed("full"), concentration=2.5).fit(blobs[0], seed=0)
    prior, scale = model.family.prior, model.family.scale
    assert (model.concentration, float(prior.mean_precision), float(prior.df)) == (2.5, KAPPA, DF)
    tril = scale[:, None] * prior.scatter_tril[0]
    np.testing.assert_allclose(tril @ tril.T, SCATTER["full"])


def test_finite_sticks_are_a_dirichlet_whose_concentration_is_learned():
    counts = np.array([40.0, 25, 9, 3, 0])

    def evidence(alpha):
        each = special.gammaln(alpha + counts) - special.gammaln(alpha)
        return each.sum() + special.gammaln(5 * alpha) - special.gammaln(5 * alpha + counts.sum())

    sticks = Sticks(5, is_finite=True)
    for _ in range(300):
        posterior = sticks.posterior(torch.tensor(counts[:4, None]))
        sticks.learn_prior(posterior)
    best = np.exp(optimize.minimize_scalar(lambda t: np.exp(t) - t - evidence(np.exp(t))).x)
    assert float(sticks.concentration) == pytest.approx(best, rel=1e-5)
    assert float(sticks.log_evidence(posterior)) == pytest.approx(evidence(best))
    np.testing.assert_allclose(posterior.mean, (counts + best) / (counts + best).sum(), rtol=1e-5)
