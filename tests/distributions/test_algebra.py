"""Closed forms: Dirichlet and Gaussian algebra, conjugacy and truncation."""

import math
from fractions import Fraction

import numpy as np
import pyro.distributions
import pytest
import torch
from scipy import stats
from torch.distributions import MultivariateNormal, kl_divergence
from torch.testing import assert_close

from torchbnp.distributions import (
    GEM,
    Beta,
    Dirichlet,
    GroupSticks,
    LogitStickTransform,
    exact_log,
    gaussian_conditional,
    gaussian_marginal,
    gaussian_product,
    gaussian_sum,
    truncation_for,
)

ALPHA = torch.tensor([0.5, 2.0, 3.0, 1.5], dtype=torch.float64)
COUNTS = torch.tensor([3.0, 0.0, 1.0, 2.0], dtype=torch.float64)


def test_beta_and_dirichlet_are_drop_ins():
    for ours, theirs, value in [
        (Beta(1, 2.5), pyro.distributions.Beta(1.0, 2.5), torch.tensor([0.0, 0.3, 1.0])),
        (Dirichlet([1, 2, 3]), pyro.distributions.Dirichlet(torch.arange(1.0, 4)), torch.eye(3)),
        (Dirichlet([1, 2]), pyro.distributions.Dirichlet(torch.arange(1.0, 3)), torch.eye(2)),
    ]:
        assert isinstance(ours, type(theirs))
        assert_close(ours.log_prob(value), theirs.log_prob(value))
        for name in ["mean", "mode", "variance"]:
            assert_close(getattr(ours, name), getattr(theirs, name))
        assert kl_divergence(ours, theirs) == kl_divergence(theirs, ours) == 0
        product, constant = ours.conjugate_update(ours)
        assert type(product) is type(ours)
        assert_close(product.mean, theirs.conjugate_update(theirs)[0].mean)
        assert_close(constant, theirs.conjugate_update(theirs)[1])


def test_dirichlet_covariance():
    law = Dirichlet(ALPHA).expand((2,))
    np.testing.assert_allclose(law.covariance_matrix[1], stats.dirichlet(ALPHA).cov())
    assert Dirichlet([1e6, 1e-4]).variance[0].item() == pytest.approx(1e-16, rel=1e-4, abs=0)


def test_marginals_sums_and_the_rest():
    """Three tests at 1e-5 each, and a correlation within five standard errors."""
    law = Dirichlet(ALPHA)
    w = law.sample((5000,))
    rest = w[:, 3] / w[:, [1, 3]].sum(-1)
    for draws, beta in [
        (w[:, 2], law.marginal(2)),
        (w[:, 0] + w[:, 3], law.aggregate([[0, 3], [1], [2]]).marginal(0)),
        (rest, law.renormalized([3, 1]).marginal(0)),
    ]:
        expected = stats.beta(beta.concentration1.item(), beta.concentration0.item())
        assert stats.kstest(draws, expected.cdf).pvalue > 1e-5
    assert abs(np.corrcoef(rest, w[:, 0])[0, 1]) < 5 / 5000**0.5
    assert_close(law.marginal().mean, law.mean)


@pytest.mark.parametrize("groups", [[[0, 1], [2]], [[0, 1], [1, 2, 3]], [[0, 1, 2, 4]], [[], [0]]])
def test_bad_groups(groups):
    with pytest.raises(ValueError, match="group"):
        Dirichlet(ALPHA).aggregate(groups)


def test_dirichlet_stick_by_stick():
    law = Dirichlet(ALPHA)
    w = law.sample((5,))
    for sticks in [law.sticks(), GroupSticks(ALPHA.sum(), ALPHA / ALPHA.sum())]:
        np.testing.assert_allclose(sticks.log_prob(w), stats.dirichlet(ALPHA).logpdf(w.T))
        assert_close(sticks.expected_log_weights, law.expected_log_weights)
        assert kl_divergence(sticks, law) + kl_divergence(law, sticks) < 1e-12


