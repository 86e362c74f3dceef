"""Minimising a chain of relative entropies ``Σ_l c_l H(ν_{l−1} | ν_l)`` with both ends fixed.

The problem is convex in the measures between the ends. Everything here is in float64 logs: a
chain is ``(L + 1) x N x K`` for ``N`` problems on ``K`` atoms, and the costs are ``L x N x 1``.
"""

import torch
from torch import Tensor

_TOLERANCE = 1e-6  # on a Newton step in the logs, which leaves about its square as the error
_COST_TOLERANCE = 1e-2  # enough for the cost alone, whose error is that error squared again
_MOST_STEPS = 200
_LOG_FLOOR = -2000.0  # a log that overshot much further would lose its digits at no cost


def chain_cost(chain: Tensor, costs: Tensor) -> Tensor:
    """``Σ_l c_l H(ν_{l−1} | ν_l)``, as a sum of terms ``p log(p/q) − p + q ≥ 0``."""
    masses, log_ratio = chain.exp(), chain.diff(dim=0)
    near = log_ratio.clamp(max=1)  # expm1 keeps the digits of a small term, but could overflow
    excess = torch.where(log_ratio < 1, masses[:-1] * near.expm1(), masses.diff(dim=0))
    entropies = torch.addcmul(excess, masses[:-1], log_ratio, value=-1).sum(-1)
    return (costs[..., 0] * entropies).sum(0)


def cheapest_chain(first: Tensor, last: Tensor, costs: Tensor, *, cost_only: bool) -> Tensor:
    """The chain of least cost between two ``N x K`` ends, differentiable in all arguments.

    With ``cost_only`` and no gradient to take, a deep chain is only as exact as its cost needs.
    """
    if len(costs) == 1:
        return torch.stack([first, last])
    has_gradient = any(x.requires_grad for x in (first, last, costs))
    with torch.no_grad():
        if len(costs) == 2:
            middle = _cheapest_middle(first, last, costs[0] / costs[1], _TOLERANCE)[None]
        else:
            tolerance = _COST_TOLERANCE if cost_only and not has_gradient else _TOLERANCE
            middle = _cheapest_middles(first, last, costs, tolerance)
    chain = torch.cat([first[None], middle, last[None]])
    if has_gradient:
        # A Newton step from the minimum goes nowhere, but has the minimum's own derivatives.
        step = _newton_step(chain, costs)
        chain = _moved(chain, step - step.detach())
    return chain


def _cheapest_middle(first: Tensor, last: Tensor, ratio: Tensor, tolerance: float) -> Tensor:
    """The ``ν`` that minimises ``c H(p | ν) + H(ν | q)``.

    With ``y = log(c·p/ν)``, the minimum has ``y + exp(y) = log(c·p/q) + λ`` at each atom, and the
    multiplier ``λ`` makes ``ν`` sum to one. Newton's method solves for both together.
    """
    scaled = first + ratio.log()
    gap = scaled - last
    y = ratio.log1p() + gap.clamp(max=0) - gap.abs().neg_().exp_().log1p_()  # ν ∝ c·p + q
    target = gap.add_(ratio)
    for _ in range(_MOST_STEPS):
        growth, middle = y.exp(), (scaled - y).exp_()
        total = middle.sum(-1, keepdim=True)
        residual = (target - y).sub_(growth)
        pull = middle.div_(growth.add_(1))
        shift = total * total.log() - (pull * residual).sum(-1, keepdim=True)
        shift /= pull.sum(-1, keepdim=True)
        step = residual.add_(shift).div_(growth)
        target += shift
        y += step
        size = step.abs_().max()
        if size < tolerance:
            return (scaled - y).log_softmax(-1)
        if size > 1:  # it may have overshot: keep ν ≤ 1, and y below two bounds on its root
            target += (scaled + scaled.exp() - target).amax(-1, keepdim=True).clamp_(min=0)
            y = y.clamp(scaled, target.clamp(min=1).log_().minimum(target))
    raise RuntimeError("the rate function's minimisation did not converge")


