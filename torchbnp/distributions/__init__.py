"""Distributions for ``pyro.sample`` that stay right at extreme concentrations and truncations."""

from torchbnp.distributions.beta_sticks import BetaSticks, LogitSticks
from torchbnp.distributions.gem import GEM
from torchbnp.distributions.stick_breaking import log_stick_weights

__all__ = ["GEM", "BetaSticks", "LogitSticks", "log_stick_weights"]
