"""The lengthscales that a data set can show."""

import math

import torch
from torch import Tensor

from torchbnp.gp.data import centre_and_scale
from torchbnp.ops.distance import squared_distances

_RUNG = 4.0
_MOST_RUNGS = 12
_CLOSE = 0.05  # this share of a normal sample's pairs lie within the following deviations
_CLOSE_DEVIATIONS = 0.089


def shrinkages(x: Tensor) -> list[float]:
    """Lengthscales to start from, as fractions of the data's spread: 1, down to the rows' spacing.

    The evidence often has one optimum that calls the fine structure noise, and one that fits it.
    """
    z = x / centre_and_scale(x)[1] / math.sqrt(x.shape[1])
    squares = squared_distances(z[:: max(1, len(z) // 32)], z)
    spacing = float(torch.where(squares > 0, squares, 1.0).amin(1).median().sqrt())
    depth = max(0.0, -math.log(2 * spacing))
    rungs = min(_MOST_RUNGS, int(depth / math.log(_RUNG)))
    return [math.exp(-depth * rung / max(1, rungs)) for rung in range(rungs + 1)]


def clump_steps(x: Tensor) -> list[Tensor]:
    """Logs of each column's shrinkage to the size of its clumps, if any column has tight ones.

    Bursts of timestamps, or one wild value, give a column a spread far above its lengthscale.
    """
    z = x[:: max(1, len(x) // 100)] / centre_and_scale(x)[1]
    gaps = (z - z[:, None]).abs().flatten(0, 1)
    close = torch.where(gaps > 0, gaps, torch.nan).nanquantile(_CLOSE, dim=0).nan_to_num(1.0)
    steps = (close / _CLOSE_DEVIATIONS).log()
    is_clumped = steps < -2 * math.log(_RUNG)
    if not is_clumped.any():
        return []
    return [(steps - depth) * is_clumped for depth in (0.0, math.log(_RUNG))]
