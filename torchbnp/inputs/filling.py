"""Writing imputed cells back into a data frame, in its own types."""

from datetime import date, timedelta
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from torchbnp.inputs.categories import as_label
from torchbnp.inputs.numeric import is_missing
from torchbnp.inputs.schema import Label, Schema
from torchbnp.inputs.tables import declared_categories, frame_labels, is_categorical


def fill_frame(
    frame: nw.DataFrame[Any] | nw.Series[Any], values: np.ndarray, gaps: np.ndarray, schema: Schema
) -> Any:
    """A copy of the user's frame or series, with ``values`` in its ``gaps``; both are ``N x D``."""
    if isinstance(frame, nw.Series):
        return _fill(frame, values[:, 0], gaps[:, 0], schema, 0).to_native()
    columns = map(frame.get_column, frame_labels(frame, "x", schema.columns))
    filled = [
        _fill(column, values[:, n], gaps[:, n], schema, n).alias(column.name)
        for n, column in enumerate(columns)
        if gaps[:, n].any()
    ]
    return frame.clone().with_columns(*filled).to_native()


def _fill(
    column: nw.Series[Any], values: np.ndarray, gaps: np.ndarray, schema: Schema, position: int
) -> nw.Series[Any]:
    def series(cells: Any) -> nw.Series[Any]:
        return nw.new_series(column.name, cells, backend=column.implementation)

    dtype, places = column.dtype, np.flatnonzero(gaps)
    if position in schema.labels:
        return _fill_labels(column, values, schema.labels[position])
    if position in schema.booleans:
        return series(values > 0.5)
    kind: Any = None
    if dtype == nw.Object:
        kind = type(next((cell for cell in column.to_list() if not is_missing(cell)), 0.0))
    if dtype.is_temporal() or (kind and issubclass(kind, date | timedelta)):
        is_span = isinstance(dtype, nw.Duration) or (kind and issubclass(kind, timedelta))
        times = (values * 1e6).round().astype("timedelta64[us]" if is_span else "datetime64[us]")
        if kind:
            return series(times)
        new = series(times[places])
        if isinstance(dtype, nw.Datetime) and dtype.time_zone is not None:
            new = new.dt.replace_time_zone("UTC").dt.convert_time_zone(dtype.time_zone)
        return column.scatter(places.tolist(), new.cast(dtype))
    return series(values).cast(dtype if dtype.is_float() else nw.Float64)


def _fill_labels(
    column: nw.Series[Any], codes: np.ndarray, labels: tuple[Label, ...]
) -> nw.Series[Any]:
    """A label that training did not see counted as missing, but it is the user's, and stays."""
    cells = column.to_list()
    places = [n for n, cell in enumerate(cells) if as_label(cell) is None]
    declared = declared_categories(column) if is_categorical(column) else []
    own = {as_label(category): category for category in declared}
    new = [labels[int(code)] for code in codes[places]]
    if places and own.keys() >= set(new):
        return column.scatter(places, [own[label] for label in new])
    for place, label in zip(places, new, strict=True):
        cells[place] = label
    filled = nw.new_series(column.name, cells, backend=column.implementation)
    return filled.cast(nw.Categorical) if is_categorical(column) else filled
