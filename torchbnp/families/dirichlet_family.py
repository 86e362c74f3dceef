"""What families share that count the levels of one or more Dirichlets."""

from typing import ClassVar

import torch
from torch import Tensor

from torchbnp.distributions.logit_dirichlets import LogitDirichlets, Segments, segments
from torchbnp.families.exponential import ExponentialFamily

_STRENGTH_STEPS = 5


class DirichletFamily(ExponentialFamily):
    """For each run of ``L`` levels, ``θ_k ~ Dirichlet(s b)``. The features count the levels.

    ``b`` holds the levels' smoothed frequencies in all rows. The strength ``s`` of each run is
    learned under the hyperprior ``(L log s − s)/2``. It falls where components keep to their own
    levels, and grows where they agree, so that a column of noise costs them little.
    """

    settings: ClassVar[tuple[str, ...]] = ("sizes",)
    frequencies: Tensor
    strength: Tensor

    def __init__(self) -> None:
        super().__init__("frequencies", "strength")
        self.sizes: tuple[int, ...] = ()

    @property
    def runs(self) -> Segments:
        return segments(self.sizes, self.strength.device)

    def width(self, dim: int) -> int:
        return max(dim, sum(self.sizes)) + 1

    def prepare_levels(self, sizes: tuple[int, ...], x: Tensor, weights: Tensor | None) -> None:
        """Start the prior of runs with these ``sizes``."""
        self.sizes = sizes
        self.strength = torch.tensor(sizes, dtype=torch.float64, device=x.device)
        counts = self.totals(x, weights) + 0.5
        self.frequencies = counts / self.runs.sum(counts)[self.runs.owners]

    def update(self, sums: Tensor) -> LogitDirichlets:
        return LogitDirichlets(sums + self.strength[self.runs.owners] * self.frequencies, self.runs)

    def expected_natural_parameters(self, posterior: LogitDirichlets) -> Tensor:
        return posterior.expected_log_weights

    def log_evidence(self, posterior: LogitDirichlets) -> Tensor:
        prior = self.update(torch.zeros_like(self.frequencies))
        return (posterior.log_normalizer - prior.log_normalizer).sum(-1)

    def learn_prior(self, posterior: LogitDirichlets) -> None:
        """Solves ``K gap(s) + (L/s − 1)/2 = spread``, where ``s gap(s)`` changes slowly.

        Both are ``Σ b (log b − E log θ)``: ``gap`` under the prior, and ``spread`` summed over the
        posteriors.
        """

        def distance(law: LogitDirichlets) -> Tensor:
            return runs.sum(self.frequencies * (self.frequencies.log() - law.expected_log_weights))

        runs = self.runs
        spreads = distance(posterior)
        for _ in range(_STRENGTH_STEPS):
            gap = len(spreads) * distance(self.update(torch.zeros_like(self.frequencies)))
            self.strength = (self.strength * gap + runs.sizes / 2) / (spreads.sum(0) + 0.5)

    def log_hyperprior(self) -> Tensor:
        return (self.runs.sizes * self.strength.log() - self.strength).sum() / 2
