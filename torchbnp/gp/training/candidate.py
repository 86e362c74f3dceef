"""One of several built-in kernels that compete for the same data."""

import math
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import NamedTuple

from torch import Tensor

from torchbnp.gp.data import Data
from torchbnp.gp.kernels.composite import CompositeKernel, Summand
from torchbnp.gp.process import Process
from torchbnp.gp.training.lbfgs import Optimum
from torchbnp.gp.training.objective import Objective
from torchbnp.gp.training.stages import Settings, climb


class Candidate(NamedTuple):
    """Candidates share one mean and noise, so each keeps its own values as a point."""

    objective: Objective
    optimum: Optimum

    @staticmethod
    def of(process: Process, data: Data) -> "Candidate":
        """The process as it stands, not yet evaluated."""
        objective = Objective(process, data)
        return Candidate(objective, Optimum(objective.read(), -math.inf, converged=False))

    @property
    def value(self) -> float:
        return self.optimum.value

    def process(self) -> Process:
        """With this candidate's hyperparameters written into it."""
        self.objective.write(self.optimum.point)
        return self.objective.process

    def summands(self) -> list[Summand]:
        return list(self.process().kernel.summands)

    def with_summands(self, summands: Iterable[Summand]) -> "Candidate":
        """A rival with copies of ``summands``, and our mean and noise."""
        copies, process = deepcopy(list(summands)), self.process()
        kernel = CompositeKernel(process.kernel.centre, process.kernel.scale, copies)
        return Candidate.of(process._replace(kernel=kernel), self.objective.data)

    def climbed(
        self, settings: Settings, to_beat: float = -math.inf, starts: Sequence[Tensor] = ()
    ) -> "Candidate":
        found = climb(self.objective, starts or [self.optimum.point], settings, to_beat)
        return self._replace(optimum=found)
