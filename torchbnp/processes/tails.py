"""The probability that a Dirichlet process, or a hierarchy of them, gives a set a large mass.

Each level's mass on the set is ``Beta(α ν, α (1 − ν))`` given the mass ``ν`` of the level above.
The tail probability is thus a nest of one-dimensional integrals. They are done from the bottom up
over the logit of the mass, in log space, on panels that crowd around the threshold and each peak.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torchbnp.distributions.special import lgamma_from_log
from torchbnp.memory import require_memory
from torchbnp.processes.arguments import (
    as_concentrations,
    as_probabilities,
    common_batch,
    result_placement,
)
from torchbnp.processes.quadrature import (
    ORDER,
    WIDEST,
    graded_edges,
    interpolate,
    nodes_and_log_weights,
)
from torchbnp.processes.rates import measure_rate

_CHUNK = 2**19  # integrand values held at a time


def log_tail_probability(mass: Any, base_mass: Any, concentrations: Any) -> Tensor:
    """``log P(G(A) ≥ mass)`` for a draw ``G`` of the lowest level, where ``H(A) = base_mass``.

    ``concentrations`` has one entry for each level, top first: ``... x L``. Everything broadcasts.
    """
    place = result_placement(mass, base_mass, concentrations)
    m, p, levels = _read(mass, base_mass, concentrations, place["device"])
    certain, impossible = (m == 0) | (p == 1), (m == 1) | (p == 0)
    m, p = (x.masked_fill(certain | impossible, 0.5) for x in (m, p))
    result = log_logit_tail(m.logit(), p.logit(), levels)
    return result.masked_fill(impossible, -torch.inf).masked_fill(certain, 0).to(**place)


def log_tail_approximation(mass: Any, base_mass: Any, concentrations: Any) -> Tensor:
    """The large-deviation approximation of :func:`log_tail_probability`.

    It is ``−γ`` times the :func:`measure_rate` of the split ``(mass, 1 − mass)``, where ``γ`` is
    the largest concentration, and zero if ``mass ≤ base_mass``.
    """
    place = result_placement(mass, base_mass, concentrations)
    m, p, levels = _read(mass, base_mass, concentrations, place["device"])
    mu, base = (torch.stack([x, 1 - x], -1) for x in (m.maximum(p), p))
    return (0 - levels.amax(-1) * measure_rate(mu, base, levels)).to(**place)


def _read(mass: Any, base_mass: Any, concentrations: Any, device: Any) -> tuple[Tensor, ...]:
    m = as_probabilities(mass, "mass").to(device)
    p = as_probabilities(base_mass, "base_mass").to(m)
    levels = as_concentrations(concentrations).to(m)
    shape = common_batch(mass=m.shape, base_mass=p.shape, concentrations=levels.shape[:-1])
    return m.expand(shape), p.expand(shape), levels.expand(*shape, -1)


def log_logit_tail(threshold: Tensor, base: Tensor, concentrations: Tensor) -> Tensor:
    """:func:`log_tail_probability` from finite logits of the two masses, all of one batch shape."""
    depth, shape = concentrations.shape[-1], threshold.shape
    # Beyond the reach, every density is a plain exponential in the logit, to a relative e^−25.
    largest = max(1.0, concentrations.max().item())
    reach = 25 + math.log(largest) + threshold.abs().max().item()
    edges = graded_edges(4 / largest, reach, threshold)
    entries = (len(edges) * ORDER) ** min(depth, 2)
    keeps_graph = any(x.requires_grad for x in (threshold, base, concentrations))
    held = shape.numel() if keeps_graph else 1
    size = 8 * entries * held * (4 + 50 * max(0, depth - 2))
    require_memory(size, edges.device, "This tail probability", "Ask for fewer at a time.")

    rows = max(1, _CHUNK // entries)
    columns = (x.reshape(shape.numel(), -1).split(rows) for x in (threshold, base, concentrations))
    pieces = [_nested_tail(edges, *piece) for piece in zip(*columns, strict=True)]
    return torch.cat(pieces).view(shape).clamp(max=0)


def _nested_tail(edges: Tensor, threshold: Tensor, base: Tensor, concentrations: Tensor) -> Tensor:
    """Tabulate each level's log-tail at the nodes, as a function of the level above."""
    grid = threshold + nodes_and_log_weights(edges)[0]
    laws = [
        _LogitBeta(concentration, grid if level else base, threshold)
        for level, concentration in enumerate(concentrations.split(1, -1))
    ]
    log_tail = laws[-1].log_tail(edges)
    for law in reversed(laws[:-1]):
        log_tail = law.log_mean(log_tail, edges)
    return log_tail


