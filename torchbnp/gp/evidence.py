"""The log marginal likelihood, with its gradient in closed form."""

import math
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchbnp.gp.expansion import expand_active, origin_of
from torchbnp.gp.gram import dependencies, factorize, pull_back
from torchbnp.gp.pairwise import sliceable
from torchbnp.gp.rows import Rows
from torchbnp.inputs import as_table
from torchbnp.ops.cholesky import cholesky_inverse_


class Evidence:
    """``value = log N(r | 0, C)`` for ``C = K + diag(noise)``, holding one ``N x N`` array.

    With ``α = C⁻¹r``, the gradient is ``Σ W ∘ ∂C − αᵀ∂r`` for ``W = (ααᵀ − C⁻¹)/2``
    (Rasmussen and Williams 2006, equation 5.9), so nothing is differentiated through the
    factorisation. The backward pass turns ``matrix`` from the Cholesky factor into ``W``.

    Args:
        rows: The ``N`` rows under the kernel.
        noise: ``N`` variances.
        residual: Targets less their prior mean, ``N``.
        allow_jitter: Whether a matrix that is singular to rounding is repaired, or refused.
    """

    def __init__(
        self, rows: Rows, noise: Tensor, residual: Tensor, allow_jitter: bool = True
    ) -> None:
        rows = sliceable(rows)
        self.matrix = factorize(rows, noise, allow_jitter).factor
        self.value, self.alpha = _LogEvidence.apply(
            rows, self.matrix, noise, residual, *dependencies(rows)
        )

    def solve(self, columns: Tensor) -> Tensor:
        """``C⁻¹V``, once the backward pass has run."""
        return self.alpha.outer(self.alpha @ columns) - 2 * (self.matrix @ columns)


def log_prior(*modules: gpytorch.Module) -> Tensor | float:
    """The log-density of every prior registered in ``modules``."""
    priors = (entry for module in modules for entry in module.named_priors())
    return sum(prior.log_prob(value(owner)).sum() for _, owner, prior, value, _ in priors)


def whiten(factor: Tensor, values: Tensor) -> Tensor:
    """``L⁻¹v`` for a vector."""
    return torch.linalg.solve_triangular(factor, values[:, None], upper=False)[:, 0]


def log_density(factor: Tensor, whitened: Tensor) -> Tensor:
    """``log N(r | 0, L Lᵀ)``, from ``L⁻¹r``."""
    constant = len(factor) * math.log(2 * math.pi)
    return -0.5 * (whitened @ whitened + constant) - factor.diagonal().log().sum()


def representer_weights(factor: Tensor, whitened: Tensor) -> Tensor:
    """``α = C⁻¹r``, from ``L⁻¹r``."""
    return torch.linalg.solve_triangular(factor.mT, whitened[:, None], upper=True)[:, 0]


class ExactMarginalLogLikelihood(gpytorch.mlls.ExactMarginalLogLikelihood):
    """Stands in for GPyTorch's class of this name, on any single-output ``ExactGP``.

    The value is the same: the log marginal likelihood, priors and added loss terms, divided by
    the number of rows. It comes from a float64 Cholesky factor at every size, whatever
    ``gpytorch.settings`` say. Rows whose target is NaN are left out.
    """

    def forward(
        self, function_dist: MultivariateNormal, target: Any, *params: Any, **kwargs: Any
    ) -> Tensor:
        mean = function_dist.mean
        if mean.ndim != 1:
            raise ValueError(
                f"expected one GP with one output, but its mean has shape {tuple(mean.shape)}"
            )
        target = as_table(target, "target", width=1, allow_nan=True).values[:, 0].to(mean.device)
        if len(target) != len(mean):
            raise ValueError(f"target has {len(target)} rows, but the GP's input had {len(mean)}")
        noise_matrix = self.likelihood._shaped_noise_covar(mean.shape, *params, **kwargs)
        noise = noise_matrix.diagonal(dim1=-2, dim2=-1).double().expand_as(mean)
        rows, residual = _rows_of(function_dist), target.double() - mean.double()
        if (missing := target.isnan()).any():
            rows, noise, residual = sliceable(rows)[~missing], noise[~missing], residual[~missing]
        total = Evidence(rows, noise, residual).value + log_prior(self.model)
        total = total + sum(term.loss(*params) for term in self.model.added_loss_terms())
        return total / len(residual)


def _rows_of(distribution: MultivariateNormal) -> Rows:
    lazy = distribution.lazy_covariance_matrix
    if not isinstance(lazy, LazyEvaluatedKernelTensor) or lazy.params or lazy.last_dim_is_batch:
        return Rows.tabulated(lazy.to_dense().double())
    rows = expand_active(lazy.kernel, lazy.x1.double(), origin_of(lazy.x1))
    if any(p.dtype != torch.float64 for f in rows.called for p in f.kernel.parameters()):
        return Rows.tabulated(lazy.to_dense().double())  # it may not take float64 inputs
    return rows


class _LogEvidence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Rows, factor: Tensor, noise: Tensor, residual: Tensor, *others: Tensor
    ) -> tuple[Tensor, Tensor]:
        whitened = whiten(factor, residual)
        alpha = representer_weights(factor, whitened)
        ctx.rows, ctx.is_inverted = rows, False
        ctx.save_for_backward(factor, alpha, *others)
        ctx.mark_non_differentiable(alpha)
        return log_density(factor, whitened), alpha

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        factor, alpha, *_others = ctx.saved_tensors
        weights = factor.data  # W stays in place, and serves a retained graph too
        if not ctx.is_inverted:
            cholesky_inverse_(weights).addmm_(alpha[:, None], alpha[None], beta=-0.5, alpha=0.5)
            ctx.is_inverted = True
        grads = [weights.diagonal(), -alpha, *pull_back(ctx.rows, weights)]
        return None, None, *(None if g is None else grad * g for g in grads)
