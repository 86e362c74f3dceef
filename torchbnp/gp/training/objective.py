"""What a fit maximises, as a function of one well-scaled vector."""

import math
from typing import Any, NamedTuple

import torch
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor, nn

from torchbnp.gp.data import Data
from torchbnp.gp.evidence import log_evidence, log_prior
from torchbnp.gp.gram import EPSILON
from torchbnp.gp.mean import Level
from torchbnp.gp.pairwise import sliceable
from torchbnp.gp.process import Process

# What extreme hyperparameters can raise. Priors and our own factorisation raise ValueError.
_FAILURES = (ValueError, NanError, NotPSDError, torch.linalg.LinAlgError)  # type: ignore[attr-defined]


def log_posterior(process: Process, data: Data) -> Tensor:
    """The log marginal likelihood, plus the hyperparameters' log prior.

    The noise is raised by the factorisation's rounding error, ``N ε`` times the mean variance,
    so that the surface stays smooth where the targets have no noise.
    """
    rows = sliceable(process.rows(data.x))
    rounding = len(rows) * EPSILON * rows.variance().detach().mean()
    noise = process.noise(data) + rounding
    total = log_evidence(rows, noise, process.residual(data), allow_jitter=False)
    # An added term of a kernel, the inducing points' trace, is linear in its variance.
    added = sum(term.loss() for term in process.kernel.added_loss_terms()) * process.scale**2
    return total + added + log_prior(*process.modules)


class Objective:
    """:func:`log_posterior` at a *point*: every trainable parameter's coordinates, end to end."""

    def __init__(self, process: Process, data: Data) -> None:
        self.process, self.data = process, data
        self._axes = list({id(axis.parameter): axis for axis in _axes_of(process, data)}.values())
        self._sizes = [axis.parameter.numel() for axis in self._axes]

    @property
    def size(self) -> int:
        return sum(self._sizes)

    @torch.no_grad()
    def read(self) -> Tensor:
        """The point at which the process stands. Points live on the CPU."""
        pieces = [axis.coordinates().flatten().cpu() for axis in self._axes]
        return torch.cat([torch.empty(0, dtype=torch.float64), *pieces])

    def write(self, point: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Move the process to ``point``. Returns each axis's coordinates and raw value."""
        pairs = []
        for axis, piece in zip(self._axes, point.detach().split(self._sizes), strict=True):
            coordinates = piece.to(axis.parameter.device).view_as(axis.parameter)
            raw = axis.raw(coordinates.requires_grad_())
            axis.parameter.data.copy_(raw.detach())
            pairs.append((coordinates, raw))
        return pairs

    @torch.no_grad()
    def value(self, point: Tensor) -> float:
        """The value alone, for a third of the work; ``−inf`` where it cannot be computed."""
        self.write(point)
        try:
            value = float(log_posterior(self.process, self.data))
        except _FAILURES:
            return -math.inf
        return value if math.isfinite(value) else -math.inf

    @torch.enable_grad()
    def evaluate(self, point: Tensor) -> tuple[float, Tensor]:
        """The value and its gradient. Raises ``ValueError`` where they cannot be computed."""
        pairs = self.write(point)
        total = log_posterior(self.process, self.data)
        parameters = [axis.parameter for axis in self._axes]
        grads = torch.autograd.grad(total, parameters, materialize_grads=True)
        chained = [
            grad if raw is coordinates else torch.autograd.grad(raw, coordinates, grad)[0]
            for (coordinates, raw), grad in zip(pairs, grads, strict=True)
        ]
        value, gradient = total.item(), torch.cat([g.flatten() for g in chained]).cpu()
        if not math.isfinite(value + gradient.sum()):
            raise ValueError("the marginal likelihood, a prior or their gradient is not finite")
        return value, gradient

    def try_evaluate(self, point: Tensor) -> tuple[float, Tensor] | None:
        try:
            return self.evaluate(point)
        except _FAILURES:
            return None


class _Axis(NamedTuple):
    """A parameter in steps of ``unit``, or if it has only a ``lower`` bound, on a log scale.

    GPyTorch's softplus is linear for large values, so that L-BFGS could not cross the orders of
    magnitude that a user's units may need.
    """

    parameter: nn.Parameter
    lower: Any = None
    unit: Tensor | None = None

    def coordinates(self) -> Tensor:
        if self.lower is not None:
            excess = self.lower.transform(self.parameter) - self.lower.lower_bound
            return excess.clamp_min(1e-300).log()
        return self.parameter.double() if self.unit is None else self.parameter / self.unit

    def raw(self, coordinates: Tensor) -> Tensor:
        if self.lower is not None:
            return self.lower.inverse_transform(self.lower.lower_bound + coordinates.exp())
        return coordinates if self.unit is None else coordinates * self.unit


def _axes_of(process: Process, data: Data) -> list[_Axis]:
    axes = []
    for module in process.modules:
        for name, parameter in module.named_parameters():
            if not parameter.requires_grad:
                continue
            owner, _, attribute = name.rpartition(".")
            constraint = getattr(module.get_submodule(owner), f"{attribute}_constraint", None)
            if constraint is not None and constraint.enforced:
                unbounded = constraint.upper_bound.isinf().all()
                axes.append(_Axis(parameter, lower=constraint if unbounded else None))
            elif module is process.mean and not isinstance(module, Level):
                axes.append(_Axis(parameter, unit=_mean_unit(process, data, parameter)))
            else:
                axes.append(_Axis(parameter))
    return axes


def _mean_unit(process: Process, data: Data, parameter: nn.Parameter) -> Tensor:
    """The step in a parameter of the user's mean that moves it by about the targets' scale."""
    with torch.enable_grad():
        signs = torch.ones_like(data.y)
        slope = torch.autograd.grad(process.mean(data.x), parameter, signs, materialize_grads=True)
    return process.scale / (slope[0].abs() / len(data.y)).clamp_min(1.0)
