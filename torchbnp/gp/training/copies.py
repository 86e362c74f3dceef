"""Finding rows that are copies of one record, perhaps rounded differently.

Copies share their noise. Taken for independent measurements, they make the likelihood grow
without bound as the noise goes to zero, so each record counts once while a fit learns.
"""

import torch
from torch import Tensor

from torchbnp.gp.data import Data, centre_and_scale
from torchbnp.gp.noise import FLOOR
from torchbnp.ops.dispatch import rows_per_chunk
from torchbnp.ops.distance import squared_distances

_NEIGHBOURS = 8  # the farther half of them show what is usual around an input
_NEAR_INPUT, _NEAR_TARGET = 0.1, 0.01  # of the usual difference; the second is also its chance
_COARSE_STEPS = 5  # repeats that differ by so few steps of the targets' rounding often tie


def without_copies(data: Data, exact_only: bool = False) -> Data:
    """One row of each record. An input whose repeats disagree keeps them all."""
    inputs, group = data.x.unique(dim=0, return_inverse=True)
    numbers = torch.arange(len(group), device=group.device)
    first = _by_group(numbers, group, "amin")
    targets = data.y[first]
    spread = _by_group(data.y, group, "amax") - _by_group(data.y, group, "amin")
    disagrees = spread > FLOOR**0.5 * centre_and_scale(data.y)[1]
    if disagrees.any() and _is_coarse(data.y, spread[disagrees].median()):
        return data
    is_copy, is_common = _compare_with_neighbours(inputs, targets)
    is_copy &= not exact_only
    # If no repeat ever disagrees, chance does not explain their ties, however common the target.
    is_measured = disagrees | (is_common & disagrees.any())
    return data.take(is_measured[group] | ((numbers == first[group]) & ~is_copy[group]))


def _compare_with_neighbours(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Which distinct inputs nearly copy an earlier one, and whose target recurs farther off."""
    count = min(_NEIGHBOURS, len(inputs) - 1)
    if count < 2:
        return torch.zeros_like(targets).bool(), torch.zeros_like(targets).bool()
    distances, others = _nearest(inputs, count)
    gaps = (targets[others] - targets[:, None]).abs()
    usual_distance, usual_gap = (
        values[:, count // 2 :].quantile(0.5, dim=1, keepdim=True) for values in (distances, gaps)
    )
    is_near = distances < _NEAR_INPUT * usual_distance
    is_earlier = others < torch.arange(len(inputs), device=inputs.device)[:, None]
    is_common = ((gaps == 0) & ~is_near).any(1)
    is_copy = (is_near & is_earlier & (gaps < _NEAR_TARGET * usual_gap)).any(1)
    return is_copy & ~is_common, is_common


def _nearest(inputs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The standardised distances and numbers of each row's nearest others, both ``N x count``."""
    centre, scale = centre_and_scale(inputs)
    z = (inputs - centre) / scale
    chunks = z.split(rows_per_chunk(len(z), z.device))
    found = [squared_distances(chunk, z).topk(count + 1, largest=False) for chunk in chunks]
    squares, others = (torch.cat(pieces)[:, 1:] for pieces in zip(*found, strict=True))
    return squares.sqrt(), others


def _by_group(values: Tensor, group: Tensor, reduction: str) -> Tensor:
    result = values.new_empty(int(group.max()) + 1)
    return result.scatter_reduce_(0, group, values, reduction, include_self=False)


def _is_coarse(targets: Tensor, spread: Tensor) -> bool:
    """Whether the targets fill a lattice, on which repeats lie only a few steps apart."""
    steps = targets.unique().diff()
    return bool(spread.maximum(steps.median()) < _COARSE_STEPS * steps.min())
