"""The conjugate prior of a linear regression."""

import math
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints, kl_divergence, register_kl
from torch.distributions.utils import lazy_property

from torchbnp.distributions.log_gamma import LogGamma
from torchbnp.distributions.normal_wishart import invert_tril


class NormalGamma(TorchDistribution):
    """``log τ ~ noise`` and ``β | τ ~ N(loc, (τ L Lᵀ)⁻¹)``. A draw is ``β``, then ``log τ``.

    Args:
        loc: ``... x P``.
        precision_tril: ``L``, ``... x P x P``.
        noise: Of batch shape ``...``.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, loc: Tensor, precision_tril: Tensor, noise: LogGamma) -> None:
        self.loc, self.precision_tril, self.noise = loc, precision_tril, noise
        super().__init__(loc.shape[:-1], torch.Size([loc.shape[-1] + 1]), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "NormalGamma":
        tril = self.precision_tril.expand(*batch_shape, -1, -1)
        return NormalGamma(self.loc.expand(*batch_shape, -1), tril, self.noise.expand(batch_shape))

    @lazy_property
    def root(self) -> Tensor:
        """``L⁻¹``, so that ``τ cov β = rootᵀ root``."""
        return invert_tril(self.precision_tril)

    @property
    def log_normalizer(self) -> Tensor:
        constant = self.loc.shape[-1] / 2 * math.log(2 * math.pi)
        return self.noise.log_normalizer - self._log_det + constant

    @property
    def _log_det(self) -> Tensor:
        return self.precision_tril.diagonal(0, -2, -1).log().sum(-1)

    def squared_distance(self, points: Tensor) -> Tensor:
        """``|Lᵀ (points − loc)|²``."""
        return ((points - self.loc)[..., None, :] @ self.precision_tril).square().sum((-2, -1))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        log_precision = self.noise.rsample(sample_shape)[..., None]
        noise = self.loc.new_empty(*log_precision.shape, self.loc.shape[-1]).normal_()
        offsets = (noise @ self.root)[..., 0, :] * (-log_precision / 2).exp()
        return torch.cat([self.loc + offsets, log_precision], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        log_precision, size = value[..., -1], self.loc.shape[-1]
        distance = log_precision.exp() * self.squared_distance(value[..., :-1])
        normal = (size * (log_precision - math.log(2 * math.pi)) - distance) / 2 + self._log_det
        return normal + self.noise.log_prob(log_precision)


@register_kl(NormalGamma, NormalGamma)
def _kl_normal_gamma(q: NormalGamma, p: NormalGamma) -> Tensor:
    trace = (q.root @ p.precision_tril).square().sum((-2, -1)) - q.loc.shape[-1]
    distance = q.noise.expected_exp * p.squared_distance(q.loc)
    return kl_divergence(q.noise, p.noise) + (trace + distance) / 2 + q._log_det - p._log_det
