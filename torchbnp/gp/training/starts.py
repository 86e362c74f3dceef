"""Starting values for a user's kernel, mean and noise, which see the data in the user's units.

GPyTorch starts every hyperparameter at 0.69, whatever the data. On Unix times or in nanometres
the evidence is flat there, so those still at that default are started from the data instead.
Values that the user set or froze are left alone.
"""

import math
from collections.abc import Iterator

import torch
from gpytorch import kernels, means
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.likelihoods.noise_models import HomoskedasticNoise
from torch import Tensor

from torchbnp.gp.data import Data, centre_and_scale
from torchbnp.gp.expansion import active_columns, expand_active, origin_of
from torchbnp.gp.guards import in_mode
from torchbnp.gp.kernels.deep import DeepKernel
from torchbnp.gp.kernels.variance import VarianceKernel
from torchbnp.gp.noise import USUAL_SHARE
from torchbnp.gp.process import Process
from torchbnp.gp.training.objective import Objective
from torchbnp.gp.training.scales import shrinkages
from torchbnp.gp.training.spectrum import Peak, frequency_grid, peaks

_DISTANCE_KERNELS = (
    kernels.MaternKernel, kernels.PiecewisePolynomialKernel, kernels.RBFKernel, kernels.RFFKernel,
    kernels.RQKernel,
)  # fmt: skip


@torch.no_grad()
def starting_points(process: Process, data: Data, stretch: float = 1.0) -> list[Tensor]:
    """Initialise the kernel, with lengthscales ``stretch`` times the spread of their inputs.

    Returns that point, after others whose lengthscales are shorter.
    """
    residual = process.residual(data) / process.scale
    unset: list[tuple[Kernel, Tensor]] = []
    with in_mode([process.kernel], training=False):
        parts = list(kernels_with_inputs(process.kernel, data.x))
        for kernel, x in reversed(parts):  # an output scale depends on the kernels under it
            if isinstance(kernel, _DISTANCE_KERNELS) and _is_unset(kernel.raw_lengthscale):
                spread = stretch * centre_and_scale(x)[1] * math.sqrt(x.shape[1])
                unset.insert(0, (kernel, spread if kernel.ard_num_dims else spread.mean()))
            else:
                _start_kernel(kernel, x, residual)
    objective, points = Objective(process, data), []
    for shrinkage in reversed(shrinkages(data.x)) if unset else [1.0]:
        for place, (kernel, spread) in enumerate(unset):
            # Of several, the first stays broad, so that they take on different scales.
            share = 1.0 if len(unset) == 1 else place / (len(unset) - 1)
            _set(kernel, "lengthscale", spread * shrinkage**share)
        points.append(objective.read())
    return points


def kernels_with_inputs(kernel: Kernel, x: Tensor) -> Iterator[tuple[Kernel, Tensor]]:
    """Each kernel in a tree whose input we can tell, with that input."""
    active = active_columns(kernel, x)
    yield kernel, active
    if isinstance(kernel, DeepKernel):
        yield from kernels_with_inputs(kernel.base_kernel, kernel.features(active))
    elif isinstance(kernel, kernels.AdditiveKernel | kernels.ProductKernel):
        for part in kernel.kernels:
            yield from kernels_with_inputs(part, active)
    elif isinstance(kernel, kernels.ScaleKernel | kernels.GridKernel | kernels.InducingPointKernel):
        inherited = kernel.base_kernel.active_dims is not None
        yield from kernels_with_inputs(kernel.base_kernel, x if inherited else active)


@torch.no_grad()
def start_mean(mean: means.Mean, data: Data) -> None:
    """Put one of GPyTorch's constant or linear means through the data."""
    if isinstance(mean, means.ConstantMean) and _is_unset(mean.raw_constant):
        _set(mean, "constant", data.y.mean())
    elif type(mean) is means.LinearMean and all(p.requires_grad for p in mean.parameters()):
        # Its weights start at random, so they carry no wish of the user's.
        centre, scale = centre_and_scale(data.x)
        has_bias = mean.bias is not None
        level = data.y.mean() * has_bias
        slopes = _least_squares((data.x - centre * has_bias) / scale, data.y - level) / scale
        mean.weights.copy_(slopes[:, None])
        if has_bias:
            mean.bias.copy_(level - centre @ slopes)


