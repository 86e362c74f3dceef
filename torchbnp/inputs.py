"""The one place where users' data becomes a checked tensor."""

import math
import numbers
import warnings
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor

Columns = tuple[str, ...]


class NotFittedError(RuntimeError):
    """A model was asked for a result before it had seen data."""


class Table(NamedTuple):
    """``values`` is ``N x D``, float32 or float64; ``columns`` are a data frame's names."""

    values: Tensor
    columns: Columns | None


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
    names = None
    frame = nw.from_native(data, pass_through=True, eager_only=True, allow_series=True)
    if isinstance(frame, nw.Series):
        data = _column_values(frame, name)
    elif isinstance(frame, nw.DataFrame):
        data, names = _frame_values(frame, name, columns)
    values = _as_floats(data, name)

    shape = tuple(values.shape)
    if values.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (rows, columns) or (rows,), but has {shape}")
    if values.numel() == 0:
        raise ValueError(f"{name} is empty: it has shape {shape}")
    values = values.reshape(len(values), -1)
    if width is not None and values.shape[1] != width:
        hint = f"; pass a single row with shape (1, {width})" if shape == (width,) else ""
        raise ValueError(f"{name} must have {width} column(s), but has shape {shape}{hint}")
    _check_finite(values.detach(), name, names, allow_nan)
    return Table(values, names)


def as_weights(weights: Any, rows: Tensor, name: str = "sample_weight") -> Tensor | None:
    """Read one non-negative weight for each of ``rows``, as float64 on their device."""
    if weights is None:
        return None
    values = as_table(weights, name, width=1).values[:, 0].detach()
    if len(values) != len(rows):
        raise ValueError(f"{name} has {len(values)} entries for {len(rows)} rows")
    if values.min() < 0:
        row = int(values.argmin())
        raise ValueError(f"{name} is negative in row {row}: {float(values[row]):g}")
    if values.max() == 0:
        raise ValueError(f"{name} is zero in every row")
    return values.to(rows.device, torch.float64)


def as_count(value: Any, name: str, minimum: int = 1) -> int:
    """Read a whole-number argument that has a lower limit."""
    if isinstance(value, Tensor) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def as_seed(seed: Any) -> int:
    """Read a seed. With none, take one from torch's global generator."""
    return int(torch.randint(2**62, ())) if seed is None else as_count(seed, "seed", minimum=0)


def _frame_values(
    frame: nw.DataFrame[Any], name: str, expected: Sequence[str] | None
) -> tuple[np.ndarray, Columns | None]:
    labels = list(frame.columns)
    # Pandas numbers unnamed columns, and those are positions, not names.
    named = any(isinstance(label, str) for label in labels)
    names = [str(label) for label in labels]
    if named and expected is not None:
        missing, extra = Counter(expected) - Counter(names), Counter(names) - Counter(expected)
        if missing or extra:
            raise ValueError(
                f"the columns of {name} differ from those fitted: "
                f"missing {list(missing)}, unexpected {list(extra)}"
            )
        labels, names = [labels[names.index(column)] for column in expected], list(expected)
    arrays = [_column_values(frame.get_column(c), f"column {c!r} of {name}") for c in labels]
    values = np.column_stack(arrays) if arrays else np.empty((len(frame), 0))
    return values, tuple(names) if named else None


def _column_values(column: nw.Series[Any], name: str) -> np.ndarray:
    if isinstance(column.dtype, nw.Datetime) and column.dtype.time_zone is not None:
        column = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    elif column.dtype == nw.Categorical or column.dtype == nw.Enum:
        raise TypeError(f"{name} is categorical; drop it or encode it as numbers")
    elif column.dtype == nw.Boolean or column.dtype.is_integer():
        column = column.cast(nw.Float64)
    return _numeric(column.to_numpy(), name)


def _as_floats(data: Any, name: str) -> Tensor:
    if isinstance(data, list | tuple) and data and all(isinstance(r, Tensor) for r in data):
        if len({row.shape for row in data}) > 1:
            raise ValueError(f"the rows of {name} differ in length")
        data = torch.stack(list(data))
    if hasattr(data, "toarray") or (isinstance(data, Tensor) and data.layout != torch.strided):
        raise TypeError(f"{name} is sparse; pass a dense array")
    if isinstance(data, Tensor):
        if data.is_complex():
            raise TypeError(f"{name} holds complex numbers")
        if not data.is_floating_point():
            return data.double()
        return data if data.dtype == torch.float64 else data.float()
    try:
        array = np.asanyarray(data)
    except ValueError as error:
        raise ValueError(f"the rows of {name} differ in length") from error
    array = np.asarray(np.ma.filled(_numeric(array, name), np.nan))
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # we only read
        return torch.from_numpy(array)


def _numeric(array: np.ndarray, name: str) -> np.ndarray:
    kind = array.dtype.kind
    if kind == "M":
        return (array - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    if kind == "m":
        return array / np.timedelta64(1, "s")
    if kind not in "biuf":
        cells = [_number(cell, name, at, array) for at, cell in enumerate(array.ravel().tolist())]
        return np.array(cells, dtype=np.float64).reshape(array.shape)
    single = kind == "f" and array.itemsize <= 4
    return array.astype(np.float32 if single else np.float64, copy=False)


def _number(cell: Any, name: str, position: int, array: np.ndarray) -> float:
    """One Python object as a number. A date with no time zone is taken as UTC."""
    if cell is None or type(cell).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return math.nan
    if isinstance(cell, numbers.Number | np.bool_) and not isinstance(cell, complex):
        return float(cell)  # type: ignore[arg-type]
    if isinstance(cell, datetime):
        return (cell if cell.tzinfo else cell.replace(tzinfo=UTC)).timestamp()
    if isinstance(cell, date):
        return (cell - date(1970, 1, 1)).total_seconds()
    row = position // math.prod(array.shape[1:])
    what = "text" if isinstance(cell, str | bytes) else type(cell).__name__
    raise TypeError(f"{name} must hold real numbers, but row {row} holds {what}: {cell!r:.60}")


def _check_finite(values: Tensor, name: str, columns: Columns | None, allow_nan: bool) -> None:
    if values.sum().isfinite():  # one read of the data, and no mask as large as it
        return
    bad = values.isinf() if allow_nan else ~values.isfinite()
    if bad.any():
        row, column = divmod(int(bad.flatten().byte().argmax()), values.shape[1])
        what = "a missing value (NaN)" if values[row, column].isnan() else "an infinite value"
        label = column if columns is None else repr(columns[column])
        raise ValueError(f"{name} has {what} in row {row}, column {label}; drop or replace it")
