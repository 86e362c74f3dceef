"""Kernels whose one hyperparameter is a variance."""

import math
from abc import abstractmethod
from typing import Any

import torch
from gpytorch.priors import Prior
from torch import Tensor, nn

from torchbnp.gp.expansion import RowKernel
from torchbnp.gp.rows import Rows


class VarianceKernel(RowKernel):
    """``variance`` times a fixed kernel."""

    def __init__(
        self, variance: float = 1.0, variance_prior: Prior | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.log_variance = nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.variance = variance
        if variance_prior is not None:
            self.register_prior("variance_prior", variance_prior, _variance)

    @abstractmethod
    def unit_rows(self, x: Tensor) -> Rows:
        """The rows at a variance of 1."""

    @property
    def variance(self) -> Any:
        return self.log_variance.exp()

    @variance.setter
    def variance(self, value: Any) -> None:
        if not 0 < value < math.inf:
            raise ValueError(f"variance must be positive and finite, not {value!r}")
        self.log_variance.data.fill_(math.log(value))

    def rows(self, x: Tensor, origin: Tensor) -> Rows:
        return self.unit_rows(x).scaled(self.variance.sqrt())


def _variance(kernel: VarianceKernel) -> Tensor:
    return kernel.variance
