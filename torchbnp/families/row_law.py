"""Pieces of a family's likelihood for Pyro, and of its sampler."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from pyro.ops.indexing import Vindex
from torch import Tensor
from torch.distributions import constraints

from torchbnp.seeding import seeded


class _RowsWithGaps(constraints.Constraint):
    """Vectors that may hold NaN. A family checks its own support when it admits rows."""

    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return ~value.isinf().any(-1)


rows_with_gaps = _RowsWithGaps()


class RowLaw(TorchDistribution):
    """The law of a row of ``dim`` cells, from two functions.

    Args:
        log_density: Of rows that broadcast with the batch, with gaps marginalised.
        draw: Gives rows of a shape that ends in the batch's.
        batch_shape: That of the parameters.
        dim: The number of columns.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = rows_with_gaps

    def __init__(
        self,
        log_density: Callable[[Tensor], Tensor],
        draw: Callable[[torch.Size], Tensor],
        batch_shape: Any,
        dim: int,
    ) -> None:
        self._log_density, self._draw = log_density, draw
        super().__init__(torch.Size(batch_shape), torch.Size([dim]), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "RowLaw":
        return RowLaw(self._log_density, self._draw, batch_shape, self.event_shape[0])

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._draw(torch.Size(sample_shape) + self.batch_shape).double()

    def log_prob(self, value: Tensor) -> Tensor:
        found = self._log_density(value)
        return found.expand(torch.broadcast_shapes(found.shape, self.batch_shape))


def select(parameters: Tensor, labels: Tensor | None, own_dims: int = 1) -> Tensor:
    """From each component's parameters, which have ``own_dims`` dimensions, to each label's."""
    if labels is None:
        return parameters
    return Vindex(parameters)[(..., labels) + (slice(None),) * own_dims]


def drawing_from(generator: torch.Generator) -> AbstractContextManager[None]:
    """Seed torch's samplers from ``generator``, and put the global generators back afterwards."""
    device = generator.device
    return seeded(int(torch.randint(2**62, (), generator=generator, device=device)), device)
