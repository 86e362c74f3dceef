"""Float32 at extreme concentrations and truncations, where torch's own distributions go wrong.

Means must lie within five standard errors, a false-alarm rate near 1e-6 each.
"""

import gc
import math

import mpmath
import pytest
import torch
from scipy.special import digamma, polygamma
from torch.distributions import kl_divergence
from torch.nn.functional import logsigmoid
from torch.testing import assert_close

from torchbnp.distributions import (
    GEM,
    Beta,
    BetaSticks,
    Dirichlet,
    GroupSticks,
    LogitStickTransform,
    exact_log,
    log_stick_weights,
    rounding,
    stick_logits,
)

CONCENTRATIONS = [1e-4, 1e-2, 1.0, 1e2, 1e6]


def assert_unbiased(draws, expected, slack=1e-6):
    """``slack`` is relative: float32's rounding, or the accuracy of torch's Gamma gradient."""
    assert draws.dtype == torch.float32
    assert draws.isfinite().all()
    error = draws.double().std().item() / len(draws) ** 0.5
    assert abs(draws.double().mean().item() - expected) <= 5 * error + slack * abs(expected)


def copies(value, count=20_000, device="cpu"):
    return torch.full((count,), value, requires_grad=True, device=device)


# A tiny b beside a huge a is left out: the mean then comes from draws rarer than 1 in 20,000.
@pytest.mark.parametrize(("a", "b"), [(a, b) for a in CONCENTRATIONS for b in CONCENTRATIONS[1:]])
@pytest.mark.parametrize("kind", ["Beta", "Dirichlet"])
def test_log_draws_and_their_gradients(kind, a, b, device):
    first, second = copies(a, device=device), copies(b, device=device)
    if kind == "Beta":
        logs = Beta(first, second).rsample_log()
    else:
        logs = Dirichlet(torch.stack([first, second / 2, second / 2], -1)).rsample_log()[:, 0]
    by_a, by_b = torch.autograd.grad(logs.sum(), (first, second))
    assert_unbiased(logs, digamma(a) - digamma(a + b))
    assert_unbiased(by_a, polygamma(1, a) - polygamma(1, a + b), slack=1e-3)
    assert_unbiased(by_b, -polygamma(1, a + b), slack=1e-3)


@pytest.mark.parametrize("a", CONCENTRATIONS)
@pytest.mark.parametrize("b", CONCENTRATIONS)
def test_logit_draws_and_their_gradients(a, b):
    first, second = copies(a), copies(b)
    logits = Beta(first, second).rsample_logit()
    by_a, by_b = torch.autograd.grad(logits.sum(), (first, second))
    assert_unbiased(logits, digamma(a) - digamma(b))
    assert_unbiased(by_a, polygamma(1, a), slack=1e-3)
    assert_unbiased(by_b, -polygamma(1, b), slack=1e-3)


@pytest.mark.parametrize("alpha", CONCENTRATIONS)
@pytest.mark.parametrize("discount", [0.0, 0.25])
def test_a_thousand_sticks(alpha, discount, device):
    concentration = copies(alpha, 300, device)
    logs = GEM(concentration, 1000, discount).rsample_log()
    (gradient,) = torch.autograd.grad(logs[:, -1].sum(), concentration)
    b = (alpha + discount * torch.arange(1, 1000, dtype=torch.float64)).numpy()
    assert logs.isfinite().all()
    assert logs.logsumexp(-1).abs().max() < 1e-5
    assert_unbiased(logs[:, -1], (digamma(b) - digamma(b + 1 - discount)).sum())
    assert_unbiased(gradient, (polygamma(1, b) - polygamma(1, b + 1 - discount)).sum(), 1e-3)


def test_log_of_what_is_left_of_a_beta_draw():
    b = copies(0.01)
    left = logsigmoid(-Beta(1.0, b).rsample_logit())
    assert_unbiased(left, -100)
    assert_unbiased(torch.autograd.grad(left.sum(), b)[0], 10_000, slack=1e-3)


