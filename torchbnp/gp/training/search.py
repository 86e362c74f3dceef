"""A greedy search over sums and products of parts (after Duvenaud et al. 2013).

Each round tries every kernel one move from the best so far, and if none is better, cycles that
its smooth summands may hide. A kernel's score is its log posterior less half the log of the rows
for each hyperparameter, as in the BIC.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.gp.data import Data
from torchbnp.gp.evidence import representer_weights, whiten
from torchbnp.gp.gram import EPSILON, factorize
from torchbnp.gp.kernels.composite import Summand
from torchbnp.gp.kernels.parts import Cycle, Part, Periodic, Smooth, Trend, Wave
from torchbnp.gp.process import Process
from torchbnp.gp.training.candidate import Candidate
from torchbnp.gp.training.scales import shrinkages
from torchbnp.gp.training.smooth import choose_smoothness, first_climb
from torchbnp.gp.training.spectrum import Peak, frequency_grid, peaks
from torchbnp.gp.training.stages import ROUGH, Settings, fit_in_stages, subset
from torchbnp.ops.radial import SMOOTHNESSES

_SEARCH_ROWS = 500
_MOST_ROUNDS = 8
_HEAT_STEPS = 4  # every move gets this many steps, and the finalists get the rest
_FINALISTS = 3
_PEAKS = 2


class Scene(NamedTuple):
    """What moves are proposed from: the present kernel, and what it leaves unexplained."""

    summands: list[Summand]
    width: int
    peaks: list[tuple[int, Peak]]  # with their columns; variances are in standardised units
    finest: float  # the log of the shortest lengthscale that the rows can show

    def smooth(self, smoothness: float, log_lengthscale: float) -> Smooth:
        return Smooth(self.width).varied(smoothness, log_lengthscale)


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
        place = SMOOTHNESSES.index(smooth.smoothness)
        for neighbour in SMOOTHNESSES[max(0, place - 1) : place + 2]:
            if neighbour != smooth.smoothness:
                yield [smooth.varied(neighbour)]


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


def _exchanges(scene: Scene, may_repeat: bool) -> Iterator[list[Summand]]:
    """Put a cycle beside the smooth summands, or in their place with a faint new one."""
    kept = [summand for summand in scene.summands if not _is_smooth(summand)]
    for column, peak in scene.peaks:
        log_variance = math.log(peak.variance)
        parts = Wave(scene.width, column, peak.frequency), scene.smooth(math.inf, 0.0)
        wave = Summand(*parts, log_variance=log_variance)
        periodic = Summand(Periodic(scene.width, column, peak.frequency), log_variance=log_variance)
        faint = Summand(scene.smooth(math.inf, 0.0), log_variance=log_variance - 2)
        yield [*scene.summands, wave]
        yield [*kept, periodic if may_repeat else wave, faint]


def _is_smooth(summand: Summand) -> bool:
    return len(summand.parts) == 1 and isinstance(summand.parts[0], Smooth)


def search(process: Process, data: Data, settings: Settings, moves: Moves) -> bool:
    """Grow the process's fresh smooth kernel on a subset, then fit the result to all rows."""
    sample = subset(data, _SEARCH_ROWS, settings.generator)
    grids = [frequency_grid(column) for column in process.kernel.standardize(data.x).unbind(1)]
    finest = math.log(shrinkages(data.x)[-1])
    rough = settings._replace(tolerance=ROUGH)
    best = first_climb(process, sample, rough)
    if moves is structure_moves:
        best, _ = choose_smoothness(best, rough, set())
    for _ in range(_MOST_ROUNDS):
        found = _peaks(best.process(), sample, grids)
        scene = Scene(best.summands(), data.x.shape[1], found, finest)
        rival = _better(best, moves(scene), rough)
        if rival is None:
            scene = scene._replace(peaks=_hidden_peaks(best, sample, grids))
            rival = _better(best, _exchanges(scene, moves is structure_moves), rough)
        if rival is None:
            break
        best = rival
    process.kernel.summands = best.process().kernel.summands
    return fit_in_stages(process, data, [], settings, len(sample.y))


def _better(
    best: Candidate, kernels: Iterator[list[Summand]], settings: Settings
) -> Candidate | None:
    """The best of ``kernels``, if it beats ``best``."""
    heat = settings._replace(max_steps=min(_HEAT_STEPS, settings.max_steps))
    entrants = [best.with_summands(summands) for summands in kernels]
    heats = sorted((entrant.climbed(heat) for entrant in entrants), key=_score, reverse=True)
    finalists = (finalist.climbed(settings) for finalist in heats[:_FINALISTS])
    rival = max(finalists, key=_score, default=best)
    return rival if _score(rival) > _score(best) + ROUGH else None


def _score(candidate: Candidate) -> float:
    kernel, size = candidate.objective.process.kernel, candidate.objective.size
    # A plain trend is free: its weights are integrated out, so the evidence has charged for them.
    trends = [s for s in kernel.summands if len(s.parts) == 1 and isinstance(s.parts[0], Trend)]
    size -= sum(parameter.numel() for trend in trends[:1] for parameter in trend.parameters())
    # A frequency was picked from about as many as there are rows, so it costs more.
    cycles = sum(isinstance(part, Cycle) for part in kernel.modules())
    return candidate.value - (size / 2 + cycles) * math.log(len(candidate.objective.data.y))


@torch.no_grad()
def _hidden_peaks(best: Candidate, data: Data, grids: list[Tensor]) -> list[tuple[int, Peak]]:
    """The highest peak once a parabola and noise stand in for the smooth summands.

    A smooth summand can follow a cycle closely, which hides its peak, yet cannot forecast it.
    """
    summands, width = best.summands(), data.x.shape[1]
    kept = [summand for summand in summands if not _is_smooth(summand)]
    if len(kept) == len(summands):
        return []
    process = best.with_summands([*kept, Summand(Trend(width), Trend(width))]).process()
    # The noise is taken from the residuals of a stiff fit, which are σ²(K + σ²I)⁻¹r.
    noise = process.scale.square().expand_as(data.y)
    factor = factorize(process.rows(data.x), noise).factor
    left = noise * representer_weights(factor, whiten(factor, process.residual(data)))
    return _peaks(process, data._replace(noise=left.square().mean()), grids)[:1]


@torch.no_grad()
def _peaks(process: Process, data: Data, grids: list[Tensor]) -> list[tuple[int, Peak]]:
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
