"""Blocks for writing DP and HDP mixtures in Pyro, with any likelihood."""

from torchbnp.pyro.guide import MixtureGuide
from torchbnp.pyro.mixture import Mixture, responsibilities
from torchbnp.pyro.parameters import module
from torchbnp.pyro.start import Start, warm_start
from torchbnp.pyro.weights import DP, HDP

__all__ = [
    "DP",
    "HDP",
    "Mixture",
    "MixtureGuide",
    "Start",
    "module",
    "responsibilities",
    "warm_start",
]
