"""Reading rows, in whatever form they are held."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor

from torchbnp.inputs.categories import as_label, doubt, encode, find_labels
from torchbnp.inputs.numeric import as_array, as_floats, float_array
from torchbnp.inputs.schema import Columns, Label, Schema

_CHUNK_CELLS = 2**22

Column = nw.Series[Any] | np.ndarray


class Table(NamedTuple):
    """``values`` is ``N x D``, float32 or float64; ``columns`` are a data frame's names."""

    values: Tensor
    columns: Columns | None


class Reading(NamedTuple):
    """``N x D`` values, with categories as their codes and gaps as NaN."""

    values: Tensor
    schema: Schema
    has_gaps: bool


def as_table(
    data: Any,
    name: str = "x",
    *,
    width: int | None = None,
    columns: Sequence[str] | None = None,
    allow_nan: bool = False,
) -> Table:
    """Read a tensor, array, list, data frame or series as rows of finite numbers.

    One-dimensional data is one column. Float32 and float64 are kept, without a copy; half
    precision becomes float32 and anything else float64. Dates and durations become seconds.
    A tensor keeps its device and its gradient.

    Args:
        data: What the user passed.
        name: What the user calls it, for error messages.
        width: The number of columns that a fitted model expects.
        columns: The names that it expects. A data frame is put in this order.
        allow_nan: Whether missing cells pass, as NaN.
    """
    names = None if columns is None else tuple(columns)
    values, schema, _ = _read(data, name, width, Schema(width or 0, names), allow_nan)
    return Table(values, schema.columns)


def read_table(
    data: Any, name: str = "x", schema: Schema | None = None, *, grow: bool = False
) -> Reading:
    """As :func:`as_table`, for data that may have gaps and columns of categories.

    Without a ``schema``, text and categorical columns get codes. With one, the data must have its
    columns, and labels get its codes; a tensor is taken to hold codes already. A label that it
    lacks is a gap, or with ``grow`` gets the next code, in the schema that is returned.
    """
    values, found, has_gaps = _read(data, name, schema and schema.width, schema, True, grow)
    if schema is not None:
        found = schema._replace(labels=found.labels) if grow else schema
    return Reading(values, found, has_gaps)


def as_frame(data: Any) -> nw.DataFrame[Any] | nw.Series[Any] | None:
    """A data frame or series of any library, or ``None`` for anything else."""
    if isinstance(data, Tensor | np.ndarray | list | tuple):
        return None
    frame = nw.from_native(data, pass_through=True, eager_only=True, allow_series=True)
    return frame if isinstance(frame, nw.DataFrame | nw.Series) else None


def frame_labels(frame: nw.DataFrame[Any], name: str, expected: Columns | None) -> list[Any]:
    """The frame's own column labels, in the expected order."""
    labels = list(frame.columns)
    if expected is None or not _are_names(labels):
        return labels
    names = [str(label) for label in labels]
    if tuple(names) == expected:
        return labels
    missing, extra = Counter(expected) - Counter(names), Counter(names) - Counter(expected)
    if missing or extra:
        raise ValueError(
            f"the columns of {name} differ from those fitted: "
            f"missing {list(missing)}, unexpected {list(extra)}"
        )
    return [labels[names.index(column)] for column in expected]


def _are_names(labels: list[Any]) -> bool:
    """Pandas numbers unnamed columns, and those are positions, not names."""
    return any(isinstance(label, str) for label in labels)


def _read(
    data: Any,
    name: str,
    width: int | None,
    expected: Schema | None,
    allow_nan: bool,
    grow: bool = False,
) -> Reading:
    """With nothing ``expected``, categories are found; otherwise only those expected pass."""
    frame, names = as_frame(data), None
    parts: list[Column] | None = None
    shape: tuple[int, ...]
    if isinstance(frame, nw.DataFrame):
        labels = frame_labels(frame, name, expected and expected.columns)
        names = tuple(map(str, labels)) if _are_names(labels) else None
        shape, has_labels = frame.shape, expected is not None and expected.labels
        if not has_labels and labels == frame.columns and _holds_floats(frame):
            data = np.ascontiguousarray(frame.to_native().to_numpy())  # far quicker than by column
        else:
            parts = [frame.get_column(label) for label in labels]
    elif frame is not None:
        shape, parts = frame.shape, [frame]
    else:
        data = as_array(data, name)
        shape = tuple(data.shape)
    _check_shape(shape, name, width)
    if parts is None and isinstance(data, np.ndarray) and data.dtype.kind in "OUST":
        parts = list(data.reshape(len(data), -1).T)

    if grow and expected is not None:
        expected = _grown(expected, data, parts)
    schema = Schema(math.prod(shape[1:]), names, expected.labels if expected else {})
    if parts is not None:
        titles = [f"column {schema.key(n)!r} of {name}" for n in range(len(parts))]
        titles = titles if len(shape) == 2 else [name]
        if expected is None:
            schema = expected = _describe(schema, parts, titles)
        codes = map(expected.labels.get, range(len(parts)))
        data = np.column_stack(list(map(_column_values, parts, titles, codes)))
    elif isinstance(data, np.ndarray) and expected is not None and expected.labels:
        data = _with_numeric_labels(data, name, expected)
    values = as_floats(data, name)
    values = values if values.ndim == 2 else values[:, None]
    return Reading(values, schema, _check_cells(values.detach(), name, schema, allow_nan))


