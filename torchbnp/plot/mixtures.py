"""A fitted mixture in the space of its data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.patches import Polygon
from matplotlib.patheffects import withStroke

from torchbnp.models.marginals import (
    column_density,
    pair_covariances,
    read_rows,
    schema_of,
    telling_columns,
)
from torchbnp.plot.canvas import (
    GREY,
    PLAIN,
    Array,
    array,
    axes,
    check_level,
    colours,
    interval,
    name_of,
    percent,
    unwrapped,
)

_MOST_POINTS = 50_000


def clusters(
    model: Any,
    x: Any = None,
    groups: Any = None,
    *,
    columns: Sequence[int | str] | None = None,
    num_clusters: int | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Each component's ellipse and number, over rows in the colour of their component.

    Args:
        model: A fitted mixture, or a ``DPMixturePrior``.
        x: Rows with all of the model's columns. Of more than 50,000, a random 50,000 are drawn.
        groups: The rows' groups, for an ``HDPMixture``.
        columns: Two names or positions; by default, those that best tell the components apart.
        num_clusters: Colours the clusters of ``model.join(num_clusters)`` instead.
        level: The share of a component that its ellipse holds.
        ax: Where to draw.
    """
    model = unwrapped(model)
    if columns is not None and (isinstance(columns, str) or len(columns) != 2):
        raise ValueError(f"columns must be two names or positions, not {columns!r}")
    schema, pair = schema_of(model), _numeric_columns(model, columns, 2)
    radius = math.sqrt(-2 * math.log1p(-check_level(level)))
    covariances = array(pair_covariances(model, pair))
    own = range(len(covariances)) if num_clusters is None else model.join(num_clusters).tolist()

    if x is not None:
        rows, options = read_rows(model, x), {"groups": groups, "num_clusters": num_clusters}
        given = {name: value for name, value in options.items() if value is not None}
        labels = model.predict(rows, **given).cpu().numpy()
        shown = np.random.default_rng(0).permutation(len(labels))[:_MOST_POINTS]
        across, up = array(rows[:, pair])[shown].T
        size, ax = float(np.clip(5000 / len(shown), 1, 14)), axes(ax)
        ax.scatter(across, up, size, colours(labels[shown]), alpha=0.7, lw=0, rasterized=True)
    ax = axes(ax)
    halo = [withStroke(linewidth=2.5, foreground="white")]
    for k, centre, covariance in zip(own, array(model.means[:, pair]), covariances, strict=True):
        outline = centre + radius * _unit_ellipse(covariance)
        ax.add_patch(Polygon(outline, ec=colours(k), fc=(*colours(k)[:3], 0.08), lw=1.3))
        ax.annotate(str(k), centre, ha="center", va="center", weight="bold", path_effects=halo)
    ax.autoscale_view()
    ax.set_xlabel(name_of(schema, pair[0]), **PLAIN)
    ax.set_ylabel(name_of(schema, pair[1]), **PLAIN)
    return ax


def density(
    model: Any,
    x: Any = None,
    *,
    column: int | str | None = None,
    group: Any = None,
    points: Any = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """One column's predictive density, with a credible band, over a histogram of the rows.

    The band holds at each point, and comes from the variational posterior. That takes the rows'
    assignments as known, so the band is too narrow where components overlap.

    Args:
        model: A fitted mixture, in which the column is Gaussian.
        x: Rows with all of the model's columns.
        column: A name or position; by default, the one that best tells the components apart.
        group: One of an ``HDPMixture``'s ``group_labels``; by default, all rows together.
        points: Where to evaluate the density; by default, across the components.
        level: The band's probability.
        ax: Where to draw.
    """
    model = unwrapped(model)
    if not hasattr(model, "family"):
        raise TypeError(f"density takes a DPMixture or HDPMixture, not a {type(model).__name__}")
    [place] = _numeric_columns(model, None if column is None else [column], 1)
    if points is None:
        centres, deviations = array(model.means[:, place]), array(model.variances[:, place]) ** 0.5
        around = centres[:, None] + deviations[:, None] * np.linspace(-4, 4, 49)
        points = np.append(around, np.linspace(around.min(), around.max(), 300))
    grid = np.unique(array(points))
    mean, draws = column_density(model, place, torch.tensor(grid, device=model.device), group)
    band = interval(array(draws), level)
    values = None if x is None else array(read_rows(model, x)[:, place])

    ax = axes(ax)
    if values is not None:
        values = values[~np.isnan(values)]
        edges = np.linspace(grid[0], grid[-1], int(np.clip(3 * len(values) ** 0.4, 10, 150)))
        heights = np.histogram(values, edges)[0] / len(values) / np.diff(edges)
        ax.stairs(heights, edges, fill=True, color=GREY, alpha=0.6, label="rows")
    ax.fill_between(grid, *band, color="C0", alpha=0.3, lw=0, label=f"{percent(level)} band")
    ax.plot(grid, array(mean), color="C0", label="predictive")
    ax.set_xlabel(name_of(schema_of(model), place), **PLAIN)
    ax.set(ylabel="density", ylim=(0, None))
    ax.legend()
    return ax


def _numeric_columns(model: Any, chosen: Sequence[int | str] | None, count: int) -> list[int]:
    schema = schema_of(model)
    places = telling_columns(model, count) if chosen is None else list(map(schema.position, chosen))
    if len(places) < count:
        raise ValueError(
            f"this figure takes {count} column(s) of numbers; the model has {len(places)}"
        )
    for place in places:
        if model.means[:, place].isnan().any():
            raise ValueError(f"column {schema.key(place)!r} holds categories; choose numbers")
    return places


def _unit_ellipse(covariance: Array) -> Array:
    """Points one deviation from the centre, exact for columns of very different scales."""
    deviations = np.sqrt(covariance.diagonal())
    lag = np.arccos(np.clip(covariance[0, 1] / deviations.prod(), -1, 1))
    angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    return deviations * np.cos(angles[:, None] + [0, lag])