def test_tiny_concentrations_draw_corners():
    v, w = Beta(1e-3, 1e-3).sample((10_000,)), Dirichlet([1e-3] * 3).sample((10_000,))
    assert (v.minimum(1 - v) < 0.01).float().mean() > 0.98
    assert (w.amax(-1) > 0.99).float().mean() > 0.98
    assert_unbiased(v, 1 / 2)
    assert_unbiased(w[:, 0], 1 / 3)


def test_the_last_weight_is_the_remaining_stick():
    assert (GEM(1.0, 20).sample((10_000,))[:, -1] > 0).all()
    assert_close(GEM(3.0, 20).mean[-1], torch.tensor(0.75**19))


def test_kl_of_large_and_tiny_concentrations():
    sharp = Beta(1e7, 1e7)
    for flat in [Beta(1.0, 1.0), torch.distributions.Beta(1.0, 1.0)]:
        assert kl_divergence(sharp, flat).item() == pytest.approx(7.68, abs=0.005)
    assert -sharp.entropy().item() == pytest.approx(7.68, abs=0.005)
    flat = Dirichlet([1.0, 1.0])
    assert kl_divergence(Dirichlet([1e7, 1e7]), flat).item() == pytest.approx(7.68, abs=0.005)
    a, b = 1e-3 * (1 + torch.rand(2, 1000) * 1e-6)
    assert (kl_divergence(Beta(a, b), Beta(b, a)) >= 0).all()


@pytest.mark.parametrize("alpha", CONCENTRATIONS)
@pytest.mark.parametrize(
    "build",
    [
        lambda a: Beta(1.0, a),
        lambda a: Beta(a, a),
        lambda a: Dirichlet(a[..., None] * torch.tensor([1.0, 2.0, 3.0])),
        lambda a: GEM(a, 300),
    ],
)
def test_rounded_draws_keep_their_density(build, alpha):
    """What Pyro computes when a guide's draw is scored by the model."""
    concentration, exact = copies(alpha, 1000), torch.tensor(alpha, requires_grad=True)
    guide, model = build(concentration), build(torch.tensor(2 * alpha))
    draws = guide.rsample()
    ratios = guide.log_prob(draws) - model.log_prob(draws)
    kl = kl_divergence(build(exact), model)
    assert_unbiased(ratios, kl.item())
    (gradient,) = torch.autograd.grad(ratios.sum(), concentration)
    assert_unbiased(gradient, torch.autograd.grad(kl, exact)[0].item(), slack=1e-3)


def test_views_share_exact_logs_and_changed_draws_do_not():
    weights = GEM(0.1, 100).sample((4,))
    logs = exact_log(weights)
    assert logs.min() < -500
    assert_close(exact_log(weights[1:3].T.expand(2, -1, -1)), logs[1:3].T.expand(2, -1, -1))
    weights.mul_(2)
    assert_close(exact_log(weights), weights.double().log())
    with torch.inference_mode():
        weights = GEM(0.1, 100).sample()
        assert exact_log(weights).min() < -500
        assert_close(exact_log(weights.mul_(2)), weights.double().log())


def test_exact_logs_are_freed_with_their_draw():
    gc.collect()
    before = len(rounding._logs)
    weights = GEM(torch.tensor(1.0, requires_grad=True), 10).rsample()
    assert len(rounding._logs) == before + 1
    del weights
    assert len(rounding._logs) == before


def test_a_density_is_differentiable_in_a_draw():
    v = Beta(torch.tensor(3.0, requires_grad=True), 2.0).rsample((5,))
    for value in [v, v.detach().requires_grad_()]:
        (gradient,) = torch.autograd.grad(Beta(3.0, 2.0).log_prob(value).sum(), value)
        assert_close(gradient, 2 / v - 1 / (1 - v))


def test_the_bijection_at_a_thousand_sticks():
    logits, transform = GEM(1.0, 1000).logit_sticks().sample((3,)), LogitStickTransform()
    assert_close(transform.inv(transform(logits)), logits)
    assert_close(stick_logits(log_stick_weights(logits)), logits, atol=1e-3, rtol=1e-3)
    assert transform.inv(GEM(1.0, 1000).sample()).isfinite().all()


