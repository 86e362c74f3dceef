"""Labels as codes, and text that is not categories."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from torchbnp.inputs.numeric import is_missing
from torchbnp.inputs.schema import Label

# As people and spreadsheets write them: -1.5e3, 1,5, 1 234, 1'234, (12), $5, 5%, <0.1, 12 kg.
_NUMBER = re.compile(
    r"""["'=(<>≤≥~+−\-$€£¥₹\s]* (?:[A-Z]{3}\s)? [.,]?\d+ (?:[.,'’\s_]\d+)* \.? (?:[eE][+−\-]?\d+)?
        (?:\s+[^\W\d]{1,3})? ["')%°$€£¥₹\-\s]*""",
    re.VERBOSE,
)
_DATE = re.compile(r"\s*(?:\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4}|\d{1,2}:\d\d)(?:[\sT:.].*)?")
_FEW_LABELS = 20  # so few may each be seen once and still be categories
_SAMPLE_LABELS = 1000


def as_label(cell: Any) -> Label | None:
    """A cell as a label that a saved state can hold, or ``None`` for a gap or blank text."""
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if is_missing(cell) or (isinstance(cell, str) and not cell.strip()):
        return None
    return cell if type(cell) in (str, int, float, bool) else str(cell)


def find_labels(cells: Iterable[Any], keep_order: bool = False) -> tuple[Label, ...]:
    """The distinct labels, sorted so that the order of the rows does not matter."""
    found = dict.fromkeys(map(as_label, dict.fromkeys(cells)))
    labels = [label for label in found if label is not None]
    return tuple(labels if keep_order else sorted(labels, key=lambda x: (isinstance(x, str), x)))


def encode(cells: Sequence[Any], labels: Sequence[Label], name: str) -> np.ndarray:
    """Each cell's place among ``labels``. One that has none is a gap, with a warning."""
    known: dict[Label | None, float] = {label: code for code, label in enumerate(labels)}
    known[None] = math.nan
    distinct = {cell: as_label(cell) for cell in dict.fromkeys(cells)}
    if unseen := [label for label in distinct.values() if label not in known]:
        warn_of_unseen(name, unseen)
    codes = {cell: known.get(label, math.nan) for cell, label in distinct.items()}
    return np.fromiter(map(codes.__getitem__, cells), np.float32, len(cells))


def warn_of_unseen(name: str, unseen: Sequence[Label | None]) -> None:
    shown = ", ".join(f"{label!r:.30}" for label in unseen[:5]) + ", ..." * (len(unseen) > 5)
    message = f"{name} has categories that training did not see, which count as missing: {shown}"
    warnings.warn(message, stacklevel=2)


def doubt(cells: Sequence[Any], name: str) -> str | None:
    """Why a column of text should not be taken for categories, if there is a reason."""
    counts = {cell: n for cell, n in Counter(cells).items() if as_label(cell) is not None}
    rows, some = sum(counts.values()), list(counts)[:_SAMPLE_LABELS]
    way_out = "if these are categories, cast the column to a categorical dtype"
    for separator in (";", "\t"):
        if repr(separator)[1:-1] in name and all(separator in str(cell) for cell in some):
            return f"{name} holds several fields; read the file with the separator {separator!r}"
    for what, pattern in (("dates", _DATE), ("numbers", _NUMBER)):
        alike = dict.fromkeys(cell for cell in some if pattern.fullmatch(str(cell)))
        if not alike or (2 * len(alike) < len(some) and 2 * sum(map(counts.get, alike)) < rows):  # type: ignore[arg-type]
            continue
        texts = [cell for cell in counts if isinstance(cell, str)]
        odd = (cell for cell in texts if not pattern.fullmatch(cell))
        unreadable = (cell for cell in texts if not _is_plain_number(cell))
        cell = next(odd, None) or next(unreadable, texts[0])
        row = next(n for n, other in enumerate(cells) if isinstance(other, str) and other == cell)
        return (
            f"{name} holds {what} as text: row {row} is {cell!r:.60}. Convert the column, with "
            f"any markers of missing values as NaN; {way_out}"
        )
    if len(counts) > max(_FEW_LABELS, rows / 2):
        return (
            f"{name} looks like identifiers or free text: {len(counts):,} different values in "
            f"{rows:,} rows, such as {some[0]!r:.60}. Drop the column; {way_out}"
        )
    return None


def _is_plain_number(text: str) -> bool:
    return re.fullmatch(r"-?\d+(?:\.\d+)?", text) is not None
