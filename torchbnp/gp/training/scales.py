"""The lengthscales that a data set can show."""

import math

import torch
from torch import Tensor

from torchbnp.gp.data import centre_and_scale
from torchbnp.ops.distance import squared_distances

_RUNG = 4.0
_MOST_RUNGS = 12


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
