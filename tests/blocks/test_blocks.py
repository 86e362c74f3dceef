"""Mixtures that users write with the blocks, trained by Pyro's own inference."""

import copy

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import (
    MCMC,
    NUTS,
    SVI,
    Predictive,
    Trace_ELBO,
    TraceEnum_ELBO,
    TraceMeanField_ELBO,
)
from pyro.infer.autoguide import (
    AutoNormal,
    init_to_feasible,
    init_to_mean,
    init_to_median,
    init_to_value,
)
from pyro.ops.indexing import Vindex
from scipy import special, stats
from sklearn.metrics import adjusted_rand_score
from torch import nn

from torchbnp.distributions import GEM
from torchbnp.nn import DPMixturePrior
from torchbnp.pyro import (
    DP,
    HDP,
    Mixture,
    MixtureGuide,
    Start,
    module,
    responsibilities,
    warm_start,
)

CENTRES = torch.tensor([[0.0, 0.0], [12.0, 0.0], [0.0, 12.0]])


@pytest.fixture
def heavy():
    labels = torch.tensor([0.5, 0.3, 0.2]).multinomial(300, replacement=True)
    return dist.StudentT(3.0, CENTRES[labels], 1.0).sample(), labels


def student(dp, batch_size=None, enumerate=False):
    def model(x, observe=True):
        log_weights, zero = dp.model(), x.new_zeros(2)
        loc = dp.atoms("loc", dist.Normal(zero, 20.0))
        scale = dp.atoms("scale", dist.LogNormal(zero, 1.0))
        with pyro.plate(f"{dp.name}.rows", len(x), batch_size, device=x.device) as index:
            if enumerate:
                choice = dist.Categorical(logits=log_weights)
                k = pyro.sample(f"{dp.name}.k", choice, infer={"enumerate": "parallel"})
                law = dist.StudentT(3.0, Vindex(loc)[..., k, :], Vindex(scale)[..., k, :])
                law = law.to_event(1)
            else:
                law = Mixture(log_weights, dist.StudentT(3.0, loc, scale).to_event(1))
            pyro.sample(f"{dp.name}.x", law, obs=x[index] if observe else None)

    return model


def started(x, start, name="dp", **options):
    dp = DP(name, start).to(x.dtype)
    model, init = (
        student(dp, **options),
        {f"{name}.loc": start.mean(x), f"{name}.scale": start.std(x)},
    )
    return dp, model, MixtureGuide(model, dp, init=init)


def train(model, guide, *args, steps=100, elbo=None, lr=0.05):
    svi = SVI(model, guide, pyro.optim.Adam({"lr": lr}), elbo or Trace_ELBO())
    return [svi.step(*args) for _ in range(steps)]


@pytest.mark.parametrize("clusters", [None, 3])
def test_a_student_mixture_recovers_heavy_tailed_clusters(heavy, clusters, device):
    x, labels = heavy[0].to(device), heavy[1]
    dp, model, guide = started(x, warm_start(x, clusters=clusters, seed=0))
    train(model, guide, x, steps=150)
    found = responsibilities(model, guide, "dp.x", x, num_samples=3).argmax(1)
    assert adjusted_rand_score(labels, found.cpu()) > 0.95
    weights, top = dp.weights.topk(3)
    np.testing.assert_allclose(weights.cpu(), labels.bincount() / 300, atol=0.05)
    np.testing.assert_allclose(guide.median()["dp.scale"][top].cpu(), 1, atol=0.35)


def test_the_guide_holds_the_exact_posterior_of_known_assignments():
    labels = torch.tensor([0] * 30 + [1] * 10)
    dp = DP("dp", Start(labels, truncation=2), concentration=2.0).double()

    def model():
        log_weights = dp.model()
        with pyro.plate("rows", 40):
            pyro.sample("k", dist.Categorical(logits=log_weights), obs=labels)

    evidence = stats.betabinom(40, 1, 2).logpmf(30) - np.log(special.comb(40, 30))
    assert -Trace_ELBO().loss(model, dp.guide) == pytest.approx(evidence)
    assert evidence == pytest.approx(GEM(2.0, 2).log_marginal([30, 10]).item())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_elbo_estimates_the_same_bound(heavy, dtype):
    x = heavy[0].to(dtype)
    dp, model, guide = started(x, Start(heavy[1]))
    many = {"num_particles": 200, "vectorize_particles": True, "max_plate_nesting": 1}
    plain = np.mean([Trace_ELBO().loss(model, guide, x) for _ in range(30)])
    for loss in [
        Trace_ELBO(**many).loss(model, guide, x),
        TraceMeanField_ELBO(**many).loss(model, guide, x),
        TraceEnum_ELBO(**many).loss(student(dp, enumerate=True), guide, x),
    ]:
        assert loss == pytest.approx(plain, abs=3)


