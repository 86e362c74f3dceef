"""Brownian motion, as a kernel."""

from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from torchbnp.gp.kernels.variance import VarianceKernel
from torchbnp.gp.rows import Called, Rows


class WienerKernel(VarianceKernel):
    """``σ² min(s, t)``, for times measured from ``start``.

    Before ``start`` it is an independent Wiener process that runs backwards. Several columns
    multiply, which gives the Brownian sheet.

    Args:
        start: The time at which the process equals its mean.
        **kwargs: ``variance`` (``σ²``, per unit of time), ``variance_prior`` and GPyTorch's
            ``active_dims``.
    """

    start: Tensor

    def __init__(self, start: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.register_buffer("start", torch.tensor(start, dtype=torch.float64))

    def unit_rows(self, x: Tensor) -> Rows:
        return Rows.of(Called(x - self.start, _SHARED_TIME))


class _SharedTime(Kernel):
    """The length that the intervals from 0 to ``s`` and from 0 to ``t`` have in common."""

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        s, t = (x1, x2) if diag else (x1.unsqueeze(-2), x2.unsqueeze(-3))
        return (torch.minimum(s, t).relu() + torch.minimum(-s, -t).relu()).prod(-1)


_SHARED_TIME = _SharedTime()
