"""The kernels that have a name, and which way each kernel is trained."""

import math

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from torchbnp.gp.data import Data
from torchbnp.gp.kernels.deep import DeepKernel, perceptron
from torchbnp.gp.process import Process
from torchbnp.gp.training.early_stopping import fit_with_validation, network_parameters
from torchbnp.gp.training.search import search, spectral_moves, structure_moves
from torchbnp.gp.training.smooth import fit_smooth, smooth_kernel
from torchbnp.gp.training.stages import Settings, fit_in_stages
from torchbnp.gp.training.starts import starting_points

NAMES = ("smooth", "auto", "spectral", "deep")

_HIDDEN_WIDTHS = (64, 64, 8)


def named_kernel(name: str, x: Tensor) -> Kernel:
    """The kernel that a fit by this name starts from."""
    if name == "deep":
        return DeepKernel(perceptron((x.shape[1], *_HIDDEN_WIDTHS))).to(x.device)
    return smooth_kernel(x, math.inf if name == "spectral" else 2.5)


@torch.enable_grad()
def train(name: str | None, process: Process, data: Data, settings: Settings) -> bool:
    """Fit ``process`` in place, and say if it converged. ``name`` is None for a user's kernel."""
    if name == "smooth":
        return fit_smooth(process, data, settings).converged
    if name in ("auto", "spectral"):
        moves = structure_moves if name == "auto" else spectral_moves
        return search(process, data, settings, moves).converged
    starts = starting_points(process, data)
    if network_parameters(process.kernel):
        return fit_with_validation(process, data, settings)
    return fit_in_stages(process, data, starts, settings).converged
