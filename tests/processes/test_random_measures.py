"""Dirichlet processes and their hierarchies.

Every statistical check has a false-alarm rate of 1e-5 or less, and there are about 100 of them.
"""

import math

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from scipy import stats
from torch import distributions as dist
from torch.testing import assert_close

from torchbnp.processes import (
    DirichletProcess,
    HierarchicalDirichletProcess,
    PoissonProcess,
    log_tail_probability,
)

UNIT = dist.Uniform(torch.tensor(0.0).double(), torch.tensor(1.0).double())
NORMAL = dist.Normal(0.0, 1.0)
DRAWS = 4000


def assert_mean(draws, expected):
    draws = draws.detach().double()
    assert ((draws.mean(0) - expected).abs() <= 5 * draws.std(0) / len(draws) ** 0.5).all()


def assert_same_law(*samples):
    """Samples of small whole numbers."""
    size = 1 + max(int(sample.max()) for sample in samples)
    table = torch.stack([torch.bincount(sample.long(), minlength=size) for sample in samples])
    assert stats.chi2_contingency(table[:, table.sum(0) > 0]).pvalue > 1e-5


def in_set(values):
    return values <= 0.3


@pytest.mark.parametrize("alpha", [0.7, 20.0])
def test_dp_sticks_urn_and_partition_agree(alpha):
    dp = DirichletProcess(alpha, UNIT)
    measures, masses = dp.sample((DRAWS,), tolerance=1e-20), dp.partition([0.3]).sample((DRAWS,))
    for sample in [measures.mass(in_set), measures.cdf(0.3), masses[:, 0]]:
        assert stats.kstest(sample, stats.beta(0.3 * alpha, 0.7 * alpha).cdf).pvalue > 1e-5
    by_sticks, seating = measures.sample((6,)).T, dp.restaurant(6, (DRAWS,))
    exact = stats.betabinom(6, 0.3 * alpha, 0.7 * alpha).rvs(DRAWS, random_state=0)
    assert_same_law(in_set(by_sticks).sum(-1), in_set(seating.values).sum(-1), torch.tensor(exact))
    distinct = by_sticks.sort().values.diff().count_nonzero(-1) + 1
    assert_same_law(distinct, seating.num_tables, dp.number_of_types(6).sample((DRAWS,)))


@pytest.mark.parametrize("concentrations", [[2.0, 5.0], [6.0, 0.8], [3.0, 8.0, 2.0]])
def test_hdp_sticks_urn_and_partition_agree(concentrations):
    hdp = HierarchicalDirichletProcess(concentrations, UNIT)
    group, law = hdp.sample((DRAWS,))[-1], hdp.partition([0.3])
    masses = law.sample((DRAWS,))[:, 0]
    for sample in [group.mass(in_set), masses]:
        assert_mean(sample, law.mean[0])
        assert_mean((sample - 0.3).square(), law.variance[0])
        assert_mean(sample >= 0.6, log_tail_probability(0.6, 0.3, concentrations).exp())
    by_sticks, seating = group.sample((6,)).T, hdp.franchise(6, (DRAWS,))
    by_partition = dist.Binomial(6, masses).sample()
    assert_same_law(in_set(by_sticks).sum(-1), in_set(seating.values).sum(-1), by_partition)
    assert_same_law(by_sticks.sort().values.diff().count_nonzero(-1) + 1, seating.num_dishes)