def test_enumerated_assignments_and_minibatches_train(heavy):
    x, labels = heavy
    _, model, guide = started(x, Start(labels), batch_size=100, enumerate=True)
    train(model, guide, x, steps=60, elbo=TraceEnum_ELBO(max_plate_nesting=1))
    np.testing.assert_allclose(guide.median()["dp.scale"][:3], 1, atol=0.45)


def test_a_negative_binomial_hdp_finds_each_groups_weights():
    truth, means = torch.tensor([[0.8, 0.2, 0], [0, 0.4, 0.6]]), 1 + 60 * torch.eye(3)
    numbers = torch.randint(2, (300,))
    groups, labels = np.array(["a", "b"])[numbers], truth[numbers].multinomial(1)[:, 0]
    x = dist.NegativeBinomial(8.0, logits=(means[labels] / 8).log()).sample()
    start = warm_start(x.log1p(), groups, clusters=3, seed=0)
    hdp = HDP("hdp", start)

    def model(x, groups):
        log_weights = hdp.model()
        size = pyro.sample("size", dist.LogNormal(0.0, 2.0))[..., None, None]
        mean = hdp.atoms("mean", dist.LogNormal(torch.zeros(3), 3.0))
        counts = dist.NegativeBinomial(size, logits=(mean / size).log()).to_event(1)
        with pyro.plate("rows", len(x)):
            pyro.sample("x", Mixture(hdp.select(log_weights, groups), counts), obs=x)

    guide = MixtureGuide(model, hdp, init={"hdp.mean": start.mean(x)})
    elbo = Trace_ELBO(num_particles=2, vectorize_particles=True, max_plate_nesting=1)
    train(model, guide, x, groups, steps=100, elbo=elbo, lr=0.1)
    order = guide.median()["hdp.mean"][:3].argmax(0)
    assert hdp.group_labels == ["a", "b"]
    np.testing.assert_allclose(hdp.group_weights[:, order], truth, atol=0.09)
    assert 5 < guide.median()["size"] < 12


def test_two_mixtures_train_in_one_program(heavy):
    x, start = heavy[0], Start(heavy[1])
    a, b = DP("a", start), DP("b", start)

    def model():
        student(a)(x)
        student(b)(-x)

    guide = MixtureGuide(
        model, a, b, init={"a.loc": start.mean(x) + 1, "b.loc": -start.mean(x) + 1}
    )
    train(model, guide, steps=60)
    np.testing.assert_allclose(guide.median()["a.loc"][:3], CENTRES, atol=0.5)
    np.testing.assert_allclose(guide.median()["b.loc"][:3], -CENTRES, atol=0.5)


def test_guides_copies_and_reloads_stay_independent(heavy):
    x, start = heavy[0], Start(heavy[1])
    (_, model, first), (_, _, second) = started(x, start), started(x, start)
    first(x)
    twin = copy.deepcopy(first)
    train(model, first, x, steps=5)
    for untrained in (second, twin):
        untrained(x)
        torch.testing.assert_close(untrained.median()["dp.loc"], start.mean(x))
        assert not torch.equal(untrained.blocks[0].weights, first.blocks[0].weights)
    second.load_state_dict(first.state_dict())
    second(x)
    torch.testing.assert_close(second.median(), first.median())
    assert torch.equal(second.blocks[0].weights, first.blocks[0].weights)


@pytest.mark.parametrize("has_units", [True, False])
def test_a_state_loads_into_a_guide_that_was_never_called(heavy, has_units, device):
    x, start = heavy[0].to(device), Start(heavy[1].to(device))
    (_, model, first), (_, _, second) = started(x, start), started(x, start)
    if not has_units:
        first.init = {name: value.clone() for name, value in first.init.items()}
    train(model, first, x, steps=2)
    state = first.state_dict()
    second.load_state_dict({k: v for k, v in state.items() if has_units or "units" not in k})
    second(x)
    torch.testing.assert_close(second.median(), first.median())


