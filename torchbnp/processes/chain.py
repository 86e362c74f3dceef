"""Minimising a chain of relative entropies ``Σ_l c_l H(ν_{l−1} | ν_l)`` with both ends fixed.

The problem is convex in the measures between the ends. Everything here is in float64 logs: a
chain is ``(L + 1) x N x K`` for ``N`` problems on ``K`` atoms, and the costs are ``L x N x 1``.
"""

import torch
from torch import Tensor

_TOLERANCE = 1e-6  # on a Newton step in the logs, which leaves about its square as the error
_MOST_STEPS = 200


def chain_cost(chain: Tensor, costs: Tensor) -> Tensor:
    """``Σ_l c_l H(ν_{l−1} | ν_l)``, as a sum of terms ``p log(p/q) − p + q ≥ 0``."""
    masses, log_ratio = chain.exp(), chain.diff(dim=0)
    near = log_ratio.clamp(max=1)  # expm1 keeps the digits of a small term, but could overflow
    excess = torch.where(log_ratio < 1, masses[:-1] * near.expm1(), masses.diff(dim=0))
    entropies = torch.addcmul(excess, masses[:-1], log_ratio, value=-1).sum(-1)
    return (costs[..., 0] * entropies).sum(0)


def cheapest_chain(first: Tensor, last: Tensor, costs: Tensor) -> Tensor:
    """The chain of least cost between two ``N x K`` ends, differentiable in all arguments."""
    if len(costs) == 1:
        return torch.stack([first, last])
    with torch.no_grad():
        if len(costs) == 2:
            middle = _cheapest_middle(first, last, costs[0] / costs[1])[None]
        else:
            middle = _cheapest_middles(first, last, costs)
    chain = torch.cat([first[None], middle, last[None]])
    if chain.requires_grad or costs.requires_grad:
        # A Newton step from the minimum goes nowhere, but has the minimum's own derivatives.
        step = _newton_step(chain, costs)
        chain = _moved(chain, step - step.detach())
    return chain


def _cheapest_middle(first: Tensor, last: Tensor, ratio: Tensor) -> Tensor:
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
        if size < _TOLERANCE:
            return (scaled - y).log_softmax(-1)
        if size > 1:
            y = y.minimum(target.clamp(min=1).log_().minimum(target))  # two bounds on the root
    raise RuntimeError("the rate function's minimisation did not converge")


def _cheapest_middles(first: Tensor, last: Tensor, costs: Tensor) -> Tensor:
    """Newton's method on all measures. Far from the minimum, each is also minimised in turn."""
    # Between close ends, the best chain is a straight line with steps in proportion to 1/c.
    steps = 1 / costs
    behind, ahead = steps.cumsum(0)[:-1], steps.flip(0).cumsum(0).flip(0)[1:]
    line = torch.logaddexp(first + ahead.log(), last + behind.log()).log_softmax(-1)
    result = torch.cat([first[None], line, last[None]])
    rows, chain = torch.arange(len(first), device=first.device), result
    for _ in range(_MOST_STEPS):
        step = _newton_step(chain, costs)
        size = step.abs().amax((0, 2))
        moved = _moved(chain, step)
        if (far := ~(size < 1)).any():
            moved[:, far] = _cautious_move(chain[:, far], step[:, far], costs[:, far])
        result[:, rows] = moved
        if not (going := ~(size < _TOLERANCE)).any():
            return result[1:-1]
        rows, chain, costs = rows[going], moved[:, going], costs[:, going]
    raise RuntimeError("the rate function's minimisation did not converge")


def _cautious_move(chain: Tensor, step: Tensor, costs: Tensor) -> Tensor:
    """Take as much of the step as does not raise the cost, then minimise each measure in turn."""
    limit = chain_cost(chain, costs) * (1 + 1e-12)
    rows = torch.arange(len(limit), device=limit.device)
    for halvings in range(30):
        trial = _moved(chain[:, rows], step[:, rows] / 2**halvings)
        good = chain_cost(trial, costs[:, rows]) <= limit[rows]
        chain[:, rows[good]] = trial[:, good]
        if not len(rows := rows[~good]):
            break
    for level in reversed(range(1, len(costs))):
        ratio = costs[level - 1] / costs[level]
        chain[level] = _cheapest_middle(chain[level - 1], chain[level + 1], ratio)
    return chain


def _moved(chain: Tensor, step: Tensor) -> Tensor:
    return torch.cat([chain[:1], (chain[1:-1] + step).log_softmax(-1), chain[-1:]])


def _newton_step(chain: Tensor, costs: Tensor) -> Tensor:
    """The Newton step in the logs of the middle measures that keeps each one's sum.

    Each atom has a tridiagonal system over the levels. It is solved for the gradient and for each
    level's multiplier, and a small dense system then gives the multipliers.
    """
    log_ratio, count = -chain.diff(dim=0), len(costs) - 1
    upward, downward = costs[:-1] * log_ratio[:-1].exp(), costs[1:]
    force = costs[:-1] * log_ratio[:-1].expm1() - downward * log_ratio[1:]
    units = torch.eye(count, dtype=chain.dtype, device=chain.device)[..., None, None]

    solutions, pivots = [], []
    anchored, solution = torch.ones_like(force[0]), torch.zeros_like(force[0])
    for level in range(count):
        right = torch.cat([force[level, None], units[level].expand_as(force)])
        pivots.append(upward[level] * anchored + downward[level])
        solution = (right + upward[level] * solution) / pivots[level]
        anchored = upward[level] * anchored / pivots[level]
        solutions.append(solution)
    for level in reversed(range(count - 1)):
        solutions[level] = solutions[level] + downward[level] / pivots[level] * solutions[level + 1]

    responses = torch.stack(solutions)  # level x (gradient, then multipliers) x N x K
    sums = (responses * chain[1:-1, None].exp()).sum(-1).permute(2, 0, 1)
    multipliers = torch.linalg.solve_ex(sums[..., 1:], sums[..., :1]).result.permute(1, 0, 2)
    return responses[:, 0] - (responses[:, 1:] * multipliers).sum(1)
