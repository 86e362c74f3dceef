"""Each Triton kernel against its plain form: on the GPU, or else in Triton's interpreter."""

from importlib import import_module

import pytest
import torch
from torch.testing import assert_close

from torchbnp.ops import gaussian, radial, softmax
from torchbnp.ops.whitening import DIAGONAL, PRODUCT, TRIANGULAR, centred

DTYPES = [torch.float32, torch.float64]


@pytest.fixture
def fused(triton_device):
    """Calls ``module.function`` of the CUDA forms, with tensors that live on the CPU."""

    def move(value):
        if isinstance(value, tuple):
            return type(value)(*map(move, value))
        return value.to(triton_device) if isinstance(value, torch.Tensor) else value

    def call(name, *args):
        module, function = name.split(".")
        return getattr(import_module(f"torchbnp.ops.{module}_cuda"), function)(*map(move, args))

    return call


def clusters(rows, dim, count, dtype, spread=3.0):
    means = spread * torch.randn(count, dim).double()
    units = gaussian.Units(torch.randn(dim).double(), torch.rand(dim).double() + 0.5)
    z = means[torch.arange(rows) % count] + torch.randn(rows, dim)
    return (units.origin + units.scale * z).to(dtype), units, means


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("dim", "spread"), [(1, 3), (3, 1e5), (9, 3), (32, 1e5), (70, 3)])
def test_triangular_whitening(fused, dim, spread, dtype):
    x, units, means = clusters(150, dim, 3, dtype, spread)
    whiteners = torch.randn(3, dim, dim).double().tril() / dim + torch.eye(dim)
    problem = means, whiteners, torch.randn(3).double()
    found = fused("whitening.reduce", TRIANGULAR, centred(x, *units, *problem))
    tolerance = 1e-5 if dtype == torch.float32 else 1e-9
    expected = gaussian.log_kernels(x, units, *problem)
    assert_close(found.T.cpu().double(), expected, rtol=tolerance, atol=tolerance)


def test_diagonal_whitening(fused):
    x, units, means = clusters(150, 5, 19, torch.float64)
    whiteners, ones = torch.rand(19, 5).double(), torch.ones(19).double()
    problem = centred(x, *units, means, whiteners, ones)
    expected = gaussian.log_kernels(x, units, means, whiteners, ones)
    assert_close(fused("whitening.reduce", DIAGONAL, problem).T.cpu(), expected)
    expected = gaussian.log1p_squares(x, units, means, whiteners)
    assert_close(fused("whitening.reduce", PRODUCT, problem).log().T.cpu(), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize(("rows", "dim"), [(1100, 2), (90, 40)])
def test_moments(fused, rows, dim, diagonal, dtype):
    x, units, _ = clusters(rows, dim, 3, dtype)
    weights = torch.rand(rows, 3, dtype=dtype) * (torch.rand(rows, 3) < torch.tensor([0, 0.1, 1]))
    total = fused("moments.moments", x, *units, weights.T, diagonal).cpu()
    found = torch.cat([total[:, 0], total[:, 1:, 1:].flatten(1)], 1)
    assert_close(found, gaussian.moments(x, units, weights, diagonal), rtol=1e-11, atol=1e-10)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [1, 19])
def test_softmax(fused, triton_device, count, dtype):
    logits = 10 * torch.randn(2, count, 150, dtype=dtype) - 100
    others = torch.randn(2, count, dtype=dtype), torch.rand(2, 150, dtype=dtype)
    shares = logits.to(triton_device, copy=True)
    found = fused("softmax.normalize", shares, *others, softmax._CUTOFF)
    assert_close(found.cpu(), torch.stack(softmax._normalize(logits, *others)))
    assert_close(shares.cpu(), logits)
    assert torch.equal(shares.cpu() == 0, logits == 0)


@pytest.mark.parametrize(
    ("smoothness", "rank", "width"), [*((s, 1, 2) for s in radial.SMOOTHNESSES), (2.5, 2, 0)]
)
def test_radial(fused, triton_device, smoothness, rank, width):
    u, z = torch.randn(131, rank).double(), torch.randn(131, width).double()
    z[1] = z[0]
    rows = radial.Radial(u.requires_grad_(), z.requires_grad_(), smoothness)
    expected = radial.plain_radial_covariance(rows, rows)
    weights = torch.randn_like(expected)
    weights = weights + weights.T

    def check(found, expected):
        assert_close(found.cpu(), expected, rtol=1e-12, atol=1e-12)

    out = torch.ones_like(weights, device=triton_device)
    fused("radial.fill", out, u, z, u, z, smoothness, True, True)
    check(out.tril(), (expected + 1).tril())
    out[:20] = torch.nan
    fused("radial.fill", out[:20], u[:20], z[:20], u, z, smoothness, False, False)
    check(out[:20], expected[:20])
    check(fused("radial.product", weights[0], *rows), expected @ weights[0])
    grads = torch.autograd.grad(expected, (u, z), weights, materialize_grads=True)
    check(torch.cat(fused("radial.gradient", weights, *rows), 1), torch.cat(grads, 1))
