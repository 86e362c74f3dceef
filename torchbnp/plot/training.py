"""How a fit went."""

from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from torchbnp.plot.canvas import axes, unwrapped


def history(model: Any, *, ax: Axes | None = None) -> Axes:
    """The ELBO through the last ``fit``, with its accepted moves, and ``K`` on a second axis.

    Args:
        model: A mixture; or a topic model, whose score on withheld words is drawn instead.
        ax: Where to draw.
    """
    model = unwrapped(model)
    records = getattr(model, "history", None)
    if not records:
        name = type(model).__name__
        raise ValueError(f"this {name} has no history, which fit records for mixtures and topics")
    if hasattr(records[0], "elbo"):
        marks = [(step, record.elbo, record.action) for step, record in enumerate(records)]
        across, up = "steps and moves", "ELBO"
    else:
        marks = [(record.sweep, record.score, record.kind) for record in records]
        across, up = "sweeps", "nats a withheld word"
    (times, scores, actions), ax = map(np.array, zip(*marks, strict=True)), axes(ax)
    ax.plot(times, scores, color="C0", marker="." if len(records) == 1 else "")
    moves = [action for action in dict.fromkeys(actions) if action not in ("step", "sweeps")]
    for move, marker in zip(moves, cycle("v^xDo*P")):
        ax.plot(times[actions == move], scores[actions == move], marker, c="k", ms=5, label=move)
    ax.set_xlabel(across)
    ax.set_ylabel(up, color="C0")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if moves:
        ax.legend(loc="center right")

    twin = ax.twinx()
    twin.plot(
        times, [record.num_components for record in records], color="C1", drawstyle="steps-post"
    )
    twin.set_ylabel("components", color="C1")
    twin.set_ylim(bottom=0)
    twin.yaxis.set_major_locator(MaxNLocator(integer=True))
    return ax
