"""Functions of concentrations that the distributions share. Callers pass float64."""

import torch
from torch import Tensor

_STIRLING = 1e3  # beyond this, differences of lgamma or digamma lose more than a short series does


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    """``log B(a, b)``."""
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def beta_expected_logs(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """``E log v`` and ``E log(1 − v)`` for ``v ~ Beta(a, b)``."""
    total = (a + b).digamma()
    return a.digamma() - total, b.digamma() - total


def log_rising(x: Tensor, n: Tensor | float) -> Tensor:
    """``log x(x + 1)…(x + n − 1) = log Γ(x + n) − log Γ(x)``, accurate however large ``x`` is."""
    y = x.clamp(min=_STIRLING)
    series = (y - 0.5) * (n / y).log1p() + n * ((y + n).log() - 1) - n / y / (12 * (y + n))
    return torch.where(x > _STIRLING, series, (x + n).lgamma() - x.lgamma())


def lgamma_from_log(log_x: Tensor) -> Tensor:
    """``log Γ(x) = log Γ(x + 1) − log x`` given ``log x``, where ``x`` may underflow."""
    return (log_x.exp() + 1).lgamma() - log_x


def log_rising_from_log(log_x: Tensor, n: Tensor) -> Tensor:
    """:func:`log_rising` given ``log x``, where ``x`` may underflow."""
    return torch.where(n > 0, log_rising(log_x.exp() + 1, n) + log_x - log_shifted(log_x, n), 0)


def log_shifted(log_x: Tensor, n: Tensor) -> Tensor:
    """``log(x + n)`` given ``log x``, where ``x`` may underflow and ``n`` may be zero."""
    return torch.where(n > 0, (log_x.exp() + n.where(n > 0, 1)).log(), log_x)


def harmonic(x: Tensor, n: Tensor | float) -> Tensor:
    """``Σ_{i<n} 1/(x + i) = ψ(x + n) − ψ(x)``, accurate however large ``x`` is."""
    y = x.clamp(min=_STIRLING)
    gap = n / y / (y + n)
    series = (n / y).log1p() + gap * (0.5 + (1 / y + 1 / (y + n)) / 12)
    return torch.where(x > _STIRLING, series, (x + n).digamma() - x.digamma())


def times_log(factor: Tensor, log_x: Tensor) -> Tensor:
    """``factor · log x``, taking ``0 · log 0`` as 0."""
    return factor * log_x.where(log_x.isfinite() | (factor != 0), 0)


def later_sums(values: Tensor) -> Tensor:
    """``Σ_{j≥k} values_j`` along the last dimension."""
    return values.flip(-1).cumsum(-1).flip(-1)
