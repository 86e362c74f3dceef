"""The prior's densities, bounds and draws, against SciPy and Monte Carlo."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy.special import logsumexp
from scipy.stats import kstest, multivariate_normal
from torch.distributions import (
    Independent,
    Laplace,
    LowRankMultivariateNormal,
    MultivariateNormal,
    Normal,
    kl_divergence,
)

from tests.planted import planted
from torchbnp.nn import DPMixturePrior
from torchbnp.nn.encodings import Encoding

KINDS = ["full", "tied", "diag", "spherical"]


def trained(family="full", dim=3, **options):
    prior = DPMixturePrior(dim, family, seed=0, **options).double()
    z = torch.tensor(planted([150, 100, 50], dim, correlation=0.5 * (family == "full"))[0])
    prior.update(z, moves=True)
    return prior, z


def scipy_terms(prior, z):
    slots = prior.distribution().slots
    factors = slots.factors().numpy()
    parts = zip(slots.log_weights[-1].numpy(), slots.means.numpy(), factors, strict=True)
    return np.stack([w + multivariate_normal(m, f @ f.T).logpdf(z) for w, m, f in parts], -1)


@pytest.mark.parametrize("family", KINDS)
def test_an_untrained_prior_is_a_standard_normal(family):
    prior, q = DPMixturePrior(4, family), Normal(torch.randn(2, 5, 4), torch.rand(2, 5, 4) + 0.1)
    standard = Normal(0.0, 1.0)
    torch.testing.assert_close(prior.kl(q), kl_divergence(q, standard).sum(-1))
    torch.testing.assert_close(prior.log_prob(q.loc), standard.log_prob(q.loc).sum(-1))
    assert prior.num_components == 1
    assert prior.predict(q).eq(0).all()
    torch.testing.assert_close(prior.covariances, torch.eye(4)[None])


@pytest.mark.parametrize(("family", "dim"), [*((kind, 3) for kind in KINDS), ("tied", 40)])
def test_the_density_is_that_of_the_components(family, dim):
    prior, z = trained(family, dim)
    assert prior.num_components == 3
    assert prior.distribution().slots.log_weights.exp().sum().item() == pytest.approx(1)
    np.testing.assert_allclose(prior.log_prob(z), logsumexp(scipy_terms(prior, z), -1), rtol=1e-9)
    parts = zip(prior.weights, prior.means, prior.covariances, strict=True)
    shown = np.stack([w.item() * multivariate_normal(m, c).pdf(z) for w, m, c in parts], -1)
    np.testing.assert_allclose(prior.predict_proba(z), shown / shown.sum(-1)[:, None], atol=1e-9)


@pytest.mark.parametrize("family", ["full", "diag"])
def test_kl_bounds_the_divergence_and_is_tight_within_a_component(family):
    prior, _ = trained(family)
    loc = torch.stack([prior.means[0], prior.means[:2].mean(0)])
    factor = torch.randn(2, 3, 1).double() / 4
    laws = [
        Independent(Normal(loc, 0.5), 1),
        MultivariateNormal(loc, 0.2 * torch.eye(3) + factor @ factor.mT),
        LowRankMultivariateNormal(loc, factor, torch.full_like(loc, 0.2)),
    ]
    for q in laws:
        estimate = -q.entropy() - prior.log_prob(q.sample((20_000,))).mean(0)
        assert prior.kl(q)[0].item() == pytest.approx(estimate[0].item(), abs=0.03)
        assert prior.kl(q)[1] > estimate[1]
        torch.testing.assert_close(kl_divergence(q, prior.distribution()), prior.kl(q))


def test_gradients_are_right_to_second_order():
    prior, z = trained()
    inputs = z[:2].clone().requires_grad_(), torch.rand(2, 3).double().add(0.3).requires_grad_()
    assert torch.autograd.gradcheck(lambda *q: prior.kl(Normal(*q)), inputs)
    assert torch.autograd.gradgradcheck(prior.log_prob, inputs[:1])


def test_tight_and_distant_clusters_keep_their_precision_in_float32():
    z = torch.tensor(planted([200, 200], 2, separation=3000)[0] / 10 + 1000).float()
    prior = DPMixturePrior(2, seed=0)
    prior.update(z, moves=True)
    assert prior.num_components == 2
    exact = logsumexp(scipy_terms(prior, z.double()), -1)
    np.testing.assert_allclose(prior.log_prob(z), exact, atol=1e-5)


@pytest.mark.parametrize("family", ["full", "diag"])
def test_draws_follow_the_density(family):
    prior, _ = trained(family)
    z, labels = prior.sample(6000, seed=0, labels=True)
    assert torch.equal(z, prior.sample(6000, seed=0))
    shares = labels[labels >= 0].bincount() / (labels >= 0).sum()
    np.testing.assert_allclose(shares, prior.weights, atol=0.02)
    for k, (mean, covariance) in enumerate(zip(prior.means, prior.covariances, strict=True)):
        offsets = z[labels == k] - mean
        squares = (offsets @ covariance.inverse() * offsets).sum(-1)
        assert kstest(squares, "chi2", (3,)).pvalue > 1e-3
    np.testing.assert_allclose(z.mean(0), prior.distribution().mean, atol=0.2)


def test_bad_input_is_named():
    prior = DPMixturePrior(3)
    with pytest.raises(ValueError, match=r"z must have shape \(\.\.\., 3\), but has \(5, 2\)"):
        prior.log_prob(torch.zeros(5, 2))
    with pytest.raises(ValueError, match="q must have shape"):
        prior.update(Normal(torch.zeros(5, 1), 1.0))
    with pytest.raises(TypeError, match="not Laplace; for any other law, use draws"):
        prior.kl(Laplace(torch.zeros(5, 3), 1.0))
    with pytest.raises(TypeError, match="z must be a tensor"):
        prior.update([[1.0, 2.0, 3.0]])
    with pytest.raises(MemoryError, match='family="diag"'):
        DPMixturePrior(100_000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("family", "dim"), [("full", 5), ("full", 1), ("diag", 5)])
def test_the_fused_form_has_the_plain_ones_values_and_derivatives(family, dim, dtype):
    z = torch.tensor(planted([150, 100, 51], dim)[0], dtype=dtype)
    prior, groups = DPMixturePrior(dim, family, num_groups=2), torch.arange(len(z)) % 2
    prior.update(z, groups, moves=True)
    slots, weights = prior.distribution().slots, torch.rand(len(z), dtype=dtype)
    loc = z.lerp(z.flip(0), weights[:, None]).requires_grad_()
    scale = (torch.rand_like(z) + 0.1).requires_grad_()

    def derivatives(values, inputs):
        first = torch.autograd.grad(values, inputs, weights, retain_graph=True)
        again = torch.autograd.grad(values, inputs, weights, create_graph=True)
        return values, first, torch.autograd.grad(sum(g.sum() for g in again), inputs)

    for inputs, labels in product([(loc,), (loc, scale)], [None, groups, groups[1]]):
        fused, plain = (kl(Encoding(*inputs), labels) for kl in (slots.kl, slots.plain_kl))
        assert "Fused" in fused.grad_fn.name()
        expected = derivatives(plain, inputs)
        torch.testing.assert_close(derivatives(fused, inputs), expected, atol=1e-5, rtol=1e-5)
    assert prior.log_prob(loc * torch.nan).isnan().all()


def test_many_rows_are_scored_in_pieces(monkeypatch):
    prior, groups = DPMixturePrior(3, num_groups=2), torch.arange(50) % 2
    q = MultivariateNormal(5 * torch.randn(4, 50, 3), torch.eye(3))
    prior.update(q, groups, moves=True)
    whole = prior.kl(q, groups), prior.log_prob(q.loc)
    monkeypatch.setattr("torchbnp.nn.latent_mixture.rows_per_chunk", lambda *_: 7)
    torch.testing.assert_close((prior.kl(q, groups), prior.log_prob(q.loc)), whole)
