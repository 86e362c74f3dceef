"""A kernel on the features that a network learns (Wilson et al. 2016)."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from gpytorch.kernels import Kernel, MaternKernel, ScaleKernel
from torch import Tensor, nn

from torchbnp.gp.data import centre_and_scale
from torchbnp.gp.expansion import RowKernel, expand
from torchbnp.gp.rows import Rows
from torchbnp.state import keeping_dtype


class DeepKernel(RowKernel):
    """``k(g(x), g(x'))`` for a network ``g``.

    The network runs once on all rows and keeps its own dtype; its features become float64.

    Args:
        network: From ``N x D`` rows to ``N x ...`` features.
        base_kernel: ``k``; by default a scaled Matérn-5/2.
        standardize: Whether the network sees columns with the training data's mean removed and
            its deviation divided out. Turn it off for a network trained on raw inputs.
        **kwargs: GPyTorch's ``active_dims``.
    """

    centre: Tensor
    scale: Tensor

    def __init__(
        self,
        network: nn.Module,
        base_kernel: Kernel | None = None,
        standardize: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(network, nn.Module):
            raise TypeError(f"network must be a torch.nn.Module, not {type(network).__name__}")
        self.network = network
        self.base_kernel = ScaleKernel(MaternKernel()) if base_kernel is None else base_kernel
        self.base_kernel.double()
        self.standardize = standardize
        self.register_buffer("centre", torch.zeros(1, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(1, dtype=torch.float64))

    def calibrate(self, x: Tensor) -> None:
        if self.standardize:
            self.centre, self.scale = centre_and_scale(x)

    def features(self, x: Tensor) -> Tensor:
        """``g(x)``, from ``... x N x D`` to ``... x N x F``."""
        dtype = next((p.dtype for p in self.network.parameters()), torch.float64)
        z = ((x - self.centre) / self.scale).flatten(end_dim=-2)
        features = self.network(z.to(dtype))
        if not isinstance(features, Tensor) or features.shape[:1] != z.shape[:1]:
            raise ValueError("the network must return a tensor with a row for each input row")
        return features.double().reshape(*x.shape[:-1], -1)

    def rows(self, x: Tensor, origin: Tensor) -> Rows:
        features = self.features(x)
        return expand(self.base_kernel, features, features.new_zeros(features.shape[-1]))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "DeepKernel":
        """Follow ``.to(device)``, and leave dtypes alone."""
        return super()._apply(keeping_dtype(fn))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in ("centre", "scale"):  # their width is that of the data
            if prefix + name in state_dict:
                setattr(self, name, self.centre.new_empty(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *args)


def perceptron(widths: Sequence[int]) -> nn.Sequential:
    """Float64 linear layers of these widths, from the input's on, with SiLU between them."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out, dtype=torch.float64), nn.SiLU()]
    return nn.Sequential(*layers[:-1])
