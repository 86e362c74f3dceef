"""Finding frequencies in unevenly spaced data."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.gp.expansion import on_circle
from torchbnp.ops.dispatch import rows_per_chunk

_OVERSAMPLING = 5
_MOST_FREQUENCIES = 2**16
_LEAST_CYCLES = 1.5
_LEAST_LEVELS = 8


class Peak(NamedTuple):
    """A sinusoid of this ``frequency`` and ``variance`` adds ``gain`` nats to the likelihood."""

    gain: float
    frequency: float
    variance: float


def frequency_grid(column: Tensor) -> Tensor:
    """From a cycle and a half in all, up to one cycle in two short gaps between values.

    A short gap is the lower quartile, since uneven spacing shows cycles that even spacing aliases.
    """
    levels = column.unique()
    if len(levels) < _LEAST_LEVELS:
        return column.new_empty(0)
    span, gap = float(levels[-1] - levels[0]), float(levels.diff().quantile(0.25))
    cycles = min(0.5 * span / gap, _MOST_FREQUENCIES / _OVERSAMPLING)
    steps = torch.arange(int(_LEAST_CYCLES * _OVERSAMPLING), int(cycles * _OVERSAMPLING))
    return steps.to(column) / (_OVERSAMPLING * span)


def peaks(
    column: Tensor, residual: Tensor, grid: Tensor, count: int, factor: Tensor | None = None
) -> list[Peak]:
    """The ``count`` highest peaks of the periodogram on ``grid``, highest first.

    At each frequency, the gain from fitting ``Φ = (cos, sin)`` is ``bᵀA⁻¹b/2``, where
    ``A = ΦᵀC⁻¹Φ`` and ``b = ΦᵀC⁻¹r``. With ``C = I`` that is Lomb and Scargle's periodogram. Given
    the Cholesky ``factor`` of a fitted ``C``, what the model already explains raises no peak.
    """
    if len(grid) < 3:
        return []

    def whitened(values: Tensor) -> Tensor:
        if factor is None:
            return values
        return torch.linalg.solve_triangular(factor, values.mT, upper=False).mT

    target = whitened(residual[None])[0]
    gains, variances = [], []
    for frequencies in grid.split(rows_per_chunk(2 * len(column), grid.device)):
        basis = on_circle(frequencies[:, None] * column).mT
        basis = whitened(basis.flatten(0, 1)).unflatten(0, (-1, 2))
        normal, moments = basis @ basis.mT, basis @ target
        diagonal = normal.diagonal(dim1=1, dim2=2)
        diagonal += 1e-6 * diagonal.sum(1, keepdim=True)  # an alias makes cos or sin vanish
        amplitudes = torch.linalg.solve(normal, moments)
        gains.append(torch.linalg.vecdot(amplitudes, moments) / 2)
        variances.append(amplitudes.square().mean(1))
    gain, variance = torch.cat(gains), torch.cat(variances)
    rises = gain[1:] > gain[:-1]
    # The spectrum is mirrored at the grid's upper end, so a rise into that is a peak too.
    is_peak = rises & ~torch.cat([rises[1:], rises.new_zeros(1)])
    places = is_peak.nonzero()[:, 0] + 1
    highest = places[gain[places].argsort(descending=True)[:count]]
    return [Peak(*found) for found in torch.stack([gain, grid, variance], 1)[highest].tolist()]
