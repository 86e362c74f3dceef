"""Fitting on ever larger subsets, so that few steps pay the full ``O(N³)``."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.gp.data import Data, centre_and_scale
from torchbnp.gp.kernels.parts import Smooth
from torchbnp.gp.process import Process
from torchbnp.gp.training.lbfgs import Optimum, maximize, metric_at
from torchbnp.gp.training.objective import Objective
from torchbnp.ops.distance import squared_distances
from torchbnp.ops.radial import SMOOTHNESSES

_GROWTH = 3
_SMALLEST_STAGE = 150
_NEIGHBOURHOODS = 4
_MOST_METRIC_SIZE = 64  # a Hessian takes one gradient for each parameter
_ROUGH = 0.3  # nats: the tolerance of an optimum that only ranks or starts others


class Settings(NamedTuple):
    tolerance: float
    max_steps: int
    generator: torch.Generator


def subset(data: Data, size: int, generator: torch.Generator) -> Data:
    """``size`` rows: half scattered, for the broad shape, and half in a few neighbourhoods.

    Scattered rows alone are too far apart to tell fine structure from noise.
    """
    if size >= len(data.y):
        return data
    order = torch.randperm(len(data.y), generator=generator).to(data.x.device)
    z = data.x[order] / centre_and_scale(data.x)[1]
    distances = squared_distances(z[:_NEIGHBOURHOODS], z)
    nearest = distances.topk(size // (2 * _NEIGHBOURHOODS), largest=False).indices
    is_far = torch.ones_like(order).index_fill_(0, nearest.flatten(), 0)
    return data.take(order[is_far.argsort(stable=True)[:size]])


def fit_in_stages(
    process: Process,
    data: Data,
    starts: Sequence[Tensor],
    settings: Settings,
    smooth: Smooth | None = None,
    fitted_rows: int = 0,
) -> Optimum:
    """Move ``process`` to its optimum on ``data``.

    Each stage starts from the one before, with the curvature that was measured there.

    Args:
        starts: Points to try on the smallest subset.
        smooth: A part of the kernel whose smoothness is to be chosen too.
        fitted_rows: The size of a subset on which ``starts`` are optimal already.
    """
    sizes = [len(data.y)]
    while sizes[0] // _GROWTH >= max(_SMALLEST_STAGE, fitted_rows // 2):
        sizes.insert(0, sizes[0] // _GROWTH)
    metric = None
    for size in sizes:
        objective = Objective(process, subset(data, size, settings.generator))
        is_last = size == sizes[-1]
        tolerance = settings.tolerance if is_last else _ROUGH
        best = _best_of(objective, starts, metric, tolerance, settings.max_steps)
        if (metric is None or not is_last) and 0 < objective.size <= _MOST_METRIC_SIZE:
            metric = metric_at(objective, best.point) if smooth or not is_last else None
        if smooth is not None:
            best = _choose_smoothness(objective, smooth, best, metric, tolerance, settings)
        starts = [best.point]
        if metric is not None:
            metric = metric / math.sqrt(_GROWTH)
    objective.write(best.point)
    return best


def _best_of(
    objective: Objective,
    starts: Sequence[Tensor],
    metric: Tensor | None,
    tolerance: float,
    max_steps: int,
) -> Optimum:
    """Climb from the two most promising starts."""
    if len(starts) > 1:
        scored = sorted(((objective.value(s), s) for s in starts), key=lambda pair: -pair[0])
        starts = [start for value, start in scored[:2] if value > -math.inf] or starts[:1]
    best = None
    for start in starts:
        to_beat = -math.inf if best is None else best.value
        found = maximize(
            objective, start, metric=metric, tolerance=tolerance, max_steps=max_steps,
            to_beat=to_beat,
        )  # fmt: skip
        if best is None or found.value > best.value:
            best = found
    assert best is not None
    return best


def _choose_smoothness(
    objective: Objective,
    smooth: Smooth,
    best: Optimum,
    metric: Tensor | None,
    tolerance: float,
    settings: Settings,
) -> Optimum:
    """Step along the smoothnesses, either way, for as long as the evidence rises."""
    first = chosen = SMOOTHNESSES.index(smooth.smoothness)
    for direction in (1, -1):
        while 0 <= chosen + direction < len(SMOOTHNESSES):
            smooth.smoothness = SMOOTHNESSES[chosen + direction]
            rival = maximize(
                objective, best.point, metric=metric, tolerance=tolerance,
                max_steps=settings.max_steps, to_beat=best.value,
            )  # fmt: skip
            if rival.value <= best.value:
                break
            best, chosen = rival, chosen + direction
        if chosen != first:
            break
    smooth.smoothness = SMOOTHNESSES[chosen]
    return best
