"""Training a kernel that holds a network, stopped on validation log-likelihood.

A network has enough freedom to overfit the marginal likelihood, and the error bars then shrink
far below the errors (Ober, Rasmussen and van der Wilk 2021).
"""

import math
from copy import deepcopy

import torch
from gpytorch.kernels import Kernel
from torch import nn
from torch.distributions import Normal

from torchbnp.gp.data import Data
from torchbnp.gp.kernels.deep import DeepKernel
from torchbnp.gp.posterior import Posterior
from torchbnp.gp.process import Process
from torchbnp.gp.training.objective import log_posterior
from torchbnp.gp.training.stages import Settings

_VALIDATION_SHARE = 0.15
_MOST_ROWS = 2048  # in a training batch, and in the validation set
_LEAST_ROWS = 10
_NETWORK_RATE, _HYPERPARAMETER_RATE = 0.005, 0.05
_CHECK_EVERY = 5
_PATIENCE = 10  # checks


def network_parameters(kernel: Kernel) -> list[nn.Parameter]:
    """The trainable weights of the kernel's networks, be it a ``DeepKernel`` or a user's own."""
    found = []
    for module in kernel.modules():
        if isinstance(module, DeepKernel):
            found += module.network.parameters()
        elif type(module).__module__.startswith("torch.nn.modules."):
            found += module.parameters(recurse=False)
    return [parameter for parameter in dict.fromkeys(found) if parameter.requires_grad]


def fit_with_validation(process: Process, data: Data, settings: Settings) -> bool:
    """Run Adam and keep the state that predicts held-out rows best. Says if it stopped itself."""
    if len(data.y) < _LEAST_ROWS:
        raise ValueError(f"a kernel with a network needs {_LEAST_ROWS} rows, not {len(data.y)}")
    shuffled = _sample(data, len(data.y), settings.generator)
    held_out = min(_MOST_ROWS, math.ceil(_VALIDATION_SHARE * len(data.y)))
    validation, training = shuffled.take(slice(held_out)), shuffled.take(slice(held_out, None))
    modules = nn.ModuleList(process.modules)
    network = network_parameters(process.kernel)
    others = [p for p in modules.parameters() if p.requires_grad and p not in set(network)]
    optimizer = torch.optim.Adam(
        [{"params": network, "lr": _NETWORK_RATE}, {"params": others, "lr": _HYPERPARAMETER_RATE}]
    )
    best_score, best_state, best_step = -math.inf, deepcopy(modules.state_dict()), 0
    for step in range(1, settings.max_steps + 1):
        modules.train()
        batch = _sample(training, _MOST_ROWS, settings.generator)
        optimizer.zero_grad()
        (-log_posterior(process, batch) / len(batch.y)).backward()
        optimizer.step()
        if step % _CHECK_EVERY and step < settings.max_steps:
            continue
        modules.eval()
        score = _log_likelihood(process, training.take(slice(_MOST_ROWS)), validation)
        if score > best_score:
            best_score, best_state, best_step = score, deepcopy(modules.state_dict()), step
        if step - best_step >= _PATIENCE * _CHECK_EVERY:
            break
    optimizer.zero_grad()
    modules.load_state_dict(best_state)
    return step - best_step >= _PATIENCE * _CHECK_EVERY


def _sample(data: Data, size: int, generator: torch.Generator) -> Data:
    return data.take(torch.randperm(len(data.y), generator=generator)[:size].to(data.x.device))


@torch.no_grad()
def _log_likelihood(process: Process, training: Data, validation: Data) -> float:
    mean, variance, _ = Posterior.of(process, training).moments(validation.x, joint=False)
    deviation = (variance + process.noise(validation)).sqrt()
    return float(Normal(mean, deviation, validate_args=False).log_prob(validation.y).mean())
