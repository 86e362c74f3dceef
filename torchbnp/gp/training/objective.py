"""What a fit maximises, as a function of one well-scaled vector."""

import math
from collections.abc import Iterator
from copy import copy

import torch
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor, nn

from torchbnp.gp.data import Data
from torchbnp.gp.evidence import Evidence, log_prior
from torchbnp.gp.gram import EPSILON, multiply
from torchbnp.gp.pairwise import sliceable
from torchbnp.gp.process import Process
from torchbnp.gp.rows import Term
from torchbnp.gp.training.axes import axes_of
from torchbnp.ops.radial import Radial

_NUDGE = 1e-3

# What extreme hyperparameters can raise. Priors and our own factorisation raise ValueError.
_FAILURES = (ValueError, NanError, NotPSDError, torch.linalg.LinAlgError)


def log_posterior(process: Process, data: Data) -> tuple[Tensor, Evidence]:
    """The log marginal likelihood plus the hyperparameters' log prior, and the former's workings.

    The noise is raised by the factorisation's rounding error, ``N ε`` times the mean variance,
    so that the surface stays smooth where the targets have no noise.
    """
    rows = sliceable(process.rows(data.x))
    rounding = len(rows) * EPSILON * rows.variance().detach().mean()
    noise = process.noise(data) + rounding
    evidence = Evidence(rows, noise, process.residual(data), allow_jitter=False)
    # An added term of a kernel, the inducing points' trace, is linear in its variance.
    added = sum(term.loss() for term in process.kernel.added_loss_terms()) * process.scale**2
    return evidence.value + added + log_prior(*process.modules), evidence


class Objective:
    """:func:`log_posterior` at a *point*: every trainable parameter's coordinates, end to end."""

    def __init__(self, process: Process, data: Data) -> None:
        self.process, self.data = process, data
        self._axes = axes_of(process, data)
        self._sizes = [axis.parameter.numel() for axis in self._axes]
        self._last: tuple[Tensor, Evidence] | None = None

    @property
    def size(self) -> int:
        return sum(self._sizes)

    def on(self, data: Data) -> "Objective":
        """The same function of the same coordinates, on other rows."""
        other = copy(self)
        other.data, other._last = data, None
        return other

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
            value = float(log_posterior(self.process, self.data)[0])
        except _FAILURES:
            return -math.inf
        return value if math.isfinite(value) else -math.inf

    @torch.enable_grad()
    def evaluate(self, point: Tensor) -> tuple[float, Tensor]:
        """The value and its gradient. Raises ``ValueError`` where they cannot be computed."""
        self._last = None  # free its matrix first
        pairs = self.write(point)
        total, evidence = log_posterior(self.process, self.data)
        parameters = [axis.parameter for axis in self._axes]
        grads = torch.autograd.grad(total, parameters, materialize_grads=True)
        chained = [
            grad if raw is coordinates else torch.autograd.grad(raw, coordinates, grad)[0]
            for (coordinates, raw), grad in zip(pairs, grads, strict=True)
        ]
        value, gradient = total.item(), torch.cat([g.flatten() for g in chained]).cpu()
        if not math.isfinite(value + gradient.sum()):
            raise ValueError("the marginal likelihood, a prior or their gradient is not finite")
        self._last = point, evidence
        return value, gradient

    def try_evaluate(self, point: Tensor) -> tuple[float, Tensor] | None:
        try:
            return self.evaluate(point)
        except _FAILURES:
            return None

    @torch.no_grad()
    def information(self, point: Tensor) -> Tensor:
        """The average of the observed and expected information (Gilmour et al. 1995).

        With ``Vₐ = ∂ₐC α`` and ``Mₐ = ∂ₐm``, it is ``VᵀC⁻¹V/2 + MᵀC⁻¹M``: nearly the likelihood's
        negative Hessian, for ``O(N²)`` a parameter once the gradient has been taken there.
        """
        if self._last is None or not torch.equal(self._last[0], point):
            self.evaluate(point)
        assert self._last is not None
        evidence, process, data = self._last[1], self.process, self.data
        self.write(point)
        terms = sliceable(process.rows(data.x)).terms
        products = [multiply(term, evidence.alpha) for term in terms]
        noise, residual = process.noise(data).clone(), process.residual(data)
        slopes = residual.new_zeros(2, self.size, len(residual))
        for place, owner in enumerate(self._nudges(point)):
            if owner is process.mean:
                slopes[1, place] = process.residual(data) - residual
            elif owner is process.likelihood:
                slopes[0, place] = (process.noise(data) - noise) * evidence.alpha
            else:
                nudged = sliceable(process.rows(data.x)).terms
                for old, new, product in zip(terms, nudged, products, strict=True):
                    if not _is_same(old, new):
                        slopes[0, place] += multiply(new, evidence.alpha) - product
        v, m = (slopes / _NUDGE).mT
        return (v.mT @ evidence.solve(v) / 2 + m.mT @ evidence.solve(m)).cpu()

    def release(self) -> None:
        """Free the ``N x N`` array that is kept for :meth:`information`."""
        self._last = None

    def _nudges(self, point: Tensor) -> Iterator[nn.Module]:
        """Step each coordinate in turn away from ``point``, and yield the module that it is of."""
        for axis, piece in zip(self._axes, point.split(self._sizes), strict=True):
            steps = _NUDGE * torch.eye(len(piece) + 1, dtype=torch.float64)[:, :-1]  # last: none
            nudged = (piece + steps).to(axis.parameter.device).view(-1, *axis.parameter.shape)
            *raws, original = axis.raw(nudged)
            for raw in raws:
                axis.parameter.data.copy_(raw)
                yield axis.owner
            axis.parameter.data.copy_(original)


def _is_same(old: Term, new: Term) -> bool:
    return all(
        isinstance(a, Radial) and torch.equal(a[0], b[0]) and torch.equal(a[1], b[1])
        for a, b in zip(old, new, strict=True)
    )
