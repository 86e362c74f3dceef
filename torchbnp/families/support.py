"""Refusing values that a family cannot emit."""

from collections.abc import Callable

from torch import Tensor

from torchbnp.inputs import Schema
from torchbnp.ops.dispatch import rows_per_chunk


def require_cells(x: Tensor, schema: Schema, valid: Callable[[Tensor], Tensor], rule: str) -> None:
    """Raise ``ValueError`` at the first observed cell that is not ``valid``, with the ``rule``."""
    step = rows_per_chunk(x.shape[1], x.device)
    for number, rows in enumerate(x.detach().split(step)):
        bad = ~(valid(rows) | rows.isnan())
        if bad.any():
            row, column = bad.nonzero()[0].tolist()
            raise ValueError(
                f"column {schema.key(column)!r} holds {rows[row, column]:g} in row "
                f"{number * step + row}, but {rule}"
            )


def is_count(x: Tensor) -> Tensor:
    return (x >= 0) & (x == x.round())


def require_values(x: Tensor, schema: Schema) -> None:
    """Raise ``ValueError`` if a column is nothing but gaps."""
    empty = x.new_ones(x.shape[1]).bool()
    for rows in x.split(rows_per_chunk(x.shape[1], x.device)):
        empty &= rows.isnan().all(0)
        if not empty.any():
            return
    column = schema.key(int(empty.nonzero()[0]))
    raise ValueError(f"column {column!r} is missing in every row, so it cannot be fitted; drop it")