def _cheapest_middles(first: Tensor, last: Tensor, costs: Tensor, tolerance: float) -> Tensor:
    """Newton's method on all measures. Far from the minimum, each is also minimised in turn."""
    # Between close ends, the best chain is a straight line with steps in proportion to 1/c.
    steps = 1 / costs
    behind, ahead = steps.cumsum(0)[:-1], steps.flip(0).cumsum(0).flip(0)[1:]
    line = torch.logaddexp(first + ahead.log(), last + behind.log()).log_softmax(-1)
    result = _sweep(torch.cat([first[None], line, last[None]]), costs, tolerance=0.5)
    rows, chain = torch.arange(len(first), device=first.device), result
    size = torch.full_like(first[:, 0], torch.inf)
    for _ in range(_MOST_STEPS):
        step = _newton_step(chain, costs)
        before, size = size, step.abs().amax((0, 2))
        moved = _moved(chain, step)
        if (far := ~(size < 1)).any():
            moved[:, far] = _cautious_move(chain[:, far], step[:, far], costs[:, far])
        stalled = (size < 1e-2) & (size > before / 2)  # on rounding error, at very unequal costs
        chain, going = moved, ~((size < tolerance) | stalled)
        if not going.all():
            result[:, rows] = chain
            rows, size, chain, costs = rows[going], size[going], chain[:, going], costs[:, going]
        if not len(rows):
            return result[1:-1]
    raise RuntimeError("the rate function's minimisation did not converge")


def _cautious_move(chain: Tensor, step: Tensor, costs: Tensor) -> Tensor:
    """Take as much of the step as does not raise the cost, then minimise each measure in turn."""
    limit = chain_cost(chain, costs) * (1 + 1e-12)
    rows = torch.arange(len(limit), device=limit.device)
    for halvings in range(30):
        trial = _moved(chain[:, rows], step[:, rows] / 2**halvings).clamp_(min=_LOG_FLOOR)
        good = chain_cost(trial, costs[:, rows]) <= limit[rows]
        chain[:, rows[good]] = trial[:, good]
        if not len(rows := rows[~good]):
            break
    return _sweep(chain, costs, _TOLERANCE)


def _sweep(chain: Tensor, costs: Tensor, tolerance: float) -> Tensor:
    """Minimise each middle measure in turn, in place."""
    for level in range(1, len(costs)):
        ratio = costs[level - 1] / costs[level]
        chain[level] = _cheapest_middle(chain[level - 1], chain[level + 1], ratio, tolerance)
    return chain


def _moved(chain: Tensor, step: Tensor) -> Tensor:
    return torch.cat([chain[:1], (chain[1:-1] + step).log_softmax(-1), chain[-1:]])


def _newton_step(chain: Tensor, costs: Tensor) -> Tensor:
    """The Newton step in the logs of the middle measures that keeps each one's sum.

    Each atom has a tridiagonal system over the levels. It is solved for the gradient and for each
    level's multiplier, and a small dense system then gives the multipliers.
    """
    log_ratio, count = chain[:-1] - chain[1:], len(costs) - 1
    upward, downward = costs[:-1] * log_ratio[:-1].exp(), costs[1:]
    force = torch.addcmul(upward - costs[:-1], downward, log_ratio[1:], value=-1)

    # Eliminating downward adds only positive terms, so very unequal costs lose no digits.
    solutions: list[Tensor] = []
    pivots: list[Tensor] = []
    anchor = upward[0]
    for level in range(count):
        right = force.new_zeros(1 + count, *force.shape[1:])  # the gradient, then the multipliers
        right[0], right[1 + level] = force[level], 1
        if level:
            anchor = upward[level] * anchor / pivots[-1]
            right.addcmul_(upward[level], solutions[-1])
        pivots.append(anchor + downward[level])
        solutions.append(right / pivots[-1])
    for level in reversed(range(count - 1)):
        share = downward[level] / pivots[level]
        solutions[level] = torch.addcmul(solutions[level], share, solutions[level + 1])

    middles = zip(solutions, chain[1:-1].exp(), strict=True)
    sums = torch.stack([torch.linalg.vecdot(*pair).T for pair in middles], 1)
    multipliers = torch.linalg.solve_ex(sums[..., 1:], sums[..., :1]).result.transpose(0, 1)
    return torch.stack([x[0] - (x[1:] * multipliers).sum(0) for x in solutions])
