"""Components that emit bits."""

from typing import Any

import torch
from torch import Tensor

from torchbnp.distributions.logit_dirichlets import LogitDirichlets
from torchbnp.families.base import Family
from torchbnp.families.categorical import Categorical
from torchbnp.families.support import require_cells
from torchbnp.inputs import Schema


class Bernoulli(Categorical):
    """``x_d ~ Bernoulli(θ_kd)``, independently in each column, with a learned Beta prior."""

    def __init__(self) -> None:
        super().__init__(2)

    def bind(self, schema: Schema) -> None:
        Family.bind(self, schema)

    def admit(self, x: Tensor, schema: Schema, has_gaps: bool) -> None:
        require_cells(x, schema, lambda x: (x == 0) | (x == 1), "Bernoulli needs 0 or 1")
        Family.admit(self, x, schema, has_gaps)

    def grow(self, x: Tensor, schema: Schema, has_gaps: bool) -> None:
        """There are always two categories."""

    def embed(self, x: Tensor, whiten: bool) -> Tensor:
        x, observed = self.cells(x)
        return (x - self.frequencies[1::2]) * observed

    def features(self, x: Tensor, observed: Tensor) -> Tensor:
        return torch.stack([observed - x, x], -1).flatten(-2)

    def moments(self, posterior: LogitDirichlets) -> tuple[Tensor, Tensor]:
        weights = posterior.expected_weights
        return weights[:, 1::2], weights[:, 1::2] * weights[:, ::2]

    def estimates(self, posterior: LogitDirichlets, schema: Schema) -> dict[Any, Any]:
        return {"probabilities": self.moments(posterior)[0]}
