import numpy as np
import pytest
import scipy.linalg
import scipy.special
import torch

from tests.gp.gp_reference import close
from torchbnp.ops import cholesky, cholesky_cpu, radial
from torchbnp.ops.distance import squared_distances


@pytest.fixture(params=[1, 3])
def threads(request):
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


def rows(count, rank, width, smoothness):
    u, z = torch.randn(count, rank).double(), torch.randn(count, width).double()
    z[1] = z[0]
    return radial.Radial(u.requires_grad_(), z.requires_grad_(), smoothness)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_profiles_match_the_bessel_form(nu, device):
    r = np.linspace(0.01, 8, 50)
    s = np.sqrt(2 * nu) * r
    expected = 2 ** (1 - nu) / scipy.special.gamma(nu) * s**nu * scipy.special.kv(nu, s)
    z = torch.tensor(r, device=device)[:, None]
    a, b = radial.Radial(z**0, z, nu), radial.Radial(z[:1] ** 0, z[:1] * 0, nu)
    close(radial.plain_radial_covariance(a, b)[:, 0], expected, 1e-13)


@pytest.mark.parametrize("smoothness", radial.SMOOTHNESSES)
@pytest.mark.parametrize(("rank", "width"), [(1, 3), (2, 1), (3, 0)])
def test_fused_radial_matches_plain(threads, smoothness, rank, width):
    a = rows(301, rank, width, smoothness)
    expected = radial.plain_radial_covariance(a, a)
    weights = torch.randn_like(expected)
    weights = weights + weights.T
    out = torch.ones_like(weights)
    radial.write_lower(out, a, add=True)
    close(out.tril(), (expected + 1).tril(), 1e-14)
    with torch.no_grad():
        close(radial.radial_covariance(a, a), expected, 1e-14)
    close(radial.product(a, weights[0]), expected @ weights[0], 1e-13)
    grads = torch.autograd.grad(expected, a[:2], weights, materialize_grads=True)
    close(torch.cat(radial.weighted_gradient(weights, a), 1), torch.cat(grads, 1), 1e-12)


def test_distances_have_two_derivatives_and_broadcast():
    a, b = (torch.randn(*s, 2).double().requires_grad_() for s in [(2, 3), (4,)])
    close(squared_distances(a, b), torch.cdist(a, b[None]) ** 2)
    assert torch.autograd.gradcheck(squared_distances, (a, b))
    assert torch.autograd.gradgradcheck(squared_distances, (a, b))


def fused_cholesky_(matrix):
    cholesky_cpu.factorize(matrix)
    return True


@pytest.mark.parametrize("size", [1, 7, 32, 97, 333])
@pytest.mark.parametrize(
    ("factorize", "invert"),
    [
        (cholesky.plain_cholesky_, cholesky.plain_cholesky_inverse_),
        (fused_cholesky_, cholesky_cpu.invert),
    ],
)
def test_cholesky_and_inverse_in_place(threads, size, factorize, invert):
    t = np.linspace(0, 5, size)  # sorted and smooth, which is where recurrences blow up
    matrix = np.exp(-((t[:, None] - t) ** 2)) + 1e-6 * np.eye(size)
    work = torch.tensor(np.where(np.tri(size), matrix, np.nan))
    assert factorize(work)
    close(work, scipy.linalg.cholesky(matrix, lower=True), 1e-9)
    invert(work)
    close(work, np.linalg.inv(matrix), 1e-6)


@pytest.mark.parametrize("size", [5, 150])
@pytest.mark.parametrize("bad", [-1.0, 0.0, np.nan, np.inf])
def test_cholesky_reports_failure(size, bad, device):
    matrix = torch.eye(size, dtype=torch.float64, device=device)
    matrix[-1, -1] = bad
    assert not cholesky.cholesky_(matrix)
