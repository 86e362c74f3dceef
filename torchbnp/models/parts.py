"""Data that comes in parts: the batches of a loader, or the slices of an array."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from torchbnp.allocations.labels import are_columns
from torchbnp.inference.stream import block_cells
from torchbnp.inputs import as_table


class Part(NamedTuple):
    """Some rows, as the user gave them."""

    x: Any
    groups: Any = None
    sample_weight: Any = None


def is_batches(x: Any) -> bool:
    """Whether ``x`` iterates over tables, and is not one itself."""
    if isinstance(x, str | bytes | Mapping) or not isinstance(x, Iterable) or _has_shape(x):
        return False
    if not isinstance(x, Sequence):
        return not hasattr(x, "__array__")
    first = x[0] if len(x) else None
    first = first[0] if isinstance(first, tuple | list) and len(first) else first
    return isinstance(first, Mapping) or len(getattr(first, "shape", ())) == 2


class Parts(Iterable[tuple[int, Part]]):
    """Each part that has a row of some weight, after the number of its first row.

    Args:
        given: A loader, or an array with its groups and weights.
        is_grouped: Whether the second item of a batch is its groups, or labels to ignore.
        seed: Of the global generator in each pass over a loader, so that all shuffle alike.
        device: Where the rows are bound.
    """

    def __init__(self, given: Part, is_grouped: bool, seed: int, device: torch.device) -> None:
        self.given, self.is_grouped, self.seed, self.device = given, is_grouped, seed, device
        self.is_loader = is_batches(given.x)
        if isinstance(given.x, Iterator):
            raise TypeError(
                "fit reads its batches many times, and an iterator or generator gives them once; "
                "pass a DataLoader or another iterable that starts again, or use partial_fit"
            )
        if self.is_loader and (given.groups is not None or given.sample_weight is not None):
            raise TypeError(
                "with batches, each one carries its own groups and weights: make it a pair "
                '(x, groups), or a dict with the keys "x", "groups" and "sample_weight"'
            )

    def __iter__(self) -> Iterator[tuple[int, Part]]:
        start = 0
        for part in self._batches() if self.is_loader else self._slices():
            weights = part.sample_weight
            if len(part.x) and (weights is None or as_table(weights, "sample_weight").values.any()):
                yield start, part
            start += len(part.x)
        if start == 0:
            raise ValueError("x gave no rows; if it can be read only once, use partial_fit")

    def _batches(self) -> Iterator[Part]:
        torch.default_generator.manual_seed(self.seed)
        with torch.inference_mode(False):  # the user's code runs as it would in their own loop
            batches = iter(self.given.x)
        while True:
            with torch.inference_mode(False):
                batch = next(batches, None)
            if batch is None:
                return
            part = self._unpacked(batch)
            is_collated = getattr(self.given.x, "collate_fn", None) is default_collate
            yield part._replace(groups=_uncollated(part.groups)) if is_collated else part

    def _unpacked(self, batch: Any) -> Part:
        if isinstance(batch, Mapping):
            if "x" not in batch:
                raise ValueError(f'a batch that is a dict needs the key "x", but has {list(batch)}')
            groups = batch.get("groups") if self.is_grouped else None
            return Part(batch["x"], groups, batch.get("sample_weight"))
        if not isinstance(batch, tuple | list) or not batch or not _has_shape(batch[0]):
            if not _is_column(batch):
                raise TypeError(f"each batch of x must be a table of rows, not {batch!r:.60}")
            return Part(batch)
        if len(batch) > 1 + self.is_grouped and len(batch[0].shape) == 1:
            raise ValueError("a batch of x is a list of columns or rows; stack it into one table")
        if len(batch) > 2 and self.is_grouped:
            raise ValueError(f"a batch of x must be (x, groups), but has {len(batch)} items")
        return Part(batch[0], batch[1] if self.is_grouped and len(batch) > 1 else None)

    def _slices(self) -> Iterator[Part]:
        x, groups, weights = self.given
        is_path = isinstance(groups, tuple) and len(groups) != len(x)  # one label for each level
        levels = groups if is_path or are_columns(groups, len(x)) else ()
        named = [("sample_weight", weights), *(("groups", c) for c in levels or [groups])]
        for name, column in named:
            if _is_column(column) and len(column) != len(x):
                raise ValueError(f"{name} has {len(column):,} entries for {len(x):,} rows")
        step = max(1, block_cells(self.device) // math.prod(x.shape[1:]))
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            labels = tuple(_sliced(c, rows) for c in levels) or _sliced(groups, rows)
            yield Part(x[rows], labels, _sliced(weights, rows))


def _uncollated(groups: Any) -> Any:
    """A ``DataLoader`` turns its rows' tuples into a list of columns, with text in tuples."""
    if isinstance(groups, list) and all(map(_is_column, groups)):
        return tuple(list(column) if isinstance(column, tuple) else column for column in groups)
    return groups


def _sliced(value: Any, rows: slice) -> Any:
    return getattr(value, "iloc", value)[rows] if _is_column(value) else value


def _has_shape(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0


def _is_column(value: Any) -> bool:
    return _has_shape(value) or isinstance(value, list | tuple | range)