class _LogitBeta:
    """``B x R`` laws of ``logit v − threshold``, where ``v ~ Beta(α ν, α (1 − ν))``."""

    def __init__(self, concentration: Tensor, parent_logit: Tensor, threshold: Tensor) -> None:
        log_a = concentration.log() + logsigmoid(parent_logit)
        self.log_b = concentration.log() + logsigmoid(-parent_logit)
        self.a, self.b = log_a.exp(), self.log_b.exp()
        normalizer = lgamma_from_log(log_a) + lgamma_from_log(self.log_b) - concentration.lgamma()
        self.log_normalizer, self.threshold = normalizer, threshold
        self.mode = parent_logit - threshold

    def log_density(self, offsets: Tensor) -> Tensor:
        """At ``B x R x Q`` offsets from the threshold, or at ``Q`` that all share."""
        logits = self.threshold[..., None] + offsets
        a, b, normalizer = (x[..., None] for x in (self.a, self.b, self.log_normalizer))
        return torch.addcmul(-normalizer, a, logsigmoid(logits)).addcmul_(b, logsigmoid(-logits))

    def log_beyond(self, edge: Tensor) -> Tensor:
        """The log-mass above the last edge, where the density is ``exp(−b·logit)/B(a, b)``."""
        return -self.b * (self.threshold + edge) - self.log_b - self.log_normalizer

    def log_tail(self, edges: Tensor) -> Tensor:
        """``log P(offset ≥ 0)``. A sharp peak may miss the nodes, so its side is avoided."""
        nodes, log_weights = nodes_and_log_weights(edges)
        terms = self.log_density(nodes).add_(log_weights)
        below, above = terms.unflatten(-1, (2, -1)).logsumexp(-1).unbind(-1)
        peak_above = (self.mode > 0) & (self.a > 1)
        complement = (-below.masked_fill(~peak_above, -1).exp()).log1p()
        return complement.where(peak_above, above.logaddexp(self.log_beyond(edges[-1])))

    def log_mean(self, log_values: Tensor, edges: Tensor) -> Tensor:
        """``log E f``, for a function ``f`` that is tabulated at the nodes and rises to one."""
        with torch.no_grad():
            peak = self._peak(log_values, edges)
            around = peak + graded_edges(float(edges.diff().min()) ** 0.5, 2 * WIDEST, edges)
            both = [edges.expand(*peak.shape[:2], -1), around.clamp(edges[0], edges[-1])]
            nodes, log_weights = nodes_and_log_weights(torch.cat(both, -1).sort().values)
        terms = self.log_density(nodes) + interpolate(edges, log_values, nodes) + log_weights
        return terms.logsumexp(-1).logaddexp(self.log_beyond(edges[-1]))

    def _peak(self, log_values: Tensor, edges: Tensor) -> Tensor:
        """Where the density times ``f`` is largest, ``B x R x 1``, by zooming in on a grid."""
        points = edges.expand(*self.a.shape, -1)
        fractions = torch.linspace(0, 1, 17, dtype=edges.dtype, device=edges.device)
        for _ in range(2 + math.ceil(-math.log(edges.diff().min(), 64))):
            heights = self.log_density(points) + interpolate(edges, log_values, points)
            best = heights.argmax(-1, keepdim=True).clamp(1, points.shape[-1] - 2)
            points = points.gather(-1, best - 1).lerp(points.gather(-1, best + 1), fractions)
        return points[..., 8:9]
