"""Gaussian kernels ``exp(−(z − mean)ᵀ P (z − mean))`` on rows with missing cells.

With ``o`` a row's observed columns and ``m`` its missing ones, everything follows from the small
block ``P_mm``. So a row costs ``D² + |m|³`` for each component, however many patterns there are.

Rows ``z`` are ``... x N x D`` in float64 with NaN in their gaps, ``means`` are ``... x K x D``, and
``precisions`` are ``... x K x D x D``, or ``... x K x D`` for diagonals.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.ops.dispatch import is_fusable, rows_per_chunk

_PLAIN_COST = 8  # of small factorisations in torch, against the same flops in a matrix product


def marginal_forms(z: Tensor, means: Tensor, precisions: Tensor) -> tuple[Tensor, Tensor]:
    """The least of the quadratic form over each row's gaps, and ``log|P_mm|``; ``... x N x K``."""
    if precisions.ndim == means.ndim:
        missing, z = z.isnan().to(z), z.nan_to_num()
        features = torch.cat([z.square(), -2 * z, 1 - missing], -1)
        terms = torch.cat([precisions, precisions * means, precisions * means.square()], -1)
        return (features @ terms.mT).clamp(min=0), missing @ precisions.log().mT
    if _is_fusable(z, means, precisions):
        from torchbnp.ops import gaps_cpu

        return gaps_cpu.marginal_forms(z, means, precisions)
    found = [(part.distances, part.log_dets) for part in _condition(z, means, precisions)]
    distances, log_dets = (torch.cat(parts, -1).mT for parts in zip(*found, strict=True))
    return distances, log_dets


def completed_moments(z: Tensor, means: Tensor, precisions: Tensor, weights: Tensor) -> Tensor:
    """Expected moments when each component fills the gaps by its own conditional law.

    Returns:
        From ``... x N x K`` weights, each component's ``Σ w``, ``Σ w E z``, ``Σ w E z zᵀ`` (or its
        diagonal) and ``Σ w log|P_mm|``, side by side.
    """
    weights = weights.mT.double()
    count = weights.sum(-1, keepdim=True)
    if precisions.ndim == means.ndim:
        missing, z = weights @ z.isnan().to(z), z.nan_to_num()
        first = weights @ z + missing * means
        second = weights @ z.square() + missing * (means.square() + 0.5 / precisions)
        log_dets = (missing * precisions.log()).sum(-1, keepdim=True)
        return torch.cat([count, first, second, log_dets], -1)
    if _is_fusable(z, means, precisions):
        from torchbnp.ops import gaps_cpu

        return torch.cat([count, gaps_cpu.completed_moments(z, means, precisions, weights)], -1)
    total, start = z.new_zeros(()), 0
    for part in _condition(z, means, precisions):
        rows, covariances = part.completed(means)
        shares = weights[..., start : start + rows.shape[-2], None]
        start += rows.shape[-2]
        places = part.places.expand_as(covariances).flatten(-2)
        second = ((shares * rows).mT @ rows).flatten(-2)
        second = second.scatter_add(-1, places, (shares * covariances).flatten(-2))
        sums = (shares * rows).sum(-2), second, (shares * part.log_dets[..., None]).sum(-2)
        total = total + torch.cat(sums, -1)
    return torch.cat([count, total], -1)


