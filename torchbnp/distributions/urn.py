"""What the distributions of a Pitman–Yor urn share."""

from typing import Any, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.nn.functional import pad

from torchbnp.distributions.parameters import (
    expanded,
    pitman_yor_constraints,
    pitman_yor_parameters,
)


class UrnDistribution(TorchDistribution):
    """The law of something about ``num_draws`` draws from an urn with parameters ``α`` and ``d``.

    After ``i`` draws of ``K`` types, the next is of a new type with probability
    ``(α + d·K)/(α + i)``, and of a type seen ``n`` times with probability ``(n − d)/(α + i)``.
    """

    arg_constraints = pitman_yor_constraints

    def __init__(
        self,
        concentration: Any,
        num_draws: int,
        discount: Any,
        event_shape: tuple[int, ...],
        validate_args: bool | None,
    ) -> None:
        alpha, d = pitman_yor_parameters(concentration, discount, validate_args)
        self.concentration, self.discount, self.num_draws = alpha, d, num_draws
        super().__init__(alpha.shape, torch.Size(event_shape), validate_args)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, num_draws: {self.num_draws})"

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        return expanded(self, batch_shape, concentration=0, discount=0)

    def _parameters(self) -> tuple[Tensor, Tensor]:
        """``α`` and ``d`` in float64, with a last dimension of size one."""
        return self.concentration.double()[..., None], self.discount.double()[..., None]

    def _range(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, dtype=torch.float64, device=self.discount.device)

    def _enumerated(self, values: Tensor, expand: bool) -> Tensor:
        values = values.view(len(values), *(1,) * len(self.batch_shape), *self.event_shape)
        return values.expand(-1, *self.batch_shape, *self.event_shape) if expand else values

    def _cast(self, value: Tensor) -> Tensor:
        return value.to(self.concentration.dtype)


def log_products(factors: Tensor) -> Tensor:
    """The logs of the products of the first 0, 1, 2, … ``factors``, along the last dimension."""
    return pad(factors.log().cumsum(-1), (1, 0))


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """``table[..., index]``, where ``index`` broadcasts with the table's batch."""
    rows = torch.arange(table.shape[:-1].numel(), device=table.device).view(table.shape[:-1])
    return table.reshape(-1, table.shape[-1])[rows, index.long()]
