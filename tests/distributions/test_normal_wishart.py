import numpy as np
import pytest
import torch
from scipy import stats

from torchbnp.distributions import NormalWishart


def example(df=6.0, dtype=torch.float64):
    tril = torch.tensor([[1.5, 0, 0], [0.3, 0.7, 0], [-0.4, 0.2, 1.1]], dtype=dtype)
    loc = torch.tensor([[1.0, -2, 0], [0.5, 0, 3]], dtype=dtype)
    return NormalWishart(loc, torch.tensor([0.5, 2.0], dtype=dtype), df, tril)


def test_density_is_scipys_times_the_jacobian():
    law = example()

    def natural(value):
        means, factor = law.unpack(value)
        return torch.cat([means.flatten(), (factor.T @ factor)[tuple(torch.tril_indices(3, 3))]])

    for value in law.sample((5,)):
        means, factor = law.unpack(value)
        precision = (factor.T @ factor).numpy()
        scale = np.linalg.inv((law.scatter_tril @ law.scatter_tril.T).numpy())
        expected = stats.wishart(6, scale).logpdf(precision)
        for mean, loc, kappa in zip(means, law.loc, law.mean_precision.tolist(), strict=True):
            expected += stats.multivariate_normal(loc, np.linalg.inv(kappa * precision)).logpdf(
                mean
            )
        expected += float(torch.autograd.functional.jacobian(natural, value).slogdet()[1])
        assert float(law.log_prob(value)) == pytest.approx(expected)


def test_expectations_match_draws():
    law = example()
    means, factors = law.unpack(law.sample((100_000,)))
    precisions = factors.mT @ factors
    distances = (means @ factors.mT).square().sum(-1)
    for draws, exact in [
        (precisions, law.expected_precision),
        (precisions.logdet(), law.expected_log_det_precision),
        (distances, law.expected_squared_distance(torch.zeros(2, 3))),
    ]:  # five standard errors: a false alarm once in 100,000 runs
        assert ((draws.mean(0) - exact).abs() < 5 * draws.std(0) / len(draws) ** 0.5).all()


def test_kl_has_a_gradient_in_df_and_runs_without_one():
    df = torch.tensor(9.0, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda df: torch.distributions.kl_divergence(example(df), example()), df
    )
    with torch.no_grad():
        assert torch.distributions.kl_divergence(example(df), example()) > 0


def test_kl_is_accurate_in_float32():
    single, double = (
        torch.distributions.kl_divergence(example(1e7, dtype), example(1.001e7, dtype))
        for dtype in (torch.float32, torch.float64)
    )
    assert float(single) == pytest.approx(float(double), rel=1e-5)


def test_the_density_is_accurate_in_float32():
    value = example(1e7, torch.float32).sample()
    exact = example(1e7, torch.float32)._double().log_prob(value.double())
    assert float(example(1e7, torch.float32).log_prob(value)) == pytest.approx(float(exact))
    assert NormalWishart([[0.0]], [1.0], 3, [[1.0]]).log_prob(torch.zeros(2)).isfinite()


def test_too_few_degrees_of_freedom_are_refused():
    with pytest.raises(ValueError, match="df must exceed"):
        example(df=2.0)
