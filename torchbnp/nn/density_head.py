"""Conditional densities by dependent stick-breaking (Ren, Du, Carin and Dunson 2011)."""

import math
from typing import Any, Literal, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn
from torch.distributions import constraints

from torchbnp.distributions import GEM, log_stick_weights
from torchbnp.distributions.normal_wishart import invert_tril
from torchbnp.distributions.parameters import expanded
from torchbnp.inputs import as_count
from torchbnp.nn.latent_mixture import result_dtype

_LOG_SCALE_LIMIT = 20.0  # within which squared residuals stay finite in float32


class DensityHead(nn.Module):
    """From ``... x in_features`` to the law of a target with ``out_features`` columns.

    That law is a Gaussian mixture whose logit sticks, means and log-scales are linear in the
    features, so its number of modes can differ from one input to the next. Like any output layer,
    it trains best on targets whose scale is near one.

    Args:
        in_features: The size of the input.
        out_features: The size of the target.
        truncation: The number of components.
        covariance: ``"diag"``, or ``"full"`` for correlations within a component.
        concentration: The weights start at the mean of a GEM with this concentration.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        truncation: int = 16,
        *,
        covariance: Literal["diag", "full"] = "diag",
        concentration: float = 4.0,
    ) -> None:
        super().__init__()
        if covariance not in ("diag", "full"):
            raise ValueError(f"covariance must be 'diag' or 'full', not {covariance!r}")
        self.in_features = as_count(in_features, "in_features")
        self.out_features = dim = as_count(out_features, "out_features")
        self.truncation, self.covariance = as_count(truncation, "truncation"), covariance
        slots, shears = self.truncation, dim * dim if covariance == "full" else 0
        self._sizes = [slots - 1, slots * dim, slots * dim, slots * shears]
        self.linear = nn.Linear(self.in_features, sum(self._sizes))
        prior = GEM(float(concentration), slots, validate_args=True)
        with torch.no_grad():
            sticks, means, _, shear = self.linear.bias.split(self._sizes)
            sticks.copy_(prior.logit_sticks().mode)
            means.normal_()  # components that start alike are slow to part
            shear.zero_()
            self.linear.weight.split(self._sizes)[-1].zero_()

    def forward(self, features: Tensor) -> "GaussianMixture":
        free, shape = self.linear(features), (self.truncation, self.out_features)
        sticks, means, log_scales, shear = free.to(result_dtype(free)).split(self._sizes, -1)
        log_scales = _LOG_SCALE_LIMIT * (log_scales / _LOG_SCALE_LIMIT).tanh()
        return GaussianMixture(
            log_stick_weights(sticks),
            means.unflatten(-1, shape),
            log_scales.unflatten(-1, shape),
            shear.unflatten(-1, (*shape, -1)).tril(-1) if self.covariance == "full" else None,
        )

    def extra_repr(self) -> str:
        return f"truncation={self.truncation}, covariance={self.covariance!r}"


class GaussianMixture(TorchDistribution):
    """What a :class:`DensityHead` returns: for each row, ``T`` Gaussians in ``D`` columns.

    In component ``k``, ``(I + shear_k)(y − means_k)`` has independent normal entries with
    standard deviations ``exp(log_scales_k)``.

    Args:
        log_weights: ``... x T``.
        means: ``... x T x D``.
        log_scales: ``... x T x D``.
        shear: ``... x T x D x D`` and strictly lower triangular, or ``None`` for zero.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector

    def __init__(
        self, log_weights: Tensor, means: Tensor, log_scales: Tensor, shear: Tensor | None
    ) -> None:
        self.log_weights, self.means = log_weights, means
        self.log_scales, self.shear = log_scales, shear
        super().__init__(means.shape[:-2], means.shape[-1:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        shear = {} if self.shear is None else {"shear": 3}
        return expanded(self, batch_shape, log_weights=1, means=2, log_scales=2, **shear)

    @property
    def weights(self) -> Tensor:
        return self.log_weights.exp()

    @property
    def mean(self) -> Tensor:
        return (self.weights[..., None] * self.means).sum(-2)

    @property
    def variance(self) -> Tensor:
        within = (2 * self.log_scales).exp()
        if self.shear is not None:
            within = (_unshear(self.shear).square() * within[..., None, :]).sum(-1)
        between = (self.means - self.mean[..., None, :]).square()
        return (self.weights[..., None] * (within + between)).sum(-2)

    def log_prob(self, value: Tensor) -> Tensor:
        dim = self.event_shape[0]
        if value.shape[-1:] != (dim,):
            hint = "; for one column, pass y[..., None]" if dim == 1 else ""
            raise ValueError(f"y must have shape (..., {dim}), not {tuple(value.shape)}{hint}")
        offsets = value[..., None, :] - self.means
        if self.shear is not None:
            offsets = offsets + (self.shear * offsets[..., None, :]).sum(-1)
        energies = ((offsets / self.log_scales.exp()).square() / 2 + self.log_scales).sum(-1)
        return (self.log_weights - energies).logsumexp(-1) - dim / 2 * math.log(2 * math.pi)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        law = self.expand((*sample_shape, *self.batch_shape))
        gumbel = -torch.empty_like(law.log_weights).exponential_().log()
        chosen = (law.log_weights + gumbel).argmax(-1)[..., None, None]
        means, log_scales = (p.take_along_dim(chosen, -2) for p in (law.means, law.log_scales))
        offsets = torch.randn_like(means) * log_scales.exp()
        if law.shear is not None:
            shear = law.shear.take_along_dim(chosen[..., None], -3)
            offsets = (_unshear(shear) * offsets[..., None, :]).sum(-1)
        return (means + offsets)[..., 0, :]


def _unshear(shear: Tensor) -> Tensor:
    """``(I + shear)⁻¹``."""
    return invert_tril(shear + torch.eye(shear.shape[-1], dtype=shear.dtype, device=shear.device))
