"""How a fit went."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from torchbnp.plot.canvas import axes

_MARKERS = "v^xDo*P"


def history(model: Any, *, ax: Axes | None = None) -> Axes:
    """The ELBO through the last ``fit``, with its accepted moves, and ``K`` on a second axis.

    Args:
        model: A mixture after ``fit``.
        ax: Where to draw.
    """
    records = model.history
    if not records:
        raise ValueError(f"this {type(model).__name__} has no history, which only fit records")
    scores, ax = [record.elbo for record in records], axes(ax)
    ax.plot(scores, color="C0", marker="." if len(records) == 1 else "")
    moves = dict.fromkeys(record.action for record in records if record.action != "step")
    for number, move in enumerate(moves):
        places = [place for place, record in enumerate(records) if record.action == move]
        marker = _MARKERS[number % len(_MARKERS)]
        ax.plot(places, [scores[p] for p in places], marker, color="black", ms=5, label=move)
    ax.set_xlabel("steps and moves")
    ax.set_ylabel("ELBO", color="C0")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if moves:
        ax.legend(loc="center right")

    twin = ax.twinx()
    twin.plot([record.num_components for record in records], color="C1", drawstyle="steps-post")
    twin.set_ylabel("components", color="C1")
    twin.set_ylim(bottom=0)
    twin.yaxis.set_major_locator(MaxNLocator(integer=True))
    return ax