@torch.no_grad()
def start_noise(likelihood: GaussianLikelihood, data: Data) -> None:
    """Give GPyTorch's noise the share of the targets' variance that ours starts with."""
    noise = likelihood.noise_covar
    if isinstance(noise, HomoskedasticNoise) and _is_unset(noise.raw_noise):
        _set(noise, "noise", USUAL_SHARE * centre_and_scale(data.y)[1] ** 2)


def _start_kernel(kernel: Kernel, x: Tensor, residual: Tensor) -> None:
    if isinstance(kernel, VarianceKernel) and _is_unset(kernel.log_variance):
        if (size := float(kernel.unit_rows(x).variance().mean())) > 0:
            kernel.variance = float(residual.square().mean().clamp_min(1e-4)) / size
    elif isinstance(kernel, kernels.ScaleKernel) and _is_unset(kernel.raw_outputscale):
        base = expand_active(kernel.base_kernel, x, origin_of(x)).variance().mean()
        _set(kernel, "outputscale", residual.square().mean() / base)
    elif isinstance(kernel, kernels.LinearKernel) and _is_unset(kernel.raw_variance):
        _set(kernel, "variance", 1 / x.square().sum(1).mean())
    elif isinstance(kernel, kernels.PeriodicKernel) and _is_unset(kernel.raw_period_length):
        columns = x.unbind(1)[: kernel.raw_period_length.shape[-1]]
        periods = [1 / _strongest(column, residual, 1)[0].frequency for column in columns]
        _set(kernel, "period_length", x.new_tensor(periods))
    elif isinstance(kernel, kernels.SpectralMixtureKernel) and _is_unset(kernel.raw_mixture_means):
        count, scale = kernel.num_mixtures, centre_and_scale(x)[1]
        found = x.new_tensor([_strongest(column, residual, count) for column in x.unbind(1)])
        _, frequencies, variances = found.permute(2, 1, 0)
        if count > 1:  # the last component takes the trend
            frequencies[-1], variances[-1] = 1e-3 / scale, residual.var(correction=0)
        _set(kernel, "mixture_means", frequencies[:, None])
        _set(kernel, "mixture_scales", 1 / (4 * math.pi * scale))
        _set(kernel, "mixture_weights", variances.mean(1))


def _strongest(column: Tensor, residual: Tensor, count: int) -> list[Peak]:
    """``count`` peaks of the spectrum less a quadratic trend; slow waves make up any lack."""
    centre, scale = centre_and_scale(column)
    z = (column - centre) / scale
    powers = torch.stack([z**0, z, z**2], dim=1)
    detrended = residual - powers @ _least_squares(powers, residual)
    found = peaks(column - centre, detrended, frequency_grid(column), count)
    return found + [
        Peak(0.0, k / (4 * float(scale)), 0.1) for k in range(1, count - len(found) + 1)
    ]


def _least_squares(features: Tensor, targets: Tensor) -> Tensor:
    return torch.linalg.pinv(features) @ targets


def _is_unset(raw: Tensor) -> bool:
    return raw.requires_grad and not raw.any()


def _set(module: torch.nn.Module, name: str, value: Tensor) -> None:
    """Give a GPyTorch hyperparameter this value, wherever its constraint and priors allow."""
    raw, constraint = (
        getattr(module, f"raw_{name}"),
        getattr(module, f"raw_{name}_constraint", None),
    )
    wanted = value if constraint is None else constraint.inverse_transform(value)
    allowed = wanted.isfinite()
    if (prior := getattr(module, f"{name}_prior", None)) is not None:
        allowed = allowed & prior.support.check(value)
    raw.copy_(torch.where(allowed, wanted, raw))
