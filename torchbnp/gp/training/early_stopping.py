"""Training a kernel that holds a network, stopped on validation log-likelihood.

A network has enough freedom to overfit the marginal likelihood, and the error bars then shrink
far below the errors (Ober, Rasmussen and van der Wilk 2021).
"""

import math
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, ScaleKernel
from torch import nn

from torchbnp.gp.data import Data
from torchbnp.gp.kernels.deep import DeepKernel
from torchbnp.gp.noise import LearnedNoise
from torchbnp.gp.posterior import Posterior
from torchbnp.gp.predictive import normal
from torchbnp.gp.process import Process
from torchbnp.gp.training.objective import log_posterior
from torchbnp.gp.training.stages import Settings

_VALIDATION_SHARE, _MOST_VALIDATION_SHARE = 0.15, 0.3
_ENOUGH_ROWS = 50  # to measure a variance within 20%
_MOST_ROWS = 2048  # in a training batch, and in the validation set
_LEAST_ROWS = 10
_NETWORK_RATE, _HYPERPARAMETER_RATE = 0.005, 0.05
_CHECK_EVERY = 5
_PATIENCE = 50  # steps
_PSEUDO_ROWS = 5  # well calibrated, so that a small validation set changes the variances little


def network_parameters(kernel: Kernel) -> list[nn.Parameter]:
    """The trainable weights of the kernel's networks, be it a ``DeepKernel`` or a user's own."""
    found: list[nn.Parameter] = []
    for module in kernel.modules():
        if isinstance(module, DeepKernel):
            found += module.network.parameters()
        elif type(module).__module__.startswith("torch.nn.modules."):
            found += module.parameters(recurse=False)
    return [parameter for parameter in dict.fromkeys(found) if parameter.requires_grad]


def fit_with_validation(process: Process, data: Data, settings: Settings) -> bool:
    """Run Adam and keep the state that predicts held-out rows best. Says if it stopped itself."""
    if len(data.y) < _LEAST_ROWS:
        raise ValueError(
            f"a kernel with a network needs {_LEAST_ROWS} distinct rows, not {len(data.y)}"
        )
    shuffled = _sample(data, len(data.y), settings.generator)
    share = min(max(_VALIDATION_SHARE, _ENOUGH_ROWS / len(data.y)), _MOST_VALIDATION_SHARE)
    held_out = min(_MOST_ROWS, math.ceil(share * len(data.y)))
    validation, training = shuffled.take(slice(held_out)), shuffled.take(slice(held_out, None))
    modules = nn.ModuleList(process.modules)
    network = network_parameters(process.kernel)
    others = [p for p in modules.parameters() if p.requires_grad and p not in set(network)]
    optimizer = torch.optim.Adam(
        [{"params": network, "lr": _NETWORK_RATE}, {"params": others, "lr": _HYPERPARAMETER_RATE}]
    )
    best = _Checkpoint(-math.inf, 0, deepcopy(modules.state_dict()), 1.0)
    amplitude = _amplitude(process)
    for step in range(1, settings.max_steps + 1):
        modules.train()
        batch = _sample(training, _MOST_ROWS, settings.generator)
        optimizer.zero_grad()
        (-log_posterior(process, batch)[0] / len(batch.y)).backward()
        optimizer.step()
        if step % _CHECK_EVERY and step < settings.max_steps:
            continue
        modules.eval()
        score, inflation = _validate(process, batch, validation, may_inflate=amplitude is not None)
        if score > best.score:
            best = _Checkpoint(score, step, deepcopy(modules.state_dict()), inflation)
        if step - best.step >= _PATIENCE:
            break
    optimizer.zero_grad()
    modules.load_state_dict(best.state)
    if amplitude is not None:
        amplitude.outputscale = amplitude.outputscale.detach() * best.inflation
        process.likelihood.noise_covar.log_noise.data.add_(math.log(best.inflation))
    return step - best.step >= _PATIENCE


class _Checkpoint(NamedTuple):
    score: float
    step: int
    state: dict[str, Any]
    inflation: float


def _amplitude(process: Process) -> ScaleKernel | None:
    """The kernel that scales the whole covariance, if both it and the noise are free to change."""
    kernel = process.kernel
    kernel = kernel.base_kernel if isinstance(kernel, DeepKernel) else kernel
    noise = process.likelihood.noise_covar
    if not isinstance(kernel, ScaleKernel) or not isinstance(noise, LearnedNoise):
        return None
    is_free = kernel.raw_outputscale.requires_grad and noise.log_noise.requires_grad
    return kernel if is_free and type(kernel.raw_outputscale_constraint) is Positive else None


def _sample(data: Data, size: int, generator: torch.Generator) -> Data:
    return data.take(torch.randperm(len(data.y), generator=generator)[:size].to(data.x.device))


@torch.no_grad()
def _validate(
    process: Process, training: Data, validation: Data, may_inflate: bool
) -> tuple[float, float]:
    """The mean log-likelihood, with all variances times the factor that suits best."""
    mean, variance, _ = Posterior.of(process, training).moments(validation.x, joint=False)
    variance = variance + process.noise(validation)
    squares = float(((validation.y - mean).square() / variance).sum())
    inflation = (squares + _PSEUDO_ROWS) / (len(mean) + _PSEUDO_ROWS) if may_inflate else 1.0
    return float(normal(mean, inflation * variance).log_prob(validation.y).mean()), inflation
