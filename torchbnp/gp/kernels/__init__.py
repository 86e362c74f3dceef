"""Covariance functions that GPyTorch lacks. Each is a ``gpytorch.kernels.Kernel``."""

from torchbnp.gp.kernels.basis import BasisKernel
from torchbnp.gp.kernels.composite import CompositeKernel
from torchbnp.gp.kernels.deep import DeepKernel
from torchbnp.gp.kernels.wiener import WienerKernel

__all__ = ["BasisKernel", "CompositeKernel", "DeepKernel", "WienerKernel"]
