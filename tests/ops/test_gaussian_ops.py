import numpy as np
import pytest
import torch
from scipy.special import entr, logsumexp, softmax

from torchbnp.ops.dispatch import FUSED_ROWS
from torchbnp.ops.gaussian import Units, log1p_squares, log_kernels, moments
from torchbnp.ops.softmax import assign

DTYPES = [torch.float32, torch.float64]
ROWS = [37, FUSED_ROWS + 37]  # the plain form and the fused one


@pytest.fixture(params=[1, 2])
def threads(request):
    torch.set_num_threads(request.param)
    yield
    assert torch.get_num_threads() == request.param
    torch.set_num_threads(1)


def problem(rows, dim, dtype, spread=3.0, count=5):
    means = spread * torch.randn(count, dim, dtype=torch.float64)
    units = Units(torch.randn(dim).double(), torch.rand(dim).double() + 0.5)
    z = means[torch.arange(rows) % count] + torch.randn(rows, dim)
    x = (units.origin + units.scale * z).to(dtype)
    whiteners = torch.randn(count, dim, dim).double().tril() / dim + torch.eye(dim)
    z = (x.double().numpy() - units.origin.numpy()) / units.scale.numpy()
    return x, z, units, means, whiteners


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(("dim", "spread"), [(1, 3), (3, 3), (8, 3), (21, 3), (70, 3), (6, 1e5)])
def test_log_kernels_match_numpy(rows, dim, spread, dtype, device):
    x, z, units, means, whiteners = problem(rows, dim, dtype, spread)
    constants = torch.randn(5).double()
    whitened = np.einsum("kij,nkj->nki", whiteners.numpy(), z[:, None] - means.numpy())
    units = Units(*(part.to(device) for part in units))
    found = log_kernels(x.to(device), units, *(t.to(device) for t in (means, whiteners, constants)))
    tolerance = 1e-5 if dtype == torch.float32 else 1e-9
    expected = constants.numpy() - np.square(whitened).sum(-1)
    np.testing.assert_allclose(found.cpu(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("dim", [1, 7, 8, 21, 70])
@pytest.mark.parametrize("diagonal", [False, True])
def test_moments_match_numpy(rows, dim, diagonal, dtype):
    x, z, units, _, _ = problem(rows, dim, dtype)
    weights = torch.rand(rows, 4, dtype=dtype) * (
        torch.rand(rows, 4) < torch.tensor([0, 0.1, 0.5, 1])
    )
    w = weights.double().numpy()
    second = w.T @ z**2 if diagonal else np.stack([((z.T * k) @ z).ravel() for k in w.T])
    expected = np.hstack([w.sum(0)[:, None], w.T @ z, second])
    np.testing.assert_allclose(moments(x, units, weights, diagonal), expected, 1e-10, 1e-9)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(("dim", "spread"), [(1, 3), (21, 3), (300, 1), (300, 100)])
def test_diagonal_whiteners_match_numpy(rows, dim, spread, dtype):
    x, z, units, means, _ = problem(rows, dim, dtype, spread)
    whiteners, constants = torch.rand(5, dim).double() + 0.1, torch.randn(5).double()
    squares = np.square((z[:, None] - means.numpy()) * whiteners.numpy())
    tolerance = 1e-5 if dtype == torch.float32 else 1e-8
    found = log_kernels(x, units, means, whiteners, constants)
    np.testing.assert_allclose(found, constants.numpy() - squares.sum(-1), tolerance, tolerance)
    found = log1p_squares(x, units, means, whiteners)
    np.testing.assert_allclose(found, np.log1p(squares).sum(-1), 1e-10, 1e-12)


@pytest.mark.parametrize("rows", ROWS)
def test_batches_of_components_share_the_rows(rows):
    x, _, units, means, whiteners = problem(rows, 3, torch.float64, count=6)
    flat = log_kernels(x, units, means, whiteners, torch.zeros(6).double())
    batched = log_kernels(
        x, units, means.view(3, 2, 3), whiteners.view(3, 2, 3, 3), torch.zeros(3, 2).double()
    )
    torch.testing.assert_close(batched.movedim(0, 1).flatten(1), flat)
    torch.testing.assert_close(
        moments(x, units, batched.exp(), False).flatten(0, 1), moments(x, units, flat.exp(), False)
    )


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("weighted", [False, True])
def test_assign_matches_scipy(rows, weighted, dtype):
    log_likelihood = (10 * torch.randn(2, 7, rows, dtype=dtype) - 100).mT
    log_weights = torch.randn(2, 7).double()
    weights = torch.rand(2, rows).double() * (torch.rand(2, rows) > 0.2) if weighted else None
    logits = (log_likelihood + log_weights[:, None]).numpy()
    w, shares = weights.numpy() if weighted else np.ones((2, rows)), softmax(logits, -1)
    found = assign(log_likelihood, log_weights, weights)
    tolerance = 2e-5 if dtype == torch.float32 else 1e-7
    np.testing.assert_allclose(found.responsibilities, shares * w[..., None], atol=tolerance)
    np.testing.assert_allclose(found.entropy, (entr(shares).sum(-1) * w).sum(-1), rtol=tolerance)
    np.testing.assert_allclose(found.log_normalizer, (logsumexp(logits, -1) * w).sum(-1), tolerance)
    assert (found.responsibilities[torch.tensor(shares < 1e-11)] == 0).all()
