"""A whole fit: starts, a rehearsal on samples of large data, restarts, progress and checkpoints."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from torchbnp.allocations import Sticks
from torchbnp.inference.checkpoint import Checkpoint
from torchbnp.inference.data import Data
from torchbnp.inference.merge import OVERLAPPING, force_merge
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.moves import Moves
from torchbnp.inference.search import Components, Record, Search, Settings
from torchbnp.inference.start import start
from torchbnp.inference.sweep import local_pass

_USUAL_ROWS = 2**14
_ROWS_PER_STATISTIC = 32
_GROWTH = 8
_QUIET_SECONDS = 5


class Outcome(NamedTuple):
    """Where a search has got to, for all the rows. ``sample`` is its size, if it is a rehearsal."""

    mixture: Mixture
    components: Components
    history: list[Record]
    converged: bool
    sample: int | None

    def saved(self) -> tuple[Any, ...]:
        history = list(map(tuple, self.history))
        return self.mixture.state(), tuple(self.components), history, self.converged, self.sample

    @staticmethod
    def loaded(saved: tuple[Any, ...], blank: Mixture) -> "Outcome":
        state, components, history, converged, sample = saved
        mixture, records = copy.deepcopy(blank), [Record(*record) for record in history]
        mixture.load_state(state)
        return Outcome(mixture, Components(*components), records, converged, sample)


class Fit:
    """The best of several searches, each on its own copy of ``blank``."""

    def __init__(
        self,
        blank: Mixture,
        rows: Data,
        settings: Settings,
        generator: torch.Generator,
        checkpoint: Checkpoint,
    ) -> None:
        self.blank, self.rows, self.settings = blank, rows, settings
        self.generator, self.checkpoint = generator, checkpoint
        self._best: Outcome | None = None
        self._done = 0
        self._latest: Callable[[], Outcome] | None = None

    def run(self, warm: Components | None, restarts: int, progress: bool) -> Outcome:
        resumed = self._resume()
        is_quiet = not progress or self.rows.ranks.rank > 0
        with tqdm(desc="fit", unit=" steps", delay=_QUIET_SECONDS, disable=is_quiet) as self._bar:
            while self._done < restarts:
                outcome, resumed = self._search(warm, resumed), None
                if self._best is None or _objective(outcome) > _objective(self._best):
                    self._best = outcome
                self._done, self._latest = self._done + 1, None
        self.checkpoint.save(self._progress, now=True)
        assert self._best is not None
        return self._best

    def salvage(self) -> Outcome | None:
        """After an interrupt, save the progress, and return the best that there is to use."""
        outcome = self._best or (None if self._latest is None else self._latest())
        if outcome is not None:
            self.checkpoint.save(self._progress, now=True)
        return outcome

    def _search(self, warm: Components | None, resumed: Outcome | None) -> Outcome:
        mixture = copy.deepcopy(self.blank) if resumed is None else resumed.mixture
        earlier: list[Record] = []
        if resumed is not None and resumed.sample is None:
            first, earlier = resumed.components, resumed.history
        elif warm is None:
            stage = resumed and (resumed.components, resumed.sample or 0)
            first = rehearse(mixture, self.rows, self.settings, self.generator, self._note, stage)
        else:
            first = warm
            if self.settings.moves:
                mixture.family.coarsen()
        moves, note = Moves(self.generator), partial(self._note, None)
        search = Search(mixture, self.rows, first, self.settings, moves, note)
        search.history += earlier
        search.run(explore=not earlier or mixture.family.is_coarse)
        return Outcome(mixture, search.components, search.history, search.converged, None)

    def _note(self, sample: int | None, search: Search) -> None:
        """Keep what it takes to return to this point, which is too dear to build at every step."""
        mixture, components, history = search.mixture, search.components, search.history[:]
        restore_prior = mixture.save_prior()

        def latest() -> Outcome:
            restore_prior()
            whole = components.extrapolated(mixture, self.rows.mass / search.rows.mass)
            return Outcome(mixture, whole, history, False, sample)

        self._latest = latest
        self.checkpoint.save(self._progress)
        status = f"{history[-1].num_components} components, ELBO {history[-1].elbo:,.1f}"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()

    def _progress(self) -> dict[str, Any]:
        latest = None if self._latest is None else self._latest().saved()
        return {"done": self._done, "best": self._best and self._best.saved(), "latest": latest}

    def _resume(self) -> Outcome | None:
        if (saved := self.checkpoint.load()) is None:
            return None
        self._done = saved["done"]
        self._best = saved["best"] and Outcome.loaded(saved["best"], self.blank)
        if self._best is not None and not self._best.converged and saved["latest"] is None:
            unfinished, self._best, self._done = self._best, None, self._done - 1
            return unfinished  # it ran out of steps, and now has more
        return saved["latest"] and Outcome.loaded(saved["latest"], self.blank)


def _objective(outcome: Outcome) -> float:
    return outcome.history[-1].objective


def rehearse(
    mixture: Mixture,
    rows: Data,
    settings: Settings,
    generator: torch.Generator,
    report: Callable[[int, Search], None] = lambda size, search: None,
    stage: tuple[Components, int] | None = None,
) -> Components:
    """Start afresh, and search large data on growing samples.

    To resume, ``stage`` gives the components so far and the size of the sample to go on with.
    """
    if stage is None:
        is_finite = settings.moves and mixture.allocation.least > 1
        components = (_start_finite if is_finite else start)(mixture, rows, generator)
        stage = components, _first_rehearsal(mixture, rows, components.table, generator)
    (components, size), done = stage, 0
    while settings.moves and done < (size := min(size, rows.largest_sample)) < len(rows) / 2:
        sample = rows.sample(size, generator)
        share, moves = sample.mass / rows.mass, Moves(generator)
        first = components.scaled(share)
        search = Search(mixture, sample, first, settings, moves, partial(report, size))
        components = search.run(refine=False).components.extrapolated(mixture, 1 / share)
        done, size = size, size * _GROWTH
    return components


def _start_finite(mixture: Mixture, rows: Data, generator: torch.Generator) -> Components:
    """For a fixed number of components, search with no limit first, and merge down to it."""
    free = Mixture(Sticks().to(rows.device), mixture.family)
    first = rehearse(free, rows, Settings(), generator)
    sample = rows.sample(min(_GROWTH * _USUAL_ROWS, rows.largest_sample), generator)
    share = sample.mass / rows.mass
    search = Search(free, sample, first.scaled(share), Settings(), Moves(generator))
    state = search.run(refine=False).state
    while len(state) > mixture.allocation.least:
        state = force_merge(free, sample, state)
    mixture.allocation.reset()
    return Components(state.table / share, state.ids, search.components.next_id)


def _first_rehearsal(
    mixture: Mixture, rows: Data, table: Tensor, generator: torch.Generator
) -> int:
    """The size of the first of the growing samples on which large data is searched.

    Samples make passes cheap. They also heal a cluster that the start has cut into many
    overlapping pieces: on few rows each merge of two gains, while on many it loses at first.
    """
    small = _ROWS_PER_STATISTIC * mixture.width(table)
    if small >= min(_USUAL_ROWS, len(rows) // 2):
        return _USUAL_ROWS
    sample = rows.sample(small, generator)
    entropy = local_pass(mixture, sample, mixture.posterior(table), len(table)).entropy
    return small if entropy > OVERLAPPING * sample.mass else _USUAL_ROWS
