"""What the processes ask of a base distribution: draws, and the masses of intervals."""

from collections.abc import Iterator
from typing import Any

import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution

from torchbnp.distributions.parameters import placement, require
from torchbnp.processes.arguments import as_array, as_measure
from torchbnp.processes.atoms import mass_up_to
from torchbnp.processes.tails import log_logit_tail


def base_placement(base: Any, *parameters: Any) -> dict[str, Any]:
    """The dtype and device that a base's tensors and a process's own parameters imply."""
    if not isinstance(base, Distribution):
        raise TypeError(f"base must be a torch distribution, not {type(base).__name__}")
    return placement([*_tensors_in(base), *parameters])


def _tensors_in(law: Distribution) -> Iterator[Tensor]:
    for value in vars(law).values():
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, Distribution):
            yield from _tensors_in(value)


def draw_atoms(base: Distribution, count: int, batch_shape: torch.Size) -> Tensor:
    """Independent draws ``count x batch x event``, with gradients if they are on and exist."""
    law = ExpandedDistribution(base, batch_shape)
    return (law.rsample if base.has_rsample and torch.is_grad_enabled() else law.sample)((count,))


def cell_masses(base: Distribution, edges: Any, masses: Any) -> Tensor:
    """The base's masses ``... x R`` on a partition, in float64: from its edges, or as given."""
    if (edges is None) == (masses is None):
        raise ValueError("pass exactly one of edges and masses")
    if edges is None:
        return as_measure(masses, "masses").to(base_placement(base)["device"])
    cuts = as_points(edges, "edges", base)
    require(cuts.diff() > 0, cuts[1:], "edges must increase")
    below = cdf_at(base, cuts)
    zero = torch.zeros_like(below[..., :1])
    return below.diff(dim=-1, prepend=zero, append=zero + 1).clamp(min=0)


def as_points(points: Any, name: str, base: Distribution) -> Tensor:
    """A float64 vector of points on the base's device."""
    values = torch.atleast_1d(as_array(points, name))
    if values.ndim > 1:
        raise ValueError(f"{name} must be a vector, but has shape {tuple(values.shape)}")
    return values.to(base_placement(base)["device"], torch.float64)


def cdf_at(base: Distribution, points: Tensor) -> Tensor:
    """The base's distribution function at ``P`` points, as ``batch x P``."""
    column = points.view(-1, *(1,) * len(base.batch_shape))
    return base_cdf(base, column).movedim(0, -1)


def base_cdf(base: Distribution, value: Tensor) -> Tensor:
    """``base.cdf`` in float64, outside the support too, and for common laws that have none."""
    if base.event_shape:
        raise ValueError(
            f"intervals need a base on the real line, not one with events of shape "
            f"{tuple(base.event_shape)}; pass the base's masses on the sets instead"
        )
    value = value.double().expand(torch.broadcast_shapes(value.shape, base.batch_shape))
    support, discrete = base.support, base.support.is_discrete
    lower = torch.as_tensor(getattr(support, "lower_bound", -torch.inf)).to(value)
    upper = torch.as_tensor(getattr(support, "upper_bound", torch.inf)).to(value)
    below, above = (value < lower) if discrete else (value <= lower), value >= upper
    inner = torch.where(upper.isfinite(), (lower + upper) / 2, lower + 1)
    inner = inner.where(lower.isfinite(), (upper - 1).clamp(max=0)).detach()
    value = inner.where(below | above, value)
    cdf = _cdf_inside(base, value.floor() if discrete else value).double()
    return cdf.clamp(0, 1).masked_fill(below, 0).masked_fill(above, 1)


def _cdf_inside(base: Distribution, value: Tensor) -> Tensor:
    try:
        return base.cdf(value)
    except NotImplementedError:
        pass
    if isinstance(base, dist.Beta):
        return _beta_tail(-value.logit(), base.concentration0, base.concentration1)
    if isinstance(base, dist.StudentT):
        z = (value - base.loc) / base.scale
        logit = (z.square().clamp(min=1e-40) / base.df).log()
        half = _beta_tail(logit, torch.full_like(base.df, 0.5), base.df / 2) / 2
        return half.where(z < 0, 1 - half)
    if base.has_enumerate_support:
        points = base.enumerate_support(expand=False)
    elif base.support is dist.constraints.nonnegative_integer:
        points = (
            torch.arange(int(value.max()) + 1).to(value).view(-1, *(1,) * len(base.batch_shape))
        )
    else:
        name = type(base).__name__
        raise NotImplementedError(f"{name} has no cdf; pass the base's masses on the sets instead")
    return mass_up_to(points, base.log_prob(points).double().exp().movedim(0, -1), value)


def _beta_tail(logit: Tensor, a: Tensor, b: Tensor) -> Tensor:
    logit, a, b = torch.broadcast_tensors(logit, a.double(), b.double())
    return log_logit_tail(logit, (a / b).log(), (a + b)[..., None]).exp()
