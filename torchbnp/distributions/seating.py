"""Chinese restaurant seating for many restaurants at once, with no loop over customers.

After ``i`` customers at ``K`` tables, the next opens a table with weight ``α + d·K``, or joins one
of size ``n`` with weight ``n − d = (1 − d) + (n − 1)``. So a joiner either picks a table uniformly,
or follows a uniformly chosen earlier joiner. One uniform draw per customer settles all of this.

Restaurants lie end to end in one queue, which is seated in blocks that fit the cache.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.memory import require_memory

_BYTES_PER_CUSTOMER = 64


class Seats(NamedTuple):
    """Each customer's table, numbered on through the restaurants, and each one's table count."""

    tables: Tensor
    num_tables: Tensor


@torch.no_grad()
def seat(sizes: Tensor, concentration: Tensor, discount: Tensor) -> Seats:
    """Seat ``sizes[r]`` customers in each restaurant ``r``. All three arguments are vectors."""
    total, ends = int(sizes.sum()), sizes.cumsum(0)
    require_seats(total, sizes.device)
    restaurants = torch.repeat_interleave(sizes, output_size=total)
    columns = ends - sizes, concentration.double(), discount.double()
    tables = sizes.new_empty(total)
    opened = sizes.new_zeros(total + 1)  # tables before each customer, in all restaurants
    joined = sizes.new_empty(total + 1)  # each joiner's table, and a spare entry for the others

    for block in blocks(total, sizes.device):
        first, alpha, d = (column.index_select(0, restaurants[block]) for column in columns)
        customer = torch.arange(block.start, block.stop, device=sizes.device)
        seated = (customer - first).double()
        # Uniform on (−α, i). Below d·K it opens a table, then up to K picks one, then follows.
        draw = torch.rand_like(alpha).mul_(alpha + seated).sub_(alpha).minimum(seated - 1e-6)
        opens = count_tables(draw, d, first, opened, block)
        first_table = opened.index_select(0, first)
        here = opened[block] - first_table
        picked = torch.addcmul(draw, d, here, value=-1).div_(1 - d).long().minimum(here - 1)
        followed = (draw - here).long().add_(first).sub_(first_table)

        # A reference r ≥ 0 is a table. Otherwise it is the table of joiner ~r.
        reference = torch.where(draw < here, picked.add_(first_table), followed.bitwise_not_())
        rank = (customer - opened[block]).masked_fill_(opens, total)
        tables[block] = _resolve(opened[block].where(opens, reference), rank, joined)
    return Seats(tables, opened[ends] - opened[ends - sizes])


def count_tables(draw: Tensor, d: Tensor, first: Tensor, opened: Tensor, block: slice) -> Tensor:
    """Whether ``draw < d·K`` for each customer of a block; ``opened`` gets the running count.

    ``K`` is the number of such customers since ``first``. Each pass corrects the count that the
    last one implied. It only grows, and its error shrinks like ``(d log n)^passes / passes!``.
    """
    opens, after = draw < 0, opened[block.start + 1 : block.stop + 1]
    needed = (draw / d).clamp_(-1, len(opened)).floor_().nan_to_num_(len(opened)).long()
    while True:
        torch.cumsum(opens, 0, out=after).add_(opened[block.start].clone())
        implied = opened[block] - opened.index_select(0, first) > needed
        if implied.count_nonzero() == after[-1] - opened[block.start]:
            return opens
        opens = implied


def _resolve(reference: Tensor, rank: Tensor, joined: Tensor) -> Tensor:
    """Replace references to joiners by their tables. Every pass halves each chain of them."""
    while True:
        joined.scatter_(0, rank, reference)
        if reference.min() >= 0:
            return reference
        reference = joined.index_select(0, (~reference).clamp_(min=0)).where(
            reference < 0, reference
        )


def blocks(total: int, device: torch.device) -> list[slice]:
    """Consecutive parts of a queue of customers."""
    size = 2**14 if device.type == "cpu" else 2**22
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def require_seats(customers: int, device: torch.device) -> None:
    """Refuse to seat more customers than memory holds."""
    work = f"Seating {customers:,} customers"
    require_memory(customers * _BYTES_PER_CUSTOMER, device, work, "Draw fewer at a time.")


def renumber(tables: Tensor) -> Tensor:
    """Make each row of tables that were numbered on through the rows start from 0."""
    return tables - tables[..., :1]
