"""Closed-form algebra on multivariate normal distributions.

Each function takes torch's or Pyro's ``MultivariateNormal`` and returns Pyro's. The work is done in
float64 on square roots of the covariances, so nothing is lost to subtracting one from another.
"""

from typing import Any

import pyro.distributions
import torch
from torch import Tensor
from torch.distributions import MultivariateNormal

from torchbnp.distributions.parameters import as_indices, require


def gaussian_marginal(joint: MultivariateNormal, indices: Any) -> MultivariateNormal:
    """The law of the coordinates in ``indices``, in that order: ``N(μ_a, Σ_aa)``."""
    kept = as_indices(indices, joint.event_shape[0])
    loc, root = _parameters(joint)
    return _gaussian(loc[..., kept], _triangular(root[..., kept, :]), joint)


def gaussian_conditional(
    joint: MultivariateNormal, indices: Any, values: Any
) -> MultivariateNormal:
    """The law of the other coordinates, given that those in ``indices`` equal ``values``.

    It is ``N(μ_a + Σ_ab Σ_bb⁻¹ (x_b − μ_b), Σ_aa − Σ_ab Σ_bb⁻¹ Σ_ba)``. ``values`` has shape
    ``... x len(indices)``, and broadcasts with the batch.
    """
    size = joint.event_shape[0]
    seen = as_indices(indices, size)
    if len(seen) == size:
        raise ValueError("indices names every coordinate, so none is left to have a law")
    loc, root = _parameters(joint)
    values = torch.atleast_1d(torch.as_tensor(values, dtype=loc.dtype, device=loc.device))
    if values.shape[-1] != len(seen):
        raise ValueError(f"values must have shape (..., {len(seen)}), not {tuple(values.shape)}")
    require(values.isfinite(), values, "values must be finite")
    order = seen + sorted(set(range(size)) - set(seen))
    loc, root, _ = _condition(loc[..., order], root[..., order, :], values)
    return _gaussian(loc, root, joint)


def gaussian_sum(
    x: MultivariateNormal, y: MultivariateNormal, cross_covariance: Any = None
) -> MultivariateNormal:
    """The law of ``X + Y``: ``N(μ_x + μ_y, Σ_x + Σ_y + Σ_xy + Σ_xyᵀ)``.

    ``cross_covariance`` is ``Σ_xy``, of shape ``... x D x D``. Left out, the two are independent.
    """
    (loc_x, root_x), (loc_y, root_y) = _pair(x, y)
    if cross_covariance is None:
        return _gaussian(loc_x + loc_y, _triangular(torch.cat([root_x, root_y], -1)), x)
    cross = torch.as_tensor(cross_covariance, dtype=loc_x.dtype, device=loc_x.device)
    if cross.shape[-2:] != root_x.shape[-2:]:
        raise ValueError(f"cross_covariance must end in {tuple(root_x.shape[-2:])}: {cross.shape}")
    require(cross.isfinite(), cross, "cross_covariance must be finite")
    correlation = torch.linalg.matrix_norm(_solve(root_y, _solve(root_x, cross).mT).detach(), 2)
    require(correlation < 1 + 1e-4, correlation, "cross_covariance must give correlations up to 1")
    root, failed = torch.linalg.cholesky_ex(
        root_x @ root_x.mT + root_y @ root_y.mT + cross + cross.mT
    )
    if failed.any():
        raise ValueError("X + Y is constant in some direction, so it has no density")
    return _gaussian(loc_x + loc_y, root, x)


def gaussian_product(
    p: MultivariateNormal, q: MultivariateNormal
) -> tuple[MultivariateNormal, Tensor]:
    """The Gaussian ``r`` and the ``log Z`` with ``p(x) q(x) = Z r(x)``.

    The precisions add, and ``Z = N(μ_p; μ_q, Σ_p + Σ_q)``.
    """
    # For independent X ~ p and Y ~ q, r is the law of X given X − Y = 0, and Z the density there.
    (loc_p, root_p), (loc_q, root_q) = _pair(p, q)
    difference = torch.cat([root_p, -root_q], -1)
    root = torch.cat([difference, torch.cat([root_p, torch.zeros_like(root_q)], -1)], -2)
    zero = torch.zeros_like(loc_p)
    loc, root, log_constant = _condition(torch.cat([loc_p - loc_q, loc_p], -1), root, zero)
    return _gaussian(loc, root, p), log_constant.to(p.loc.dtype)


def _condition(loc: Tensor, root: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and Cholesky factor given the leading coordinates, and their log-density."""
    k = values.shape[-1]
    factor = _triangular(root)
    seen = MultivariateNormal(loc[..., :k], scale_tril=factor[..., :k, :k], validate_args=False)
    gain = torch.linalg.solve_triangular(
        factor[..., :k, :k], factor[..., k:, :k], upper=False, left=False
    )
    shift = torch.einsum("...ij,...j->...i", gain, values - seen.loc)
    return loc[..., k:] + shift, factor[..., k:, k:], seen.log_prob(values)


def _triangular(root: Tensor) -> Tensor:
    """The Cholesky factor of ``root @ rootᵀ``."""
    lower = torch.linalg.qr(root.mT).R.mT
    return lower * lower.diagonal(dim1=-2, dim2=-1).sign()[..., None, :]


def _solve(lower: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, right, upper=False)


def _parameters(gaussian: MultivariateNormal) -> tuple[Tensor, Tensor]:
    return gaussian.loc.double(), gaussian.scale_tril.double()


def _pair(p: MultivariateNormal, q: MultivariateNormal) -> list[tuple[Tensor, Tensor]]:
    if p.event_shape != q.event_shape:
        raise ValueError(f"the dimensions differ: {p.event_shape[0]} and {q.event_shape[0]}")
    batch_shape = torch.broadcast_shapes(p.batch_shape, q.batch_shape)
    return [_parameters(gaussian.expand(batch_shape)) for gaussian in (p, q)]


def _gaussian(loc: Tensor, factor: Tensor, like: MultivariateNormal) -> MultivariateNormal:
    loc, factor = loc.to(like.loc.dtype), factor.to(like.loc.dtype)
    return pyro.distributions.MultivariateNormal(loc, scale_tril=factor)
