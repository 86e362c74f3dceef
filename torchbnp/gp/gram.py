"""The ``N x N`` matrix of a kernel: its factor, and its gradient, a block at a time."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.gp.rows import Rows, Table, Term
from torchbnp.memory import require_memory
from torchbnp.ops.cholesky import cholesky_
from torchbnp.ops.radial import Radial, is_fused, product, weighted_gradient, write_lower

EPSILON = torch.finfo(torch.float64).eps
_MOST_JITTER = 1e-6  # of the mean variance; rounding cannot explain a need for more


class NotPositiveDefiniteError(ValueError):
    """The kernel and noise do not give a valid covariance matrix."""


class JitterWarning(UserWarning):
    """A variance was added to the diagonal so that the covariance matrix could be factorised."""


class Factorization(NamedTuple):
    """``factor factorᵀ = K + diag(noise) + jitter I``."""

    factor: Tensor
    jitter: float


def require_matrices(count: float, size: int, device: torch.device) -> None:
    """Refuse work that holds ``count`` float64 arrays of ``size x size``, if they don't fit."""
    require_memory(
        8 * count * size**2,
        device,
        f"An exact GP on {size:,} rows",
        "Memory grows with the square of the rows: fit a subset of them, use a device with more "
        "memory, or use one of GPyTorch's approximate models.",
    )


def factorize(rows: Rows, noise: Tensor, allow_jitter: bool = True) -> Factorization:
    """The Cholesky factor of ``K + diag(noise)``, with the least jitter that it needs."""
    require_matrices(1, len(rows), noise.device)
    matrix = noise.new_empty(len(rows), len(rows))
    jitter = 0.0
    while True:
        _write_lower(matrix, rows)
        variance = float(matrix.diagonal().mean())
        if firm_cholesky_(matrix, matrix.diagonal().add_(noise.detach() + jitter), len(rows)):
            break
        jitter = max(10 * jitter, len(rows) * EPSILON * variance)
        if not (allow_jitter and 0 < jitter < _MOST_JITTER * variance):
            raise NotPositiveDefiniteError(
                f"the covariance matrix of {len(rows):,} rows, with mean variance {variance:.3g}, "
                "is not positive definite; check that the kernel is valid on these inputs and "
                "that its hyperparameters are finite"
            )
    if jitter:
        message = f"added a jitter of variance {jitter:.2g} to the noise, to factorise the kernel"
        warnings.warn(message, JitterWarning, stacklevel=2)
    return Factorization(matrix, jitter)


def firm_cholesky_(matrix: Tensor, variances: Tensor, size: int) -> bool:
    """Factorise in place, and say whether every pivot exceeds the rounding of ``size`` terms."""
    rounding = variances * (size * EPSILON / 2)
    return cholesky_(matrix) and bool((matrix.diagonal().square() > rounding).all())


@torch.no_grad()
def multiply(term: Term, vector: Tensor) -> Tensor:
    """``K v`` for one term, without storing ``K``."""
    if (radial := _fused(term)) is not None:
        return product(radial, vector)
    rows, total = Rows((term,)), torch.zeros_like(vector)
    for down, across in _lower_blocks(rows):
        block = rows[down].covariance(rows[across])
        total[down] += block @ vector[across]
        if down != across:
            total[across] += vector[down] @ block
    return total


def cross_covariance(rows: Rows, others: Rows) -> Tensor:
    """Their ``M x N`` block. A called kernel's temporaries are its own, so it sees small ones."""
    step = max(64, _block_side(rows) ** 2 // len(rows))
    if not rows.called or step >= len(others):
        return rows.covariance(others)
    parts = (others[start : start + step] for start in range(0, len(others), step))
    return torch.cat([rows.covariance(part) for part in parts], dim=-1)


def dependencies(rows: Rows) -> list[Tensor]:
    """Everything that the matrix depends on: ``rows.tensors``, then called kernels' parameters."""
    return rows.tensors + _parameters(rows)


def pull_back(rows: Rows, weights: Tensor) -> list[Tensor | None]:
    """The gradient of ``Σ Wᵢⱼ Kᵢⱼ`` in each of ``dependencies(rows)``, for a symmetric ``W``."""
    parameters = _parameters(rows)
    parameter_grads = [torch.zeros_like(parameter) for parameter in parameters]
    row_grads: list[Tensor] = []
    for term in rows.terms:
        if (radial := _fused(term)) is not None:
            row_grads += weighted_gradient(weights, radial)
        else:
            row_grads += _pull_back_blocks(Rows((term,)), weights, parameters, parameter_grads)
    pairs = zip(row_grads + parameter_grads, dependencies(rows), strict=True)
    return [grad if tensor.requires_grad else None for grad, tensor in pairs]


def _pull_back_blocks(
    rows: Rows, weights: Tensor, parameters: list[Tensor], parameter_grads: list[Tensor]
) -> list[Tensor]:
    """Run autograd through one block at a time, adding to ``parameter_grads`` on the way."""
    grads = rows.map(torch.zeros_like)
    for down, across in _lower_blocks(rows):
        with torch.enable_grad():
            a, b = (
                rows[side].map(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad))
                for side in (down, across)
            )
            # Passing the weights to autograd instead would import SymPy, to compare shapes.
            weighted = (a.covariance(b) * weights[down, across]).sum()
        if not weighted.requires_grad:
            break
        inputs = a.tensors + b.tensors + parameters
        totals = grads[down].tensors + grads[across].tensors + parameter_grads
        wanted = [pair for pair in zip(inputs, totals, strict=True) if pair[0].requires_grad]
        found = torch.autograd.grad(weighted, [tensor for tensor, _ in wanted], allow_unused=True)
        for (_, total), grad in zip(wanted, found, strict=True):
            if grad is not None:
                total.add_(grad, alpha=1 if down == across else 2)
    return grads.tensors


@torch.no_grad()
def _write_lower(matrix: Tensor, rows: Rows) -> None:
    fused = [radial for term in rows.terms if (radial := _fused(term)) is not None]
    plain = Rows(tuple(term for term in rows.terms if _fused(term) is None))
    if plain.terms:
        for down, across in _lower_blocks(plain):
            matrix[down, across] = plain[down].covariance(plain[across])
    for count, radial in enumerate(fused, start=len(plain.terms)):
        write_lower(matrix, radial, add=count > 0)


def _fused(term: Term) -> Radial | None:
    first = term[0]
    return first if len(term) == 1 and isinstance(first, Radial) and is_fused(first) else None


def _parameters(rows: Rows) -> list[Tensor]:
    found = (parameter for factor in rows.called for parameter in factor.kernel.parameters())
    return list(dict.fromkeys(parameter for parameter in found if parameter.requires_grad))


def _block_side(rows: Rows) -> int:
    return 256 if rows.tensors[0].is_cpu else 4096


def _lower_blocks(rows: Rows) -> Iterator[tuple[slice, slice]]:
    side = _block_side(rows)
    if any(isinstance(factor.kernel, Table) for factor in rows.called):
        side = len(rows)
    for down in range(0, len(rows), side):
        for across in range(0, down + 1, side):
            yield slice(down, down + side), slice(across, across + side)
