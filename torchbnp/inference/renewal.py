"""A search on the latest rows of a stream, whose earlier rows are known only by their table.

The latest rows are fitted afresh, as if there were no others. What that finds is set beside the
old components, and replaces the present fit only if it raises the objective of all rows so far.
"""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchbnp.inference.fit import rehearse
from torchbnp.inference.merge import family_gains
from torchbnp.inference.mixture import Mixture, Posterior
from torchbnp.inference.moves import Moves
from torchbnp.inference.rows import Rows
from torchbnp.inference.search import Components, Search, Settings
from torchbnp.inference.start import settle_prior
from torchbnp.inference.sweep import State
from torchbnp.inference.trial import trial

# A component with this many past rows, and this share of them, can no longer be taken apart.
# Fewer are mostly its neighbours' strays, and are forgotten if the new fit wins.
_ANCHOR_ROWS, _ANCHOR_SHARE = 0.5, 0.05
_LEAST_GAIN = 1.0  # nats
_POLISH = Settings(moves=False, max_steps=20)


@dataclass(frozen=True)
class _Latest(Rows):
    """Rows, with the ``past`` table of the components named ``anchors``."""

    past: Tensor = torch.empty(0)
    anchors: Tensor = torch.empty(0)

    def with_past(self, table: Tensor, ids: Tensor) -> Tensor:
        return table + (ids[:, None] == self.anchors).to(table) @ self.past


def first_search(mixture: Mixture, rows: Rows, generator: torch.Generator, refine: bool) -> Search:
    """What ``fit`` finds. ``mixture`` takes its units and its prior from the rows."""
    first = rehearse(mixture, rows, Settings(), generator)
    return Search(mixture, rows, first, Settings(), Moves(generator)).run(refine)


def renew(
    mixture: Mixture,
    current: Components,
    past: Tensor,
    recent: Rows,
    named: Rows,
    generator: torch.Generator,
) -> tuple[Mixture, Components, Tensor]:
    """The better of the present fit and a new one, with the past table of its components.

    Args:
        mixture: The model, which is left as it was.
        current: Its components.
        past: The part of their table that is from rows which are gone.
        recent: The other rows.
        named: Those of them by which a new component is known to be an old one.
        generator: For the search.
    """
    is_anchor = mixture.sizes(past) >= (_ANCHOR_SHARE * mixture.sizes(current.table)).clamp(
        min=_ANCHOR_ROWS
    )
    rows = _Latest(recent.x, recent.weights, recent.groups, past[is_anchor], current.ids[is_anchor])
    old, scout = mixture.posterior(current.table), copy.deepcopy(mixture)
    found = first_search(scout, recent, generator, refine=not is_anchor.any())

    if is_anchor.any():
        incumbent = _polish(copy.deepcopy(mixture), rows, current, generator)
        table = _restate(scout, found.state.posterior, mixture, recent)
        challenger = _beside_the_past(
            copy.deepcopy(mixture), rows, table, current.next_id, generator
        )
    else:  # no row is gone, so the units can still be taken afresh
        table = _restate(mixture, old, scout, recent)
        incumbent = _polish(copy.deepcopy(scout), rows, current._replace(table=table), generator)
        ids = found.state.ids + current.next_id
        challenger = _polish(scout, rows, Components(found.state.table, ids, 0), generator)

    if challenger.objective <= incumbent.objective + _LEAST_GAIN:
        winner, components = incumbent.mixture, incumbent.components
        rows = replace(rows, past=past, anchors=current.ids) if is_anchor.any() else rows
    else:
        winner, state = challenger.mixture, challenger.state
        overlap = current.table.new_zeros(len(current.ids), len(state))
        for chunk in named.chunks(sum(overlap.shape)):
            before = mixture.assign(old, chunk).responsibilities.double()
            overlap += before.mT @ winner.assign(state.posterior, chunk).responsibilities.double()
        components = _renamed(state, current, overlap)
    return winner, components, rows.with_past(torch.zeros_like(components.table), components.ids)


def _restate(source: Mixture, posterior: Posterior, target: Mixture, rows: Rows) -> Tensor:
    """The table, in the units of ``target``, of the responsibilities that ``source`` gives."""
    table = rows.x.new_zeros((), dtype=torch.float64)
    for chunk in rows.chunks(64):
        responsibilities = source.assign(posterior, chunk).responsibilities
        table = table + target.statistics(chunk.x, responsibilities, chunk.groups)
    return table


def _polish(
    mixture: Mixture, rows: _Latest, first: Components, generator: torch.Generator
) -> Search:
    settle_prior(mixture, first.table)
    return Search(mixture, rows, first, _POLISH, Moves(generator)).run()


def _beside_the_past(
    mixture: Mixture, rows: _Latest, found: Tensor, next_id: int, generator: torch.Generator
) -> Search:
    """Join each found component to an old one that is the same, and test the others' worth."""
    old, device = len(rows.past), rows.device
    places = torch.arange(old + len(found), device=device)
    pairs = torch.cartesian_prod(places[old:], places[:old])
    gains, partners = (
        family_gains(mixture, torch.cat([rows.past, found]), pairs).view(-1, old).max(1)
    )
    room = (mixture.allocation.truncation or 2**62) - old
    is_new = (gains <= 0) & ((gains <= 0).cumsum(0) <= room)
    table = torch.cat([rows.past.index_add(0, partners[~is_new], found[~is_new]), found[is_new]])
    names = next_id + places[: len(table) - old]
    search = _polish(
        mixture, rows, Components(table, torch.cat([rows.anchors, names]), 0), generator
    )

    state = search.state
    for name in names.flip(0):  # the smallest first
        others = state.ids != name
        state = trial(mixture, rows, state, state.table[others], state.ids[others], -_LEAST_GAIN)
    if state is search.state:
        return search
    return _polish(mixture, rows, Components(state.table, state.ids, 0), generator)


def _renamed(state: State, current: Components, overlap: Tensor) -> Components:
    """Each old id passes to the new component that took most of its rows; the rest get new ones."""
    ids, next_id = state.ids.tolist(), current.next_id
    taken = [name < next_id for name in ids]
    shared, heirs = overlap.max(1)
    for size, heir, name in sorted(
        zip(shared.tolist(), heirs.tolist(), current.ids.tolist(), strict=True), reverse=True
    ):
        if size > 0 and not taken[heir] and name not in ids:
            ids[heir], taken[heir] = name, True
    for place in range(len(ids)):
        if not taken[place]:
            ids[place], next_id = next_id, next_id + 1
    return Components(state.table, state.ids.new_tensor(ids), next_id)