@pytest.mark.parametrize(
    "prior",
    [Dirichlet(ALPHA), GEM(ALPHA[1], 4), GEM(ALPHA[1], 4, 0.3), GroupSticks(2.0, ALPHA / 7)],
)
def test_bayes_rule(prior):
    w = prior.sample((5,))
    joint = prior.log_prob(w) + exact_log(w) @ COUNTS
    assert_close(prior.posterior(COUNTS).log_prob(w) + prior.log_marginal(COUNTS), joint)
    assert prior.posterior(COUNTS.expand(3, 4)).batch_shape == (3,)
    for bad in [[1, 2, 3], [1, 2, 3, -1], [1, 2, 3, math.nan]]:
        with pytest.raises(ValueError, match="counts must"):
            prior.posterior(bad)


def test_jacobian_of_the_bijection():
    transform, logits = LogitStickTransform(), torch.randn(4, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(transform, logits)[:-1]
    assert_close(transform.log_abs_det_jacobian(logits, transform(logits)), jacobian.logdet())
    assert transform.inverse_shape(transform.forward_shape((2, 4))) == (2, 4)


@pytest.mark.parametrize(("alpha", "d"), [(1, 0), (0.01, 0), (20, 0), (2, 0.25), (-0.125, 0.25)])
@pytest.mark.parametrize("error", [0.25, 1e-4])
def test_truncation_against_exact_fractions(alpha, d, error):
    remainder, truncation = Fraction(1), 1
    while remainder > error:
        b = Fraction(alpha) + truncation * Fraction(d)
        remainder, truncation = remainder * b / (b + 1 - Fraction(d)), truncation + 1
    assert truncation_for(alpha, error, d) == truncation


def test_truncation_options_and_refusals():
    assert truncation_for(torch.tensor([1.0, 5.0]), 0.01, num_draws=100) == truncation_for(5, 1e-4)
    assert truncation_for(1.0, 7e-9, 0.5) == math.ceil(3 / 7e-9) - 2  # the mean is 3/(T + 2)
    with pytest.raises(ValueError, match="needs more than"):
        truncation_for(1.0, 1e-6, 0.9)
    with pytest.raises(ValueError, match="error must"):
        truncation_for(1.0, 0)
    for truncation in [0, 2.5]:
        with pytest.raises(ValueError, match="truncation"):
            GEM(1.0, truncation)
    with pytest.raises(ValueError, match="equal truncations"):
        kl_divergence(GEM(1.0, 2), GEM(1.0, 5))


def gaussian(size, *batch, device="cpu"):
    root = torch.randn(*batch, size, size + 2, dtype=torch.float64, device=device)
    return MultivariateNormal(root.sum(-1), root @ root.mT)


def test_gaussian_marginal_and_conditional(device):
    joint = gaussian(5, 3, device=device)
    x, seen = joint.sample((2,)), [3, 0]
    marginal = gaussian_marginal(joint, seen)
    conditional = gaussian_conditional(joint, seen, x[..., seen])
    assert_close(marginal.covariance_matrix, joint.covariance_matrix[:, seen][:, :, seen])
    split = marginal.log_prob(x[..., seen]) + conditional.log_prob(x[..., [1, 2, 4]])
    assert_close(split, joint.log_prob(x))
    assert pyro.sample("x", conditional).shape == (2, 3, 3)


def test_conditioning_on_a_near_copy_in_float32():
    joint = MultivariateNormal(torch.zeros(2), scale_tril=torch.tensor([[1, 0], [1, 1e-6]]))
    assert_close(
        gaussian_conditional(joint, 1, 2.0).stddev, torch.tensor([1e-6]), atol=0, rtol=1e-5
    )


def test_gaussian_sum():
    joint, adder = gaussian(6), torch.eye(3, dtype=torch.float64).repeat(1, 2)
    x, y = gaussian_marginal(joint, slice(3)), gaussian_marginal(joint, range(3, 6))
    total = gaussian_sum(x, y, joint.covariance_matrix[:3, 3:])
    assert_close(total.mean, adder @ joint.mean)
    assert_close(total.covariance_matrix, adder @ joint.covariance_matrix @ adder.T)
    assert_close(gaussian_sum(x, y).covariance_matrix, x.covariance_matrix + y.covariance_matrix)


def test_gaussian_product(device):
    p, q = gaussian(3, 2, 1, device=device), gaussian(3, 4, device=device)
    product, log_constant = gaussian_product(p, q)
    x = product.sample((5,))
    assert_close(product.log_prob(x) + log_constant, p.log_prob(x) + q.log_prob(x))


def test_gaussian_gradients():
    other = gaussian(3)

    def results(loc, root):
        law = MultivariateNormal(loc, root @ root.T)
        product, log_constant = gaussian_product(law, other)
        laws = [product, gaussian_conditional(law, 1, 0.5), gaussian_sum(law, other)]
        return log_constant, *(x.log_prob(x.mean * 0) for x in laws)

    start = gaussian(3)
    inputs = [x.clone().requires_grad_() for x in (start.loc, start.scale_tril)]
    assert torch.autograd.gradcheck(results, inputs)


def test_bad_gaussian_input():
    law = gaussian(3)
    for call, cause in [
        (lambda: gaussian_marginal(law, [0, 0]), "twice"),
        (lambda: gaussian_marginal(law, [3]), "among 3"),
        (lambda: gaussian_conditional(law, [0, 1, 2], [0, 0, 0]), "every coordinate"),
        (lambda: gaussian_conditional(law, [0, 1], [0.0]), "values must have shape"),
        (lambda: gaussian_conditional(law, 0, math.nan), "finite"),
        (lambda: gaussian_sum(law, law, 2 * law.covariance_matrix), "correlations"),
        (lambda: gaussian_sum(law, law, -1.00001 * law.covariance_matrix), "constant"),
        (lambda: gaussian_product(law, gaussian(2)), "dimensions differ"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


def test_a_list_of_tensors_keeps_its_gradients():
    a = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    for law in [Dirichlet([a, 3.0]), Dirichlet([[a, 3.0], [1.0, 1.0]]), Beta([a, 1], 3)]:
        assert torch.autograd.grad(law.mean.flatten()[0], a)[0].item() == pytest.approx(3 / 25)


def test_numpy_doubles_keep_their_precision():
    assert GroupSticks(2.0, np.array([1, 1e-60])).mean[1].item() == pytest.approx(
        1e-60, abs=0, rel=1e-9
    )
    assert Beta(np.ones(2), 1).sample().dtype == torch.float64
    assert Beta(np.ones(2), torch.ones(2)).sample().dtype == torch.float32


@pytest.mark.parametrize(("alpha", "variance"), [(1e-30, 0.25), (1e20, 1.25e-21)])
def test_variances_at_the_ends_of_float32(alpha, variance):
    assert_close(Beta(alpha, alpha).variance.item(), variance, rtol=1e-6, atol=0)
    assert_close(Dirichlet([alpha, alpha]).variance.tolist(), [variance] * 2, rtol=1e-6, atol=0)


def test_a_kl_between_dtypes_is_promoted_as_in_torch():
    theirs = torch.distributions
    for ours, other, p, q in [
        (Beta, theirs.Beta, (ALPHA.float(), COUNTS.float() + 1), (ALPHA + 1, ALPHA)),
        (Dirichlet, theirs.Dirichlet, (ALPHA.float(),), (COUNTS + 1,)),
    ]:
        expected = kl_divergence(other(*(x.double() for x in p)), other(*q))
        assert_close(kl_divergence(ours(*p), other(*q)), expected)
