"""Users' group labels, as codes."""

import numbers
from datetime import date, datetime, timedelta
from enum import Enum
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor

Label = str | bytes | int | float


class Coded(NamedTuple):
    """The distinct ``labels`` of a column, in order, and each row's place among them."""

    codes: Tensor
    labels: list[Label]


def label_columns(
    groups: Any, rows: int, depth: int, names: tuple[str, ...] | None
) -> tuple[list[Any], tuple[str, ...] | None]:
    """A column of labels for each level, outermost first, and their names if they have any.

    One label, or a tuple of one for each of up to ``depth`` levels, stands for every row and gives
    columns of one. A data frame whose columns are the first of ``names`` is put in their order.
    """
    if are_columns(groups, rows):
        return [label_columns(column, rows, 0, None)[0][0] for column in groups], None
    if isinstance(groups, tuple) and 0 < len(groups) <= depth and not isinstance(groups[0], tuple):
        return [np.array([label], dtype=object) for label in groups], None
    frame, found = nw.from_native(groups, pass_through=True, allow_series=True), None
    if isinstance(frame, nw.DataFrame):
        order = list(frame.columns)
        if all(isinstance(name, str) for name in order):
            if names is not None and sorted(order) != sorted(names[: len(order)]):
                raise ValueError(f"groups has the columns {order}, but {list(names)} were fitted")
            order = list(names or order)[: len(order)]
            found = tuple(order)
        columns = [frame.get_column(name).to_numpy() for name in order]
    elif isinstance(frame, nw.Series):
        columns = _split(frame.to_numpy())
    else:
        if not isinstance(groups, Tensor | np.ndarray):
            # As objects, so that 1 and "1" stay apart.
            groups = np.array(list(groups) if isinstance(groups, range) else groups, dtype=object)
        if groups.ndim == 0:
            return [groups.reshape(1)], None
        columns = _split(groups)
    if not columns:
        raise ValueError("groups has no columns")
    if len(columns[0]) != rows:
        raise ValueError(f"groups has {len(columns[0]):,} entries for {rows:,} rows")
    return columns, found


def are_columns(groups: Any, rows: int) -> bool:
    """Whether ``groups`` holds a column for each level. A square list is taken as rows."""
    may_be = isinstance(groups, tuple) or (isinstance(groups, list) and len(groups) != rows)
    return may_be and len(groups) > 0 and all(_is_column(column, rows) for column in groups)


def _is_column(value: Any, rows: int) -> bool:
    return (isinstance(value, list) or getattr(value, "shape", ()) != ()) and len(value) == rows


def _split(array: Any) -> list[Any]:
    if array.ndim == 1 and len(array) and isinstance(array[0], tuple | list):  # as a MultiIndex
        if any(not isinstance(row, tuple | list) or len(row) != len(array[0]) for row in array):
            raise ValueError("the rows of groups differ in length")
        array = np.array(array.tolist(), dtype=object)
    if array.ndim > 2:
        shape = tuple(array.shape)
        raise ValueError(f"groups must have shape (rows,) or (rows, levels), but has {shape}")
    if np.ma.is_masked(array):
        raise _missing(int(np.ma.getmaskarray(array).nonzero()[0][0]))
    return [array] if array.ndim == 1 else list(array.T)


def encode(column: Any, device: torch.device) -> Coded:
    """Code a one-dimensional tensor or array. Equal numbers are one label, whatever their type."""
    if (whole := whole_numbers(column)) is not None:
        values, codes = distinct(whole.to(device))
        return Coded(codes, values.tolist())
    if isinstance(column, np.ndarray) and column.dtype.kind in "mM":
        column = column.astype(f"{column.dtype.kind}8[us]")  # which Python's types can hold
    cells = column.tolist()
    try:
        seen = {cell: _plain(cell) for cell in dict.fromkeys(cells)}
    except TypeError as error:
        raise TypeError(f"groups must hold text, numbers or dates: {error}") from None
    if None in seen.values():
        raise _missing(next(n for n, cell in enumerate(cells) if _plain(cell) is None))
    labels = sorted(
        {label for label in seen.values() if label is not None},
        key=lambda label: (isinstance(label, str), isinstance(label, bytes), label),
    )
    places: dict[Label | None, int] = {label: place for place, label in enumerate(labels)}
    code = {cell: places[label] for cell, label in seen.items()}.__getitem__
    codes = torch.from_numpy(np.fromiter(map(code, cells), np.int64, len(cells)))
    return Coded(codes.to(device), labels)


def whole_numbers(values: Any) -> Tensor | None:
    """A tensor or plain array of integers or booleans as a long tensor; otherwise ``None``."""
    is_array = isinstance(values, np.ndarray) and not isinstance(values, np.ma.MaskedArray)
    if is_array and np.can_cast(values.dtype, np.int64):
        return torch.from_numpy(np.require(values, np.int64, ["C", "W", "E"]))
    return values.long() if isinstance(values, Tensor) and not values.is_floating_point() else None


def distinct(values: Tensor) -> tuple[Tensor, Tensor]:
    """``unique`` with the inverse, and with no sort if the whole numbers lie close together."""
    low, high = map(int, values.aminmax())
    if high - low > 4 * len(values):
        return values.unique(return_inverse=True)
    shifted = values - low if low else values
    present = shifted.bincount() > 0
    found = present.nonzero()[:, 0] + low
    return found, shifted if len(found) == len(present) else (present.cumsum(0) - 1)[shifted]


def _plain(cell: Any) -> Label | None:
    """What a ``state_dict`` can hold, or ``None`` for a missing label."""
    if isinstance(cell, np.datetime64 | np.timedelta64):
        cell = cell.astype(f"{cell.dtype.kind}8[us]")
    if isinstance(cell, np.generic | Tensor):
        cell = cell.item()
    if cell is None or type(cell).__name__ in ("NAType", "NaTType") or cell != cell:
        return None
    if isinstance(cell, Enum):
        return _plain(cell.value)
    if isinstance(cell, str | bytes):
        return cell
    if isinstance(cell, numbers.Integral):
        return int(cell)
    if isinstance(cell, numbers.Real):
        return int(float(cell)) if float(cell).is_integer() else float(cell)
    if isinstance(cell, datetime):
        return cell.isoformat().removesuffix("T00:00:00")
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    if isinstance(cell, date) or type(cell).__str__ is not object.__str__:
        return str(cell)
    raise TypeError(f"{type(cell).__name__} is none of them")


def _missing(row: int) -> ValueError:
    return ValueError(f"groups has a missing label in row {row}; drop the row or give it a label")
