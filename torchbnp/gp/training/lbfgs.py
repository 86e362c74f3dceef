"""L-BFGS on an :class:`Objective`: preconditioned, and backing off from trial steps that fail."""

import inspect
import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.gp.training.objective import Objective

_PRIOR_CURVATURE = 1.0
_LONGEST_STEP = 2.0  # in any coordinate, most of which are logs
_METRIC_REACH = 0.8  # how far a coordinate may move before the curvature is measured again
_MOST_METRIC_SIZE = 100
_OPTIMISM = 3.0  # how many times the gain that is foreseen may really be had


class Optimum(NamedTuple):
    """Where a climb ended. ``reach`` is the value that going on would probably have reached."""

    point: Tensor
    value: float
    converged: bool
    reach: float = -math.inf


def maximize(
    objective: Objective,
    start: Tensor,
    tolerance: float,
    max_steps: int,
    to_beat: float = -math.inf,
) -> Optimum:
    """Climb until less than ``tolerance`` nats are left to gain, or ``to_beat`` is out of reach.

    L-BFGS runs in coordinates where the likelihood's curvature is about 1, so that its first step
    is Newton's. It starts afresh whenever it has moved far from where that was measured.
    """
    if objective.size == 0:
        return Optimum(start, objective.value(start), converged=True)
    here = _Trial(start, *objective.evaluate(start))
    run, values = _Run(objective, here), [here.value]
    while True:
        recent = values[-1] - values[-3] if len(values) > 2 else math.inf
        foreseen = run.foreseen_gain(here.gradient)
        converged = not run.is_blocked and min(foreseen, recent) < tolerance
        is_hopeless = here.value + _OPTIMISM * min(foreseen, 2 * recent) < to_beat
        if converged or is_hopeless or run.is_blocked or len(values) > max_steps:
            objective.release()
            return Optimum(here.point, here.value, converged, here.value + min(foreseen, recent))
        here = run.step()
        values.append(here.value)
        if run.has_metric and (here.point - run.start.point).abs().max() > _METRIC_REACH:
            run = _Run(objective, here)


class _Trial(NamedTuple):
    point: Tensor
    value: float
    gradient: Tensor


class _LBFGS(torch.optim.LBFGS):
    """Torch's, less the guard against compiling, which takes a second to import the compiler."""

    add_param_group = inspect.unwrap(torch.optim.LBFGS.add_param_group)


class _Run:
    """Torch's L-BFGS over an ``offset`` from ``start``, along the curvature's own axes."""

    def __init__(self, objective: Objective, start: _Trial) -> None:
        self.objective, self.start, self.here = objective, start, start
        self.is_blocked = False
        self.has_metric = objective.size <= _MOST_METRIC_SIZE
        self.curvatures, self.axes = torch.zeros_like(start.point), None
        if self.has_metric:
            information = objective.information(start.point).nan_to_num(0.0, 0.0, 0.0)
            self.curvatures, self.axes = torch.linalg.eigh(information)
        self.curvatures = self.curvatures.clamp_min(0) + _PRIOR_CURVATURE
        slopes, damping = self._onto_axes(start.gradient), 0.0
        while self._from_axes(slopes / (self.curvatures + damping)).abs().max() > _LONGEST_STEP:
            damping = 2 * damping + _PRIOR_CURVATURE
        self.units = (self.curvatures + damping).rsqrt()
        # Torch shortens a first step if the gradient's 1-norm exceeds 1; this keeps it below.
        self.shrink = max(1.0, float((self.units * slopes).abs().sum()))
        self.offset = torch.zeros_like(start.point, requires_grad=True)
        self.trials: list[tuple[Tensor, _Trial | None]] = []
        self.optimizer = _LBFGS(
            [self.offset], max_iter=1, max_eval=10, line_search_fn="strong_wolfe",
            tolerance_grad=0.0, tolerance_change=1e-12 / self.shrink**2,
        )  # fmt: skip

    def foreseen_gain(self, gradient: Tensor) -> float:
        """Of a Newton step."""
        if not self.has_metric:
            return math.inf
        return float((self._onto_axes(gradient).square() / self.curvatures).sum() / 2)

    def step(self) -> _Trial:
        self.trials = [(self.offset.detach().clone(), self.here)]
        self.optimizer.step(self._loss)
        self.here = self._trial() or self.here
        tried = [trial for _, trial in self.trials[1:]]
        self.is_blocked = bool(tried) and not any(tried)
        return self.here

    def _loss(self) -> float:
        trial = self._trial()
        if trial is None:  # it looks a little worse than where we stand, so the search steps back
            trial = _Trial(self.here.point, self.here.value - 1, torch.zeros_like(self.units))
        self.offset.grad = -self.units * self._onto_axes(trial.gradient) / self.shrink
        return (self.start.value - trial.value) / self.shrink**2

    def _trial(self) -> _Trial | None:
        """At the present offset, evaluated only once: a step begins where the last one ended."""
        offset = self.offset.detach().clone()
        for where, trial in self.trials:
            if torch.equal(where, offset):
                return trial
        point = self.start.point + self._from_axes(self.shrink * self.units * offset)
        is_wild = self.has_metric and (point - self.here.point).abs().max() > 2 * _LONGEST_STEP
        result = None if is_wild else self.objective.try_evaluate(point)
        self.trials.append((offset, result and _Trial(point, *result)))
        return self.trials[-1][1]

    def _onto_axes(self, vector: Tensor) -> Tensor:
        return vector if self.axes is None else vector @ self.axes

    def _from_axes(self, vector: Tensor) -> Tensor:
        return vector if self.axes is None else self.axes @ vector