@pytest.mark.parametrize("truncation", [100, 1000])
def test_group_weights_have_finite_gradients(truncation):
    alpha, beta = copies(1.0, 50), copies(2.0, 50)
    counts = torch.zeros(truncation).index_fill(0, torch.tensor([0, 3, truncation - 1]), 2)
    group = GroupSticks(beta, GEM(alpha, truncation).rsample())
    logits = group.logit_sticks().rsample()
    for result in [
        group.rsample()[:, 0],
        group.rsample_log()[:, 5],
        group.log_marginal(counts),
        group.logit_sticks().log_prob(logits),
        group.logit_sticks().log_prob(torch.zeros(truncation - 1)),
        kl_divergence(GEM(1.0, truncation), group),
    ]:
        gradients = torch.autograd.grad(result.sum(), (alpha, beta), retain_graph=True)
        assert all(x.isfinite().all() for x in (result, *gradients))


def test_group_sticks_against_mpmath_where_top_weights_underflow():
    logs = torch.tensor([math.log(0.7), -900, math.log(0.3), -2000], dtype=torch.float64)
    group = GroupSticks(3.0, log_top_weights=logs)
    shares, counts = [3 * mpmath.exp(x) for x in logs.tolist()], [2, 1, 0, 3]
    rising = mpmath.fprod(a + i for a, n in zip(shares, counts, strict=True) for i in range(n))
    assert group.log_marginal(counts).item() == pytest.approx(mpmath.log(rising / mpmath.rf(3, 6)))

    pairs = [(shares[k], sum(shares[k + 1 :])) for k in range(3)]
    density = sum(mpmath.log(0.5 ** (a + b) / mpmath.beta(a, b)) for a, b in pairs)
    assert group.logit_sticks().log_prob(logs.new_zeros(3)).item() == pytest.approx(density)

    # Between groups, each vanishing share adds r − 1 − log r for the ratio r of concentrations.
    kept = kl_divergence(Dirichlet([2.1, 0.9]), Dirichlet([4.2, 1.8])).item()
    kl = kl_divergence(group, GroupSticks(6.0, log_top_weights=logs))
    assert kl.item() == pytest.approx(kept + 2 * (1 - math.log(2)), rel=1e-5)


@pytest.mark.parametrize(
    "law",
    [
        GEM(2.0, 1),
        GEM(2.0, 1, 0.5),
        BetaSticks(torch.ones(0), torch.ones(0)),
        GroupSticks(2.0, [1.0]),
        Dirichlet([2.0]),
    ],
)
def test_a_single_weight(law):
    wide = law.expand((2,))
    for result in [wide.rsample_log(), wide.mean - 1, wide.variance, wide.expected_log_weights]:
        assert_close(result, torch.zeros(2, 1))
    for result in [wide.log_prob(wide.sample()), wide.entropy(), kl_divergence(wide, law)]:
        assert_close(result, torch.zeros(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shift", [-5.0, 5.0])
def test_a_guide_gains_nothing_from_group_sticks_that_underflow(dtype, shift):
    head, tail = torch.tensor([0.5, 0.3, 0.2]).log(), -300 - torch.arange(100.0)
    model, guide = (
        GroupSticks(beta, log_top_weights=torch.cat([head, tail + x]).to(dtype)).logit_sticks()
        for beta, x in [(2.0, 0.0), (4.0, shift)]
    )
    logits = guide.sample((4000,))
    kl = torch.distributions.kl_divergence(
        *(torch.distributions.Dirichlet(beta * head.exp()) for beta in (4.0, 2.0))
    )
    estimate = (guide.log_prob(logits) - model.log_prob(logits)).mean()
    assert estimate.item() == pytest.approx(kl.item(), abs=0.05)


@pytest.mark.parametrize(("a", "b"), [(1e-4, 2.0), (3.0, 0.01), (1e6, 1.0)])
def test_small_batches_of_logits_are_unbiased_too(a, b):
    leaf = copies(a, 200)
    logits = torch.cat([Beta(leaf, b).rsample_logit() for _ in range(20)])
    assert_unbiased(logits, float(mpmath.digamma(a) - mpmath.digamma(b)))
    (slopes,) = torch.autograd.grad(logits.sum() / 20, leaf)
    assert_unbiased(slopes, float(mpmath.psi(1, a)), slack=1e-3)
