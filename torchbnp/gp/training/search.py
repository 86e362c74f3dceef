"""A greedy search over sums and products of parts (after Duvenaud et al. 2013).

Each round tries every kernel one move from the best so far. A kernel's score is its log
posterior less half the log of the rows for each hyperparameter, as in the BIC.
"""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import NamedTuple

import torch

from torchbnp.gp.data import Data
from torchbnp.gp.gram import EPSILON, factorize
from torchbnp.gp.kernels.composite import CompositeKernel, Summand
from torchbnp.gp.kernels.parts import Cycle, Part, Periodic, Smooth, Trend, Wave
from torchbnp.gp.process import Process
from torchbnp.gp.training.lbfgs import Optimum, maximize
from torchbnp.gp.training.objective import Objective
from torchbnp.gp.training.smooth import fit_smooth, shrinkages
from torchbnp.gp.training.spectrum import Peak, frequency_grid, peaks
from torchbnp.gp.training.stages import Settings, fit_in_stages, subset

_SEARCH_ROWS = 500
_MOST_ROUNDS = 8
_HEAT_STEPS = 8  # every move gets this many steps, and the finalists get the rest
_FINALISTS = 3
_TOLERANCE = 0.1
_PEAKS = 2


class Scene(NamedTuple):
    """What moves are proposed from: the present kernel, and what it leaves unexplained."""

    summands: list[Summand]
    width: int
    peaks: list[tuple[int, Peak]]  # with their columns; variances are in standardised units
    finest: float  # the log of the shortest lengthscale that the rows can show

    def smooth(self, smoothness: float, log_lengthscale: float) -> Smooth:
        part = Smooth(self.width, smoothness)
        part.log_lengthscale.data.add_(log_lengthscale)
        return part


Moves = Callable[[Scene], Iterator[list[Summand]]]


def structure_moves(scene: Scene) -> Iterator[list[Summand]]:
    """Add, multiply, exchange or remove a trend, periodic or smooth part."""
    summands, width = scene.summands, scene.width
    for column, peak in scene.peaks:
        log_variance = math.log(peak.variance)
        for harmonic in (1, 2):  # the highest peak need not be the fundamental
            periodic = Periodic(width, column, peak.frequency / harmonic)
            yield [*summands, Summand(periodic, log_variance=log_variance)]
        parts = Periodic(width, column, peak.frequency), scene.smooth(math.inf, 0.0)
        yield [*summands, Summand(*parts, log_variance=log_variance)]
    yield [*summands, Summand(Trend(width))]
    yield [*summands, Summand(scene.smooth(math.inf, 1.0))]
    yield [*summands, Summand(scene.smooth(1.5, scene.finest), log_variance=-6.0)]
    for place, summand in enumerate(summands):
        others = summands[:place] + summands[place + 1 :]
        if others:
            yield others
        for parts_now in _variations(list(summand.parts), scene):
            yield [*others, Summand(*parts_now, log_variance=summand.log_variance.item())]


def _variations(parts: list[Part], scene: Scene) -> Iterator[list[Part]]:
    smooth = next((part for part in parts if isinstance(part, Smooth)), None)
    rest = [part for part in parts if part is not smooth]
    if sum(isinstance(part, Trend) for part in parts) < 2:
        yield [*parts, Trend(scene.width)]
    if smooth is None:
        yield [*parts, scene.smooth(math.inf, 1.0)]
    elif rest:
        yield rest
    else:
        yield [Trend(scene.width)]
        for smoothness in {0.5: [1.5], 1.5: [0.5, 2.5], 2.5: [1.5, math.inf]}.get(
            smooth.smoothness, [2.5]
        ):
            changed = deepcopy(smooth)
            changed.smoothness = smoothness
            yield [changed]


