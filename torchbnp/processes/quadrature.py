"""Integration and interpolation on panels of Gauss–Legendre nodes."""

import math

import numpy as np
import torch
from torch import Tensor

ORDER = 12
WIDEST = 2.0

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(ORDER)
_TO_COEFFICIENTS = np.linalg.inv(np.vander(_NODES)).T


def graded_edges(narrowest: float, reach: float, like: Tensor) -> Tensor:
    """Edges from ``−reach`` to ``reach``, of panels that double in width away from zero."""
    halvings = max(0, math.ceil(math.log2(WIDEST / narrowest)))
    fine = [WIDEST / 2**k for k in range(halvings, 0, -1)]
    right = fine + [WIDEST * k for k in range(1, math.ceil(reach / WIDEST) + 1)]
    return like.new_tensor([-edge for edge in reversed(right)] + [0.0] + right)


def nodes_and_log_weights(edges: Tensor) -> tuple[Tensor, Tensor]:
    """The rule for sorted edges ``... x (P + 1)``; each result is ``... x (P · ORDER)``."""
    half = edges.diff(dim=-1)[..., None] / 2
    nodes = edges[..., :-1, None] + half * edges.new_tensor(_NODES + 1)
    return nodes.flatten(-2), (half * edges.new_tensor(_WEIGHTS)).log().flatten(-2)


def interpolate(edges: Tensor, values: Tensor, points: Tensor) -> Tensor:
    """Evaluate ``B`` functions, given by ``values`` at the nodes, at ``B x ...`` points."""
    panels, flat = values.unflatten(-1, (-1, ORDER)), points.flatten(1).contiguous()
    level = panels[..., :1]  # taken out, so that rounding errors scale with the variation only
    coefficients = (panels - level) @ values.new_tensor(_TO_COEFFICIENTS)
    panel = torch.searchsorted(edges[1:-1], flat)
    local = 2 * (flat - edges[panel]) / edges.diff()[panel] - 1
    result = torch.zeros_like(flat)
    for coefficient in coefficients.unbind(-1):
        result = torch.addcmul(coefficient.gather(-1, panel), result, local)
    return (result + level[..., 0].gather(-1, panel)).view_as(points)
