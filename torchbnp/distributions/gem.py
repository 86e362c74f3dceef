"""The weights of a Dirichlet or Pitman–Yor process, and how many of them to keep."""

import bisect
import math
import numbers
from typing import Any, Self

import torch
from torch import Tensor

from torchbnp.distributions.beta_sticks import BetaSticks
from torchbnp.distributions.log_sampling import require_draws, rsample_gem_fractions
from torchbnp.distributions.parameters import (
    expanded,
    pitman_yor_constraints,
    pitman_yor_parameters,
    validating,
)
from torchbnp.distributions.special import log_rising
from torchbnp.inputs import as_count

_MOST_STICKS = 2**53


class GEM(BetaSticks):
    """Stick-breaking weights with ``v_k ~ Beta(1 − d, α + k·d)``, for ``k = 1, …, T − 1``.

    The last of the ``T`` weights is the stick that remains. :func:`truncation_for` chooses ``T``.

    Args:
        concentration: ``α > −d``. A larger one spreads the mass over more weights.
        truncation: ``T``.
        discount: ``0 ≤ d < 1``. Zero gives the Dirichlet process, whose weights decay
            geometrically; otherwise they decay as the power ``k^(−1/d)``.
    """

    arg_constraints = pitman_yor_constraints

    def __init__(
        self,
        concentration: Any,
        truncation: int,
        discount: Any = 0.0,
        validate_args: bool | None = None,
    ) -> None:
        alpha, d = pitman_yor_parameters(concentration, discount, validate_args)
        self.concentration, self.discount = alpha, d
        self._undiscounted = isinstance(discount, numbers.Real) and discount == 0
        truncation = as_count(truncation, "truncation")
        require_draws(truncation * d.numel(), d.device)
        k = torch.arange(1, truncation, dtype=d.dtype, device=d.device)
        alpha, d = alpha.unsqueeze(-1), d.unsqueeze(-1)
        self._store(1 - d, torch.addcmul(alpha, k, d), validate_args=False)
        self._validate_args = validating(validate_args)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, truncation: {self.truncation})"

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        return expanded(super().expand(batch_shape), batch_shape, concentration=0, discount=0)

    def _log_normalizers(self) -> Tensor:
        if self._undiscounted:
            return -self.concentration0.double().log()
        return super()._log_normalizers()

    def _rsample_logits(self, sample_shape: Any) -> Tensor:
        if not self._undiscounted:
            return super()._rsample_logits(sample_shape)
        taken, left = self._rsample_fractions(sample_shape)
        return taken - left

    def _rsample_fractions(self, sample_shape: Any) -> tuple[Tensor, Tensor]:
        if not self._undiscounted:
            return super()._rsample_fractions(sample_shape)
        shape = torch.Size(sample_shape) + self.concentration0.shape
        return rsample_gem_fractions(self.concentration.double().unsqueeze(-1), shape)


def truncation_for(
    concentration: Any, error: float, discount: Any = 0.0, *, num_draws: int = 1
) -> int:
    """The least truncation whose last weight, the remaining stick, has mean at most ``error``.

    That mean is ``Π_{k<T} (α + k·d)/(α + 1 + (k − 1)·d)``. With ``num_draws`` it is held to
    ``error/num_draws``, so that the chance that the truncation changes any of that many draws is
    at most ``error``. For a batch of parameters, the result serves them all.
    """
    if not 0 < error < 1:
        raise ValueError(f"error must be between 0 and 1, not {error}")
    limit = math.log(error / as_count(num_draws, "num_draws"))
    precise = torch.as_tensor(concentration, dtype=torch.float64)
    alpha, d = pitman_yor_parameters(precise, discount, validate_args=True)

    def is_enough(sticks: int) -> bool:
        return bool(_log_mean_remainder(alpha, d, sticks).max() <= limit * (1 - 1e-14))

    sticks = bisect.bisect_left(range(_MOST_STICKS), True, key=is_enough)
    if sticks == _MOST_STICKS:
        raise ValueError(
            f"an error of {error:g} needs more than {_MOST_STICKS:.0e} sticks with these "
            "parameters; ChineseRestaurant needs no truncation"
        )
    return sticks + 1


def _log_mean_remainder(alpha: Tensor, d: Tensor, sticks: float) -> Tensor:
    # The product is (x)_m/(x + g)_m = (x)_g/(x + m)_g; the shorter factorials cancel less.
    x, gap = alpha / d + 1, 1 / d - 1
    shorter, longer = gap.clamp(max=float(sticks)), gap.clamp(min=float(sticks))
    discounted = log_rising(x, shorter) - log_rising(x + longer, shorter)
    return torch.where(d > 1e-100, discounted, -sticks * (1 / alpha).log1p())
