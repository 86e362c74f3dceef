"""The distributions under Pyro's inference, and torch's compilers."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal
from torch.distributions import kl_divergence
from torch.testing import assert_close

from torchbnp.distributions import (
    GEM,
    Beta,
    BetaSticks,
    ChineseRestaurant,
    GroupSticks,
    exact_log,
    log_stick_weights,
)

LABELS = torch.tensor([0] * 30 + [1] * 10)


def model(truncation, form):
    prior = GEM(1.0, truncation)
    if form == "weights":
        logs = exact_log(pyro.sample("sticks", prior))
    else:
        logs = log_stick_weights(pyro.sample("sticks", prior.logit_sticks()))
    with pyro.plate("data", len(LABELS)):
        pyro.sample("labels", dist.Categorical(logits=logs), obs=LABELS)


def first_weight(value, form):
    return value[..., 0] if form == "weights" else value[..., 0].sigmoid()


@pytest.mark.parametrize("form", ["weights", "logits"])
def test_autonormal_at_a_thousand_sticks(form):
    guide = AutoNormal(model)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    assert torch.tensor([svi.step(1000, form) for _ in range(150)]).isfinite().all()
    assert abs(first_weight(guide.median()["sticks"], form) - 31 / 42) < 0.06
    # Sticks without data move to the prior's spread, also where their weights underflow.
    assert guide.scales.sticks[500:].mean() > 1


def test_autodelta_takes_a_step_on_weights():
    svi = SVI(model, AutoDelta(model), pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    assert svi.step(200, "weights") > svi.step(200, "weights")


@pytest.mark.parametrize("form", ["weights", "logits"])
def test_nuts_at_a_thousand_sticks(form):
    kernel = NUTS(model, max_tree_depth=3, adapt_mass_matrix=False)
    mcmc = MCMC(kernel, num_samples=60, warmup_steps=40, disable_progbar=True)
    mcmc.run(1000, form)
    weight = first_weight(mcmc.get_samples()["sticks"], form)
    assert abs(weight.mean() - 31 / 42) < 0.06
    assert 0.03 < weight.std() < 0.12  # the exact posterior has 0.067


@pytest.mark.parametrize("form", ["weights", "logits"])
def test_the_exact_posterior_gives_the_evidence_with_no_variance(form):
    prior, counts = GEM(1.0, 300), torch.bincount(LABELS, minlength=300)
    posterior = prior.posterior(counts)

    def guide(truncation, form):
        pyro.sample("sticks", posterior if form == "weights" else posterior.logit_sticks())

    for _ in range(3):
        loss = Trace_ELBO().loss(model, guide, 300, form)
        assert loss == pytest.approx(-prior.log_marginal(counts).item(), abs=0.02)


def test_mean_field_elbo_uses_the_registered_kl_in_a_plate():
    p, q = GEM(2.0, 5), BetaSticks(torch.full((4,), 2.0), torch.ones(4))

    def site(law):
        with pyro.plate("groups", 3):
            pyro.sample("sticks", law.logit_sticks())

    loss = TraceMeanField_ELBO().loss(lambda: site(p), lambda: site(q))
    assert loss == pytest.approx(3 * kl_divergence(q, p).item())


def test_an_hdp_trains_with_its_groups_sampled():
    def hdp():
        top = log_stick_weights(pyro.sample("top", GEM(1.0, 300).logit_sticks()))
        with pyro.plate("groups", 2):
            sticks = pyro.sample("group", GroupSticks(5.0, log_top_weights=top).logit_sticks())
            pyro.factor("counts", 20 * log_stick_weights(sticks)[..., 0])

    svi = SVI(hdp, AutoNormal(hdp), pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    losses = torch.tensor([svi.step() for _ in range(30)])
    assert losses.isfinite().all()
    assert losses[-1] < losses[0] / 2


def test_partitions_can_be_summed_out():
    def together():
        labels = pyro.sample("labels", ChineseRestaurant(2.0, 4), infer={"enumerate": "parallel"})
        pyro.factor("same", torch.where(labels[..., 1] == labels[..., 3], 0.0, -1e3))

    loss = TraceEnum_ELBO(max_plate_nesting=0).loss(together, lambda: None)
    assert_close(torch.tensor(-loss).exp(), torch.tensor(1 / 3))


def test_importing_leaves_torchs_own_kls_alone():
    p, q = torch.distributions.Beta(1e7, 1e7), torch.distributions.Beta(1.0, 1.0)
    assert kl_divergence(p, q) == torch.distributions.kl._kl_beta_beta(p, q)


def test_sticks_compile_as_one_graph():
    def step(a, b):
        guide = BetaSticks(a, b, validate_args=False)
        weights = guide.rsample()
        return weights, guide.log_prob(weights), guide.rsample_log()

    a = torch.ones(300, 9)
    weights, log_prob, _ = torch.compile(step, fullgraph=True, backend="eager")(a, 2 * a)
    assert_close(log_prob, GEM(2.0, 10).log_prob(weights), atol=1e-4, rtol=1e-4)


def test_densities_work_under_vmap():
    v = Beta(2.0, 3.0).sample((4,))
    slope = torch.func.vmap(torch.func.grad(Beta(2.0, 3.0, validate_args=False).log_prob))(v)
    assert_close(slope, 1 / v - 2 / (1 - v))
