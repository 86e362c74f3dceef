"""The factors that the built-in kernels are made of. They see standardised inputs ``z``."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import gpytorch
import torch
from torch import Tensor

from torchbnp.gp.expansion import on_circle
from torchbnp.gp.priors import WeakPrior, add_hyperparameter
from torchbnp.gp.rows import Rows

# The evidence is sharply peaked in a frequency. In steps of this many cycles per standard
# deviation, it is about as curved as in the other hyperparameters.
_DETUNING = 0.02


class Part(gpytorch.Module):
    """A correlation between rows of ``width`` columns."""

    name: ClassVar[str]

    @abstractmethod
    def rows(self, z: Tensor) -> Rows: ...

    @abstractmethod
    def describe(self, scale: Tensor, columns: Sequence[str]) -> str:
        """In the user's units, given each column's deviation and name."""

    def options(self) -> dict[str, Any]:
        """The arguments, after ``width``, that rebuild this part's structure."""
        return {}


class Smooth(Part):
    """The Matérn or RBF correlation, with a lengthscale for each column."""

    name = "smooth"
    log_lengthscale: Tensor

    def __init__(self, width: int, smoothness: float = 2.5) -> None:
        super().__init__()
        self.smoothness = smoothness
        # Distances grow as √D, so lengthscales must too (Hvarfner, Hellsten and Nardi 2024).
        prior = WeakPrior(0.5 * math.log(width), 1.5, degrees=4)
        add_hyperparameter(self, "log_lengthscale", prior, width)

    def varied(self, smoothness: float, log_stretch: float = 0.0) -> "Smooth":
        """A copy with this smoothness, and lengthscales ``exp(log_stretch)`` times as long."""
        part = Smooth(len(self.log_lengthscale), smoothness)
        part.log_lengthscale.data = self.log_lengthscale.detach() + log_stretch
        return part

    def rows(self, z: Tensor) -> Rows:
        return Rows.stationary(z / self.log_lengthscale.exp(), self.smoothness)

    def describe(self, scale: Tensor, columns: Sequence[str]) -> str:
        kind = "RBF" if self.smoothness == math.inf else f"Matérn-{2 * self.smoothness:.0f}/2"
        return f"{kind}(lengthscale {_by_column(scale * self.log_lengthscale.exp(), columns)})"

    def options(self) -> dict[str, Any]:
        return {"smoothness": self.smoothness}


class Trend(Part):
    """``1 + Σ s² z z'``: a straight line, with a prior size ``s`` for each column's slope."""

    name = "trend"
    log_slope: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        add_hyperparameter(self, "log_slope", WeakPrior(-0.5 * math.log(width), 1.5), width)

    def rows(self, z: Tensor) -> Rows:
        return Rows.linear(torch.nn.functional.pad(z * self.log_slope.exp(), (1, 0), value=1.0))

    def describe(self, scale: Tensor, columns: Sequence[str]) -> str:
        return f"Trend(lengthscale {_by_column(scale / self.log_slope.exp(), columns)})"


class Cycle(Part):
    """A part that repeats along one column, at about ``frequency`` cycles per deviation."""

    base_frequency: Tensor
    detuning: Tensor

    def __init__(self, width: int, column: int, frequency: float = 1.0) -> None:
        super().__init__()
        self.column = column
        self.register_buffer("base_frequency", torch.tensor(frequency, dtype=torch.float64))
        add_hyperparameter(self, "detuning", WeakPrior(0.0, 10.0))

    @property
    def frequency(self) -> Tensor:
        return self.base_frequency + _DETUNING * self.detuning

    def period(self, scale: Tensor) -> float:
        return float(scale[self.column] / self.frequency.detach().abs())

    def describe(self, scale: Tensor, columns: Sequence[str]) -> str:
        along = f" in {columns[self.column]}" if len(columns) > 1 else ""
        return f"{type(self).__name__}(period {self.period(scale):.5g}{along})"

    def options(self) -> dict[str, Any]:
        return {"column": self.column}

    def _circle(self, z: Tensor) -> Tensor:
        return on_circle(z[..., self.column] * self.frequency)


class Periodic(Cycle):
    """``exp(−2 sin²(πf(z − z'))/ℓ²)``: any shape that repeats (MacKay 1998)."""

    name = "periodic"
    log_lengthscale: Tensor

    def __init__(self, width: int, column: int, frequency: float = 1.0) -> None:
        super().__init__(width, column, frequency)
        add_hyperparameter(self, "log_lengthscale", WeakPrior(0.0, 1.0))

    def rows(self, z: Tensor) -> Rows:
        return Rows.stationary(self._circle(z) / self.log_lengthscale.exp())


class Wave(Cycle):
    """``cos 2πf(z − z')``. Times an RBF, it is a spectral component (Wilson and Adams 2013)."""

    name = "wave"

    def rows(self, z: Tensor) -> Rows:
        return Rows.linear(self._circle(z))


PARTS: dict[str, type[Any]] = {part.name: part for part in (Smooth, Trend, Periodic, Wave)}


def _by_column(values: Tensor, columns: Sequence[str]) -> str:
    if len(columns) == 1:
        return f"{values.item():.3g}"
    return ", ".join(f"{c}: {value:.3g}" for c, value in zip(columns, values.tolist(), strict=True))
