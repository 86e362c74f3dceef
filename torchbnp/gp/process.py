"""A Gaussian process with observation noise, before it meets data."""

from typing import NamedTuple

import gpytorch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import Mean
from torch import Tensor

from torchbnp.gp.data import Data
from torchbnp.gp.expansion import RowKernel, expand, origin_of
from torchbnp.gp.pairwise import sliceable
from torchbnp.gp.rows import Rows


class Moments(NamedTuple):
    """A function at ``M`` inputs. ``spread`` is its variances, or its ``M x M`` covariance."""

    mean: Tensor
    spread: Tensor
    prior_variance: Tensor


class Process(NamedTuple):
    """``y = f(x) + ε``, with ``f ~ GP(mean, scale² · kernel)`` and ``ε`` from ``likelihood``."""

    mean: Mean
    kernel: Kernel
    likelihood: GaussianLikelihood
    scale: Tensor

    @property
    def modules(self) -> tuple[gpytorch.Module, ...]:
        return self.mean, self.likelihood, self.kernel

    def rows(self, x: Tensor, origin: Tensor | None = None) -> Rows:
        return expand(self.kernel, x, origin_of(x) if origin is None else origin).scaled(self.scale)

    def moments(self, x: Tensor, joint: bool) -> Moments:
        rows = sliceable(self.rows(x))
        variance = rows.variance()
        return Moments(self.mean(x).clone(), rows.covariance(rows) if joint else variance, variance)

    def residual(self, data: Data) -> Tensor:
        mean = self.mean(data.x)
        if mean.shape != data.y.shape:
            raise ValueError(
                f"the mean must give one value for each of {len(data.y)} rows, "
                f"but gave shape {tuple(mean.shape)}"
            )
        return data.y - mean

    def noise(self, data: Data) -> Tensor:
        return (self.likelihood.noise if data.noise is None else data.noise).expand_as(data.y)


class ProcessKernel(RowKernel):
    """A process's covariance in the targets' units, for GPyTorch's lazy evaluation."""

    def __init__(self, process: Process) -> None:
        super().__init__()
        self.process = process

    def rows(self, x: Tensor, origin: Tensor) -> Rows:
        return self.process.rows(x, origin)
