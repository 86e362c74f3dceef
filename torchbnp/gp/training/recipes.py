"""The kernels that have a name, and which way each kernel is trained."""

import math

import torch
from gpytorch.kernels import InducingPointKernel, Kernel
from torch import Tensor

from torchbnp.gp.data import Data
from torchbnp.gp.guards import in_mode
from torchbnp.gp.kernels.deep import DeepKernel, perceptron
from torchbnp.gp.process import Process
from torchbnp.gp.training.copies import without_copies
from torchbnp.gp.training.early_stopping import fit_with_validation, network_parameters
from torchbnp.gp.training.search import search, spectral_moves, structure_moves
from torchbnp.gp.training.smooth import fit_smooth, smooth_kernel
from torchbnp.gp.training.stages import Settings, fit_in_stages
from torchbnp.gp.training.starts import start_mean, start_noise, starting_points

NAMES = ("smooth", "auto", "spectral", "deep")

_HIDDEN_WIDTHS = (64, 64, 8)
# At first a kernel on features is nearly linear, so the network learns before it can memorise.
_FEATURE_STRETCH = 8.0


def named_kernel(name: str, x: Tensor) -> Kernel:
    """The kernel that a fit by this name starts from."""
    if name == "deep":
        return DeepKernel(perceptron((x.shape[1], *_HIDDEN_WIDTHS))).to(x.device)
    return smooth_kernel(x, math.inf if name == "spectral" else 2.5)


@torch.enable_grad()
def train(name: str | None, process: Process, data: Data, settings: Settings) -> bool:
    """Fit ``process`` in place, and say if it converged. ``name`` is None for a user's kernel."""
    has_network = bool(network_parameters(process.kernel))
    if data.noise is None:  # validation keeps near copies from collapsing a network's noise
        data = without_copies(data, exact_only=has_network)
    start_mean(process.mean, data)
    start_noise(process.likelihood, data)
    if name == "smooth":
        return fit_smooth(process, data, settings)
    if name in ("auto", "spectral"):
        moves = structure_moves if name == "auto" else spectral_moves
        return search(process, data, settings, moves)
    if has_network:
        starting_points(process, data, _FEATURE_STRETCH)
        return fit_with_validation(process, data, settings)
    # A frozen network stays as it will be in predictions. Inducing points add their term only here.
    with in_mode(process.modules, training=_has_inducing_points(process.kernel)):
        return fit_in_stages(process, data, starting_points(process, data), settings)


def _has_inducing_points(kernel: Kernel) -> bool:
    return any(isinstance(part, InducingPointKernel) for part in kernel.modules())