def spectral_moves(scene: Scene) -> Iterator[list[Summand]]:
    """Add or remove a Gaussian bump of the spectrum, at a peak or at zero frequency."""
    summands = scene.summands
    for column, peak in scene.peaks:
        parts = Wave(scene.width, column, peak.frequency), scene.smooth(math.inf, 0.0)
        yield [*summands, Summand(*parts, log_variance=math.log(peak.variance))]
    yield [*summands, Summand(scene.smooth(math.inf, 1.0))]
    yield [*summands, Summand(scene.smooth(math.inf, scene.finest), log_variance=-6.0)]
    for place in range(len(summands) if len(summands) > 1 else 0):
        yield summands[:place] + summands[place + 1 :]


def search(process: Process, data: Data, settings: Settings, moves: Moves) -> Optimum:
    """Grow the process's fresh smooth kernel on a subset, then fit the result to all rows."""
    kernel: CompositeKernel = process.kernel
    sample = subset(data, _SEARCH_ROWS, settings.generator)
    grids = [frequency_grid(column) for column in kernel.standardize(data.x).unbind(1)]
    finest = math.log(shrinkages(data.x)[-1])
    rough = settings._replace(tolerance=_TOLERANCE)
    optimum = fit_smooth(process, sample, rough, choose_smoothness=moves is structure_moves)
    best = _Candidate(Objective(process, sample), optimum)
    for _ in range(_MOST_ROUNDS):
        found = _peaks(best.objective.process, sample, grids)
        scene = Scene(list(best.objective.process.kernel.summands), data.x.shape[1], found, finest)
        rival = _best_move(best, moves(scene), settings.max_steps)
        if rival.score <= best.score:
            break
        best = rival
        best.objective.write(best.optimum.point)
    kernel.summands = best.objective.process.kernel.summands
    return fit_in_stages(process, data, [best.optimum.point], settings, fitted_rows=len(sample.y))


class _Candidate(NamedTuple):
    objective: Objective
    optimum: Optimum

    @property
    def score(self) -> float:
        rows = len(self.objective.data.y)
        cycles = sum(isinstance(part, Cycle) for part in self.objective.process.kernel.modules())
        # A frequency was picked from about as many as there are rows, so it costs more.
        return self.optimum.value - (self.objective.size / 2 + cycles) * math.log(rows)

    def climbed(self, max_steps: int) -> "_Candidate":
        point = self.optimum.point
        found = maximize(self.objective, point, tolerance=_TOLERANCE, max_steps=max_steps)
        return self._replace(optimum=found)


def _best_move(best: _Candidate, proposals: Iterator[list[Summand]], max_steps: int) -> _Candidate:
    process, data = best.objective.process, best.objective.data
    entrants = []
    for summands in proposals:
        kernel = CompositeKernel(process.kernel.centre, process.kernel.scale, deepcopy(summands))
        objective = Objective(process._replace(kernel=kernel), data)
        entrants.append(_Candidate(objective, Optimum(objective.read(), -math.inf, False)))
    heats = [entrant.climbed(_HEAT_STEPS) for entrant in entrants]
    heats.sort(key=lambda candidate: -candidate.score)
    finals = [finalist.climbed(max_steps) for finalist in heats[:_FINALISTS]]
    return max(finals, key=lambda candidate: candidate.score)


@torch.no_grad()
def _peaks(process: Process, data: Data, grids: list[torch.Tensor]) -> list[tuple[int, Peak]]:
    """The sinusoids, along any column, that would add most to the process."""
    rows = process.rows(data.x)
    noise = process.noise(data) + 10 * len(rows) * EPSILON * rows.variance().mean()
    factor = factorize(rows, noise).factor / process.scale
    z, residual = process.kernel.standardize(data.x), process.residual(data) / process.scale
    found = [
        (column, peak)
        for column, grid in enumerate(grids)
        for peak in peaks(z[:, column], residual, grid, _PEAKS, factor)
        if peak.gain > math.log(len(rows))
    ]
    return sorted(found, key=lambda entry: -entry[1].gain)[:_PEAKS]
