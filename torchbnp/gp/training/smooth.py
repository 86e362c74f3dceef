"""The default kernel: one Matérn or RBF part, with a lengthscale for each column."""

import math

import torch
from torch import Tensor

from torchbnp.gp.data import Data, centre_and_scale
from torchbnp.gp.kernels.composite import CompositeKernel, Summand
from torchbnp.gp.kernels.parts import Smooth
from torchbnp.gp.process import Process
from torchbnp.gp.training.lbfgs import Optimum
from torchbnp.gp.training.objective import Objective
from torchbnp.gp.training.stages import Settings, fit_in_stages
from torchbnp.ops.distance import squared_distances

_RUNG = 4.0
_MOST_RUNGS = 12


def smooth_kernel(x: Tensor, smoothness: float = 2.5) -> CompositeKernel:
    return CompositeKernel(*centre_and_scale(x), [Summand(Smooth(x.shape[1], smoothness))])


def fit_smooth(
    process: Process, data: Data, settings: Settings, choose_smoothness: bool = True
) -> Optimum:
    """Fit a process whose kernel is a fresh :func:`smooth_kernel`."""
    smooth = process.kernel.summands[0].parts[0]
    objective, broad = Objective(process, data), smooth.log_lengthscale.detach().clone()
    starts = []
    for shrinkage in shrinkages(data.x):
        smooth.log_lengthscale.data.copy_(broad + math.log(shrinkage))
        starts.append(objective.read())
    return fit_in_stages(process, data, starts, settings, smooth if choose_smoothness else None)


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
