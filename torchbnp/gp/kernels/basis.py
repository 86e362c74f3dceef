"""Bayesian linear regression on basis functions, as a kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchbnp.gp.kernels.variance import VarianceKernel
from torchbnp.gp.rows import Rows


class BasisKernel(VarianceKernel):
    """``σ² φ(x)ᵀφ(x')``: the function ``wᵀφ(x)`` with weights ``w ~ N(0, σ² I)``.

    ``GPRegression.weight_posterior`` gives the posterior over ``w``.

    Args:
        basis: ``φ``, from ``N x D`` inputs to ``N x R`` features.
        **kwargs: ``variance`` (``σ²``), ``variance_prior`` and GPyTorch's ``active_dims``.
    """

    def __init__(self, basis: Callable[[Tensor], Tensor], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.basis = basis

    def unit_rows(self, x: Tensor) -> Rows:
        return Rows.linear(self.features(x))

    def features(self, x: Tensor) -> Tensor:
        """``φ(x)``, from ``... x N x D`` to ``... x N x R``."""
        flat = x.flatten(end_dim=-2)
        features = torch.as_tensor(self.basis(flat), dtype=torch.float64, device=x.device)
        if features.ndim not in (1, 2) or len(features) != len(flat):
            raise ValueError(
                f"the basis must give a row of features for each of {len(flat)} rows, "
                f"but gave shape {tuple(features.shape)}"
            )
        return features.reshape(*x.shape[:-1], -1)
