"""The one place where users' data becomes a checked tensor."""

from torchbnp.inputs.arguments import (
    NotFittedError,
    as_count,
    as_half_life,
    as_seed,
    as_tolerance,
    as_weights,
)
from torchbnp.inputs.schema import Columns, Schema
from torchbnp.inputs.tables import Reading, Table, as_table, read_table

__all__ = [
    "Columns",
    "NotFittedError",
    "Reading",
    "Schema",
    "Table",
    "as_count",
    "as_half_life",
    "as_seed",
    "as_table",
    "as_tolerance",
    "as_weights",
    "read_table",
]
