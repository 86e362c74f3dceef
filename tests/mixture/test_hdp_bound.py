"""The hierarchical allocation's bound and updates, against enumeration and SciPy."""

import itertools

import numpy as np
import pyro
import pytest
import torch
from scipy import integrate, optimize, special, stats

from tests.mixture.test_mixture_bound import exact_log_marginal, fixed
from tests.planted import planted_groups
from torchbnp import HDPMixture
from torchbnp.allocations import HierarchicalSticks
from torchbnp.allocations.seats import Seats
from torchbnp.ops import groups as ops

X = np.array([[90.0, 100], [92, 103], [150, 60], [91, 99], [152, 63], [118, 82]])


def dirichlet_multinomial(counts, parameters):
    """The probability of one sequence, from ``... x 2`` parameters."""
    return special.poch(parameters, counts).prod(-1) / special.poch(parameters.sum(-1), sum(counts))


def exact_evidence(groups, alpha, betas):
    """Two components: every assignment, with the top stick and any middle ones on a grid."""
    quantiles = (np.arange(100) + 0.5) / 100
    top = stats.beta(1, alpha).ppf(quantiles)[:, None]
    middle = (
        top if len(betas) == 1 else stats.beta(betas[0] * top, betas[0] * (1 - top)).ppf(quantiles)
    )
    parameters, total = betas[-1] * np.stack([middle, 1 - middle], -1), 0
    for labels in map(np.array, itertools.product(range(2), repeat=len(X))):
        prior = np.ones(len(top))
        for outer in set(groups[:, 0]):
            inside = groups[:, 0] == outer
            leaves = [inside & (groups[:, -1] == leaf) for leaf in set(groups[inside, -1])]
            counts = [np.bincount(labels[leaf], minlength=2) for leaf in leaves]
            prior *= np.prod([dirichlet_multinomial(n, parameters) for n in counts], 0).mean(1)
        likelihood = sum(exact_log_marginal(X[labels == k], "full") for k in set(labels))
        total += prior.mean() * np.exp(likelihood)
    return np.log(total)


@pytest.mark.filterwarnings("ignore:all 2 components")
@pytest.mark.parametrize(
    ("groups", "betas"),
    [
        ([[0], [0], [0], [1], [1], [1]], [0.5]),
        ([[0], [0], [1], [0], [1], [2]], [5.0]),
        ([[0, 0], [0, 0], [1, 0], [0, 1], [1, 0], [1, 1]], [3.0, 2.0]),
    ],
)
def test_the_bound_is_just_below_the_enumerated_evidence(groups, betas):
    model = HDPMixture(fixed("full"), truncation=2, concentrations=[1.5, *betas])
    elbo = float(model.fit(X, groups, seed=0, tolerance=1e-9).elbo(X, groups))
    exact = exact_evidence(np.array(groups), 1.5, betas)
    assert exact - 2 < elbo < exact  # a posterior covers one of the two labellings: log 2
    assert elbo == pytest.approx(model.history[-1].elbo, abs=1e-6)
    others = np.array(groups)[::-1]
    assert model.elbo(X, others) < exact_evidence(others, 1.5, betas)


