"""The weight-space view of a basis-function kernel."""

import torch
from gpytorch.kernels import AdditiveKernel, Kernel, ScaleKernel
from torch import Tensor

from torchbnp.gp.expansion import active_columns
from torchbnp.gp.kernels.basis import BasisKernel
from torchbnp.gp.posterior import Posterior


def weight_posterior(posterior: Posterior) -> tuple[Tensor, Tensor, Tensor]:
    """The weights' mean ``σ²ΦᵀC⁻¹r``, covariance ``σ²I − σ⁴ΦᵀC⁻¹Φ`` and prior variances ``σ²``.

    ``C`` is the covariance of all the targets, so other kernels may be added to the basis.
    """
    process = posterior.process
    found = _bases(process.kernel, posterior.data.x, process.scale**2)
    if len(found) != 1:
        raise ValueError(
            f"weight_posterior needs one BasisKernel, alone or in a sum, but found {len(found)}"
        )
    features, variance = found[0]
    explained = torch.linalg.solve_triangular(posterior.factor, features * variance, upper=False)
    prior = variance.expand(features.shape[1])
    return explained.mT @ posterior.whitened, prior.diag() - explained.mT @ explained, prior


def _bases(kernel: Kernel, x: Tensor, variance: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The features and the weights' prior variance of each basis that is a summand."""
    active = active_columns(kernel, x)
    if isinstance(kernel, BasisKernel):
        return [(kernel.features(active), variance * kernel.variance)]
    if isinstance(kernel, ScaleKernel):
        inherited = kernel.base_kernel.active_dims is not None
        return _bases(kernel.base_kernel, x if inherited else active, variance * kernel.outputscale)
    if isinstance(kernel, AdditiveKernel):
        return [basis for part in kernel.kernels for basis in _bases(part, active, variance)]
    return []