def test_groups_covary_through_the_levels_they_share():
    hdp = HierarchicalDirichletProcess([4.0, 2.0, 3.0], UNIT)
    law, measures = hdp.partition([0.3]), hdp.sample((DRAWS,), groups=(2, 2))
    assert [measure.batch_shape[1:] for measure in measures] == [(), (2,), (2, 2)]
    assert torch.equal(measures[0].atoms, measures[2].atoms[:, 1, 0])
    assert law.variance[0].item() == pytest.approx(0.21 * (1 - 4 / 5 * 2 / 3 * 3 / 4))
    assert_close(law.covariance_matrix[0], law.variance * torch.tensor([1, -1]))
    by_urn = in_set(hdp.franchise([[1, 1], [1, 1]], (10 * DRAWS,)).values).double()
    for sample in [measures[-1].mass(in_set).flatten(1), by_urn]:
        for other, shared in [(1, 2), (2, 1)]:
            product = (sample[:, 0] - 0.3) * (sample[:, other] - 0.3)
            assert_mean(product, law.cross_covariance(shared)[0, 0])


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_limits_of_the_concentration(depth):
    tiny = HierarchicalDirichletProcess([1e-7] * depth, UNIT)
    assert (tiny.sample((100,))[-1].weights.amax(-1) > 0.999).all()
    assert (tiny.franchise(50, (100,)).num_dishes == 1).all()
    assert (tiny.partition([0.3]).sample((100,)).amax(-1) > 0.999).all()

    huge = HierarchicalDirichletProcess([2e4] * depth, UNIT)
    measure, points = huge.sample()[-1], torch.linspace(0, 1, 11).double()
    assert measure.weights.max() < 0.005
    assert (measure.cdf(points) - points).abs().max() < 0.04
    assert abs(in_set(huge.franchise(50_000).values).double().mean() - 0.3) < 0.04
    assert abs(huge.partition([0.3]).sample()[0] - 0.3) < 0.04


def test_an_empirical_measure_converges_to_its_draw():
    group = HierarchicalDirichletProcess([5.0, 5.0], UNIT).sample(groups=3)[-1]
    assert_mean(in_set(group.sample((20_000,))), group.mass(in_set))


def test_sampling_breaks_more_sticks_of_the_same_measures():
    top, groups = HierarchicalDirichletProcess([50.0, 50.0], UNIT).sample(groups=2, tolerance=0.5)
    weights, atoms, remainder = groups.weights, groups.atoms, groups.remainder
    draws = groups.sample((20_000,))
    assert_mean(~torch.isin(draws, atoms), remainder)
    assert torch.equal(groups.weights[:, : weights.shape[1]], weights)
    assert torch.equal(groups.atoms[:, : weights.shape[1]], atoms)
    assert top.refine(1e-30).remainder < 1e-30
    assert groups.weights.shape == groups.atoms.shape == (2, len(top.weights))
    assert_close(groups.weights.sum(-1) + groups.remainder, torch.ones(2).double())


def test_a_draw_is_the_base_of_further_processes():
    top = DirichletProcess(3.0, UNIT).sample((2,))
    groups = DirichletProcess(2.0, top).sample((DRAWS,))
    assert groups.batch_shape == (DRAWS, 2)
    assert_mean(groups.mass(in_set), top.mass(in_set))
    assert_close(DirichletProcess(2.0, top).partition([0.3]).mean[:, 0], top.mass(in_set))
    with pyro.plate("rows", 5, dim=-2):
        values = pyro.sample("x", top)
    assert values.shape == (5, 2)
    assert top.log_prob(values).isfinite().all()
    assert (top.log_prob(0.5) == -math.inf).all()


BASES = {
    "vector": lambda t: dist.MultivariateNormal(t([[0.0, 5.0]] * 3), t([[1.0, 0.0], [0.0, 1.0]])),
    "categorical": lambda t: dist.Categorical(t([0.2, 0.8])),
    "one-hot": lambda t: dist.OneHotCategorical(t([0.2, 0.8])),
    "poisson": lambda t: dist.Poisson(t([1.0, 2.0, 3.0])),
    "matrix": lambda t: dist.Independent(dist.Normal(t([[0.0] * 4] * 2), t(1.0)), 2),
}


