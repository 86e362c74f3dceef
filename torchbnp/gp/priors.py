"""Weak priors on the built-in hyperparameters, which are logs in standardised units."""

import math

import gpytorch
import torch
from gpytorch.priors import Prior
from torch import Tensor, nn


class WeakPrior(Prior):
    """A normal or Student-t density, up to a constant. It adds nothing to a ``state_dict``."""

    def __init__(self, loc: float, scale: float, degrees: float = math.inf) -> None:
        nn.Module.__init__(self)
        self.loc, self.scale, self.degrees = loc, scale, degrees

    def log_prob(self, x: Tensor) -> Tensor:
        squares = (x - self.loc).square()
        if self.degrees == math.inf:
            return squares * (-0.5 / self.scale**2)
        return (squares / (self.degrees * self.scale**2)).log1p() * (-(self.degrees + 1) / 2)

    def __repr__(self) -> str:
        return f"WeakPrior(loc={self.loc:.3g}, scale={self.scale:g}, degrees={self.degrees:g})"


def add_hyperparameter(module: gpytorch.Module, name: str, prior: WeakPrior, *shape: int) -> None:
    """Give ``module`` a float64 parameter with ``prior``, starting at the prior's centre."""
    start = torch.full(shape, prior.loc, dtype=torch.float64)
    module.register_parameter(name, nn.Parameter(start))
    module.register_prior(f"{name}_prior", prior, _Attribute(name))


class _Attribute:
    """GPyTorch's own closure for a named parameter cannot be pickled."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, module: nn.Module) -> Tensor:
        return getattr(module, self.name)
