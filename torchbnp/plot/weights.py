"""Weights, and the distributions and processes that draw them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from torch.distributions import Distribution

from torchbnp.plot.canvas import GREY, PLAIN, array, axes, colours, interval, percent, unwrapped
from torchbnp.seeding import seeded

_DRAWS = 2000
_CORNERS = np.array([[0.0, 0.0], [1.0, 0.0], [0.5, 0.75**0.5]])
_SIDE = 120  # grid steps along an edge of the simplex


def sticks(source: Any, *, level: float = 0.9, ax: Axes | None = None) -> Axes:
    """Weights as bars; for a distribution or several draws, their means with intervals.

    Args:
        source: A fitted model; a distribution over weights, such as ``GEM``; ``K`` weights, or
            ``draws x K``; or one draw of a process on the line, whose weights stand at its atoms.
        level: The intervals' probability.
        ax: Where to draw.
    """
    source = unwrapped(source)
    if hasattr(source, "atoms"):
        if source.atoms.ndim != 1:
            raise ValueError("pass one random measure on the line, not a batch or one on vectors")
        ax = axes(ax)
        ax.vlines(array(source.atoms), 0, array(source.weights), color="C0")
        ax.set(xlabel="atom", ylabel="weight", ylim=(0, None))
        return ax

    if isinstance(source, Distribution):
        draws, heights = _fixed_draws(source, _DRAWS), array(source.mean)
    else:
        draws = np.atleast_2d(array(getattr(source, "weights", source)))
        heights = draws.mean(0)
    if heights.ndim != 1:
        raise ValueError(f"expected one vector of weights, but got shape {heights.shape}")
    places, limits = np.arange(len(heights)), interval(draws, level)
    ax = axes(ax)
    ax.bar(places, heights, color=colours(places) if hasattr(source, "weights") else "C0")
    if len(draws) > 1:
        ax.vlines(places, *limits, color="black", lw=1, label=f"{percent(level)} of draws")
        ax.legend()
    ax.set(xlabel="component", ylabel="weight", xlim=(-0.7, len(places) - 0.3))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return ax


def cdf(
    process: Any, points: Any, *, samples: int = 5, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """A Dirichlet process's distribution function: its mean, a pointwise band and some draws.

    Args:
        process: A ``DirichletProcess`` on the line, or its posterior.
        points: Where to evaluate it.
        samples: The number of draws.
        level: The band's probability.
        ax: Where to draw.
    """
    grid = np.sort(array(points))
    band = process.cdf_band(grid, level)
    lower, mean, upper = map(array, band)
    if mean.ndim != 1:
        raise ValueError("pass one process, not a batch")
    ax = axes(ax)
    ax.fill_between(grid, lower, upper, color=GREY, alpha=0.5, lw=0, label=f"{percent(level)} band")
    if samples:
        with seeded(0, band.mean.device):
            curves = process.sample((samples,)).cdf(band.mean.new_tensor(grid)[:, None])
        ax.plot(grid, array(curves), color="C0", lw=0.8, drawstyle="steps-post")
    ax.plot(grid, mean, "k--", label="mean")
    ax.set(xlabel="x", ylabel="distribution function")
    ax.legend(loc="upper left")
    return ax


def simplex(
    source: Any,
    *,
    samples: int = 150,
    labels: Sequence[Any] = ("0", "1", "2"),
    ax: Axes | None = None,
) -> Axes:
    """Three weights on a triangle: points, or a distribution's log-density with some draws.

    The shading runs from −4 to 4 nats in every figure. It is ``ax.collections[0]``, should you
    want a colour bar.

    Args:
        source: ``N x 3`` rows that sum to one, or a distribution over them such as ``Dirichlet``.
        samples: The number of draws from a distribution.
        labels: The names of the corners.
        ax: Where to draw.
    """
    is_law = isinstance(source, Distribution)
    points = _fixed_draws(source, max(samples, 1))[:samples] if is_law else array(source)
    points = np.atleast_2d(points)
    if points.shape[1:] != (3,) or len(labels) != 3:
        raise ValueError(f"a triangle takes 3 labels and N x 3 weights, not shape {points.shape}")
    if (points < 0).any() or not np.allclose(points.sum(1), 1, atol=1e-2):
        raise ValueError("each row of weights must be non-negative and sum to one")
    ax = axes(ax)
    if is_law:
        first, second = np.nonzero(np.add.outer(*[np.arange(_SIDE + 1)] * 2) <= _SIDE)
        # Just inside the edges, where a density may diverge.
        grid = (np.column_stack([first, second, _SIDE - first - second]) + 1 / 3) / (_SIDE + 1)
        shades = array(source.log_prob(source.mean.new_tensor(grid)))
        across, up = (grid @ _CORNERS).T
        ax.tripcolor(across, up, shades, shading="gouraud", vmin=-4, vmax=4)
    ax.plot(*_CORNERS[[0, 1, 2, 0]].T, color="black", lw=0.8)
    colour = "white" if is_law else "C0"
    across, up = (points @ _CORNERS).T
    ax.scatter(across, up, s=10, color=colour, edgecolors="black", lw=0.4, zorder=3)
    for corner, label, side in zip(_CORNERS, labels, ("top", "top", "bottom"), strict=True):
        shift = 0.02 if side == "bottom" else -0.02
        ax.text(corner[0], corner[1] + shift, str(label), ha="center", va=side, **PLAIN)
    ax.set(aspect="equal", ylim=(-0.1, 0.97))
    ax.set_axis_off()
    return ax


@torch.no_grad()
def _fixed_draws(law: Distribution, count: int) -> Any:
    with seeded(0, law.mean.device):
        return array(law.sample((count,)))