def test_columns_in_any_units_train_at_one_learning_rate(heavy):
    units = torch.tensor([1e-4, 1e4])
    x, start = heavy[0] * units, Start(heavy[1])
    dp = DP("dp", start)

    def model():
        log_weights, loc = dp.model(), dp.atoms("loc", dist.Normal(0, 20 * units))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", Mixture(log_weights, dist.StudentT(3, loc, units).to_event(1)), obs=x)

    guide = MixtureGuide(model, dp, init={"dp.loc": start.mean(x + units)})
    train(model, guide, steps=60)
    torch.testing.assert_close(guide.median()["dp.loc"][:3] / units, CENTRES, atol=0.5, rtol=0)


def test_responsibilities_of_changing_rows_are_refused(heavy):
    _, model, guide = started(heavy[0], Start(heavy[1]), batch_size=50)
    with pytest.raises(ValueError, match="draws other rows at each call"):
        responsibilities(model, guide, "dp.x", heavy[0])


def test_a_warm_start_takes_rows_with_gaps():
    labels = torch.arange(120) % 2
    x = 10 * labels[:, None] + torch.randn(120, 2)
    x[::7, 0] = torch.nan
    assert adjusted_rand_score(labels, warm_start(x, seed=0).responsibilities.argmax(1)) == 1


@pytest.mark.parametrize("init", [init_to_feasible, init_to_mean, init_to_median])
def test_autoguides_start_a_prior_outside_any_plate(init):
    prior = DPMixturePrior(1)
    guide = AutoNormal(lambda: pyro.sample("z", prior), init_loc_fn=init)
    assert guide()["z"].shape == (1,)


def test_networks_under_one_name_all_train():
    networks = [nn.Linear(1, 1), nn.Linear(1, 1)]

    def model(some):
        for n, network in enumerate(some):
            pyro.factor(f"fit{n}", -module("network", network).bias.sub(2).square().sum())

    train(model, lambda _: None, networks, lr=0.2)
    networks.append(nn.Linear(1, 1).double())
    train(model, lambda _: None, networks[2:], lr=0.2)
    assert [network.bias.item() for network in networks] == pytest.approx([2] * 3, abs=0.05)


def test_predictive_and_nuts_run_on_a_users_model(heavy):
    x = heavy[0]
    dp, model, guide = started(x, Start(heavy[1]))
    guide(x)
    for parallel in (False, True):
        draws = Predictive(model, guide=guide, num_samples=8, parallel=parallel)(x, observe=False)
        assert draws["dp.x"].shape == (8, 300, 2)
        np.testing.assert_allclose(draws["dp.x"].mean((0, 1)), x.mean(0), atol=1)
    kernel = NUTS(model, init_strategy=init_to_value(values=guide.median()), max_tree_depth=2)
    mcmc = MCMC(kernel, num_samples=5, warmup_steps=10, disable_progbar=True)
    mcmc.run(x)
    np.testing.assert_allclose(mcmc.get_samples()["dp.loc"].mean(0)[:3], CENTRES, atol=1)


def test_an_encoder_guides_the_rows_of_a_neural_decoder(heavy):
    codes, labels = CENTRES[heavy[1]] / 4 + 0.3 * torch.randn(300, 2), heavy[1]
    x = codes @ torch.randn(2, 6) + 0.1 * torch.randn(300, 6)
    encoder, decoder = nn.Linear(6, 2, bias=False), nn.Linear(2, 6)
    encoder.weight.data = torch.pca_lowrank(x, 2)[2].T.contiguous()
    decoder.weight.data = encoder.weight.data.T.clone()
    start = warm_start(encoder(x), seed=0)
    dp = DP("dp", start)

    def model(x):
        log_weights, loc = dp.model(), dp.atoms("loc", dist.Normal(torch.zeros(2), 5.0))
        scale = dp.atoms("scale", dist.LogNormal(torch.zeros(2), 1.0))
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", Mixture(log_weights, dist.Normal(loc, scale).to_event(1)))
            mean = module("decoder", decoder)(z)
            pyro.sample("x", dist.Normal(mean, 0.3).to_event(1), obs=x)

    def encode(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(module("encoder", encoder)(x), 0.1).to_event(1))

    init = {"dp.loc": start.mean(encoder(x)), "dp.scale": start.std(encoder(x))}
    guide = MixtureGuide(model, dp, init=init, local=encode)
    losses = train(model, guide, x, steps=120, lr=0.03)
    assert list(guide.median()) == ["dp.loc", "dp.scale"]
    assert losses[-1] < losses[0] - 100
    assert adjusted_rand_score(labels, responsibilities(model, guide, "z", x).argmax(1)) > 0.95


