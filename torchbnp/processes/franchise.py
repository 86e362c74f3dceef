"""The Chinese restaurant franchise of any depth; one level is a single restaurant."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchbnp.distributions.parameters import require
from torchbnp.distributions.seating import renumber, require_seats, seat
from torchbnp.processes.arguments import as_array
from torchbnp.processes.atoms import pick
from torchbnp.processes.base_measure import draw_atoms


class Seating(NamedTuple):
    """Where ``N`` customers sit and what they eat. Customers are in the order of their groups.

    Tables and dishes are numbered from 0 through the whole franchise, in order of first appearance.

    Attributes:
        values: ``... x N x event``, each customer's draw from its group's measure.
        groups: ``N``, each customer's restaurant, as a position in the flattened sizes.
        tables_by_level: ``... x N`` for each level, top first: the table that the customer's
            choice leads to at that level.
        num_tables: ``... x groups``, the number of tables in each restaurant.
    """

    values: Tensor
    groups: Tensor
    tables_by_level: tuple[Tensor, ...]
    num_tables: Tensor

    @property
    def tables(self) -> Tensor:
        """``... x N``, each customer's table in its own restaurant."""
        return self.tables_by_level[-1]

    @property
    def dishes(self) -> Tensor:
        """``... x N``, each customer's dish. Every dish is one draw from the base."""
        return self.tables_by_level[0]

    @property
    def num_dishes(self) -> Tensor:
        """The number of dishes in the whole franchise."""
        return self.dishes.amax(-1) + 1


def as_sizes(sizes: Any, depth: int, device: torch.device) -> Tensor:
    """Numbers of customers, with one dimension for each level below the top."""
    values = as_array(sizes, "sizes").to(device)
    if values.ndim == 0:
        values = values.view((1,) * (depth - 1))
    if values.ndim != depth - 1:
        raise ValueError(
            f"sizes needs {depth - 1} dimension(s), one for each level below the top, "
            f"but has shape {tuple(values.shape)}"
        )
    require((values >= 0) & (values % 1 == 0), values, "sizes must be whole numbers of at least 0")
    if not values.any():
        raise ValueError("sizes holds no customer")
    return values.long()


@torch.no_grad()
def seat_franchise(sizes: Tensor, concentrations: Tensor, base: Distribution) -> Seating:
    """One franchise for each row of ``... x L`` concentrations.

    The tables of a level's restaurants are the customers of the restaurant above them.
    """
    shape, total = concentrations.shape[:-1], int(sizes.sum())
    require_seats(shape.numel() * total, sizes.device)
    customers = sizes.expand(shape + sizes.shape)
    by_level: list[Tensor] = []
    for level in reversed(range(concentrations.shape[-1])):
        alpha = concentrations[..., level, *(None,) * level].expand(customers.shape).flatten()
        seats = seat(customers.flatten(), alpha, torch.zeros_like(alpha))
        opened = seats.num_tables.view(customers.shape)
        if not by_level:
            tables, num_tables = seats.tables.view(*shape, total), opened
        else:
            tables = seats.tables[tables]
        by_level.insert(0, renumber(tables))
        customers = opened.sum(-1)

    menu = draw_atoms(base, int(opened.max()), shape, sizes.device)
    values = pick(menu, by_level[0].movedim(-1, 0), len(base.event_shape)).movedim(0, len(shape))
    return Seating(values, torch.repeat_interleave(sizes.flatten()), tuple(by_level), num_tables)