def _holds_floats(frame: nw.DataFrame[Any]) -> bool:
    if frame.implementation.is_pandas():  # its own dtypes are quicker to get, and some hold NA
        return set(frame.to_native().dtypes) <= {np.dtype(np.float32), np.dtype(np.float64)}
    return frame.implementation.is_polars() and all(
        dtype.is_float() for dtype in frame.schema.values()
    )


def _grown(schema: Schema, data: Any, parts: list[Column] | None) -> Schema:
    """With the labels that are new in ``data`` after the known ones."""
    labels = dict(schema.labels)
    for position, known in schema.labels.items():
        if parts is not None:
            column = parts[position]
        elif isinstance(data, np.ndarray) and _are_numbers(known):
            column = data.reshape(len(data), -1)[:, position]
        else:
            continue
        labels[position] = tuple(dict.fromkeys((*known, *find_labels(_cells(column)))))
    return schema._replace(labels=labels)


def _are_numbers(labels: Sequence[Label]) -> bool:
    return not any(isinstance(label, str) for label in labels)


def _with_numeric_labels(array: np.ndarray, name: str, schema: Schema) -> np.ndarray:
    """An array of numbers holds a column's labels if those are numbers, and else its codes."""
    array = np.array(float_array(array, name)).reshape(len(array), -1)
    for position, labels in schema.labels.items():
        if _are_numbers(labels):
            title = f"column {schema.key(position)!r} of {name}"
            array[:, position] = encode(array[:, position].tolist(), labels, title)
    return array


def _check_shape(shape: tuple[int, ...], name: str, width: int | None) -> None:
    if len(shape) not in (1, 2):
        raise ValueError(f"{name} must have shape (rows, columns) or (rows,), but has {shape}")
    if 0 in shape:
        raise ValueError(f"{name} is empty: it has shape {shape}")
    if width is not None and math.prod(shape[1:]) != width:
        hint = f"; pass a single row with shape (1, {width})" if shape == (width,) else ""
        raise ValueError(f"{name} must have {width} column(s), but has shape {shape}{hint}")


def _describe(schema: Schema, parts: list[Column], titles: list[str]) -> Schema:
    """Find which columns are categories, and which are boolean."""
    labels, booleans, doubts = {}, [], {}
    for position, (column, title) in enumerate(zip(parts, titles, strict=True)):
        if isinstance(column, nw.Series) and column.dtype == nw.Boolean:
            booleans.append(position)
        elif isinstance(column, nw.Series) and is_categorical(column):
            labels[position] = find_labels(declared_categories(column), keep_order=True)
        elif isinstance(column, np.ndarray) or column.dtype in (nw.String, nw.Object):
            cells = _cells(column)
            kinds = set(map(type, cells))
            if any(issubclass(kind, str) for kind in kinds):
                labels[position] = find_labels(cells)
                if reason := doubt(cells, title):
                    doubts[position] = reason
            elif kinds & {bool, np.bool_} and {*map(as_label, cells)} <= {False, True, None}:
                booleans.append(position)
    return schema._replace(labels=labels, booleans=tuple(booleans), doubts=doubts)


def declared_categories(column: nw.Series[Any]) -> list[Any]:
    """Those of a categorical column's dtype. Polars shares them between columns, but for Enum."""
    if column.implementation.is_polars() and column.dtype == nw.Categorical:
        return list(find_labels(column.to_list()))
    if isinstance(column.dtype, nw.Enum):
        return list(column.dtype.categories)
    return column.cat.get_categories().to_list()


def is_categorical(column: nw.Series[Any]) -> bool:
    return isinstance(column.dtype, nw.Categorical | nw.Enum)


def _cells(column: Column) -> list[Any]:
    return column.tolist() if isinstance(column, np.ndarray) else column.to_list()


def _column_values(column: Column, name: str, labels: Sequence[Label] | None) -> np.ndarray:
    if labels is not None:
        return encode(_cells(column), labels, name)
    if isinstance(column, nw.Series):
        dtype = column.dtype
        if isinstance(dtype, nw.Datetime) and dtype.time_zone is not None:
            column = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        elif is_categorical(column):
            raise TypeError(f"{name} is categorical; drop it or encode it as numbers")
        elif dtype == nw.Boolean or dtype.is_integer():
            column = column.cast(nw.Float64)
        column = column.to_numpy()
    if column.ndim != 1:
        raise TypeError(f"{name} holds arrays; give each of their entries a column")
    return float_array(column, name)


def _check_cells(values: Tensor, name: str, schema: Schema, allow_nan: bool) -> bool:
    """Refuse infinite values, and say whether there are gaps. No mask is as large as the data."""
    if math.isfinite(values.sum()):
        return False
    step, has_gaps = max(1, _CHUNK_CELLS // values.shape[1]), False
    for number, chunk in enumerate(values.split(step)):
        bad = chunk.isinf() if allow_nan else ~chunk.isfinite()
        if bad.any():
            row, column = torch.nonzero(bad)[0].tolist()
            what = "a missing value (NaN)" if chunk[row, column].isnan() else "an infinite value"
            place = f"row {number * step + row}, column {schema.key(column)!r}"
            raise ValueError(f"{name} has {what} in {place}; drop or replace it")
        has_gaps = has_gaps or bool(chunk.isnan().any())
    return has_gaps
