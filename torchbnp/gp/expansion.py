"""From any GPyTorch kernel to :class:`Rows`."""

import math
from abc import abstractmethod
from functools import reduce
from operator import add, mul
from typing import Any

import torch
from gpytorch import kernels
from gpytorch.kernels import Kernel
from torch import Tensor

from torchbnp.gp.rows import Called, Rows


class RowKernel(Kernel):
    """A GPyTorch kernel that is defined by its :class:`Rows`."""

    @abstractmethod
    def rows(self, x: Tensor, origin: Tensor) -> Rows:
        """Expand ``... x N x D`` inputs. ``origin`` (``D``) is as in :func:`expand`."""

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        if params.get("last_dim_is_batch"):
            raise NotImplementedError(f"{type(self).__name__} has no last_dim_is_batch mode")
        origin = origin_of(x2)
        a = self.rows(x1.double(), origin)
        if torch.equal(x1, x2) and (x1 is x2 or not x2.requires_grad):
            return a.variance() if diag else a.covariance(a)
        b = self.rows(x2.double(), origin)
        if diag:
            a, b = (rows.map(lambda tensor: tensor.unsqueeze(-2)) for rows in (a, b))
        return a.covariance(b)[..., 0, 0] if diag else a.covariance(b)


def origin_of(x: Tensor) -> Tensor:
    """A point among the rows of ``x``."""
    return x.detach().flatten(end_dim=-2).double().mean(0)


def active_columns(kernel: Kernel, x: Tensor) -> Tensor:
    return x if kernel.active_dims is None else x.index_select(-1, kernel.active_dims)


def expand(kernel: Kernel, x: Tensor, origin: Tensor) -> Rows:
    """The rows of ``x`` under ``kernel``.

    Stationary kernels measure from ``origin``, so that large inputs such as Unix times lose no
    digits. Rows can be compared only if they were expanded from the same origin.
    """
    return expand_active(kernel, active_columns(kernel, x), active_columns(kernel, origin))


def expand_active(kernel: Kernel, x: Tensor, origin: Tensor) -> Rows:
    """As :func:`expand`, for inputs already cut down to the kernel's ``active_dims``."""
    if isinstance(kernel, RowKernel):
        return kernel.rows(x, origin)
    if kernel.ard_num_dims not in (None, x.shape[-1]):
        raise ValueError(
            f"the {type(kernel).__name__} has ard_num_dims={kernel.ard_num_dims}, "
            f"but its input has {x.shape[-1]} column(s)"
        )
    match type(kernel):  # the exact type, since a subclass may compute anything
        case kernels.ScaleKernel:
            return expand_active(kernel.base_kernel, x, origin).scaled(kernel.outputscale.sqrt())
        case kernels.AdditiveKernel:
            return reduce(add, (expand(part, x, origin) for part in kernel.kernels))
        case kernels.ProductKernel:
            return reduce(mul, (expand(part, x, origin) for part in kernel.kernels))
        case kernels.RBFKernel:
            return Rows.stationary((x - origin) / kernel.lengthscale)
        case kernels.MaternKernel:
            return Rows.stationary((x - origin) / kernel.lengthscale, float(kernel.nu))
        case kernels.PeriodicKernel:
            circle = on_circle((x - origin) / kernel.period_length)
            return Rows.stationary((circle / kernel.lengthscale.sqrt().unsqueeze(-1)).flatten(-2))
        case kernels.LinearKernel:
            return Rows.linear(x * kernel.variance.sqrt())
    return Rows.of(Called(x, kernel))


def on_circle(cycles: Tensor) -> Tensor:
    """``(cos 2πc, sin 2πc)`` in a new last dimension. Squared chords are ``4 sin² π(c − c')``."""
    angle = 2 * math.pi * cycles
    return torch.stack([angle.cos(), angle.sin()], dim=-1)
