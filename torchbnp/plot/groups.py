"""How groups share the components."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from torchbnp.plot.canvas import PLAIN, array, axes, colours, unwrapped

_MOST_LABELS = 40
_LEAST_NUMBERED = 0.04  # a narrower bar has no room for its component's number


def group_weights(
    source: Any, *, labels: Sequence[Any] | None = None, level: int = -1, ax: Axes | None = None
) -> Axes:
    """A bar for each group, divided among the components by weight.

    Of more than 40 groups, only ten evenly spaced ones are named.

    Args:
        source: A fitted ``HDPMixture``, or ``G x K`` weights such as documents' topic proportions.
        labels: The groups' names; by default the model's.
        level: Which column of a model's nested groups.
        ax: Where to draw.
    """
    source = unwrapped(source)
    if hasattr(source, "level_weights"):
        labels = source.level_labels(level) if labels is None else labels
        source = source.level_weights(level)
    elif getattr(source, "num_groups", None):
        source = source.group_weights
    elif hasattr(source, "forward"):
        raise TypeError(f"a {type(source).__name__} has no groups; pass G x K weights")
    weights = array(source)
    names = list(range(len(weights)) if labels is None else labels)
    if weights.ndim != 2 or len(names) != len(weights):
        raise ValueError(f"expected {len(names)} x K weights, but got shape {weights.shape}")

    ax, places, rights = axes(ax), np.arange(len(weights)), weights.cumsum(1)
    for k, (right, weight) in enumerate(zip(rights.T, weights.T, strict=True)):
        if len(places) > _MOST_LABELS:  # one patch for all groups, since they may be thousands
            edges, left = np.arange(len(places) + 1) - 0.5, right - weight
            style: dict[str, Any] = {"orientation": "horizontal", "fill": True}
            ax.stairs(right, edges, baseline=left, color=colours(k), **style)
            continue
        bars = ax.barh(places, weight, left=right - weight, color=colours(k), ec="white", lw=0.4)
        numbers = [str(k) if share >= _LEAST_NUMBERED else "" for share in weight]
        ax.bar_label(bars, numbers, label_type="center", size="small")
    named = places if len(places) <= _MOST_LABELS else places[:: -(-len(places) // 10)]
    ax.set_yticks(named, [_name(names[place]) for place in named], **PLAIN)
    ax.set(xlabel="weight of each component", xlim=(0, rights.max()))
    ax.set_ylim(len(places) - 0.5, -0.5)
    return ax


def _name(label: Any) -> str:
    return " / ".join(map(str, label)) if isinstance(label, tuple) else str(label)
