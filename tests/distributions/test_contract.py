"""What every distribution must do.

Each statistical check has a false-alarm rate of about 1e-5 or less: a p-value floor of 1e-5, or
five standard errors. With some 300 of them, a change of seed fails the file about once in 1,000.
"""

import copy
import inspect
from collections import Counter

import numpy as np
import pyro
import pytest
import torch
from scipy import stats
from torch.distributions import Distribution, biject_to, kl_divergence
from torch.testing import assert_close

from tests.distributions.cases import CASES
from torchbnp import distributions

DRAWS = 20_000
DISCRETE = [case for case in CASES if isinstance(case.expected(), dict)]
CONTINUOUS = [case for case in CASES if case not in DISCRETE]


def over(cases, lacking=None):
    cases = [case for case in cases if lacking not in case.lacks]
    return pytest.mark.parametrize("case", cases, ids=[case.name for case in cases])


def assert_mean(draws, expected):
    error = draws.std(0) / len(draws) ** 0.5
    assert ((draws.mean(0) - expected).abs() <= 5 * error + 1e-9).all(), (draws.mean(0), expected)


def batched(case):
    """A batch of two: the parameters, then the other parameters."""
    pairs = zip(case.tensors(), case.tensors(case.other), strict=True)
    return case.build(*(torch.stack(pair) for pair in pairs))


def test_the_table_covers_every_distribution():
    public = [getattr(distributions, name) for name in distributions.__all__]
    classes = {x for x in public if inspect.isclass(x) and issubclass(x, Distribution)}
    assert {type(case.law()) for case in CASES} == classes