@pytest.mark.parametrize("name", BASES)
def test_any_base_in_a_batch(name, device):
    base = BASES[name](lambda x: torch.tensor(x, device=device))
    dp, event = DirichletProcess([0.5, 2.0, 8.0], base), base.event_shape
    measure = dp.sample((4,))
    values = measure.sample((5,))
    assert measure.atoms.shape == (*measure.weights.shape, *event)
    assert values.shape == (5, 4, 3, *event)
    assert base.support.check(values).all()
    same = (measure.atoms == values[0].unsqueeze(2)).reshape(*measure.weights.shape, -1).all(-1)
    assert_close(measure.log_prob(values[0]).exp(), (measure.weights * same).sum(-1))
    assert measure.mean.shape == measure.variance.shape == (4, 3, *event)
    assert dp.restaurant(6, (2,)).values.shape == (2, 3, 6, *event)

    for data in [values[:, 0], values[:, 0, 0]]:
        posterior = dp.posterior(data)
        assert posterior.sample((2,)).sample().dtype == values.dtype
        assert posterior.base.log_prob(values).isfinite().all()
    hdp = HierarchicalDirichletProcess([dp.concentration, 2.0], base)
    assert hdp.sample((4,), groups=2)[1].sample((5,)).shape == (5, 4, 3, 2, *event)
    assert hdp.franchise([2, 0, 4], (4,)).values.shape == (4, 3, 6, *event)
    assert PoissonProcess(4.0, base).sample((2,)).points.device.type == device.type


def test_integrals_are_differentiable():
    """``E (∫x dG)² = μ² + 1 − Π α/(α + 1)``."""
    alpha, beta, loc = (torch.full((DRAWS,), x, requires_grad=True) for x in (2.0, 3.0, 0.5))
    hdp = HierarchicalDirichletProcess([alpha, beta], dist.Normal(loc, 1.0))
    gradients = torch.autograd.grad(hdp.rsample()[-1].mean.square().sum(), (alpha, beta, loc))
    for gradient, expected in zip(gradients, [-3 / 4 / 9, -2 / 3 / 16, 1.0], strict=True):
        assert_mean(gradient, expected)
    assert not hdp.sample()[-1].refine(1e-9).mean.requires_grad


def test_the_franchise_keeps_its_books():
    sizes = [[30, 0, 5], [0, 0, 0], [1, 50, 14]]
    seating = HierarchicalDirichletProcess([3.0, 2.0, 4.0], UNIT).franchise(sizes, (2,))
    assert torch.bincount(seating.groups).tolist() == sum(sizes, [])
    frame = pd.DataFrame(
        {
            "group": seating.groups,
            "site": seating.groups // 3,
            "table": seating.tables[1],
            "site_table": seating.tables_by_level[1][1],
            "dish": seating.dishes[1],
            "value": seating.values[1],
        }
    )
    for key, implied in [
        ("table", ["group", "site_table"]),
        ("site_table", ["site", "dish"]),
        ("dish", ["value"]),
    ]:
        assert (frame.groupby(key)[implied].nunique() == 1).all(axis=None)
        assert frame[key].unique().tolist() == list(range(frame[key].nunique()))
    tables = frame.groupby("group").table.nunique().reindex(range(9), fill_value=0)
    assert seating.num_tables[1].flatten().tolist() == tables.tolist()
    assert seating.num_dishes[1] == frame.value.nunique()


@pytest.mark.parametrize(
    ("base", "reference"),
    [
        (NORMAL, stats.norm()),
        (dist.Uniform(0.0, 2.0), stats.uniform(0, 2)),
        (dist.LogNormal(0.0, 1.0), stats.lognorm(1)),
        (dist.Gamma(2.0, 1.0), stats.gamma(2)),
        (dist.Pareto(1.0, 2.0), stats.pareto(2)),
        (dist.Beta(0.5, 3.0), stats.beta(0.5, 3)),
        (dist.StudentT(3.0, 0.5, 2.0), stats.t(3, 0.5, 2)),
        (dist.HalfNormal(1.0), stats.halfnorm()),
        (dist.Weibull(1.0, 2.0), stats.weibull_min(2)),
        (dist.Gumbel(0.0, 1.0), stats.gumbel_r()),
        (dist.InverseGamma(2.0, 1.0), stats.invgamma(2)),
        (
            dist.TransformedDistribution(dist.Beta(2.0, 3.0), dist.AffineTransform(3.0, -2.5)),
            stats.beta(3, 2, 0.5, 2.5),
        ),
        (
            dist.MixtureSameFamily(
                dist.Categorical(torch.ones(2)),
                dist.Uniform(torch.arange(2.0), torch.arange(1.0, 3)),
            ),
            stats.uniform(0, 2),
        ),
        (dist.Poisson(2.0), stats.poisson(2)),
        (dist.Binomial(4, 0.25), stats.binom(4, 0.25)),
        (dist.Bernoulli(0.25), stats.bernoulli(0.25)),
        (dist.Categorical(torch.ones(4)), stats.randint(0, 4)),
    ],
)
def test_partitions_of_common_bases(base, reference):
    edges = np.array([-1, 0, 0.5, 0.9, 2, 3.5])
    masses = np.diff(reference.cdf(edges), prepend=0, append=1)
    dp = DirichletProcess(3.0, base.expand((2,)))
    np.testing.assert_allclose(dp.partition(edges).concentration[1], 3 * masses, atol=1e-6)
    assert (dp.partition(edges).sample()[:, masses == 0] < 1e-30).all()
    predictive = dp.predictive([reference.median()]).cdf(torch.tensor(edges)[:, None])
    expected = (3 * reference.cdf(edges) + (edges >= reference.median())) / 4
    np.testing.assert_allclose(predictive[:, 1], expected, atol=1e-6)


