"""Fitting on ever larger subsets, so that few steps pay the full ``O(N³)``."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.gp.data import Data, centre_and_scale
from torchbnp.gp.process import Process
from torchbnp.gp.training.lbfgs import Optimum, maximize
from torchbnp.gp.training.objective import Objective
from torchbnp.ops.distance import squared_distances

_GROWTH = 3
_FIRST_STAGE, _FIRST_SHARE = 600, 0.45
CHEAP_ROWS = 400  # up to here, a subset saves less than it costs
_NEIGHBOURHOODS = 4
ROUGH = 0.5  # nats: the tolerance of an optimum that only ranks or starts others


class Settings(NamedTuple):
    tolerance: float
    max_steps: int
    generator: torch.Generator


def subset(data: Data, size: int, generator: torch.Generator) -> Data:
    """``size`` rows: most scattered, for the broad shape, and a quarter in a few neighbourhoods.

    Scattered rows alone are too far apart to tell fine structure from noise.
    """
    if size >= len(data.y):
        return data
    order = torch.randperm(len(data.y), generator=generator).to(data.x.device)
    z = data.x[order] / centre_and_scale(data.x)[1]
    distances = squared_distances(z[:_NEIGHBOURHOODS], z)
    nearest = distances.topk(size // (4 * _NEIGHBOURHOODS), largest=False).indices
    is_far = torch.ones_like(order).index_fill_(0, nearest.flatten(), 0)
    return data.take(order[is_far.argsort(stable=True)[:size]])


def stages(data: Data, settings: Settings, fitted_rows: int = 0) -> Iterator[tuple[Data, Settings]]:
    """Ever larger subsets, ending with all of ``data``; only that is fitted closely.

    Args:
        fitted_rows: The size of a subset that has been fitted already.
    """
    sizes = [len(data.y)]
    first = fitted_rows or min(_FIRST_STAGE, int(_FIRST_SHARE * len(data.y)))
    while sizes[0] // _GROWTH >= 1.5 * first > 0:
        sizes.insert(0, sizes[0] // _GROWTH)
    if len(data.y) > CHEAP_ROWS and not fitted_rows:
        sizes.insert(0, first)
    for size in sizes[:-1]:
        yield subset(data, size, settings.generator), settings._replace(tolerance=ROUGH)
    yield data, settings


def fit_in_stages(
    process: Process, data: Data, starts: Sequence[Tensor], settings: Settings, fitted_rows: int = 0
) -> bool:
    """Move ``process`` to its optimum, from ``starts`` or where it is. Says if it converged."""
    objective = Objective(process, data)
    for sample, stage in stages(data, settings, fitted_rows):
        best = climb(objective.on(sample), starts or [objective.read()], stage)
        starts = [best.point]
    return best.converged


def climb(
    objective: Objective, starts: Sequence[Tensor], settings: Settings, to_beat: float = -math.inf
) -> Optimum:
    """Move the process to the better optimum of the two most promising starts."""
    if len(starts) > 1:
        scored = sorted(((objective.value(s), s) for s in starts), key=lambda pair: -pair[0])
        starts = [start for value, start in scored[:2] if value > -math.inf] or starts[:1]
    found = []
    for start in starts:
        found.append(maximize(objective, start, settings.tolerance, settings.max_steps, to_beat))
        to_beat = max(to_beat, found[-1].value)
    best = max(found, key=lambda optimum: optimum.value)
    objective.write(best.point)
    return best
