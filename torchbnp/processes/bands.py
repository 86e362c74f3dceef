"""Credible bands for the distribution function of a Dirichlet process."""

from typing import NamedTuple

import torch
from scipy import special
from torch import Tensor
from torch.nn.functional import pad

from torchbnp.distributions.log_sampling import least_concentration, rsample_log_dirichlet
from torchbnp.distributions.special import log_beta
from torchbnp.memory import require_memory
from torchbnp.processes.tails import log_logit_tail

_DRAWS = 4000
_SLACK = 1e-9  # a simulated curve that misses the band by less than this is inside it


class Band(NamedTuple):
    """The limits of a band and the mean curve, each ``batch x P``."""

    lower: Tensor
    mean: Tensor
    upper: Tensor


def cdf_band(concentration: Tensor, mean: Tensor, level: float, simultaneous: bool) -> Band:
    """From ``F(x) ~ Beta(α H(x), α (1 − H(x)))``, given ``α`` and ``H(x)`` as ``batch x P``."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, not {level}")
    known = (mean == 0) | (mean == 1)
    inner = mean.masked_fill(known, 0.5)
    a, b = concentration * inner, concentration * (1 - inner)
    tail = a.new_tensor((1 - level) / 2)
    if simultaneous:
        tail = _simultaneous_tail(concentration, mean, level).minimum(tail)
    lower, upper = _quantile(a, b, tail), _quantile(a, b, 1 - tail)
    return Band(mean.where(known, lower), mean, mean.where(known, upper))


@torch.no_grad()
def _simultaneous_tail(concentration: Tensor, mean: Tensor, level: float) -> Tensor:
    """The pointwise tail probability at which ``level`` of simulated curves stay inside."""
    draws = max(_DRAWS, round(100 / (1 - level)))
    work = f"Simulating {draws:,} curves for a simultaneous band"
    require_memory(60 * draws * mean.numel(), torch.device("cpu"), work, "Use fewer points.")
    alpha, ordered = concentration[..., :1].cpu(), mean.sort().values.cpu()
    cells = alpha * pad(pad(ordered, (1, 0)), (0, 1), value=1).diff(dim=-1)
    cells = cells.clamp(min=least_concentration(torch.float64))
    curves = rsample_log_dirichlet(cells, torch.Size([draws, *cells.shape])).exp().cumsum(-1)
    a, b, curves = (alpha * ordered).numpy(), (alpha * (1 - ordered)).numpy(), curves[..., :-1]
    below = special.betainc(a, b, (curves + _SLACK).clamp(max=1).numpy())
    above = special.betainc(b, a, (1 - curves + _SLACK).clamp(0, 1).numpy())
    nearest = torch.from_numpy(below).minimum(torch.from_numpy(above))
    nearest = nearest.masked_fill((ordered == 0) | (ordered == 1), 1).amin(-1, keepdim=True)
    return nearest.quantile(1 - level, dim=0).to(mean.device)


def _quantile(a: Tensor, b: Tensor, probability: Tensor) -> Tensor:
    """SciPy's Beta quantile, with the derivative ``−∂F/∂(a, b)`` over the density."""
    arrays = (x.detach().cpu().numpy() for x in (a, b, probability))
    quantile = torch.from_numpy(special.betaincinv(*arrays)).to(a.device)
    if not a.requires_grad:
        return quantile
    moves = (quantile > 1e-15) & (quantile < 1 - 1e-15)
    point = quantile.where(moves, 0.5)
    tail = log_logit_tail(point.logit(), (a / b).log(), (a + b)[..., None]).exp()
    log_density = (a - 1) * point.log() + (b - 1) * (-point).log1p() - log_beta(a, b)
    return quantile + (tail - tail.detach()) * (-log_density.detach()).exp().where(moves, 0)
