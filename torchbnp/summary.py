"""A fitted model as a table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Self

_MOST_ROWS = 40


@dataclass(frozen=True, repr=False)
class Summary:
    """What ``summary()`` returns. It prints as a table, in a terminal and in a notebook.

    Attributes:
        title: The model and its size.
        table: Each column's values by its heading, unrounded and for every row, as
            ``pandas.DataFrame`` takes them.
        notes: The lines below the table.
    """

    title: str
    table: dict[str, list[Any]]
    notes: Sequence[str] = ()

    def __repr__(self) -> str:
        columns = [_aligned(heading, values) for heading, values in self.table.items()]
        lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
        return "\n".join([self.title, "", *lines, "", *self._footer()]).rstrip()

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"

    def _footer(self) -> list[str]:
        hidden = max(map(len, self.table.values())) - _MOST_ROWS
        return [f"and {hidden:,} more rows, which .table holds"] * (hidden > 0) + list(self.notes)


class Share(float):
    """A number that prints as a percentage."""


class Estimate(float):
    """A mean that prints with its ``deviation``, to the digits that the deviation warrants."""

    def __new__(cls, mean: float, deviation: float = math.nan) -> Self:
        return super().__new__(cls, mean)

    def __init__(self, mean: float, deviation: float = math.nan) -> None:
        self.deviation = deviation


def _aligned(heading: str, values: list[Any]) -> list[str]:
    cells = [heading, *map(_text, values[:_MOST_ROWS])]
    width = max(map(len, cells))
    is_text = all(isinstance(value, str | None) for value in values)
    cells = [cell.ljust(width) if is_text else cell.rjust(width) for cell in cells]
    return [cells[0], "-" * width, *cells[1:]]


def _text(value: Any) -> str:
    if isinstance(value, Share):
        return f"{value:.1%}" if value >= 0.001 else f"{100 * value:.1g}%"
    if isinstance(value, Estimate) and 1e-5 < value.deviation < 1e12:
        places = max(0, 1 - math.floor(math.log10(value.deviation)))
        return f"{value:z,.{places}f} ± {value.deviation:,.{places}f}"
    if isinstance(value, Estimate):
        return f"{number(value)} ± {number(value.deviation, 2)}"
    if isinstance(value, float):
        return number(value)
    return "" if value is None else " ".join(str(value).split())


def number(value: float, digits: int = 4) -> str:
    """``value`` to about this many digits, with an exponent only if it is extreme."""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e12 else f"{value:.{digits}g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
