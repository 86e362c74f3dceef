"""Exact Gaussian process regression, on GPyTorch."""

from torchbnp.gp.evidence import ExactMarginalLogLikelihood
from torchbnp.gp.gram import JitterWarning, NotPositiveDefiniteError
from torchbnp.gp.kernels import BasisKernel, CompositeKernel, DeepKernel, WienerKernel
from torchbnp.gp.regression import ConvergenceWarning, GPRegression

__all__ = [
    "BasisKernel",
    "CompositeKernel",
    "ConvergenceWarning",
    "DeepKernel",
    "ExactMarginalLogLikelihood",
    "GPRegression",
    "JitterWarning",
    "NotPositiveDefiniteError",
    "WienerKernel",
]
