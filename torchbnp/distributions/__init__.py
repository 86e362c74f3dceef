"""Distributions for ``pyro.sample`` that stay right at extreme concentrations and truncations."""

from torchbnp.distributions.beta import Beta
from torchbnp.distributions.beta_sticks import BetaSticks, LogitSticks
from torchbnp.distributions.dirichlet import Dirichlet
from torchbnp.distributions.gaussian import (
    gaussian_conditional,
    gaussian_marginal,
    gaussian_product,
    gaussian_sum,
)
from torchbnp.distributions.gem import GEM, truncation_for
from torchbnp.distributions.group_sticks import GroupSticks
from torchbnp.distributions.normal_wishart import NormalWishart
from torchbnp.distributions.partitions import (
    ChineseRestaurant,
    Ewens,
    canonical_labels,
    frequency_spectrum,
)
from torchbnp.distributions.rounding import exact_log
from torchbnp.distributions.stick_breaking import (
    LogitStickTransform,
    log_stick_weights,
    stick_logits,
)
from torchbnp.distributions.type_counts import NewTypes, NumberOfTypes

__all__ = [
    "GEM",
    "Beta",
    "BetaSticks",
    "ChineseRestaurant",
    "Dirichlet",
    "Ewens",
    "GroupSticks",
    "LogitStickTransform",
    "LogitSticks",
    "NewTypes",
    "NormalWishart",
    "NumberOfTypes",
    "canonical_labels",
    "exact_log",
    "frequency_spectrum",
    "gaussian_conditional",
    "gaussian_marginal",
    "gaussian_product",
    "gaussian_sum",
    "log_stick_weights",
    "stick_logits",
    "truncation_for",
]
