"""The default kernel: a Matérn or RBF part, and a second part if the evidence asks for one."""

import math
from itertools import takewhile

from torch import Tensor

from torchbnp.gp.data import Data, centre_and_scale
from torchbnp.gp.kernels.composite import CompositeKernel, Summand
from torchbnp.gp.kernels.parts import Smooth
from torchbnp.gp.process import Process
from torchbnp.gp.training.candidate import Candidate
from torchbnp.gp.training.scales import clump_steps, shrinkages
from torchbnp.gp.training.second_part import PAIRED, with_second_part
from torchbnp.gp.training.stages import CHEAP_ROWS, ROUGH, Settings, stages
from torchbnp.ops.radial import SMOOTHNESSES

_DECISIVE = 2.0  # nats: a smoothness that trails by more on a subset is not tried on more rows
_ROWS_PER_HYPERPARAMETER = 15  # with fewer, two parts overfit the evidence
_LEAST_PRICE = 0.4  # nats for a hyperparameter on a small subset; chance alone gives about this


def smooth_kernel(x: Tensor, smoothness: float = 2.5) -> CompositeKernel:
    return CompositeKernel(*centre_and_scale(x), [Summand(Smooth(x.shape[1], smoothness))])


def fit_smooth(process: Process, data: Data, settings: Settings) -> bool:
    """Fit a process whose kernel is a fresh :func:`smooth_kernel`. Says if it converged."""
    rough = settings._replace(tolerance=max(ROUGH, settings.tolerance))
    is_cheap = len(data.y) <= CHEAP_ROWS
    has_room = len(data.y) >= _ROWS_PER_HYPERPARAMETER * (2 * data.x.shape[1] + 4)
    best, beaten = None, set[float]()
    for sample, stage in stages(data, settings):
        if best is None:
            plain = first_climb(process, sample, stage)
        else:
            plain = Candidate.of(best.process(), sample).climbed(stage)
        best, beaten = choose_smoothness(plain, rough, beaten)
        share = len(sample.y) / len(data.y)
        if len(best.summands()) > 1 or not has_room or not (is_cheap or share < 1):
            continue
        if (double := with_second_part(plain, best, rough, is_cheap)) is not None:
            double, beaten_there = choose_smoothness(double, rough, set(SMOOTHNESSES) - set(PAIRED))
            # As in Akaike's criterion, each further hyperparameter must earn a nat on all rows.
            price = double.objective.size - best.objective.size
            if double.value - best.value > price * max(share, _LEAST_PRICE):
                best, beaten = double, beaten_there
    assert best is not None
    if best is not plain:
        best = best.climbed(settings)
    process.kernel.summands = best.process().kernel.summands
    return best.optimum.converged


def first_climb(process: Process, data: Data, settings: Settings) -> Candidate:
    """Optimise a fresh :func:`smooth_kernel`, from whichever lengthscales promise most."""
    candidate = Candidate.of(process, data)
    log_lengthscale = process.kernel.summands[0].parts[0].log_lengthscale
    broad, starts = log_lengthscale.detach().clone(), []
    for step in (*map(math.log, shrinkages(data.x)), *clump_steps(data.x)):
        log_lengthscale.data.copy_(broad + step)
        starts.append(candidate.objective.read())
    return candidate.climbed(settings, starts=starts)


def choose_smoothness(
    best: Candidate, settings: Settings, beaten: set[float]
) -> tuple[Candidate, set[float]]:
    """Step the first part's smoothness, either way, for as long as the evidence rises.

    Skips those in ``beaten``, and returns it with any more that lost decisively.
    """
    first = best.summands()[0].parts[0].smoothness
    place, values = SMOOTHNESSES.index(first), {first: best.value}
    for onward in (SMOOTHNESSES[place + 1 :], SMOOTHNESSES[:place][::-1]):
        for smoothness in takewhile(lambda s: s not in beaten, onward):
            rival = best.with_summands(best.summands())
            rival.summands()[0].parts[0].smoothness = smoothness
            rival = rival.climbed(settings, to_beat=best.value)
            values[smoothness] = rival.optimum.reach
            if rival.value <= best.value:
                break
            best = rival
        if best.value > values[first]:
            break
    return best, beaten | {s for s, value in values.items() if value < best.value - _DECISIVE}
