"""Merge moves (Hughes and Sudderth 2013)."""

import torch
from torch import Tensor

from torchbnp.distributions.special import log_beta
from torchbnp.inference.data import Data
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.rows import Rows
from torchbnp.inference.sweep import State, step, summarize_sorted, sweep
from torchbnp.inference.trial import trial
from torchbnp.ops.dispatch import rows_per_chunk

OVERLAPPING = 0.2  # nats of entropy a row
_PARTNERS = 3
_SLACK = 15.0  # nats by which the shortlist's estimate may fall short


def merge(mixture: Mixture, rows: Data, state: State) -> State:
    """Shortlist pairs, gather their entropies in one sweep, and merge every pair that gains."""
    pairs = rows.ranks.from_first(lambda: _shortlist(mixture, state.table))
    if len(pairs) == 0:
        return state
    state, gains, lost = _weigh(mixture, rows, state, pairs)
    chosen = _disjoint(pairs, gains, gains > 0)
    # Gains add up only nearly, so the whole set is checked, and then its best pair alone.
    for some in (chosen, chosen[:1]) if chosen else ():
        table, ids = _merged(state, pairs[some])
        result = summarize_sorted(mixture, table, state.entropy - float(lost[some].sum()), ids)
        if result.elbo > state.elbo:
            return result
    return state


def thin(mixture: Mixture, rows: Data, state: State) -> State:
    """Try merging all pairs that overlap at once, though each merge loses.

    Components that tile one cluster keep each other, and a shared or learned covariance, narrow.
    """
    if state.entropy < OVERLAPPING * rows.mass:
        return state
    pairs = rows.ranks.from_first(lambda: _shortlist(mixture, state.table))
    if len(pairs) == 0:
        return state
    state, gains, lost = _weigh(mixture, rows, state, pairs)
    chosen = _disjoint(pairs, gains, lost > OVERLAPPING * mixture.sizes(state.table)[pairs].amin(1))
    return trial(mixture, rows, state, *_merged(state, pairs[chosen])) if chosen else state


def force_merge(mixture: Mixture, rows: Data, state: State) -> State:
    """Merge the pair that loses least."""
    pairs = rows.ranks.from_first(lambda: _shortlist(mixture, state.table, torch.inf))
    state, gains, _ = _weigh(mixture, rows, state, pairs)
    table, ids = _merged(state, pairs[gains.argmax(0, keepdim=True)])
    return step(mixture, rows, summarize_sorted(mixture, table, 0.0, ids))


def family_gains(mixture: Mixture, table: Tensor, pairs: Tensor) -> Tensor:
    """For ``P x 2`` rows of a table, the log-odds that their data came from one component."""
    statistics = mixture.parts(table)[1]
    parts = pairs.split(max(4 * len(table), rows_per_chunk(mixture.width(table), table.device)))
    return torch.cat(
        [mixture.family.evidence_gain(statistics, p, statistics[p].sum(1, True)) for p in parts]
    )


def _weigh(
    mixture: Mixture, rows: Data, state: State, pairs: Tensor
) -> tuple[State, Tensor, Tensor]:
    """A sweep, with each pair's gain from merging and the entropy that it would lose."""
    lost = state.table.new_zeros(len(pairs))

    def gather_entropy(chunk: Rows, responsibilities: Tensor) -> None:
        by_component = responsibilities.mT
        apart = _sum_x_log_x(by_component)[pairs].sum(1)
        joined = [
            _sum_x_log_x(by_component[some[:, 0]].add_(by_component[some[:, 1]]))
            for some in pairs.split(len(by_component))
        ]
        lost.add_(torch.cat(joined) - apart)

    state = sweep(mixture, rows, state, gather_entropy)
    (lost,) = rows.ranks.sum(lost)
    return (
        state,
        mixture.move_gain(state.table, pairs, state.table[pairs].sum(1, True)) - lost,
        lost,
    )


def _merged(state: State, pairs: Tensor) -> tuple[Tensor, Tensor]:
    """The table and ids after merges. The first of each pair, which is the larger, keeps its id."""
    keep, drop = pairs.T
    left = torch.ones_like(state.ids, dtype=torch.bool).index_fill_(0, drop, False)
    return state.table.index_add(0, keep, state.table[drop])[left], state.ids[left]


def _shortlist(mixture: Mixture, table: Tensor, slack: float = _SLACK) -> Tensor:
    """``P x 2``: each component's best partners, among those that could gain.

    Merging only loses entropy, so the gain without it is an upper bound. For speed over all
    pairs, a Chinese restaurant's gain stands in for the allocation's.
    """
    size = len(table)
    pairs = torch.triu_indices(size, size, 1, device=table.device).T
    if size == 1:
        return pairs
    gains = family_gains(mixture, table, pairs) - log_beta(*(mixture.sizes(table)[pairs] + 1).T)
    square = gains.new_full((size, size), -torch.inf).index_put_(tuple(pairs.T), gains)
    cutoffs = square.maximum(square.T).topk(min(_PARTNERS, size - 1)).values[:, -1]
    return pairs[(gains > -slack) & (gains >= cutoffs[pairs].amin(1))]


def _disjoint(pairs: Tensor, gains: Tensor, allowed: Tensor) -> list[int]:
    """The ``allowed`` pairs, best first, leaving out any sharing a component with a better."""
    used: set[int] = set()
    chosen, listed = [], pairs.tolist()
    order = gains.argsort(descending=True)
    for index in order[allowed[order]].tolist():
        if used.isdisjoint(listed[index]):
            used.update(listed[index])
            chosen.append(index)
    return chosen


def _sum_x_log_x(values: Tensor) -> Tensor:
    return (values + 1e-30).log_().mul_(values).sum(-1).double()
