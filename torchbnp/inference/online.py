"""Following an endless stream: streaming variational Bayes (Broderick et al. 2013), with searches.

Each batch adds its statistics to the table. The latest rows are kept, so that a search can still
take them back from the component that first absorbed them.
"""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from torchbnp.inference.merge import family_gains
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.renewal import first_search, renew
from torchbnp.inference.rows import Rows, make_generator
from torchbnp.inference.search import EMPTY, Components
from torchbnp.inference.sweep import local_pass

_WINDOW_CELLS, _WINDOW_ROWS = 2**19, (2**11, 2**13)
_HALF_LIVES, _LEAST_WINDOW = 4, 256
_LONGEST_WAIT = 64  # windows


@dataclass(frozen=True)
class Memory:
    """What a stream carries from one batch to the next.

    Attributes:
        tables: Three that sum to the model's: of the rows that are gone, of ``checked``, and of
            ``fresh``.
        checked: The latest rows that a search has seen, or that showed no change.
        fresh: The rows since.
        seed: From which each search's is derived.
        seen: The number of rows so far.
        last_search: ``seen`` at the last search.
        wait: The rows from that search to the next, if no change shows first.
        patience: The rows from that search before a change is heeded.
    """

    tables: Tensor
    checked: Rows
    fresh: Rows
    seed: int
    seen: int = 0
    last_search: int = 0
    wait: int = 0
    patience: int = 0

    @staticmethod
    def of(table: Tensor, rows: Rows, seed: int) -> "Memory":
        """Of a model whose rows, like ``rows``, are all gone."""
        tables = torch.stack([table, torch.zeros_like(table), torch.zeros_like(table)])
        return Memory(tables, rows[:0].clone(), rows[:0].clone(), seed)

    def to(self, device: torch.device) -> "Memory":
        checked, fresh = self.checked.to(device), self.fresh.to(device)
        return replace(self, tables=self.tables.to(device), checked=checked, fresh=fresh)

    def saved(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return state | {name: dict(vars(state[name])) for name in ("checked", "fresh")}

    @staticmethod
    def loaded(state: dict[str, Any]) -> "Memory":
        checked, fresh = Rows(**state["checked"]), Rows(**state["fresh"])
        return replace(Memory(**state), checked=checked, fresh=fresh)


def begin(mixture: Mixture, rows: Rows, seed: int) -> tuple[Mixture, Components, Memory]:
    """Train on the first batch. ``mixture`` is changed in place."""
    components = first_search(
        mixture, rows, make_generator(seed, rows.device), refine=True
    ).components
    memory = replace(Memory.of(0 * components.table, rows, seed), seen=len(rows))
    past = memory.tables[0]
    memory = _after_search(mixture, components.table, past, rows, memory, _window(rows, None))
    return mixture, components._replace(table=memory.tables.sum(0)), replace(memory, wait=len(rows))


def follow(
    mixture: Mixture, components: Components, memory: Memory, rows: Rows, half_life: float | None
) -> tuple[Mixture, Components, Memory]:
    """Take in one more batch. ``mixture`` may be changed in place, or give way to another."""
    posterior = mixture.posterior(components.table)
    added = local_pass(mixture, rows, posterior, len(components.table)).table
    mixture.learn_prior(posterior)
    if half_life is not None:
        memory = _faded(memory, 0.5 ** (len(rows) / half_life))
    tables, window = memory.tables.clone(), _window(rows, half_life)
    tables[2] += added
    sizes = mixture.sizes(tables).sum(0)
    alive = sizes >= EMPTY * sizes.max().clamp(max=1)
    tables, ids = tables[:, alive], components.ids[alive]
    fresh = (
        Rows.join([memory.fresh, rows]) if len(memory.fresh) or len(rows) <= 2 * window else rows
    )
    memory = replace(memory, tables=tables, fresh=fresh, seen=memory.seen + len(rows))
    components = Components(tables.sum(0), ids, components.next_id)

    since = memory.seen - memory.last_search
    if since < memory.wait and (since < memory.patience or not _has_changed(mixture, tables)):
        return mixture, components, _rotated(memory, window)

    recent = Rows.join([memory.checked, memory.fresh]).counted()
    generator = make_generator((memory.seed + memory.seen) % 2**63, rows.device)
    checked = memory.checked.counted()
    mixture, found, past = renew(mixture, components, tables[0], recent, checked, generator)
    memory = _after_search(mixture, found.table, past, recent, memory, window)
    if set(found.ids.tolist()) == set(ids.tolist()):
        wait = min(max(2 * memory.wait, since), _LONGEST_WAIT * window)
        patience = min(max(2 * memory.patience, since, 1), window // 2)
    else:
        wait, patience = min(memory.seen, window), 0
    memory = replace(memory, wait=wait, patience=patience)
    return mixture, found._replace(table=memory.tables.sum(0)), memory


def _window(rows: Rows, half_life: float | None) -> int:
    """The least number of rows to keep."""
    least, most = _WINDOW_ROWS
    window = min(max(_WINDOW_CELLS // rows.dim, least), most)
    return (
        window if half_life is None else int(min(window, _LEAST_WINDOW + _HALF_LIVES * half_life))
    )


def _faded(memory: Memory, factor: float) -> Memory:
    checked, fresh = (
        replace(rows, weights=rows.dense_weights() * factor)
        for rows in (memory.checked, memory.fresh)
    )
    return replace(memory, tables=memory.tables * factor, checked=checked, fresh=fresh)


def _has_changed(mixture: Mixture, tables: Tensor) -> bool:
    """Whether some component's fresh rows are better explained apart from its earlier ones."""
    table = torch.cat([tables[0] + tables[1], tables[2]])
    pairs = torch.arange(len(table), device=table.device).view(2, -1).T
    return bool((family_gains(mixture, table, pairs) < -1).any())


def _rotated(memory: Memory, window: int) -> Memory:
    """Once the fresh rows fill a window, those before them go; and they too if they are many."""
    if len(memory.fresh) < window:
        return memory
    (past, checked, fresh), none = memory.tables, memory.fresh[:0].clone()
    if len(memory.fresh) > 2 * window:
        tables = torch.stack([past + checked + fresh, 0 * past, 0 * past])
        return replace(memory, tables=tables, checked=none, fresh=none, patience=0)
    tables = torch.stack([past + checked, fresh, 0 * past])
    return replace(memory, tables=tables, checked=memory.fresh, fresh=none, patience=0)


def _after_search(
    mixture: Mixture, table: Tensor, past: Tensor, recent: Rows, memory: Memory, window: int
) -> Memory:
    """The last ``window`` of the ``recent`` rows stay, and the others join the past."""
    posterior, gone, kept = mixture.posterior(table), recent[:-window], recent[-window:].clone()
    if len(gone):
        past = past + local_pass(mixture, gone, posterior, len(table)).table
    tables = torch.stack([past, local_pass(mixture, kept, posterior, len(table)).table, 0 * past])
    return replace(
        memory, tables=tables, checked=kept, fresh=kept[:0].clone(), last_search=memory.seen
    )
