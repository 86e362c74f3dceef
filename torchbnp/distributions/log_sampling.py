"""Reparameterised Gamma, Beta and Dirichlet draws in log space. Callers pass float64."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchbnp.distributions.eager import is_eager, worth_a_branch
from torchbnp.memory import require_memory

_FEW = 500  # up to this many draws, the time goes on calls rather than on arithmetic


def rsample_log_gamma(concentration: Tensor, shape: torch.Size) -> Tensor:
    """Logs of ``Gamma(a, 1)`` draws, as ``log Gamma(a + 1) + log(U)/a``, which cannot underflow."""
    require_draws(shape.numel(), concentration.device)
    if worth_a_branch(concentration, shape.numel()) and concentration.min() >= 0.5:
        return _gamma(concentration, shape).log()
    boosted = _gamma(concentration + 1, shape)
    return torch.addcdiv(boosted.log(), log_uniform(shape, concentration.device), concentration)


def rsample_logit_beta(a: Tensor, b: Tensor, shape: torch.Size) -> Tensor:
    """Logits of ``Beta(a, b)`` draws, for ``a`` and ``b`` of one shape: log-ratios of Gammas."""
    if shape.numel() > _FEW:  # apart, each may take its own shortcut
        return rsample_log_gamma(a, shape) - rsample_log_gamma(b, shape)
    return rsample_log_gamma(torch.stack([b, a], -1), shape + (2,)).diff().squeeze(-1)


def rsample_gem_fractions(concentration: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """``log v`` and ``log(1 − v)`` for ``v ~ Beta(1, α)``, by inversion: ``1 − v = U^(1/α)``."""
    require_draws(shape.numel(), concentration.device)
    left = log_uniform(shape, concentration.device) / concentration
    return (-left.expm1()).log(), left


def rsample_log_dirichlet(concentration: Tensor, shape: torch.Size) -> Tensor:
    """Logs of ``Dirichlet(α)`` draws: normalised Gamma draws."""
    return rsample_log_gamma(concentration, shape).log_softmax(-1)


def log_uniform(shape: torch.Size, device: torch.device) -> Tensor:
    """Logs of uniform draws, in float64: finite and strictly negative."""
    return torch.rand(shape, dtype=torch.float64, device=device).clamp(min=2.0**-54).log_()


def least_concentration(dtype: torch.dtype) -> float:
    """The smallest concentration whose log-draws, and their gradients, ``dtype`` can hold."""
    return 1e-100 if dtype == torch.float64 else 1e-30


def require_draws(count: int, device: torch.device) -> None:
    """Refuse to draw more weights than memory holds, with the float64 steps that lead to them."""
    if is_eager() and count > _FEW:
        require_memory(48 * count, device, f"Drawing {count:,} weights", "Ask for fewer.")


def _gamma(concentration: Tensor, shape: torch.Size) -> Tensor:
    use_numpy = worth_a_branch(concentration, shape.numel())
    return (_NumPyGamma.apply if use_numpy else torch._standard_gamma)(concentration.expand(shape))


class _NumPyGamma(torch.autograd.Function):
    """NumPy's Gamma sampler, which is the faster on a CPU, with torch's seed and gradient."""

    @staticmethod
    def forward(ctx: Any, concentration: Tensor) -> Tensor:
        generator = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
        draws = torch.from_numpy(generator.standard_gamma(concentration.detach().numpy()))
        ctx.save_for_backward(concentration, draws)
        return draws

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * torch._standard_gamma_grad(*ctx.saved_tensors)