@over(CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_shapes_dtypes_and_devices(case, dtype, device):
    law = case.law(dtype=dtype, device=device)
    assert (law.batch_shape, law.event_shape) == ((), case.event_shape)
    for shape in [(), (3,), (2, 3)]:
        value = law.sample(shape)
        log_prob = law.log_prob(value)
        assert value.shape == shape + case.event_shape
        assert value.dtype == (torch.long if law.support.is_discrete else dtype)
        assert (log_prob.shape, log_prob.dtype) == (shape, dtype)
        assert value.device.type == log_prob.device.type == device.type
    assert kl_divergence(law, law).dtype == dtype
    assert type(law).__name__ in repr(law)


@over(CASES)
def test_a_batch_is_its_members(case):
    batch, members = batched(case), [case.law(), case.law(case.other)]
    value = members[0].sample((3, 1))
    assert batch.sample((3,)).shape == (3, 2, *case.event_shape)
    assert_close(batch.log_prob(value), torch.cat([law.log_prob(value) for law in members], -1))
    expected = torch.stack([kl_divergence(law, members[1]) for law in members])
    assert_close(kl_divergence(batch, members[1]), expected)
    scores = batch.log_prob(batch.sample((DRAWS // 4,)))
    for column, law in zip(scores.T, members, strict=True):
        assert_mean(column - law.log_prob(law.sample((DRAWS // 4,))), 0)


@over(CASES)
def test_expand(case):
    law, other = batched(case), case.law(case.other)
    wide = law.expand((3, 2))
    value = wide.sample()
    assert type(wide) is type(law)
    assert (wide.batch_shape, law.batch_shape) == ((3, 2), (2,))
    assert value.shape == (3, 2, *case.event_shape)
    assert_close(wide.log_prob(value), law.log_prob(value))
    assert_close(kl_divergence(wide, other), kl_divergence(law, other).expand(3, 2))
    if "moments" not in case.lacks:
        assert_close(wide.mean, law.mean.expand_as(value))
        assert_close(wide.variance, law.variance.expand_as(value))
    if "entropy" not in case.lacks:
        assert_close(wide.entropy(), law.entropy().expand(3, 2))


@over(CASES)
def test_plates(case):
    def model():
        with pyro.plate("outer", 3, dim=-2), pyro.plate("inner", 2, dim=-1):
            return pyro.sample("x", batched(case))

    trace = pyro.poutine.trace(model).get_trace()
    trace.compute_log_prob()
    site = trace.nodes["x"]
    assert site["value"].shape == (3, 2, *case.event_shape)
    assert_close(site["log_prob"], batched(case).log_prob(site["value"]))


@over(CASES)
def test_support(case):
    law = case.law(dtype=torch.float32)
    assert law.support.check(law.sample((500,))).all()
    assert law.support.event_dim == len(case.event_shape)
    for value in case.outside:
        with pytest.raises(ValueError, match="within the support"):
            law.log_prob(torch.tensor(value))


@over(CONTINUOUS)
def test_autoguides_can_reach_the_support(case):
    law = case.law()
    transform, value = biject_to(law.support), law.sample((5,))
    assert_close(transform(transform.inv(value)), value)


@over(CASES)
def test_invalid_parameters(case):
    for parameters in case.invalid:
        with pytest.raises(ValueError, match="concentration|discount|weights|df|precision|tril"):
            case.law(parameters)


@over(CASES)
def test_inference_mode_and_copies(case):
    with torch.inference_mode():
        law = case.law()
        value = law.sample((2,))
        assert_close(copy.deepcopy(law).log_prob(value), law.log_prob(value))


@over(CONTINUOUS)
@pytest.mark.parametrize("calls", [1, 20], ids=["large draws", "small draws"])
def test_fit_against_scipy(case, calls):
    law = case.law()
    draws = torch.cat([law.sample((5000 if calls == 1 else 200,)) for _ in range(calls)])
    log_density, uniforms = case.expected()(draws.numpy())
    np.testing.assert_allclose(law.log_prob(draws), log_density, atol=1e-6)
    for column in uniforms.T:
        assert stats.kstest(column, "uniform").pvalue > 1e-5
    correlations = np.corrcoef(uniforms.T) - np.eye(uniforms.shape[1])
    assert np.abs(correlations).max() < 5 / len(draws) ** 0.5


@over(DISCRETE)
def test_fit_against_enumeration(case):
    law, exact = case.law(), case.expected()
    values, probs = torch.tensor(list(exact)), np.array(list(exact.values()))
    np.testing.assert_allclose(law.log_prob(values).exp(), probs, rtol=1e-10)
    draws = law.sample((DRAWS,)).tolist()
    seen = Counter(map(tuple, draws) if case.event_shape else draws)
    assert stats.chisquare([seen[value] for value in exact], probs * DRAWS).pvalue > 1e-5
    if law.has_enumerate_support:
        assert sorted(law.enumerate_support().tolist()) == sorted(values.tolist())
        assert batched(case).enumerate_support().shape == (len(exact), 2, *case.event_shape)


@over(CASES, lacking="moments")
def test_moments(case):
    law = case.law()
    draws = law.sample((DRAWS,)).double()
    assert_mean(draws, law.mean)
    assert_mean((draws - law.mean).square(), law.variance)


@over(CASES, lacking="entropy")
def test_entropy(case):
    law = case.law()
    assert_mean(-law.log_prob(law.sample((DRAWS,))), law.entropy())


@over(CASES)
def test_kl_against_monte_carlo(case):
    p, q = case.law(), case.law(case.other)
    draws = p.sample((DRAWS,))
    assert_mean(p.log_prob(draws) - q.log_prob(draws), kl_divergence(p, q))
    assert kl_divergence(p, p).abs() < 1e-12


@over(CASES)
def test_gradients_against_finite_differences(case):
    value, other = case.law().sample((2,)), case.law(case.other)

    def quantities(*parameters):
        law = case.build(*parameters)
        results = [law.log_prob(value), kl_divergence(law, other), kl_divergence(other, law)]
        results += [] if "moments" in case.lacks else [law.mean, law.variance]
        results += [] if "entropy" in case.lacks else [law.entropy()]
        return torch.cat([result.flatten() for result in results])

    assert torch.autograd.gradcheck(quantities, case.tensors(requires_grad=True))


@over(CONTINUOUS)
def test_pathwise_gradients_are_unbiased(case):
    """The mean gradient of ``log p(x) − log q(x)`` through the draws is that of the KL."""
    parameters, other = case.tensors(requires_grad=True), case.law(case.other)
    exact = torch.autograd.grad(kl_divergence(case.build(*parameters), other), parameters)
    copies = [x.detach().expand(DRAWS, *x.shape).clone().requires_grad_() for x in parameters]
    law = case.build(*copies)
    draws = law.rsample()
    estimates = torch.autograd.grad((law.log_prob(draws) - other.log_prob(draws)).sum(), copies)
    for estimate, expected in zip(estimates, exact, strict=True):
        assert_mean(estimate, expected)
