"""The coordinates in which each trainable parameter is optimised."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchbnp.gp.data import Data
from torchbnp.gp.mean import Level
from torchbnp.gp.process import Process


class Bounds(NamedTuple):
    """The range of a hyperparameter, whose raw value ``constraint`` transforms."""

    constraint: Any
    low: Tensor
    high: Tensor | None


class Axis(NamedTuple):
    """A parameter in steps of ``unit``, or on a log or logit scale within its ``bounds``.

    GPyTorch's softplus is linear for large values, so that L-BFGS could not cross the orders of
    magnitude that a user's units may need. Nor could it slide along the edge of a prior's support.
    """

    owner: nn.Module
    parameter: nn.Parameter
    bounds: Bounds | None = None
    unit: Tensor | None = None

    def coordinates(self) -> Tensor:
        if self.bounds is None:
            return self.parameter.double() if self.unit is None else self.parameter / self.unit
        constraint, low, high = self.bounds
        excess = constraint.transform(self.parameter) - low
        if high is None:
            return excess.clamp_min(1e-300).log()
        return (excess / (high - low)).logit().nan_to_num(0.0, 0.0, 0.0)  # from outside, midway

    def raw(self, coordinates: Tensor) -> Tensor:
        if self.bounds is None:
            return coordinates if self.unit is None else coordinates * self.unit
        constraint, low, high = self.bounds
        excess = coordinates.exp() if high is None else (high - low) * coordinates.sigmoid()
        return constraint.inverse_transform(low + excess)


def axes_of(process: Process, data: Data) -> list[Axis]:
    """One axis for each trainable parameter, however many modules share it."""
    axes = {}
    for module in process.modules:
        for path, parameter in module.named_parameters():
            if not parameter.requires_grad:
                continue
            holder, _, name = path.rpartition(".")
            constraint = getattr(module.get_submodule(holder), f"{name}_constraint", None)
            if constraint is not None and constraint.enforced:
                prior_name = f"{name.removeprefix('raw_')}_prior"
                prior = getattr(module.get_submodule(holder), prior_name, None)
                axis = Axis(module, parameter, _bounds(constraint, prior))
            elif module is process.mean and not isinstance(module, Level):
                axis = Axis(module, parameter, unit=_mean_unit(process, data, parameter))
            else:
                axis = Axis(module, parameter)
            axes[id(parameter)] = axis
    return list(axes.values())


def _bounds(constraint: Any, prior: Any) -> Bounds | None:
    """None where the constraint's own transform serves."""
    low, high = constraint.lower_bound, constraint.upper_bound
    if isinstance(prior, torch.distributions.Uniform):
        return Bounds(constraint, low.maximum(prior.low.to(low)), high.minimum(prior.high.to(high)))
    return Bounds(constraint, low, None) if (high == math.inf).all() else None


def _mean_unit(process: Process, data: Data, parameter: nn.Parameter) -> Tensor:
    """The step in a parameter of the user's mean that moves it by about the targets' scale."""
    with torch.enable_grad():
        signs = torch.ones_like(data.y)
        slope = torch.autograd.grad(process.mean(data.x), parameter, signs, materialize_grads=True)
    return process.scale / (slope[0].abs() / len(data.y)).clamp_min(1.0)
