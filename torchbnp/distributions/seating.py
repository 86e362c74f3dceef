"""Chinese restaurant seating for many restaurants at once, with no loop over customers.

After ``i`` customers at ``K`` tables, the next opens a table with weight ``α + d·K``, or joins one
of size ``n`` with weight ``n − d = (1 − d) + (n − 1)``. So a joiner either picks a table uniformly,
or follows a uniformly chosen earlier joiner. One uniform draw per customer settles all of this.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.memory import require_memory

_BYTES_PER_CUSTOMER = 130


class Seats(NamedTuple):
    """Each customer's table, numbered on through the restaurants, and each one's table count."""

    tables: Tensor
    num_tables: Tensor


@torch.no_grad()
def seat(sizes: Tensor, concentration: Tensor, discount: Tensor) -> Seats:
    """Seat ``sizes[r]`` customers in each restaurant ``r``. All three arguments are vectors."""
    total = int(sizes.sum())
    require_seats(total, sizes.device)
    restaurant = torch.repeat_interleave(sizes, output_size=total)
    first = (sizes.cumsum(0) - sizes)[restaurant]  # the restaurant's first customer
    customer = torch.arange(total, device=sizes.device)
    alpha, d = concentration.double()[restaurant], discount.double()[restaurant]

    # Uniform on (−α, i). Below d·K it opens a table; the next (1 − d)·K pick one; the rest follow.
    draw = torch.rand_like(alpha) * (alpha + (customer - first)) - alpha
    draw.masked_fill_(customer == first, -1)
    opens = opens_table(draw, d, first)
    opened = opens.cumsum(0) - opens.long()  # tables before each customer, in all restaurants
    first_table = opened[first]
    tables_here = opened - first_table

    # Slots hold the tables first and then the joiners; each points at a table or an earlier joiner.
    table_total = int(opens.sum())
    slot = torch.where(opens, opened, table_total + customer - opened)
    picked = first_table + ((draw - d * tables_here) / (1 - d)).long().minimum(tables_here - 1)
    followed = table_total + first - first_table + (draw - tables_here).long()
    target = torch.where(opens, opened, torch.where(draw < tables_here, picked, followed))
    pointer = torch.empty_like(slot).scatter_(0, slot, target)
    while total and pointer.max() >= table_total:
        pointer = pointer.index_select(0, pointer)  # halves every chain
    return Seats(pointer[slot], torch.bincount(restaurant[opens], minlength=len(sizes)))


def opens_table(draw: Tensor, discount: Tensor, first: Tensor) -> Tensor:
    """Whether ``draw < d·K``, where ``K`` counts such customers from ``first`` up to this one.

    Each pass over the customers corrects the count that the last pass implied. The answer only
    grows, and its error shrinks like ``(d log n)^passes / passes!``.
    """
    opens = draw < 0
    if not discount.any():
        return opens
    # Whoever opens a table under a count that is too low does so under the true count too.
    needed = (draw / discount).clamp_(-1, len(draw)).floor_().long()
    count = -1
    while count < (count := int(opens.sum())):
        opened = opens.cumsum(0).sub_(opens.view(torch.uint8))
        opens = opened.sub_(opened.index_select(0, first)) > needed
    return opens


def require_seats(customers: int, device: torch.device) -> None:
    """Refuse to seat more customers than memory holds."""
    work = f"Seating {customers:,} customers"
    require_memory(customers * _BYTES_PER_CUSTOMER, device, work, "Draw fewer at a time.")


def renumber(tables: Tensor) -> Tensor:
    """Make each row of tables that were numbered on through the rows start from 0."""
    return tables - tables[..., :1]
