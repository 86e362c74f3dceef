"""The conjugate prior of a rate, on the real line."""

from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints, register_kl

from torchbnp.distributions.log_sampling import rsample_log_gamma
from torchbnp.distributions.parameters import as_parameters, expanded, finite_positive


class LogGamma(TorchDistribution):
    """The law of ``log λ`` for ``λ ~ Gamma(concentration, rate)``. Draws never underflow."""

    arg_constraints = {"concentration": finite_positive, "rate": finite_positive}
    support = constraints.real
    has_rsample = True

    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = torch.broadcast_tensors(*as_parameters(concentration, rate))
        super().__init__(self.rate.shape, validate_args=validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "LogGamma":
        return expanded(self, batch_shape, concentration=0, rate=0)

    def __getitem__(self, index: Any) -> "LogGamma":
        return LogGamma(self.concentration[index], self.rate[index], validate_args=False)

    @property
    def mean(self) -> Tensor:
        """``E log λ``."""
        return self.concentration.digamma() - self.rate.log()

    @property
    def variance(self) -> Tensor:
        return self.concentration.polygamma(1)

    @property
    def expected_exp(self) -> Tensor:
        """``E λ``."""
        return self.concentration / self.rate

    @property
    def log_normalizer(self) -> Tensor:
        """``log ∫ λ^(concentration − 1) exp(−rate λ) dλ``."""
        return self.concentration.lgamma() - self.concentration * self.rate.log()

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        draws = rsample_log_gamma(self.concentration.double(), self._extended_shape(sample_shape))
        return draws.to(self.rate.dtype) - self.rate.log()

    def log_prob(self, value: Tensor) -> Tensor:
        return self.concentration * value - self.rate * value.exp() - self.log_normalizer


@register_kl(LogGamma, LogGamma)
def _kl_log_gamma(q: LogGamma, p: LogGamma) -> Tensor:
    dtype = q.rate.dtype
    q, p = (LogGamma(law.concentration.double(), law.rate.double(), False) for law in (q, p))
    linear = (q.concentration - p.concentration) * q.mean - (q.rate - p.rate) * q.expected_exp
    return (linear + p.log_normalizer - q.log_normalizer).to(dtype)
