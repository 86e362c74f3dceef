"""From means and covariances to ``torch.distributions`` values."""

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal, Normal

from torchbnp.gp.gram import EPSILON, NotPositiveDefiniteError
from torchbnp.ops.cholesky import cholesky_

_TINY = 1e-300


def normal(mean: Tensor, variance: Tensor) -> Normal:
    return Normal(mean, variance.clamp_min(_TINY).sqrt(), validate_args=False)


def multivariate_normal(mean: Tensor, covariance: Tensor, prior: Tensor) -> MultivariateNormal:
    """A joint normal whose ``covariance_matrix`` is exactly ``covariance``.

    A smooth function's values at nearby points are collinear to rounding. Its ``scale_tril`` then
    includes a jitter of that size, which is set by the ``prior`` variances that were cancelled.
    """
    factor, info = _factorize(covariance)
    rounding = (EPSILON * prior.detach().mean(-1, keepdim=True)).clamp_min(_TINY)
    for power in range(1, 10):
        if not info.any():
            break
        jittered = covariance.clone()
        jittered.diagonal(dim1=-2, dim2=-1).add_(10**power * rounding)
        factor, info = _factorize(jittered)
    if info.any():
        raise NotPositiveDefiniteError("the kernel is not positive definite at the new inputs")
    joint = MultivariateNormal(mean, scale_tril=factor, validate_args=False)
    joint.covariance_matrix = covariance
    return joint


def _factorize(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """As ``cholesky_ex``, by our faster loop where no batch or gradient rules that out."""
    if covariance.ndim > 2 or covariance.requires_grad:
        return torch.linalg.cholesky_ex(covariance)
    factor = covariance.clone(memory_format=torch.contiguous_format)
    return factor, torch.tensor(not cholesky_(factor))