def test_posterior_and_predictive():
    data, prior = [0.1, 0.1, 0.5, 0.9], DirichletProcess(2.0, UNIT)
    posterior, predictive = prior.posterior(pd.Series(data)), prior.predictive(data)
    expected = prior.partition([0.1, 0.6]).posterior([2, 1, 1])
    assert_close(posterior.partition([0.1, 0.6]).concentration, expected.concentration)
    assert_mean(posterior.sample((DRAWS,)).cdf(0.6), 4.2 / 6)
    draws = predictive.sample((20_000,))
    assert_mean(draws == 0.1, 2 / 6)
    assert_mean(draws, predictive.mean)
    assert_mean((draws - predictive.mean).square(), predictive.variance)
    assert predictive.log_prob([0.1, 0.5, 0.7]).exp().tolist() == pytest.approx(
        [2 / 6, 1 / 6, 2 / 6]
    )
    assert prior.predictive() is UNIT

    streamed = prior
    for value in data:
        streamed = streamed.posterior([value])
    assert streamed.base.base is UNIT
    assert_close(streamed.partition([0.1, 0.6]).concentration, expected.concentration)

    discrete = DirichletProcess(2.0, dist.Categorical(torch.ones(4))).predictive([3, 3, 0])
    assert_close(discrete.log_prob(torch.arange(4)).exp(), torch.tensor([1.5, 0.5, 0.5, 2.5]) / 5)


def test_posterior_draws_have_the_posteriors_law_and_gradients():
    """``E ∫x dG = (α μ + Σx)/(α + n)``."""
    alpha, loc = (torch.full((DRAWS,), x, requires_grad=True) for x in (2.0, 0.0))
    measures = DirichletProcess(alpha, dist.Normal(loc, 1.0)).posterior([-1.0, 2.0, 2.0]).rsample()
    assert stats.kstest(measures.cdf(0.0).detach(), stats.beta(2, 3).cdf).pvalue > 1e-5
    by_alpha, by_loc = torch.autograd.grad(measures.mean.sum(), (alpha, loc))
    assert_mean(by_alpha, -3 / 25)
    assert_mean(by_loc, 2 / 5)


def test_observations_on_an_edge():
    """At the end of the support, and at points that float32 rounds up and down."""
    points = [0.0, 0.1, 0.7]
    for data, edges in [(torch.tensor(points), points), (points, torch.tensor(points))]:
        posterior = DirichletProcess(1.0, dist.Uniform(0.0, 1.0)).posterior(data)
        assert posterior.partition(edges).concentration.tolist() == pytest.approx(
            [1, 1.1, 1.6, 0.3]
        )
        assert posterior.base.log_prob(edges).exp().tolist() == pytest.approx([1 / 4] * 3)


