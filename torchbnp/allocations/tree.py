"""The known groups, and which lies in which."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from torchbnp.allocations.labels import Label, distinct, encode, label_columns, whole_numbers

Level = dict[tuple[int, Label], int]

_SPARSEST = 16  # entries of a table of labels for each that is in use
_CHECKED_LABELS = 16


@dataclass(frozen=True)
class Tree:
    """Each of ``levels``, outermost first, numbers its groups by their parent and their label.

    A *place* counts through the innermost level, then each one outside it, and ends at the root.
    A tree never changes, so copies of a model share it.
    """

    levels: tuple[Level, ...] = ()
    names: tuple[str, ...] | None = None

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def paths(self, depth: int) -> list[tuple[Label, ...]]:
        """The labels that lead to each group ``depth`` levels down."""
        paths: list[tuple[Label, ...]] = [()]
        for level in self.levels[:depth]:
            paths = [(*paths[parent], label) for parent, label in level]
        return paths

    def admit(self, groups: Any, rows: int, device: torch.device) -> tuple["Tree", Tensor]:
        """A tree that also has the new groups, which is this one if none is; and the places."""
        if (known := self._look_up(groups, rows, device)) is not None:
            return self, known
        columns, names = label_columns(groups, rows, len(self.levels), self.names)
        if self.levels and len(columns) != len(self.levels):
            raise self._wrong_depth(len(columns))
        nodes, levels = None, list(self.levels) or [{} for _ in columns]
        for depth, column in enumerate(columns):
            keys, codes = _keys(nodes, column, device)
            found = list(map(levels[depth].get, keys))
            if None in found:
                _require_same_kind(keys, levels[depth])
                level = levels[depth] = dict(levels[depth])
                found = [level.setdefault(key, len(level)) for key in keys]
            nodes = _spread(found, codes)
        assert nodes is not None
        grown = list(map(len, levels)) != list(map(len, self.levels))
        return Tree(tuple(levels), self.names or names) if grown else self, nodes.expand(rows)

    def united(self, others: Sequence["Tree"], afresh: bool) -> tuple["Tree", list[Tensor]]:
        """This tree, or an empty one, with the groups of ``others``; and their places in it."""
        if len({(len(tree.levels), tree.names) for tree in others}) > 1:
            raise ValueError("the ranks' groups differ in their levels")
        paths = [tree.paths(len(tree.levels)) for tree in others]
        rows = [path for some in paths for path in some]
        first = Tree(names=others[0].names) if afresh else self
        tree, places = first.admit(rows, len(rows), torch.device("cpu"))
        return tree, list(places.split(list(map(len, paths))))

    def locate(self, groups: Any, rows: int, device: torch.device) -> Tensor:
        """The place of each row's group, or else of the innermost known one that it lies in."""
        if (known := self._look_up(groups, rows, device)) is not None:
            return known
        offset = sum(map(len, self.levels))
        nodes, places = None, torch.full((1,), offset, device=device)
        if groups is not None:
            columns, _ = label_columns(groups, rows, len(self.levels), self.names)
            if len(columns) > len(self.levels):
                raise self._wrong_depth(len(columns))
            for level, column in zip(self.levels, columns, strict=False):
                keys, codes = _keys(nodes, column, device)
                _require_same_kind(keys, level)
                nodes = _spread([level.get(key, -1) for key in keys], codes)
                offset -= len(level)
                places = (nodes + offset).where(nodes >= 0, places)
        return places.expand(rows)

    def _look_up(self, groups: Any, rows: int, device: torch.device) -> Tensor | None:
        """A short cut for an array of whole numbers that are all known labels."""
        numbers = whole_numbers(groups)
        if numbers is None or numbers.shape != (rows,) or self._table is None:
            return None
        numbers, table = numbers.to(device), self._table
        low, high = map(int, numbers.aminmax())
        if low < 0 or high >= len(table):
            return None
        if self._is_plain:
            return numbers
        places = table.to(device)[numbers]
        return places if places.min() >= 0 else None

    @cached_property
    def _table(self) -> Tensor | None:
        """Each label's place, or -1, for one level whose labels are small whole numbers."""
        labels: list[Any] = [label for level in self.levels for _, label in level]
        most = _SPARSEST * len(labels)
        if len(self.levels) != 1 or not all(type(n) is int and 0 <= n < most for n in labels):
            return None
        with torch.inference_mode(False):
            return torch.full((most,), -1).index_put_(
                (torch.tensor(labels),), torch.arange(len(labels))
            )[: max(labels) + 1]

    @cached_property
    def _is_plain(self) -> bool:
        return all(label == place for (_, label), place in self.levels[0].items())

    def _wrong_depth(self, depth: int) -> ValueError:
        return ValueError(f"groups has {depth} level(s), but {len(self.levels)} were fitted")


def _keys(
    parents: Tensor | None, column: Any, device: torch.device
) -> tuple[list[tuple[int, Label]], Tensor]:
    """The distinct pairs of a parent and a label, in order, and each row's place among them."""
    codes, labels = encode(column, device)
    if parents is None:
        return [(0, label) for label in labels], codes
    pairs, codes = distinct(parents * len(labels) + codes)
    return [(pair // len(labels), labels[pair % len(labels)]) for pair in pairs.tolist()], codes


def _spread(values: list[Any], codes: Tensor) -> Tensor:
    return codes if values == list(range(len(values))) else codes.new_tensor(values)[codes]


def _require_same_kind(keys: list[tuple[int, Label]], level: Level) -> None:
    """Labels read as text once and as numbers another time would all pass for new groups."""
    for parent, label in keys[:_CHECKED_LABELS]:
        is_digits = isinstance(label, str) and label.removeprefix("-").isdecimal()
        twin = int(label) if is_digits else str(label)
        if (parent, label) not in level and (parent, twin) in level:
            raise TypeError(
                f"groups has the label {label!r}, which was fitted as {twin!r}; convert the labels"
            )
