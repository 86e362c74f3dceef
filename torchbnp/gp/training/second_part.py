"""Adding an RBF part to the default kernel.

One set of lengthscales must either ignore a column or let it matter as much as the others. Real
data often has a strong effect along some columns and a weak one along others, or a broad shape
with fine detail on it. Two parts take one each.
"""

import math

import torch

from torchbnp.gp.evidence import log_prior
from torchbnp.gp.kernels.composite import Summand
from torchbnp.gp.kernels.parts import Smooth
from torchbnp.gp.noise import FLOOR
from torchbnp.gp.training.candidate import Candidate
from torchbnp.gp.training.scales import shrinkages
from torchbnp.gp.training.stages import Settings

PAIRED = (1.5, 2.5)  # the smoothnesses that the first part may have beside a second
_PROMISING = 1.0  # nats that a second part must add at once, to be worth optimising


def with_second_part(
    plain: Candidate, best: Candidate, settings: Settings, is_cheap: bool
) -> Candidate | None:
    """The best two-part kernel found, if it beats ``plain``.

    Args:
        plain: The one-part kernel before its smoothness was chosen.
        best: The same afterwards.
        is_cheap: Whether to optimise every start, rather than only one that promises a gain.
    """
    starts = _from_noise(plain)
    if not is_cheap:
        gains = [_gain(start, plain) for start in starts]
        starts = [starts[gains.index(max(gains))]] if max(gains) > _PROMISING else []
    if best.summands()[0].parts[0].smoothness <= PAIRED[0]:
        starts.append(_from_roughness(best))
    winner = plain
    for start in starts:
        first = start.summands()[0].parts[0]
        first.smoothness = min(max(first.smoothness, PAIRED[0]), PAIRED[-1])
        to_beat = -math.inf if is_cheap else winner.value
        winner = max(winner, start.climbed(settings, to_beat), key=lambda c: c.value)
    return None if winner is plain else winner


@torch.no_grad()
def _from_noise(single: Candidate) -> list[Candidate]:
    """Some of the noise may be fine structure, or a shape that the first part cannot bend to."""
    process, data = single.process(), single.objective.data
    first, neutral = single.summands()[0], Smooth(data.x.shape[1])
    log_noise = math.log(process.noise(data).mean() / process.scale**2 + FLOOR)
    finer = [math.log(shrinkage) for shrinkage in shrinkages(data.x)[1:][-2:]] or [-1.0]
    seconds = [
        *(Summand(neutral.varied(math.inf, step), log_variance=log_noise - 1) for step in finer),
        Summand(neutral.varied(math.inf), log_variance=log_noise + 2),
        Summand(first.parts[0].varied(math.inf, -2.0), log_variance=log_noise - 1),
    ]
    return [single.with_summands([first, second]) for second in seconds]


@torch.no_grad()
def _from_roughness(single: Candidate) -> Candidate:
    """A rough kernel may stand for fine detail on a smooth, broad shape."""
    summand = single.summands()[0]
    part, log_variance = summand.parts[0], float(summand.log_variance)
    # Up close a Matérn depends only on its variance over its lengthscale to the power 2ν.
    near = Summand(
        part.varied(part.smoothness, -1), log_variance=log_variance - 2 * part.smoothness
    )
    broad = Summand(part.varied(math.inf, 0.5), log_variance=log_variance)
    return single.with_summands([near, broad])


@torch.no_grad()
def _gain(double: Candidate, single: Candidate) -> float:
    """What the second part adds as it stands, apart from its prior."""
    value = double.objective.value(double.optimum.point)
    return value - float(log_prior(double.summands()[1])) - single.value