def test_credible_bands_cover(device):
    unit = dist.Uniform(UNIT.low.to(device), UNIT.high.to(device))
    posterior = DirichletProcess(2.0, unit).posterior(torch.rand(20).double())
    points = torch.linspace(-0.1, 1.1, 25, dtype=torch.float64, device=device)
    curves = posterior.sample((DRAWS,), tolerance=1e-12).cdf(points[:, None]).T

    def inside(band):
        return (curves >= band.lower - 1e-9) & (curves <= band.upper + 1e-9)

    band = posterior.cdf_band(points, 0.9)
    assert_mean(inside(band)[:, 6:19], 0.9)
    assert [curve[[0, -1]].tolist() for curve in band] == [[0, 1]] * 3
    coverage = inside(posterior.cdf_band(points, 0.9, simultaneous=True)).all(-1).double().mean()
    assert abs(coverage - 0.9) < 0.035  # five standard errors of the two simulations together


def test_credible_bands_are_differentiable():
    def band(alpha, loc):
        return DirichletProcess(alpha, dist.Normal(loc, 1.0)).cdf_band([-0.5, 1.0])

    inputs = [torch.tensor(x).double().requires_grad_() for x in ([8.0, 30.0], 0.2)]
    assert torch.autograd.gradcheck(band, inputs)


def test_poisson_process():
    process = PoissonProcess(6.0, UNIT)
    patterns, law = process.sample((DRAWS,)), process.partition([0.3])
    inside = patterns.number(in_set)
    outside, counts = patterns.number() - inside, law.sample((DRAWS,))
    assert_close(law.mean, torch.tensor([1.8, 4.2]).double())
    assert_same_law(inside.clamp(max=5), counts[:, 0].clamp(max=5))
    assert_same_law(outside.clamp(max=9), counts[:, 1].clamp(max=9))
    assert_mean((inside - 1.8) * (outside - 4.2), 0)

    # The likelihood ratio of two processes has mean one.
    other = PoissonProcess(5.0, dist.Beta(1.2, 1.0))
    assert_mean((other.log_prob(patterns) - process.log_prob(patterns)).exp(), 1)
    assert process.log_prob([0.2, 0.7]).item() == pytest.approx(2 * math.log(6) - 6)
    assert process.log_prob([]) == -6
    nothing = PoissonProcess(0, UNIT)
    assert nothing.sample().number() == nothing.log_prob(nothing.sample()) == 0


