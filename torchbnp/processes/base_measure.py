"""What the processes ask of a base distribution: draws, and the masses of intervals."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution

from torchbnp.distributions.parameters import placement, require
from torchbnp.memory import require_memory
from torchbnp.processes.arguments import as_array, as_measure, category_masses
from torchbnp.processes.atoms import as_query, mass_up_to
from torchbnp.processes.tails import log_logit_tail


class AtomicDistribution(TorchDistribution):
    """A distribution with atoms, made from a ``concentration`` and a ``base`` by a process."""

    arg_constraints: dict[str, dist.constraints.Constraint] = {}

    def __init__(self, concentration: Tensor, base: Distribution, batch_shape: torch.Size) -> None:
        self.concentration, self.base = concentration, base
        super().__init__(batch_shape, base.event_shape, validate_args=False)

    @dist.constraints.dependent_property
    def support(self) -> dist.constraints.Constraint:
        return support_of(self.base)

    def cdf(self, value: Any) -> Tensor:
        """The mass of ``(−∞, value]``. As in torch, ``value`` broadcasts with the batch."""
        value = self._query(value)
        return self._cast(base_cdf(self, value).masked_fill(value.isnan(), torch.nan))

    def _precise_cdf(self, value: Tensor) -> Tensor:
        raise NotImplementedError

    def _query(self, value: Any) -> Tensor:
        return as_query(value, self.batch_shape, len(self.event_shape), self.concentration.device)

    def _cast(self, value: Tensor) -> Tensor:
        return value.to(self.concentration.dtype)


def base_placement(base: Any, *parameters: Any) -> dict[str, Any]:
    """The dtype and device that a base's tensors and a process's own parameters imply."""
    if not isinstance(base, Distribution):
        raise TypeError(f"base must be a torch distribution, not {type(base).__name__}")
    return placement([*_tensors_in(base), *parameters])


def _tensors_in(law: Distribution) -> Iterator[Tensor]:
    for value in [law.concentration] if isinstance(law, AtomicDistribution) else vars(law).values():
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, Distribution):
            yield from _tensors_in(value)


def support_of(base: Distribution) -> Any:
    """The base's support. One that declares none is taken to allow any real values."""
    with contextlib.suppress(NotImplementedError):
        if base.support is not None:
            return base.support
    return dist.constraints.independent(dist.constraints.real, len(base.event_shape))


def draw_atoms(
    base: Distribution, count: int, batch_shape: torch.Size, device: torch.device
) -> Tensor:
    """Independent draws ``count x batch x event``, with gradients if they are on and exist."""
    law = ExpandedDistribution(base, batch_shape)
    draw = law.rsample if base.has_rsample and torch.is_grad_enabled() else law.sample
    return draw((count,)).to(device)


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
    """A vector of points on the base's device."""
    values = torch.atleast_1d(as_array(points, name))
    if values.ndim > 1:
        raise ValueError(f"{name} must be a vector, but has shape {tuple(values.shape)}")
    return values.to(base_placement(base)["device"])


def cdf_at(base: Distribution, points: Tensor) -> Tensor:
    """The base's distribution function at ``P`` points, as ``batch x P``."""
    column = points.reshape(-1, *(1,) * len(base.batch_shape))
    return base_cdf(base, column).movedim(0, -1)


def base_cdf(base: Distribution, value: Tensor) -> Tensor:
    """``base.cdf`` in float64, outside the support too, and for common laws that have none."""
    if base.event_shape:
        raise ValueError(
            f"intervals need a measure on the real line, not one with events of shape "
            f"{tuple(base.event_shape)}; work with the masses of sets instead"
        )
    if isinstance(base, AtomicDistribution):
        return base._precise_cdf(value)
    if isinstance(base, dist.MixtureSameFamily):
        each = base_cdf(base.component_distribution, value[..., None])
        return (each * category_masses(base.mixture_distribution)).sum(-1).clamp(max=1)
    value = value.double().expand(torch.broadcast_shapes(value.shape, base.batch_shape))
    support = support_of(base)
    lower, upper = _bounds(support, value)
    below, above = (value < lower) if support.is_discrete else (value <= lower), value >= upper
    inner = torch.where(upper.isfinite(), (lower + upper) / 2, lower + 1)
    inner = inner.where(lower.isfinite(), (upper - 1).clamp(max=0)).detach()
    value = inner.where(below | above, value)
    cdf = _cdf_inside(base, value.floor() if support.is_discrete else value).double()
    return cdf.clamp(0, 1).masked_fill(below, 0).masked_fill(above, 1)


def _bounds(constraint: Any, like: Tensor) -> list[Tensor]:
    limits = {"lower_bound": -torch.inf, "upper_bound": torch.inf}
    bounds = (getattr(constraint, name, default) for name, default in limits.items())
    return [torch.as_tensor(bound, dtype=like.dtype, device=like.device) for bound in bounds]


def _cdf_inside(base: Any, value: Tensor) -> Tensor:
    if type(base).cdf is dist.TransformedDistribution.cdf:  # its declared support may be too wide
        sign = 1
        for transform in reversed(base.transforms):
            value = transform.inv(value.clamp(*_bounds(transform.codomain, value)))
            sign *= transform.sign
        cdf = base_cdf(base.base_dist, value)
        return (1 - sign) / 2 + sign * cdf
    if isinstance(base, dist.Gamma):
        return _gamma_cdf(base.concentration.to(value), base.rate * value)
    if isinstance(base, dist.Bernoulli):
        return torch.where(value < 0, 0, torch.where(value < 1, 1 - base.probs.double(), 1))
    if isinstance(base, dist.Categorical):
        return mass_up_to(base.enumerate_support(expand=False), category_masses(base), value)
    with contextlib.suppress(NotImplementedError):
        return base.cdf(value)
    if isinstance(base, dist.Beta):
        return _beta_tail(-value.logit(), base.concentration0, base.concentration1)
    if isinstance(base, dist.StudentT):
        z = (value - base.loc) / base.scale
        logit = (z.square().clamp(min=1e-40) / base.df).log()
        half = _beta_tail(logit, torch.full_like(base.df, 0.5), base.df / 2) / 2
        return half.where(z < 0, 1 - half)
    if base.has_enumerate_support:
        points = base.enumerate_support(expand=False)
    elif support_of(base) is dist.constraints.nonnegative_integer:
        count = int(value.max()) + 1
        size, work = 48 * count * base.batch_shape.numel(), f"Summing {count:,} probabilities"
        require_memory(size, value.device, work, "Pass the base's masses on the sets instead.")
        points = torch.arange(count).to(value).view(-1, *(1,) * len(base.batch_shape))
    else:
        name = type(base).__name__
        raise NotImplementedError(f"{name} has no cdf; pass the base's masses on the sets instead")
    return mass_up_to(points, base.log_prob(points).double().exp().movedim(0, -1), value)


def _beta_tail(logit: Tensor, a: Tensor, b: Tensor) -> Tensor:
    logit, a, b = torch.broadcast_tensors(logit, a.to(logit), b.to(logit))
    return log_logit_tail(logit, (a / b).log(), (a + b)[..., None]).exp()


def _gamma_cdf(shape: Tensor, value: Tensor) -> Tensor:
    """Torch's has no derivative in the shape. It is minus the density times a draw's derivative."""
    a, x = torch.broadcast_tensors(shape.detach(), value.detach())
    density = dist.Gamma(a, torch.ones_like(a), validate_args=False).log_prob(x).exp()
    slope = (density * torch._standard_gamma_grad(a, x)).nan_to_num(0, 0, 0)
    return torch.special.gammainc(a, value) - slope * (shape - a)
