"""Large-deviation rate functions of Dirichlet processes and their hierarchies.

With ``γ`` the largest concentration, ``P(set) ≈ exp(−γ · inf over the set of the rate)``. The rates
for one and two levels are those of S. Feng, arXiv:2210.13142. More levels extend that chain.
"""

from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.distributions import Categorical

from torchbnp.distributions.parameters import require
from torchbnp.processes.arguments import (
    SUM_TOLERANCE,
    as_array,
    as_concentrations,
    as_measure,
    category_masses,
    common_batch,
    result_placement,
)
from torchbnp.processes.chain import chain_cost, cheapest_chain

_LOG_ZERO = -1000.0  # its exponential is exactly zero, and differences of it are finite
_CHUNK = {"cpu": 2**15, "cuda": 2**22}  # entries solved at a time


@overload
def measure_rate(
    mu: Any, base: Any, concentrations: Any = ..., *, return_intermediates: Literal[False] = ...
) -> Tensor: ...
@overload
def measure_rate(
    mu: Any, base: Any, concentrations: Any = ..., *, return_intermediates: Literal[True]
) -> tuple[Tensor, Tensor]: ...
def measure_rate(
    mu: Any, base: Any, concentrations: Any = 1.0, *, return_intermediates: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """The rate at which a draw comes near ``μ``: ``inf Σ_l (α_l/γ) H(ν_{l−1} | ν_l)``.

    The chain runs from ``ν_0 = base`` to ``ν_L = μ``. One level gives ``I2 = H(base | μ)``, and two
    give ``I4``. The rate is infinite unless ``μ`` and the base have the same atoms.

    Args:
        mu: Probabilities of shape ``... x K``.
        base: The base's probabilities on the same ``K`` atoms, or a ``Categorical``.
        concentrations: One for each level, top first: ``... x L``. Only their ratios matter.
        return_intermediates: Whether to return the minimising ``ν_1, …, ν_{L−1}`` too, with shape
            ``... x (L − 1) x K``. They are NaN where the rate is infinite.
    """
    given = (x._param if isinstance(x, Categorical) else x for x in (mu, base))
    place = result_placement(*given, concentrations)
    mu, base = (category_masses(x) if isinstance(x, Categorical) else x for x in (mu, base))
    last = as_measure(mu, "mu").to(place["device"])
    first = as_measure(base, "base").to(last.device)
    if first.shape[-1] != last.shape[-1]:
        raise ValueError(f"mu has {last.shape[-1]} atoms, but base has {first.shape[-1]}")
    common_batch(mu=last.shape[:-1], base=first.shape[:-1])
    infinite = ((first == 0) != (last == 0)).any(-1)
    rate, middle = _chain_rate(
        _log(first), _log(last), infinite, concentrations, return_intermediates
    )
    return (rate.to(**place), middle.to(**place)) if return_intermediates else rate.to(**place)


@overload
def weights_rate(
    z: Any, concentrations: Any = ..., *, return_intermediates: Literal[False] = ...
) -> Tensor: ...
@overload
def weights_rate(
    z: Any, concentrations: Any = ..., *, return_intermediates: Literal[True]
) -> tuple[Tensor, Tensor]: ...
def weights_rate(
    z: Any, concentrations: Any = 1.0, *, return_intermediates: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """The rate at which the first stick weights of a draw come near ``z``.

    With ``s = 1 − Σz``, one level gives ``I1 = −log s``, and two give
    ``I3 = min_r [−a log r + b h(r, s)]``, where ``(a, b) = (α, β)/γ`` and ``h`` is the Bernoulli
    relative entropy. The rate is infinite if ``z`` sums to one, to within rounding.

    Args:
        z: Weights of shape ``... x K``, summing to at most one.
        concentrations: One for each level, top first: ``... x L``. Only their ratios matter.
        return_intermediates: Whether to return the minimising weights of the levels above too,
            with shape ``... x (L − 1) x K``. They are NaN where the rate is infinite.
    """
    place = result_placement(z, concentrations)
    weights = torch.atleast_1d(as_array(z, "z")).to(place["device"])
    eps, weights = torch.finfo(weights.dtype).eps, weights.double()
    require(weights >= 0, weights, "z must not be negative")
    total = weights.sum(-1, keepdim=True)
    require(total < 1 + SUM_TOLERANCE, total, "z must sum to at most 1")

    # Only the split between these weights and the rest matters. The base is all in the rest.
    infinite = total >= 1 - eps * (weights > 0).sum(-1, keepdim=True).double().sqrt().clamp(min=2)
    total = total.masked_fill(infinite, 0.5) + 1e-300
    last = torch.cat([total.log(), (-total).log1p()], -1)
    first = last.new_tensor([_LOG_ZERO, 0])
    rate, middle = _chain_rate(first, last, infinite[..., 0], concentrations, return_intermediates)
    rate = _exactly_zero(rate, (weights == 0).all(-1)).to(**place)
    if return_intermediates:
        return rate, (middle[..., :1] * (weights / total)[..., None, :]).to(**place)
    return rate


def _chain_rate(
    first: Tensor, last: Tensor, infinite: Tensor, concentrations: Any, keep_middle: bool
) -> tuple[Tensor, Tensor]:
    """The least cost of a chain between two log-measures and, if kept, its middle measures."""
    costs = as_concentrations(concentrations).to(last)
    shape = common_batch(measures=infinite.shape, concentrations=costs.shape[:-1])
    first, last, costs = (
        x.expand(*shape, -1).reshape(-1, x.shape[-1]) for x in (first, last, costs)
    )
    costs = (costs / costs.amax(-1, keepdim=True)).T[..., None]
    infinite = infinite.expand(shape).reshape(-1, 1)

    rates, middles = [], []
    size = max(1, _CHUNK.get(last.device.type, 2**20) // last.shape[-1])
    pieces = first.split(size), last.split(size), infinite.split(size), costs.split(size, 1)
    for start, end, unreachable, cost in zip(*pieces, strict=True):
        end = start.where(unreachable, end)
        chain = cheapest_chain(start, end, cost, cost_only=not keep_middle)
        rate = _exactly_zero(chain_cost(chain, cost), (start == end).all(-1))
        rates.append(rate.masked_fill(unreachable[:, 0], torch.inf))
        middle = chain[1:-1] if keep_middle else chain[:0]
        middles.append(middle.exp().masked_fill(unreachable, torch.nan).transpose(0, 1))
    middle = torch.cat(middles)
    return torch.cat(rates).view(shape), middle.reshape(shape + middle.shape[1:])


def _log(masses: Tensor) -> Tensor:
    if not (absent := masses == 0).any():
        return masses.log()
    return masses.masked_fill(absent, 1).log().masked_fill_(absent, _LOG_ZERO)


def _exactly_zero(rate: Tensor, where: Tensor) -> Tensor:
    """Remove the rounding error of a rate that is zero, and keep its derivatives."""
    return rate - rate.detach().where(where, 0)
