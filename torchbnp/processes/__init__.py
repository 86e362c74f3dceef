"""Random measures, their urn schemes, their moments and their large deviations."""

from torchbnp.processes.bands import Band
from torchbnp.processes.dirichlet_process import DirichletProcess
from torchbnp.processes.estimation import Estimate
from torchbnp.processes.franchise import Seating
from torchbnp.processes.hierarchical import HierarchicalDirichletProcess
from torchbnp.processes.nested_dirichlet import NestedDirichlet
from torchbnp.processes.poisson import PointPattern, PoissonProcess
from torchbnp.processes.population import Population
from torchbnp.processes.posterior_base import PosteriorBase
from torchbnp.processes.random_measure import RandomMeasure
from torchbnp.processes.rates import measure_rate, weights_rate
from torchbnp.processes.tails import log_tail_approximation, log_tail_probability

__all__ = [
    "Band",
    "DirichletProcess",
    "Estimate",
    "HierarchicalDirichletProcess",
    "NestedDirichlet",
    "PointPattern",
    "PoissonProcess",
    "Population",
    "PosteriorBase",
    "RandomMeasure",
    "Seating",
    "log_tail_approximation",
    "log_tail_probability",
    "measure_rate",
    "weights_rate",
]
