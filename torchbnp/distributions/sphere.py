"""The von Mises–Fisher law, ``∝ exp(ηᵀx)`` on the unit sphere of ``d`` dimensions, in float64."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# Debye's polynomials u_k(p) / p^k in p², highest power first (DLMF 10.41.10).
_DEBYE = (
    [c / 39813120 for c in (185910725, -446185740, 349922430, -94121676, 4465125)],
    [c / 414720 for c in (-425425, 765765, -369603, 30375)],
    [c / 1152 for c in (385, -462, 81)],
    [c / 24 for c in (-5, 3)],
)
_LEAST_ORDER = 12  # from which the expansion is good to 1e-7


class Sphere(NamedTuple):
    """At ``κ = |η|``: ``log ∫ exp(ηᵀx − κ) dx``, and the ``ratio`` in ``E x = ratio · η``."""

    log_integral: Tensor
    ratio: Tensor


def sphere(dim: int | Tensor, concentration: Tensor) -> Sphere:
    """From Bessel's ``I_ν``, with ``ν = d/2 − 1``: Debye's expansion, then a recurrence down."""
    order = dim / 2 - 1
    shift = _LEAST_ORDER if isinstance(order, Tensor) else max(0, math.ceil(_LEAST_ORDER - order))
    steps = torch.arange(shift, shift + 2, dtype=concentration.dtype, device=concentration.device)
    orders = order + steps.view(2, *[1] * concentration.ndim)
    squared = concentration.square()
    radius = (orders.square() + squared).sqrt()
    p2, series = (orders / radius).square(), torch.zeros_like(radius)
    for first, *others in _DEBYE:
        polynomial = first * p2
        for coefficient in others[:-1]:
            polynomial = (polynomial + coefficient) * p2
        series = (series + polynomial + others[-1]) / radius
    # log(I_ν(κ) κ^−ν e^−κ), less ½ log 2π
    logs = orders * (orders / (radius + concentration) - (orders + radius).log())
    logs = logs - radius.log() / 2 + series.log1p()
    ratio, product = (logs[1] - logs[0]).exp(), torch.ones_like(logs[0])
    for step in range(shift, 0, -1):
        ratio = (squared * ratio + 2 * (order + step)).reciprocal()
        product = product * ratio
    return Sphere(logs[0] - product.log() + (dim - 1) / 2 * math.log(2 * math.pi), ratio)


def concentration_for(dim: int, length: Tensor) -> Tensor:
    """The ``κ`` at which ``|E x|`` is ``length``, by iterating the formula of Banerjee (2005)."""

    def approximate(length: Tensor) -> Tensor:
        length = length.clamp(1e-30, 1 - 1e-13)
        return length * (dim - length.square()) / (1 - length.square())

    found = wanted = approximate(length)
    for _ in range(6):
        found = found * wanted / approximate(found * sphere(dim, found).ratio)
    return found


def rsample_directions(natural: Tensor) -> Tensor:
    """One unit vector for each ``η`` in ``... x d``, by the rejection sampler of Wood (1994).

    Gradients pass through the accepted proposal only. What that omits vanishes as ``κ`` grows.
    """
    dim = natural.shape[-1]
    concentration = natural.norm(dim=-1, keepdim=True)
    b = (dim - 1) / (2 * concentration + (4 * concentration.square() + (dim - 1) ** 2).sqrt())
    with torch.no_grad():
        half, mode_gap = torch.full_like(b, (dim - 1) / 2), 2 * b / (1 + b)
        shares, is_open = torch.zeros_like(b), torch.ones_like(b, dtype=torch.bool)
        while is_open.any():
            left, right = torch._standard_gamma(half), torch._standard_gamma(half)
            shares = (left / (left + right)).where(is_open, shares)
            gap = 2 * b * shares / (1 - (1 - b) * shares)
            odds = (mode_gap + gap - mode_gap * gap) / (mode_gap * (2 - mode_gap))
            log_ratio = concentration * (mode_gap - gap) + (dim - 1) * odds.log()
            is_open &= log_ratio < torch.rand_like(b).log()
    gap = 2 * b * shares / (1 - (1 - b) * shares)  # 1 − cos
    axis = torch.nn.functional.normalize(natural + 1e-100, dim=-1, eps=1e-300)
    noise = torch.randn_like(natural)
    tangent = noise - axis * (noise * axis).sum(-1, keepdim=True)
    return (1 - gap) * axis + (gap * (2 - gap)).sqrt() * tangent / tangent.norm(
        dim=-1, keepdim=True
    )
