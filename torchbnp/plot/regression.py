"""A Gaussian process along one input."""

from statistics import NormalDist
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import torch
from matplotlib.axes import Axes

from torchbnp.inputs import Schema, as_table
from torchbnp.plot.canvas import PLAIN, Array, array, axes, check_level, name_of, percent, unwrapped


@torch.no_grad()
def gp(
    model: Any,
    points: Any = None,
    *,
    column: int | str = 0,
    output: int = 0,
    samples: int = 3,
    level: float = 0.95,
    prior: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """The mean, bands for the function and for new targets, some draws, and the training data.

    With several input columns this is a slice, with the others at their medians, and without the
    data.

    Args:
        model: A fitted ``GPRegression``.
        points: The column's values, as numbers or dates; by default, a little past the data's.
        column: The input, by name or position.
        output: Which of several outputs.
        samples: The number of draws of the function.
        level: The bands' probability.
        prior: Whether to draw the prior in place of the posterior.
        ax: Where to draw.
    """
    model = unwrapped(model)
    if not 0 <= output < len(model._each):
        raise ValueError(f"output must be a position below {len(model._each)}, not {output!r}")
    single = model._each[output]
    x, y, _ = single._data
    schema = Schema(x.shape[1], model.columns)
    place = schema.position(column)
    deviations = NormalDist().inv_cdf((1 + check_level(level)) / 2)
    if points is None:
        first, last = map(float, x[:, place].aminmax())
        margin = 0.1 * (last - first or abs(last) or 1.0)
        points = np.linspace(first - margin, last + margin, 400)
    grid = as_table(points, "points", width=1).values[:, 0].to(x).sort().values
    inputs = x.median(0).values.repeat(len(grid), 1)
    inputs[:, place] = grid
    law = single.prior if prior else single.predict
    function, targets = law(inputs, noise=False), law(inputs, noise=True)

    shown = _as_dates if _holds_dates(points) else array
    along, ax = shown(grid), axes(ax)
    for normal, opacity, what in [(targets, 0.15, "new targets"), (function, 0.3, "the function")]:
        low, high = (array(normal.mean + side * deviations * normal.stddev) for side in (-1, 1))
        label = f"{percent(level)} of {what}"
        ax.fill_between(along, low, high, color="C0", alpha=opacity, lw=0, label=label)
    if samples:
        draws = single.sample(inputs, samples, prior=prior, seed=0)
        ax.plot(along, array(draws).T, color="C0", lw=0.6)
    ax.plot(along, array(function.mean), color="navy", lw=1.2, label="mean")
    if x.shape[1] == 1 and not prior:
        inside = (x[:, 0] >= grid[0]) & (x[:, 0] <= grid[-1])
        size = float(np.clip(60 / max(int(inside.sum()), 1) ** 0.5, 2, 6))
        ax.plot(shown(x[inside, 0]), array(y[inside]), "k.", ms=size, label="data")
    ax.set_xlabel(name_of(schema, place), **PLAIN)
    ax.set_ylabel(f"y{output}" if model.outputs else "y")
    ax.legend(fontsize="small", framealpha=0.6)
    return ax


def _holds_dates(points: Any) -> bool:
    if isinstance(points, torch.Tensor):
        return False
    column = nw.from_native(points, pass_through=True, series_only=True)
    first = np.asarray(column.to_numpy() if isinstance(column, nw.Series) else points).flat[0]
    return isinstance(first, np.datetime64) or hasattr(first, "toordinal")


def _as_dates(seconds: Any) -> Array:
    return (array(seconds) * 1e6).astype("datetime64[us]")
