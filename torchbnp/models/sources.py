"""What ``fit`` takes: a table, a memory map or batches, in one process or over several.

Each function here returns a copy of the model's mixture that knows the data's groups, the data,
and its columns. The model is left as it was.
"""

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbnp.allocations import Allocation, HierarchicalSticks
from torchbnp.families import Family
from torchbnp.inference.data import Data
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.ranks import Ranks
from torchbnp.inference.rows import Rows, make_generator
from torchbnp.inference.shard import Shard
from torchbnp.inference.stream import Stream, most_held
from torchbnp.inputs import Schema, as_weights, read_table
from torchbnp.inputs.categories import find_labels
from torchbnp.models.base import MixtureModule, read_rows
from torchbnp.models.parts import Part, Parts, is_batches

_CHOOSING_ROWS = 2**16  # from which the family is chosen, where no process has them all


def open_table(model: MixtureModule, given: Part, is_warm: bool) -> tuple[Mixture, Rows, Schema]:
    """For one table in memory. If ``is_warm``, the model's columns and groups are kept."""
    if is_warm:
        mixture, rows, schema = model._read_more(given.x, given.sample_weight)
    else:
        rows, schema = model._read_new(given.x, given.sample_weight)
        mixture = model._fresh(rows, schema)
    if isinstance(given.groups, str) and given.groups in (schema.columns or ()):
        raise TypeError(
            f"groups takes labels, not a column's name: pass x[{given.groups!r}], and x without it"
        )
    groups = mixture.allocation.admit(given.groups, len(rows), rows.device, afresh=not is_warm)
    return mixture, replace(rows, groups=groups).detach().counted(), schema


def open_data(
    model: MixtureModule, given: Part, is_warm: bool, may_slice: bool, seed: int, group: Any
) -> tuple[Mixture, Data, Schema]:
    """For this rank's part of any data. A large array is read in slices, if it ``may_slice``."""
    is_streamed = is_batches(given.x) or (may_slice and _is_large(given.x, model.device))
    if not is_streamed and group is None:
        return open_table(model, given, is_warm)

    with Ranks(group, model.device).together():
        is_grouped = isinstance(model.allocation, HierarchicalSticks)
        parts = Parts(given, is_grouped, seed, model.device) if is_streamed else [(0, given)]
        first = next((part for _, part in parts), None)
        if first is None:
            raise ValueError("sample_weight is zero in every row")
        is_placed = isinstance(first.x, Tensor) and not first.x.is_cpu and not is_warm
        device = first.x.device if is_placed else model.device
        schema = _grown(model._require_fitted(), parts) if is_warm else _schema_of(first, parts)
    ranks, generator = Ranks(group, device), make_generator(seed, device)
    schema = _united(ranks.gather(schema), keep_codes=is_warm)
    reader = _Reader(parts, schema, model.allocation, afresh=not is_warm)

    own: Data
    with ranks.together():
        if is_streamed:
            own = Stream(reader.read, device, generator, may_vary=is_batches(given.x))
            own = own.held if len(own.held) == len(own) else own
        else:
            own = next(reader.read()).to(device)
    data = own if group is None else Shard(own, ranks)
    sample = data.gathered(min(_CHOOSING_ROWS, data.largest_sample), generator)
    mixture = model._blank(device) if is_warm else model._fresh(sample, reader.schema)
    has_gaps = any(ranks.gather(reader.has_gaps))
    with ranks.together():
        if is_warm:
            mixture.family.grow(sample.x, reader.schema, has_gaps)
        mixture.family.admit(own.held.x, reader.schema, has_gaps)

    if isinstance(mixture.allocation, HierarchicalSticks):
        assert isinstance(reader.allocation, HierarchicalSticks)
        trees = ranks.gather(reader.allocation.tree)
        tree, places = mixture.allocation.tree.united(trees, afresh=not is_warm)
        mixture.allocation.plant(tree)
        held = replace(own.held, groups=places[ranks.rank].to(device)[own.held.groups])
        own = own.holding(held) if isinstance(own, Stream) else held
    reader.settle(mixture)
    return mixture, own if group is None else Shard(own, ranks), reader.schema


class _Reader:
    """Parts as rows. The first pass notes their groups and gaps, and later ones check them."""

    def __init__(
        self,
        parts: Iterable[tuple[int, Part]],
        schema: Schema,
        allocation: Allocation,
        afresh: bool,
    ) -> None:
        self.parts, self.schema, self.afresh = parts, schema, afresh
        self.allocation = copy.deepcopy(allocation)
        self.family: Family | None = None
        self.has_gaps = False

    def settle(self, mixture: Mixture) -> None:
        self.allocation, self.family = copy.deepcopy((mixture.allocation, mixture.family))

    def read(self) -> Iterator[Rows]:
        for start, part in self.parts:
            try:
                rows = self._rows(part)
            except (ValueError, TypeError) as error:
                if start == 0:
                    raise
                raise type(error)(f"in the batch that starts at row {start:,}: {error}") from error
            yield rows

    def _rows(self, part: Part) -> Rows:
        if self.family is None:
            x, _, has_gaps = read_table(part.x, schema=self.schema)
            rows, self.has_gaps = (
                Rows(x, as_weights(part.sample_weight, x)),
                self.has_gaps or has_gaps,
            )
        else:
            device = part.x.device if isinstance(part.x, Tensor) else torch.device("cpu")
            rows = read_rows(
                part.x, part.sample_weight, self.schema, self.family.to(device), device
            )
        width = self.allocation.width
        groups = self.allocation.admit(part.groups, len(rows), rows.device, self.afresh)
        self.afresh = False
        if self.family is not None and self.allocation.width > width:
            raise ValueError("x gave a group on a later pass that it did not give on the first")
        return replace(rows, groups=groups).detach().counted()


def _schema_of(first: Part, parts: Iterable[tuple[int, Part]]) -> Schema:
    """The first part's columns. If it has categories, a pass gathers those of the others."""
    schema = read_table(first.x).schema
    for start, part in parts if schema.labels else ():
        schema = _united([schema, read_table(part.x).schema]) if start else schema
    return schema


def _grown(schema: Schema, parts: Iterable[tuple[int, Part]]) -> Schema:
    """A trained model's columns. If it has categories, a pass adds any that are new."""
    for _, part in parts if schema.labels else ():
        schema = read_table(part.x, schema=schema, grow=True).schema
    return schema


def _united(schemas: list[Schema], keep_codes: bool = False) -> Schema:
    """The first, with the categories of all: sorted, or else after its own."""
    first, labels = schemas[0], dict(schemas[0].labels)
    for other in schemas[1:]:
        for position, more in other.labels.items():
            place = first.position(other.key(position))
            if not set(more) <= set(labels.get(place, ())):
                both = (*labels.get(place, ()), *more)
                labels[place] = tuple(dict.fromkeys(both)) if keep_codes else find_labels(both)
    return first._replace(labels=labels)


def _is_large(x: Any, device: torch.device) -> bool:
    """Whether ``x`` is on a disk, or bound for a GPU, and too large to copy at once."""
    is_host = isinstance(x, np.ndarray) or (isinstance(x, Tensor) and x.is_cpu)
    if not (isinstance(x, np.memmap) or (is_host and device.type != "cpu")):
        return False
    return (
        x.ndim in (1, 2) and 0 not in x.shape and len(x) > most_held(math.prod(x.shape[1:]), device)
    )
