"""What every figure shares: its axes, its colours, and users' words kept as text."""

from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from numpy.typing import NDArray

from torchbnp.inputs import Schema

Array = NDArray[Any]

# For any text from the user's data, in which "$5-$10" is no formula.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
GREY = "0.75"

_PAIRS = np.array(mpl.colormaps["tab20"](range(20)))
_SHADES = np.array(mpl.colormaps["tab20b"](range(20)))
_COLOURS = np.concatenate([_PAIRS[::2], _PAIRS[1::2], _SHADES[::2], _SHADES[1::2]])


def axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def unwrapped(source: Any) -> Any:
    """The model inside a scikit-learn estimator, and anything else as it is."""
    if not hasattr(type(source), "get_params"):
        return source
    if not hasattr(type(source), "_fitted"):
        raise TypeError(f"pass a torchbnp model or estimator, not a {type(source).__name__}")
    return source._fitted


def colours(components: Any) -> Array:
    """A component has the same colour in every figure."""
    return _COLOURS[np.asarray(components) % len(_COLOURS)]


def array(values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        return values.double().numpy(force=True)
    return np.asarray(values, dtype=np.float64)


def check_level(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, not {level}")
    return level


def interval(draws: Array, level: float) -> Array:
    """The limits that hold the middle ``level`` of the draws along the first dimension."""
    tail = (1 - check_level(level)) / 2
    return np.quantile(draws, [tail, 1 - tail], axis=0)


def percent(level: float) -> str:
    return f"{100 * level:g}%"


def name_of(schema: Schema, place: int) -> str:
    return schema.columns[place] if schema.columns else f"x{place}" if schema.width > 1 else "x"