DP, HDP = DirichletProcess(1.0, UNIT), HierarchicalDirichletProcess([1, 1], UNIT)
PLANE = DirichletProcess(1.0, dist.MultivariateNormal(torch.zeros(2), torch.eye(2)))


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: DirichletProcess(0, UNIT), ValueError, "concentration must be positive"),
        (lambda: DirichletProcess(math.inf, UNIT), ValueError, "infinite"),
        (lambda: DirichletProcess(1, stats.norm()), TypeError, "torch distribution"),
        (lambda: DirichletProcess([1, 2], UNIT.expand((3,))), ValueError, "broadcast"),
        (lambda: DirichletProcess(1e12, UNIT).sample(), MemoryError, "partition law"),
        (lambda: DP.restaurant(10**13), MemoryError, "customers"),
        (lambda: DP.sample((2,)).cdf([0.1, 0.2, 0.3]), ValueError, "do not broadcast"),
        (lambda: DP.sample(tolerance=0), ValueError, "tolerance"),
        (lambda: DP.sample().integrate(torch.sum), ValueError, "leading dimensions"),
        (lambda: DP.partition([0.5, 0.2]), ValueError, "increase"),
        (lambda: DP.partition([0.5], masses=[1]), ValueError, "exactly one"),
        (lambda: DP.posterior([0.5, 2.0]), ValueError, "row 1 of data is outside"),
        (lambda: DP.posterior([0.5, math.nan]), ValueError, "missing value"),
        (lambda: DP.posterior(torch.rand(4, 3)), ValueError, "data must have shape"),
        (lambda: DP.cdf_band([0.5], 95), ValueError, "level"),
        (lambda: PLANE.partition([0.0]), ValueError, "real line"),
        (lambda: PLANE.sample().cdf(0.0), ValueError, "real line"),
        (lambda: HDP.sample(groups=(2, 2)), ValueError, "groups needs 1"),
        (lambda: HDP.franchise([[1, 2]]), ValueError, "sizes needs 1"),
        (lambda: HDP.franchise([1.5, 2]), ValueError, "whole"),
        (lambda: HDP.franchise([0, 0]), ValueError, "no customer"),
        (lambda: PoissonProcess(-1, UNIT), ValueError, "negative"),
        (lambda: PoissonProcess(1e13, UNIT).sample(), MemoryError, "points"),
    ],
)
def test_bad_input(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


@pytest.mark.parametrize("base", [UNIT, dist.Poisson(3.0)], ids=["distinct", "repeated"])
def test_log_prob_is_exact_at_the_lightest_atoms(base):
    beta = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    top, groups = HierarchicalDirichletProcess([2.0, beta], base).rsample(groups=3)
    same = top.atoms[:, None, None] == top.atoms
    expected = groups.log_weights.where(same, -torch.inf).logsumexp(-1)
    found = groups.log_prob(top.atoms[:, None])
    assert expected.min() < -50
    assert_close(found, expected)
    assert_close(
        *(torch.autograd.grad(x.sum(), beta, retain_graph=True) for x in (found, expected))
    )
    assert groups.log_prob([[-1.0], [0.5], [1e9]]).eq(-torch.inf).all()


def test_a_gamma_base_is_differentiable_in_its_shape():
    shape, edges = torch.tensor(2.5).double().requires_grad_(), [0.0, 0.3, 2.0, 9.0]
    masses = DirichletProcess(2.0, dist.Gamma(shape, 1.5)).partition(edges).mean.cumsum(-1)
    low, exact, high = (stats.gamma(2.5 + x, scale=1 / 1.5).cdf(edges) for x in (-1e-5, 0, 1e-5))
    slopes = [torch.autograd.grad(x, shape, retain_graph=True)[0] for x in masses[:-1]]
    np.testing.assert_allclose(masses[:-1].detach(), exact, atol=1e-9)
    np.testing.assert_allclose(slopes, (high - low) / 2e-5, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize(
    ("base", "empty"),
    [
        (dist.Categorical(torch.tensor([0.5, 0.0, 0.5])), 1),
        (dist.Categorical(torch.tensor([0.5, 0.0, 0.5])).expand([2]), 1),
        (dist.Bernoulli(0.3), 2),
        (
            dist.MixtureSameFamily(
                dist.Categorical(torch.tensor([1.0, 0.0])),
                dist.Normal(torch.tensor([-50.0, 50.0]), 1.0),
            ),
            2,
        ),
    ],
)
def test_a_cell_that_the_base_cannot_reach_is_empty(base, empty):
    assert DirichletProcess(1e6, base).partition([0.5, 1.5]).mean[..., empty].max() < 1e-30


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_one_observation_and_numbers_of_groups_may_be_arrays(convert):
    assert DirichletProcess(2.0, NORMAL).posterior(convert(0.3)).concentration == 3
    hdp = HierarchicalDirichletProcess([1.0, 2.0, 3.0], NORMAL)
    assert hdp.sample(groups=convert([2, 3]))[-1].batch_shape == (2, 3)


def test_a_predictive_as_the_base_keeps_its_atoms():
    alpha = torch.tensor(2.0, requires_grad=True)
    base = DirichletProcess(1.0, NORMAL).predictive([0.5])
    found = DirichletProcess(alpha, base).predictive([0.5, 1.0]).log_prob([0.5, 1.0, 2.0]).exp()
    assert_close(found, torch.tensor([2 / 4, 1 / 4, stats.norm.pdf(2) / 4]).float())
    assert torch.autograd.grad(found.sum(), alpha)[0].isfinite()


def test_draws_stay_in_a_simultaneous_band_that_spans_the_support():
    process, points = DirichletProcess(5.0, UNIT), torch.linspace(0, 1, 20).double()
    lower, _, upper = process.cdf_band(points, simultaneous=True)
    curves = process.sample((DRAWS,), tolerance=1e-13).cdf(points[:, None]).T
    assert curves[:, -1].eq(1).all()
    inside = ((lower <= curves) & (curves <= upper)).all(-1)
    assert inside.double().mean().item() == pytest.approx(0.95, abs=0.025)
