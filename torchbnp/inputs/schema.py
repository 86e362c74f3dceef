"""What a model remembers of its data's columns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

Columns = tuple[str, ...]
Label = str | int | float | bool


class Schema(NamedTuple):
    """The columns of a table. All fields are plain Python, so that a saved state can hold them.

    Attributes:
        width: How many there are.
        columns: Their names, if they have any.
        labels: For each column of categories, by position, the label of each code.
        booleans: The positions of the boolean columns.
        doubts: For a column of text that does not look like categories, why not.
    """

    width: int
    columns: Columns | None = None
    labels: Mapping[int, tuple[Label, ...]] = {}
    booleans: tuple[int, ...] = ()
    doubts: Mapping[int, str] = {}

    def key(self, position: int) -> str | int:
        """What the user calls a column: its name, or else its position."""
        return position if self.columns is None else self.columns[position]

    def position(self, key: str | int) -> int:
        """The inverse of :meth:`key`. A position, which may be negative, always works."""
        if isinstance(key, str) and key in (self.columns or ()):
            return (self.columns or ()).index(key)
        if isinstance(key, str) or not -self.width <= key < self.width:
            there = f"{self.width} unnamed columns" if self.columns is None else list(self.columns)
            raise ValueError(f"there is no column {key!r}; the data has {there}")
        return int(key) % self.width

    def subset(self, positions: Sequence[int]) -> "Schema":
        """Some of the columns, each still under its own key."""
        places = list(enumerate(positions))
        return Schema(
            len(places),
            tuple(map(self.key, positions)),  # type: ignore[arg-type]
            {new: self.labels[old] for new, old in places if old in self.labels},
            tuple(new for new, old in places if old in self.booleans),
            {new: self.doubts[old] for new, old in places if old in self.doubts},
        )
