"""Steps and searches for a mixture that is handed one batch at a time."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from torchbnp.inference.mixture import Mixture, Posterior
from torchbnp.inference.moves import Moves
from torchbnp.inference.renewal import first_search
from torchbnp.inference.rows import Rows, make_generator
from torchbnp.inference.search import Components, Search, Settings
from torchbnp.inference.stochastic import default_step
from torchbnp.inference.sweep import step, summarize

_REMEMBERED_CELLS = 2**24  # of recent batches, on which moves are judged


class Batch(NamedTuple):
    """What a mixture's ``model`` was called with.

    ``rows`` are this step's. They were drawn from ``given``, and that from ``total`` rows.
    """

    rows: Rows
    given: Rows
    total: int


class Update(NamedTuple):
    """``target`` is the table that the batch would give, were it all the data."""

    mixture: Mixture
    batch: Batch
    components: Components
    posterior: Posterior
    target: Tensor


class Learner:
    """The schedule of one mixture's steps and searches."""

    def __init__(
        self, step_size: float | Callable[[int], float] | None, moves_every: int | None
    ) -> None:
        self.step_size, self.moves_every = step_size, moves_every
        self.steps = 0
        self.wait = self.next_search = moves_every or 0
        self.recent: deque[Rows] = deque()
        self.recent_rows = 0

    def learn(self, update: Update) -> Components:
        mixture, batch, components, posterior, target = update
        size = self.step_size(self.steps) if callable(self.step_size) else self.step_size
        if size is None:
            count = len(batch.rows)
            table = default_step(
                mixture, components.table, target, self.steps, count, count / batch.total
            )
        else:
            table = components.table.lerp(target, check_step_size(size))
        components = components._replace(table=table)
        mixture.learn_prior(posterior)
        self.steps += 1
        if self.moves_every is None:
            return components

        enough = min(batch.total, _REMEMBERED_CELLS // batch.given.x.shape[1])
        is_whole, had_enough = len(batch.given) == batch.total, self.recent_rows >= enough
        if not is_whole:
            self._remember(batch.given, enough)
        has_enough, is_new = is_whole or self.recent_rows >= enough, mixture.family.is_coarse
        if is_new and has_enough and not (is_whole or had_enough):
            self.next_search = self.steps
        # Part of an epoch may start a new model, but not overrule an earlier search.
        if self.steps < self.next_search or not (has_enough or is_new):
            return components

        rows = batch.given.detach() if is_whole else Rows.join(self.recent)
        share, rows = len(rows) / batch.total, rows.counted()
        if is_new:
            found = _search_afresh(mixture, rows, components.next_id, refine=has_enough)
        else:
            found = _search_further(mixture, rows, components.scaled(share))
        self.wait = self.moves_every if found and has_enough else 4 * self.wait
        self.next_search = self.steps + self.wait
        return found.extrapolated(mixture, 1 / share) if found else components

    def _remember(self, rows: Rows, enough: int) -> None:
        self.recent.append(rows.detach().clone())  # a copy: loaders reuse their buffers
        self.recent_rows += len(rows)
        while self.recent_rows - len(self.recent[0]) >= enough:
            self.recent_rows -= len(self.recent.popleft())


def _search_afresh(mixture: Mixture, rows: Rows, first_id: int, refine: bool) -> Components | None:
    """What ``fit`` finds. It takes new units too, as the first batch may have been a poor guide."""
    found = first_search(mixture, rows, make_generator(None, rows.device), refine).components
    return Components(found.table, found.ids + first_id, found.next_id + first_id)


def _search_further(mixture: Mixture, rows: Rows, components: Components) -> Components | None:
    """What a search from ``components`` finds, if it has others and beats one more step."""
    restore_prior = mixture.save_prior()
    stepped = step(mixture, rows, summarize(mixture, components.table, 0.0, components.ids))
    target = stepped.elbo + mixture.log_hyperprior()
    mixture.family.coarsen()
    moves = Moves(make_generator(None, rows.x.device))
    search = Search(mixture, rows, components, Settings(), moves).run()
    if search.objective > target and set(search.state.ids.tolist()) != set(components.ids.tolist()):
        return search.components
    restore_prior()
    return None


def check_step_size(size: float) -> float:
    if not 0 < size <= 1:
        raise ValueError(f"step_size must be in (0, 1], not {size}")
    return size
