"""A law for the two parameters of a von Mises–Fisher distribution."""

from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Normal, constraints, kl_divergence, register_kl
from torch.distributions.utils import lazy_property

from torchbnp.distributions.sphere import Sphere, rsample_directions, sphere


class DirectionConcentration(TorchDistribution):
    """Independent ``μ ~ vMF(natural)`` and ``log κ ~ log_concentration``.

    A draw is unconstrained: ``μ`` times the length of a standard normal vector, then ``log κ``.

    Args:
        natural: ``... x D``, in float64.
        log_concentration: Of batch shape ``...``.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, natural: Tensor, log_concentration: Normal) -> None:
        self.natural, self.log_concentration = natural, log_concentration
        self.dim, self.length = natural.shape[-1], natural.norm(dim=-1)
        super().__init__(natural.shape[:-1], torch.Size([self.dim + 1]), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "DirectionConcentration":
        natural = self.natural.expand(*batch_shape, -1)
        return DirectionConcentration(natural, self.log_concentration.expand(batch_shape))

    @lazy_property
    def _sphere(self) -> Sphere:
        return sphere(self.dim, self.length)

    @property
    def log_normalizer(self) -> Tensor:
        """``log ∫ exp(naturalᵀμ) dμ``."""
        return self._sphere.log_integral + self.length

    @property
    def expected_direction(self) -> Tensor:
        """``E μ``, which is shorter than 1."""
        return self._sphere.ratio[..., None] * self.natural

    @property
    def expected_concentration(self) -> Tensor:
        return (self.log_concentration.loc + self.log_concentration.variance / 2).exp()

    @staticmethod
    def unpack(value: Tensor) -> tuple[Tensor, Tensor]:
        """A draw's ``μ`` and ``κ``."""
        return torch.nn.functional.normalize(value[..., :-1], dim=-1), value[..., -1].exp()

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        directions = rsample_directions(self.natural.expand(*sample_shape, *self.natural.shape))
        radii = torch.randn_like(directions).norm(dim=-1, keepdim=True)
        logs = self.log_concentration.rsample(sample_shape)
        return torch.cat([radii * directions, logs[..., None]], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        zero = value.new_zeros(())
        normal = Normal(zero, zero + 1, validate_args=False).log_prob(value[..., :-1]).sum(-1)
        tilt = (self.natural * self.unpack(value)[0]).sum(-1) - self.log_normalizer
        log_area = sphere(self.dim, zero).log_integral
        return normal + tilt + log_area + self.log_concentration.log_prob(value[..., -1])


@register_kl(DirectionConcentration, DirectionConcentration)
def _kl_direction_concentration(q: DirectionConcentration, p: DirectionConcentration) -> Tensor:
    linear = ((q.natural - p.natural) * q.expected_direction).sum(-1)
    directions = linear + p.log_normalizer - q.log_normalizer
    return directions + kl_divergence(q.log_concentration, p.log_concentration)
