"""Functions of concentrations that the distributions share. Callers pass float64."""

import torch
from torch import Tensor


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    """``log B(a, b)``."""
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def beta_expected_logs(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """``E log v`` and ``E log(1 − v)`` for ``v ~ Beta(a, b)``."""
    total = (a + b).digamma()
    return a.digamma() - total, b.digamma() - total


def rsample_log_gamma(concentration: Tensor, shape: torch.Size) -> Tensor:
    """Logs of ``Gamma(a, 1)`` draws, as ``log Gamma(a + 1) + log(U)/a``, which cannot underflow.

    Source: Marsaglia and Tsang (2000), section 6.
    """
    boosted = torch._standard_gamma((concentration + 1).expand(shape))
    return boosted.log() + log_uniform(shape, concentration.device) / concentration


def log_uniform(shape: torch.Size, device: torch.device) -> Tensor:
    """Logs of uniform draws, in float64: finite and strictly negative."""
    return torch.rand(shape, dtype=torch.float64, device=device).clamp_(min=2.0**-54).log_()