@pytest.mark.parametrize("nested", [False, True])
def test_the_bound_agrees_with_pyros_estimate(nested):
    x, groups, _, _ = planted_groups([40] * 6, 3, 2, concentration=6)
    groups = np.stack([groups // 2, groups], 1) if nested else groups
    model = HDPMixture().fit(x, groups, seed=0)
    elbo = pyro.infer.TraceEnum_ELBO(200, max_plate_nesting=1, vectorize_particles=True)
    estimate = -elbo.loss(model.model, model.guide, x, groups)
    # They bound the same evidence in different ways, so they agree to within their slack.
    assert estimate == pytest.approx(float(model.elbo(x, groups)), abs=2.5)


@pytest.mark.parametrize("groups", [5, 3000])
def test_seats_join_the_rising_factorials_by_straight_lines(groups, device):
    rng = np.random.default_rng(0)
    counts = rng.gamma(0.3, 60, (3, groups)) * rng.integers(2, size=(3, groups))
    parents, a = np.arange(groups) % 2, rng.gamma(1, 2, (3, 2))

    def rising(a):
        below, above = (special.gammaln(a[:, parents] + np.floor(counts) + n) for n in (0, 1))
        return below + counts % 1 * (above - below) - special.gammaln(a[:, parents])

    seats = Seats(torch.tensor(counts, device=device), torch.tensor(parents, device=device), 2)
    np.testing.assert_allclose(
        seats.log_rising(torch.tensor(a, device=device)).cpu(), rising(a).sum(1)
    )
    slopes = (rising(a * np.exp(1e-4)) - rising(a * np.exp(-1e-4))) / 2e-4 @ np.eye(2)[parents]
    np.testing.assert_allclose(
        seats.tables(torch.tensor(a, device=device)).cpu(), slopes, rtol=1e-6
    )


@pytest.mark.parametrize("rows", [50, 5000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gathering_and_summing_by_group(rows, dtype, device):
    values, table = torch.rand(4, rows, dtype=dtype, device=device).T, torch.rand(4, 7).double()
    groups = torch.randint(7, (rows,), device=device)
    members, table = torch.eye(7, device=device)[groups].double(), table.to(device)
    summed = ops.sum_by_group(table.clone(), values, groups)
    torch.testing.assert_close(summed, table + values.T.double() @ members)
    added = (values + members @ table.T).to(dtype)
    torch.testing.assert_close(ops.add_by_group(values, table, groups), added)


@pytest.mark.parametrize("size", [3, 20_000])
def test_the_triton_forms_match_the_plain_ones(size, triton_device):
    from torchbnp.ops import groups_cuda

    values, table = torch.rand(2, 700).round(decimals=1), torch.rand(2, size).double()
    groups = torch.randint(size, (700,))
    total, logits = table.to(triton_device, copy=True), values.to(triton_device, copy=True)
    groups_cuda.sum_by_group(total, logits, groups.to(triton_device))
    groups_cuda.add_by_group(logits, table.float().to(triton_device), groups.to(triton_device))
    torch.testing.assert_close(total.cpu(), ops.sum_by_group(table.clone(), values.T, groups))
    torch.testing.assert_close(logits.cpu().T, ops.add_by_group(values.T, table, groups))


def allocation_of(groups, **options):
    allocation = HierarchicalSticks(**options)
    allocation.admit(groups, len(groups), torch.device("cpu"), afresh=True)
    return allocation


@pytest.mark.parametrize("levels", [1, 2])
def test_a_moves_local_gain_is_close_to_the_change_in_evidence(levels):
    groups = np.stack([np.arange(200) // 10, np.arange(200)], 1)[:, -levels:]
    allocation = allocation_of(groups, group_concentration=3.0)
    counts = torch.tensor(20 * np.random.default_rng(0).dirichlet(np.full(6, 0.5), 200).T)
    merged = torch.cat([counts[:2].sum(0, keepdim=True), counts[2:]])
    change = allocation.posterior(merged).log_evidence - allocation.posterior(counts).log_evidence
    gain = allocation.evidence_gain(counts, torch.tensor([[0, 1]]), merged[None, :1])
    loss = allocation.evidence_gain(merged, torch.tensor([[0]]), counts[None, :2])
    assert float(gain) == pytest.approx(float(change), rel=0.02)
    assert float(-loss) == pytest.approx(float(change), rel=0.02)


@pytest.mark.parametrize("beta", [0.3, 4, 200])
def test_the_learned_group_concentration_maximises_the_objective(beta):
    rng, top = np.random.default_rng(0), np.array([0.4, 0.3, 0.2, 0.1])
    counts = rng.multinomial(60, rng.dirichlet(beta * top, 300))

    def loss(log_beta):
        law = stats.dirichlet_multinomial(np.exp(log_beta) * top, 60)
        return -law.logpmf(counts).sum() - log_beta + 2 * np.logaddexp(0, log_beta)

    allocation = allocation_of(np.arange(300))
    for _ in range(25):
        allocation.learn_prior(allocation.posterior(torch.tensor(counts.T).double()))
    best = np.exp(optimize.minimize_scalar(loss, (-1, 1)).x)
    assert float(allocation.concentrations) == pytest.approx(best, rel=0.05)


@pytest.mark.parametrize("options", [{}, {"batch_size": 100}])
@pytest.mark.parametrize("nested", [False, True])
def test_no_step_or_move_lowers_the_objective(nested, options):
    x, groups, _, _ = planted_groups([5, 20, 60] * 6, 4, 2, separation=3)
    groups = np.stack([groups % 4, groups], 1) if nested else groups
    model = HDPMixture().fit(x, groups, seed=0, **options)
    assert np.diff([record.objective for record in model.history]).min() > -0.01
    assert float(model.elbo(x, groups)) == pytest.approx(model.history[-1].elbo, abs=0.3)


def test_the_predictive_of_each_kind_of_group_integrates_to_one():
    x, groups, _, _ = planted_groups([12] * 4, 2, 1)
    model = HDPMixture().fit(x, np.stack([groups // 2, groups], 1), seed=0)
    angles = np.linspace(-np.pi / 2, np.pi / 2, 4002)[1:-1]
    for group in [(0, 1), (0, 9), (9, 9)]:
        density = (
            model.log_prob(10 * np.tan(angles), group).exp() * 10 / torch.tensor(angles).cos() ** 2
        )
        assert integrate.trapezoid(density, angles) == pytest.approx(1, abs=1e-4)
