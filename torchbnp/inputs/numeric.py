"""Arrays and cells as floats."""

import math
import numbers
import warnings
from datetime import UTC, date, datetime, timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_missing(cell: Any) -> bool:
    """Whether a Python object is one of the ways to write a gap."""
    kind = type(cell).__name__
    return cell is None or kind in ("NAType", "NaTType", "MaskedConstant") or cell != cell


def as_array(data: Any, name: str) -> np.ndarray | Tensor:
    """Anything but a frame as a dense array or tensor, whose cells keep their types."""
    if isinstance(data, list | tuple) and data and all(isinstance(r, Tensor) for r in data):
        if len({row.shape for row in data}) > 1:
            raise ValueError(f"the rows of {name} differ in length")
        data = torch.stack(list(data))
    if hasattr(data, "toarray") or (isinstance(data, Tensor) and data.layout != torch.strided):
        raise TypeError(f"{name} is sparse; pass a dense array")
    if isinstance(data, Tensor | np.ndarray):
        return data
    try:
        array = np.asanyarray(data)
    except ValueError as error:
        raise ValueError(f"the rows of {name} differ in length") from error
    if array.ndim == 0 and array.dtype.kind in "OUS":
        kinds = "a tensor, array, list, or data frame that is in memory"
        raise TypeError(f"{name} must be {kinds}, not a {type(data).__name__}")
    return np.array(data, dtype=object) if array.dtype.kind in "US" else array


def as_floats(data: np.ndarray | Tensor, name: str) -> Tensor:
    """Float32 and float64 without a copy, half precision as float32, and the rest as float64."""
    if isinstance(data, Tensor):
        if data.is_complex():
            raise TypeError(f"{name} holds complex numbers")
        if not data.is_floating_point():
            return data.double()
        return data if data.dtype == torch.float64 else data.float()
    array = np.asarray(float_array(data, name))
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # we only read
        return torch.from_numpy(array)


def float_array(array: np.ndarray, name: str) -> np.ndarray:
    """Numbers as they are, dates and durations as seconds, and gaps as NaN."""
    kind = array.dtype.kind
    if kind == "M":
        array = (array - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    elif kind == "m":
        array = array / np.timedelta64(1, "s")
    elif kind in "biuf":
        single = kind == "f" and array.itemsize <= 4
        array = array.astype(np.float32 if single else np.float64, copy=False)
    else:
        cells = [_number(cell, name, at, array) for at, cell in enumerate(array.ravel().tolist())]
        array = np.array(cells, dtype=np.float64).reshape(array.shape)
    return array.filled(np.nan) if isinstance(array, np.ma.MaskedArray) else array


def _number(cell: Any, name: str, position: int, array: np.ndarray) -> float:
    """One Python object as a number. A date with no time zone is taken as UTC."""
    if isinstance(cell, numbers.Number | np.bool_) and not isinstance(cell, complex):
        return float(cell)  # type: ignore[arg-type]
    if not isinstance(cell, np.ndarray | Tensor) and is_missing(cell):
        return math.nan
    if isinstance(cell, datetime):
        return (cell if cell.tzinfo else cell.replace(tzinfo=UTC)).timestamp()
    if isinstance(cell, date):
        return (cell - date(1970, 1, 1)).total_seconds()
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    row = position // math.prod(array.shape[1:])
    what = "text" if isinstance(cell, str | bytes) else type(cell).__name__
    raise TypeError(f"{name} must hold real numbers, but row {row} holds {what}: {cell!r:.60}")
