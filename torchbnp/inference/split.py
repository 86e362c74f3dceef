"""Split moves: parts are proposed on a sample of each component's rows, and judged on all."""

import torch
from torch import Tensor

from torchbnp.inference.data import Data
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.proposal import MANY, divide, propose
from torchbnp.inference.reservoir import Members, sample_members
from torchbnp.inference.rows import Rows
from torchbnp.inference.sweep import State, summarize_sorted, sweep
from torchbnp.inference.trial import trial
from torchbnp.ops.dispatch import rows_per_chunk

_SAMPLE_ROWS, _SAMPLE_CELLS_PER_STATISTIC = 512, 8
_LEAST_GAIN = 1.0  # nats; of many components, some gain a little by chance
_CLOSE_CALL = 0.5  # nats of loss for each statistic of a new component
_CLOSE_CALL_ROWS = 2**18


def split(
    mixture: Mixture,
    rows: Data,
    state: State,
    parents: Tensor,
    wide: bool,
    generator: torch.Generator,
) -> tuple[State, list[int]]:
    """Try to divide each of ``parents`` in two, or if ``wide`` in more, and keep what gains.

    Returns:
        The new state, and the ids of the components that were divided.
    """
    room = (mixture.allocation.truncation or 2**62) - len(state)
    if room == 0 or len(parents) == 0:
        return state, []
    members = _members(mixture, rows, state, generator)
    parts, promise = _propose_all(mixture, rows, state, parents, members, wide, generator)
    if (hopeful := promise > 0).any():
        state, divided = _split_exactly(
            mixture, rows, state, parents[hopeful], parts[hopeful], room
        )
        if divided:
            return state, divided

    # A close call may be won once the neighbours and the prior adapt. On very many rows the
    # sample's noise makes every call look close, and a rehearsal has already tried the real ones.
    if len(rows) > _CLOSE_CALL_ROWS:
        return state, []
    restore_prior = mixture.save_prior()
    if not wide and mixture.family.loosen():
        parts, promise = _propose_all(mixture, rows, state, parents, members, wide, generator)
        restore_prior()
    added = _added(mixture, parts)
    closeness = (promise / added).where((added > 0) & (added <= room), -torch.inf)
    best = closeness.argmax(0, keepdim=True)
    if closeness[best] > -_CLOSE_CALL * mixture.width(state.table):
        table, ids = _replace(mixture, state, parents[best], parts[best])
        result = trial(mixture, rows, state, table, ids, margin=_LEAST_GAIN)
        if result is not state:
            return result, state.ids[parents[best]].tolist()
    return state, []


def force_split(mixture: Mixture, rows: Data, state: State, generator: torch.Generator) -> State:
    """Make the split in two that loses least, if any component can be divided."""
    parents = torch.arange(len(state), device=rows.device)
    members = _members(mixture, rows, state, generator)
    parts, promise = _propose_all(mixture, rows, state, parents, members, False, generator)
    best = promise.argmax(0, keepdim=True)
    if not promise[best].isfinite():
        return state
    table, ids = _replace(mixture, state, best, parts[best])
    return sweep(mixture, rows, summarize_sorted(mixture, table, 0.0, ids))


def _members(mixture: Mixture, rows: Data, state: State, generator: torch.Generator) -> Members:
    size = _SAMPLE_CELLS_PER_STATISTIC * mixture.width(state.table) // rows.dim
    return sample_members(mixture, rows, state, max(_SAMPLE_ROWS, size), generator)


def _propose_all(
    mixture: Mixture,
    rows: Data,
    state: State,
    parents: Tensor,
    members: Members,
    wide: bool,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """:func:`propose`, for as many parents at a time as bounded memory allows."""
    columns = len(MANY) * max(MANY) if wide else 4
    cells = columns * mixture.width(state.table) + mixture.allocation.width - 1
    step = rows_per_chunk(members.x[0].numel() + cells, parents.device)
    found = rows.ranks.from_first(
        lambda: [
            propose(mixture, state, p, members.of(p), wide, generator) for p in parents.split(step)
        ]
    )
    return torch.cat([parts for parts, _ in found]), torch.cat([promise for _, promise in found])


def _split_exactly(
    mixture: Mixture, rows: Data, state: State, parents: Tensor, parts: Tensor, room: int
) -> tuple[State, list[int]]:
    """Make the splits that gain on all rows, the best first, while there is ``room``."""
    state, parts, entropies = _refit(mixture, rows, state, parents, parts)
    gains = mixture.move_gain(state.table, parents[:, None], parts) + entropies
    chosen = gains.argsort(descending=True)[: int((gains > _LEAST_GAIN).sum())]
    chosen = chosen[_added(mixture, parts[chosen]).cumsum(0) <= room]
    # Gains add up only nearly, so the whole set is checked, and then its best split alone.
    for some in (chosen, chosen[:1]) if len(chosen) else ():
        table, ids = _replace(mixture, state, parents[some], parts[some])
        result = summarize_sorted(mixture, table, state.entropy + float(entropies[some].sum()), ids)
        if result.elbo > state.elbo:
            return result, state.ids[parents[some]].tolist()
    return state, []


def _refit(
    mixture: Mixture, rows: Data, state: State, parents: Tensor, parts: Tensor
) -> tuple[State, Tensor, Tensor]:
    """A sweep that also divides the parents' responsibilities, giving tables and entropies."""
    tables, entropies = torch.zeros_like(parts), parts.new_zeros(len(parts))
    step = max(1, len(state) // parts.shape[1])  # so that no array outgrows the sweep's own

    def gather(chunk: Rows, responsibilities: Tensor) -> None:
        for first in range(0, len(parts), step):
            some = slice(first, first + step)
            weights = responsibilities.mT[parents[some]]
            division, more = divide(mixture, parts[some], chunk.x, weights, chunk.groups)
            counts, statistics = mixture.parts(tables[some])
            mixture.allocation.statistics(division.responsibilities, chunk.groups, counts)
            statistics += more
            entropies[some] += division.entropy

    state = sweep(mixture, rows, state, gather)
    tables, entropies = rows.ranks.sum(tables, entropies)
    return state, tables, entropies


def _added(mixture: Mixture, parts: Tensor) -> Tensor:
    """How many components each split adds."""
    return (mixture.sizes(parts) > 0).sum(-1) - 1


def _replace(
    mixture: Mixture, state: State, parents: Tensor, parts: Tensor
) -> tuple[Tensor, Tensor]:
    """The table and ids after splits. The largest part of each keeps its parent's id."""
    sizes, order = mixture.sizes(parts).sort(1, descending=True)
    parts = parts.take_along_dim(order[..., None], 1)
    others = parts[:, 1:][sizes[:, 1:] > 0]
    table = torch.cat([state.table.index_copy(0, parents, parts[:, 0]), others])
    return table, torch.cat([state.ids, state.ids.new_full((len(others),), -1)])
