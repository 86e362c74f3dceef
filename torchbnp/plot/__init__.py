"""Figures, by matplotlib (the ``plot`` extra).

Each function draws on ``ax``, or on a new figure's if that is left out, and returns it.
"""

from torchbnp.plot.groups import group_weights
from torchbnp.plot.mixtures import clusters, density
from torchbnp.plot.regression import gp
from torchbnp.plot.topics import topic_words
from torchbnp.plot.training import history
from torchbnp.plot.weights import cdf, simplex, sticks

__all__ = [
    "cdf",
    "clusters",
    "density",
    "gp",
    "group_weights",
    "history",
    "simplex",
    "sticks",
    "topic_words",
]
