"""L-BFGS on an :class:`Objective`, backing off from trial steps that fail."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.gp.training.objective import Objective

_LEAST_CURVATURE = 0.3  # about that of the priors
_PROBE = 1e-2


class Optimum(NamedTuple):
    point: Tensor
    value: float
    converged: bool


def maximize(
    objective: Objective,
    start: Tensor,
    *,
    tolerance: float,
    max_steps: int,
    metric: Tensor | None = None,
    to_beat: float = -math.inf,
) -> Optimum:
    """Climb from ``start`` until two steps together gain less than ``tolerance`` nats.

    Args:
        metric: ``C`` such that ``C Cᵀ`` is near the inverse Hessian, from :func:`metric_at`.
            L-BFGS then runs in coordinates where its first step is Newton's.
        to_beat: Give up once this value is out of reach at the present rate of progress.
    """
    if objective.size == 0:
        return Optimum(start, objective.value(start), converged=True)
    value, gradient = objective.evaluate(start)
    basis = _first_step_basis(gradient, metric)
    offset = torch.zeros_like(start, requires_grad=True)
    # Torch shortens a first gradient whose 1-norm exceeds 1; this keeps the step that we chose.
    shrink = max(1.0, float(_along(basis, gradient, transpose=True).abs().sum()))
    optimizer = torch.optim.LBFGS(
        [offset], max_iter=1, max_eval=12, history_size=20, line_search_fn="strong_wolfe",
        tolerance_grad=0.0, tolerance_change=1e-12 / shrink**2,
    )  # fmt: skip
    trials: list[tuple[Tensor, tuple[float, Tensor] | None]] = [
        (torch.zeros_like(start), (value, gradient))
    ]
    values = [value]

    def point() -> Tensor:
        return start + _along(basis, shrink * offset.detach())

    def result_here() -> tuple[float, Tensor] | None:
        for where, result in trials:  # each step begins where the last line search ended
            if torch.equal(where, offset):
                return result
        trials.append((offset.detach().clone(), objective.try_evaluate(point())))
        return trials[-1][1]

    def loss() -> float:
        # A failed trial looks a little worse than where we stand, so the search steps back.
        value, gradient = result_here() or (values[-1] - 1, torch.zeros_like(start))
        offset.grad = -_along(basis, gradient, transpose=True) / shrink
        return (values[0] - value) / shrink**2

    converged = False
    while not converged and len(values) <= max_steps:
        optimizer.step(loss)
        result = result_here()
        assert result is not None, "a line search ends on its best point"
        is_blocked = len(trials) > 1 and all(found is None for _, found in trials[1:])
        trials[:] = [(offset.detach().clone(), result)]
        values.append(result[0])
        recent_gain = values[-1] - values[-3] if len(values) > 2 else math.inf
        if is_blocked or values[-1] + 4 * recent_gain < to_beat:
            break
        converged = recent_gain < tolerance
    return Optimum(point(), values[-1], converged)


def metric_at(objective: Objective, point: Tensor) -> Tensor | None:
    """``C`` with ``C Cᵀ`` the inverse of the Hessian's absolute value, by finite differences."""
    results = [objective.try_evaluate(point + step) for step in _probes(len(point))]
    if any(result is None for result in results):
        return None
    gradients = torch.stack([result[1] for result in results if result is not None])
    hessian = (gradients[0] - gradients[1:]) / _PROBE
    curvatures, directions = torch.linalg.eigh((hessian + hessian.mT) / 2)
    return directions * curvatures.abs().clamp_min(_LEAST_CURVATURE).rsqrt()


def _probes(size: int) -> Tensor:
    return _PROBE * torch.eye(size + 1, dtype=torch.float64)[:, 1:]


def _first_step_basis(gradient: Tensor, metric: Tensor | None) -> Tensor:
    """Scale the metric (or 1) so that the first step changes no coordinate by more than 1."""
    basis = gradient.new_ones(()) if metric is None else metric
    step = _along(basis, _along(basis, gradient, transpose=True))
    return basis / step.abs().max().clamp_min(1.0).sqrt()


def _along(basis: Tensor, vector: Tensor, transpose: bool = False) -> Tensor:
    if basis.ndim == 0:
        return basis * vector
    return vector @ basis if transpose else basis @ vector