def conditionals(z: Tensor, means: Tensor, precisions: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's mean and variance given its row's observed cells; ``... x K x N x D``."""
    if precisions.ndim == means.ndim:
        z = z[..., None, :, :]
        return z.where(~z.isnan(), means[..., None, :]), z.isnan() * 0.5 / precisions[..., None, :]
    found = []
    for part in _condition(z, means, precisions):
        rows, covariances = part.completed(means)
        variances = covariances[..., :: part.columns.shape[-1] + 1]
        columns = part.columns.expand_as(variances)
        found.append((rows, torch.zeros_like(rows).scatter_add(-1, columns, variances)))
    rows, variances = (torch.cat(parts, -2) for parts in zip(*found, strict=True))
    return rows, variances


def fused_mixture(
    z: Tensor, means: Tensor, precisions: Tensor, shares: Tensor, widenings: Tensor
) -> tuple[Tensor, Tensor] | None:
    """The ``N x D`` mean and variance of :func:`conditionals` under ``N x K`` shares.

    Each variance is first multiplied by its widening. None if there is no fused form for these.
    """
    if precisions.ndim == means.ndim or not _is_fusable(z, means, precisions):
        return None
    from torchbnp.ops import gaps_cpu

    return gaps_cpu.mixed_conditionals(z, means, precisions, shares, widenings)


class _Conditioned(NamedTuple):
    """Some rows under each component. Each row's gaps are padded to the ``M`` of the emptiest."""

    offsets: Tensor  # ... x K x N x D: from the mean, and zero in the gaps
    columns: Tensor  # ... x 1 x N x M: those that are missing, first
    places: Tensor  # ... x 1 x N x M²: of P_mm in the flattened P
    is_real: Tensor  # ... x 1 x N x M²: not padding
    factors: Tensor  # ... x K x N x M x M: the Cholesky factor L of P_mm
    pulls: Tensor  # ... x K x N x M x 1: L⁻¹ P_mo offsets_o
    distances: Tensor
    log_dets: Tensor

    def completed(self, means: Tensor) -> tuple[Tensor, Tensor]:
        """The rows with their gaps at the conditional mean, and the gaps' flattened covariances."""
        identity = torch.eye(self.columns.shape[-1], dtype=means.dtype, device=means.device)
        inverses = torch.linalg.solve_triangular(self.factors, identity, upper=False)
        shifts = (inverses * self.pulls).sum(-2)
        offsets = self.offsets.scatter_add(-1, self.columns.expand_as(shifts), -shifts)
        covariances = (inverses.mT @ inverses).flatten(-2) * self.is_real / 2
        return offsets + means[..., None, :], covariances


def _condition(z: Tensor, means: Tensor, precisions: Tensor) -> Iterator[_Conditioned]:
    dim, most = z.shape[-1], max(1, int(z.isnan().sum(-1).max()))
    identity = torch.eye(most, dtype=z.dtype, device=z.device).flatten()
    step = rows_per_chunk(means[..., 0].numel() * (dim + most**2), z.device)
    for rows in z[..., None, :, :].split(step, -2):
        is_gap, columns = rows.isnan().sort(dim=-1, descending=True, stable=True)
        is_gap, columns = is_gap[..., :most], columns[..., :most]
        places = (dim * columns[..., None] + columns[..., None, :]).flatten(-2)
        is_real = (is_gap[..., None] & is_gap[..., None, :]).flatten(-2)
        offsets = (rows.nan_to_num() - means[..., None, :]) * ~rows.isnan()
        batch = offsets.shape[:-2]
        slopes = offsets @ precisions
        flat = precisions.flatten(-2).expand(*batch, -1)
        blocks = flat.gather(-1, places.flatten(-2).expand(*batch, -1)).unflatten(-1, (-1, most**2))
        blocks = blocks.where(is_real, identity).unflatten(-1, (most, most))
        factors = torch.linalg.cholesky_ex(blocks).L
        pulls = (slopes.gather(-1, columns.expand(*batch, -1, -1)) * is_gap)[..., None]
        pulls = torch.linalg.solve_triangular(factors, pulls, upper=False)
        distances = ((slopes * offsets).sum(-1) - pulls.square().sum((-2, -1))).clamp(min=0)
        log_dets = 2 * factors.diagonal(0, -2, -1).log().sum(-1)
        yield _Conditioned(offsets, columns, places, is_real, factors, pulls, distances, log_dets)


def _is_fusable(z: Tensor, means: Tensor, precisions: Tensor) -> bool:
    products = _PLAIN_COST * precisions.numel() // math.prod(z.shape[:-2])
    return is_fusable(z.flatten(0, -2), products, means, precisions)
