"""A Dirichlet distribution that stays right at extreme concentrations, and its algebra."""

from collections.abc import Sequence
from typing import Any

import pyro.distributions
import torch
from torch import Tensor
from torch.distributions import constraints, kl_divergence, register_kl
from torch.nn.functional import pad

from torchbnp.distributions.beta import Beta
from torchbnp.distributions.beta_sticks import BetaSticks
from torchbnp.distributions.log_sampling import rsample_log_dirichlet
from torchbnp.distributions.parameters import (
    as_counts,
    as_indices,
    as_parameters,
    finite_positive,
)
from torchbnp.distributions.rounding import exact_log, weights_from_logs
from torchbnp.distributions.special import later_sums, times_log


class Dirichlet(pyro.distributions.Dirichlet):
    """A drop-in for torch's and Pyro's ``Dirichlet``, with density ``∝ Π w_k^(α_k − 1)``.

    It samples in log space and does its arithmetic in float64, whatever the parameters' dtype.

    Args:
        concentration: ``α``, of shape ``... x K``. Below, ``α₀`` is its sum.
    """

    arg_constraints = {"concentration": constraints.independent(finite_positive, 1)}

    def __init__(self, concentration: Any, validate_args: bool | None = None) -> None:
        super().__init__(as_parameters(concentration)[0], validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Dirichlet":
        return super().expand(batch_shape, self._get_checked_instance(Dirichlet, _instance))

    def rsample_log(self, sample_shape: Any = ()) -> Tensor:
        """Reparameterised log-weights, which never underflow."""
        return self._rsample_log(sample_shape).to(self.concentration.dtype)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return weights_from_logs(self._rsample_log(sample_shape), self.concentration.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        alpha, logs = self.concentration.double(), exact_log(value)
        if value.dtype != torch.float64:  # α₀ would multiply the rounding error of the sum
            logs = logs - value.detach().sum(-1, keepdim=True, dtype=torch.float64).log()
        density = (times_log(alpha - 1, logs) - alpha.lgamma()).sum(-1) + alpha.sum(-1).lgamma()
        return density.to(torch.promote_types(self.concentration.dtype, value.dtype))

    def entropy(self) -> Tensor:
        return _sticks(self).entropy().to(self.concentration.dtype)

    @property
    def expected_log_weights(self) -> Tensor:
        """``E log w_k = ψ(α_k) − ψ(α₀)``."""
        alpha = self.concentration.double()
        return (alpha.digamma() - alpha.sum(-1, True).digamma()).to(self.concentration.dtype)

    @property
    def variance(self) -> Tensor:
        return Beta(self.concentration, self._others(), validate_args=False).variance

    @property
    def covariance_matrix(self) -> Tensor:
        """``(diag(m) − m mᵀ)/(α₀ + 1)`` for the mean ``m``, of shape ``... x K x K``."""
        mean, total = self.mean, self.concentration.sum(-1)[..., None, None]
        covariance = -mean[..., :, None] * mean[..., None, :] / (total + 1)
        return covariance.diagonal_scatter(self.variance, dim1=-2, dim2=-1)

    def marginal(self, index: int | slice | Sequence[int] | Tensor = slice(None)) -> Beta:
        """The law ``Beta(α_k, α₀ − α_k)`` of each coordinate in ``index``; by default, of all."""
        return Beta(self.concentration[..., index], self._others()[..., index], self._validate_args)

    def aggregate(self, groups: Sequence[Sequence[int]]) -> "Dirichlet":
        """The law of the sums over ``groups``, which must name each coordinate exactly once."""
        size = self.event_shape[0]
        members = [as_indices(group, size, "each group") for group in groups]
        if sorted(index for group in members for index in group) != list(range(size)):
            raise ValueError(f"groups must name each of the {size} coordinates exactly once")
        sums = [self.concentration[..., group].sum(-1) for group in members]
        return Dirichlet(torch.stack(sums, -1), self._validate_args)

    def renormalized(self, indices: Sequence[int]) -> "Dirichlet":
        """The law of these coordinates divided by their sum, which is independent of the rest."""
        kept = as_indices(indices, self.event_shape[0])
        return Dirichlet(self.concentration[..., kept], self._validate_args)

    def sticks(self) -> BetaSticks:
        """The same law, built stick by stick: ``v_k ~ Beta(α_k, Σ_{j>k} α_j)``."""
        return _sticks(self, self.concentration.dtype, self._validate_args)

    def posterior(self, counts: Any) -> "Dirichlet":
        """The law given ``... x K`` counts of draws: ``Dirichlet(α + n)``."""
        alpha = self.concentration
        n = as_counts(counts, alpha, self.event_shape[0], self._validate_args)
        return Dirichlet((alpha + n).to(alpha.dtype), self._validate_args)

    def log_marginal(self, counts: Any) -> Tensor:
        """``log E Π w_k^{n_k}``: the log-probability of one sequence of draws with these counts."""
        sticks = _sticks(self, validate_args=self._validate_args)
        return sticks.log_marginal(counts).to(self.concentration.dtype)

    def conjugate_update(self, other: torch.distributions.Dirichlet) -> tuple["Dirichlet", Tensor]:
        """Pyro's product of two densities: the normalised product, and the log of its constant."""
        p, q = (pyro.distributions.Dirichlet(d.concentration.double()) for d in (self, other))
        product, log_constant = p.conjugate_update(q)
        dtype = self.concentration.dtype
        return Dirichlet(product.concentration.to(dtype)), log_constant.to(dtype)

    def _others(self) -> Tensor:
        """``α₀ − α_k``, without the subtraction, which would lose small entries."""
        alpha = self.concentration
        return pad(alpha[..., :-1].cumsum(-1), (1, 0)) + pad(later_sums(alpha[..., 1:]), (0, 1))

    def _rsample_log(self, sample_shape: Any) -> Tensor:
        return rsample_log_dirichlet(
            self.concentration.double(), self._extended_shape(sample_shape)
        )


def _sticks(
    law: Any, dtype: torch.dtype = torch.float64, validate_args: bool = False
) -> BetaSticks:
    if isinstance(law, BetaSticks):
        return law
    alpha = law.concentration.to(dtype)
    return BetaSticks(alpha[..., :-1], later_sums(alpha[..., 1:]), validate_args)


@register_kl(Dirichlet, Dirichlet)
@register_kl(Dirichlet, torch.distributions.Dirichlet)
@register_kl(torch.distributions.Dirichlet, Dirichlet)
@register_kl(torch.distributions.Dirichlet, BetaSticks)
@register_kl(BetaSticks, torch.distributions.Dirichlet)
def _kl_dirichlet(p: Any, q: Any) -> Tensor:
    dtypes = (
        (x.concentration1 if isinstance(x, BetaSticks) else x.concentration).dtype for x in (p, q)
    )
    return kl_divergence(_sticks(p), _sticks(q)).to(torch.promote_types(*dtypes))