@pytest.mark.parametrize("grouped", [False, True])
def test_the_latent_prior_is_a_distribution_at_a_site(heavy, grouped):
    x, groups = CENTRES[heavy[1]] + torch.randn(300, 2), heavy[1] % 2 if grouped else None
    prior = DPMixturePrior(2, num_groups=2 if grouped else None)
    prior.update(x, groups, moves=True)
    q = dist.Normal(x, 0.5).to_event(1)

    def model():
        with pyro.plate("rows", 300):
            return pyro.sample("z", prior.distribution(groups) if grouped else prior)

    def guide():
        with pyro.plate("rows", 300):
            pyro.sample("z", q)

    bound = prior.kl(q, groups).sum().item()
    many = {"num_particles": 100, "vectorize_particles": True, "max_plate_nesting": 1}
    assert TraceMeanField_ELBO(**many).loss(model, guide) == pytest.approx(bound, rel=1e-5)
    assert Trace_ELBO(**many).loss(model, guide) == pytest.approx(bound, rel=0.01)
    assert model().shape == (300, 2)
    alone = pyro.poutine.trace(lambda: pyro.sample("z", prior)).get_trace()
    assert alone.log_prob_sum() == prior.log_prob(alone.nodes["z"]["value"])


def test_a_mixture_broadcasts_and_matches_scipy():
    weights, rates = torch.tensor([[0.2, 0.8], [0.6, 0.4]]), torch.tensor([1.0, 9.0])
    law, x = Mixture(weights.log(), dist.Poisson(rates)), torch.arange(4.0)[:, None]
    expected = (weights.numpy() * stats.poisson(rates).pmf(x[..., None])).sum(-1)
    np.testing.assert_allclose(law.log_prob(x).exp(), expected, rtol=1e-5)
    draws = law.expand((3, 2)).sample((2000,))
    assert draws.shape == (2000, 3, 2)
    np.testing.assert_allclose(draws.mean((0, 1)), law.mean, atol=0.2)
    np.testing.assert_allclose((draws == 0).float().mean((0, 1)), expected[0], atol=0.02)


def test_a_start_is_sorted_and_its_spreads_are_positive():
    start, x = Start([7, 3, 3, 3]), torch.tensor([10.0, 1.0, 2.0, 3.0])
    np.testing.assert_allclose(start.mean(x), [2, 10, 4], rtol=1e-4)
    np.testing.assert_allclose(start.std(x).square(), [2.5 / 4, 0.25, 12.5], rtol=1e-3)
    assert start.std(np.ones((4, 2))).eq(1).all()


def test_mistakes_are_named(heavy):
    x, start = heavy[0], Start(heavy[1])
    dp, model, _ = started(x, start)
    for init, message in [
        (
            {"loc": 0.0},
            r"init names \['loc'\], but the sites to start are \['dp.loc', 'dp.scale'\]",
        ),
        ({"dp.loc": torch.zeros(3, 2)}, r"the shape \(3, 2\), not \(4, 2\)"),
        ({"dp.scale": -1.0}, "'dp.scale' is not inside its support"),
    ]:
        with pytest.raises(ValueError, match=message):
            MixtureGuide(model, dp, init=init)(x)
    with pytest.raises(ValueError, match="call it outside 'rows'"), pyro.plate("rows", 3):
        dp.model()
    with pytest.raises(ValueError, match=r"with .to_event\(1\)"):
        Mixture(dp.model(), dist.Normal(torch.zeros(4, 2), 1.0))
    with pytest.raises(ValueError, match="needs a start with groups"):
        HDP("hdp", start)
    with pytest.raises(ValueError, match="probabilities that sum to one"):
        Start(x)
