"""The law of cells that were not observed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from torchbnp.inputs import Schema
from torchbnp.inputs.filling import fill_frame


@dataclass(frozen=True)
class Imputation:
    """Rows with their gaps filled. Columns are in the training data's order.

    Attributes:
        values: ``N x D``. A gap holds its predictive mean, or the most probable category's code.
        stddev: ``N x D``: 0 for an observed cell, and NaN for a missing category.
        missing: ``N x D``: which cells were gaps.
        probabilities: For each categorical or boolean column, ``N x L``.
    """

    values: Tensor
    stddev: Tensor
    missing: Tensor
    probabilities: dict[str | int, Tensor]
    _frame: Any = field(repr=False)
    _schema: Schema = field(repr=False)

    @cached_property
    def filled(self) -> Any:
        """For a data frame, a copy with labels and dates in its own terms; else ``values``."""
        if self._frame is None:
            return self.values
        values, gaps = (part.cpu().numpy() for part in (self.values, self.missing))
        return fill_frame(self._frame, values, gaps, self._schema)


@dataclass(frozen=True)
class Conditional:
    """The predictive law of one column given the others, for ``N`` rows.

    Attributes:
        mean: ``N``; for a categorical or boolean column, the most probable code.
        stddev: ``N``.
        probabilities: For a categorical or boolean column, ``N x L``.
        log_prob: Takes ``N`` values, or any number if ``N`` is 1, and gives their log-densities.
    """

    mean: Tensor
    stddev: Tensor
    probabilities: Tensor | None
    log_prob: Callable[[Any], Tensor] = field(repr=False)
