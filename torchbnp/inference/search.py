"""The training loop: steps and moves in turn, until neither raises the objective."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.inference.data import Data
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.moves import Moves
from torchbnp.inference.rows import Rows
from torchbnp.inference.stochastic import epoch
from torchbnp.inference.sweep import State, local_pass, step, summarize
from torchbnp.inference.trial import trial

EMPTY = 0.05  # expected rows, below which a component is dropped without waiting for a move
_LOOSENESS = 10  # times the tolerance: between moves, steps need not converge fully
_STEPS_BEFORE_MERGES = 3
_STEPS_BEFORE_OTHERS = 6


@dataclass(frozen=True)
class Settings:
    """The arguments of ``fit`` that steer the loop."""

    batch_size: int | None = None
    moves: bool = True
    max_steps: int = 5000
    tolerance: float = 1e-4


class Components(NamedTuple):
    """A table, its components' ids, and the first id that no component has had."""

    table: Tensor
    ids: Tensor
    next_id: int

    def scaled(self, factor: float) -> "Components":
        """As if there were ``factor`` times as many rows."""
        return self._replace(table=self.table * factor)

    def extrapolated(self, mixture: Mixture, factor: float) -> "Components":
        """From a sample to all the rows, of which there are ``factor`` times as many."""
        return self._replace(table=mixture.extrapolate(self.table, factor))


class Record(NamedTuple):
    """One entry of a fit's history. ``objective`` is ``elbo`` plus the log-hyperprior."""

    action: str
    elbo: float
    objective: float
    num_components: int


class _OutOfSteps(Exception):
    pass


class Search:
    """Coordinate ascent with moves. No entry of ``history`` but a ``fill`` lowers the objective.

    Args:
        mixture: The model, whose prior is learned in place.
        rows: The data.
        start: Any table; it gives the first posterior.
        settings: How to step and when to stop.
        moves: The moves, with the generator and the memory of their failures.
        report: Called after each record.
    """

    def __init__(
        self,
        mixture: Mixture,
        rows: Data,
        start: Components,
        settings: Settings,
        moves: Moves,
        report: Callable[["Search"], None] = lambda search: None,
    ) -> None:
        self.mixture, self.rows, self.settings = mixture, rows, settings
        self.moves, self.report = moves, report
        self._for_passes: tuple[Mixture, Data] = mixture, rows
        if isinstance(rows, Rows):
            family, x = mixture.family.for_passes(rows.x)
            self._for_passes = replace(mixture, family=family), replace(rows, x=x)
        # The table need not be that of any responsibilities, so its bound counts for nothing.
        self.state = summarize(mixture, start.table, -torch.inf, start.ids)
        self.objective = -torch.inf
        self.history: list[Record] = []
        self.converged = False
        self._next_id = start.next_id
        self._steps = self._epochs = 0
        self._batch_size = settings.batch_size
        self._is_settled = False
        self._may_drop = settings.moves

    @property
    def components(self) -> Components:
        return Components(self.state.table, self.state.ids, self._next_id)

    def run(self, refine: bool = True, explore: bool = True) -> "Search":
        """``explore`` under the family's coarse prior, then ``refine`` prior and posterior."""
        try:
            while explore and self.settings.moves and self._move():
                pass
            if refine:
                while self.settings.moves and self._fill():
                    pass
                self.mixture.family.is_coarse = self._is_settled = False
                self._settle(self.settings.max_steps + 1)
            self.converged = True
        except _OutOfSteps:
            pass
        return self

    def _move(self) -> bool:
        """Take a few steps, then try the moves from cheap to dear until one is accepted."""
        self._settle(_STEPS_BEFORE_MERGES, _LOOSENESS)
        if self._try("merge"):
            return True
        if not self._is_settled:
            self._settle(_STEPS_BEFORE_OTHERS, _LOOSENESS)
            if self._try("merge"):
                return True
        return any(map(self._try, ("thin", "delete", "split", "reassign")))

    def _fill(self) -> bool:
        """One more component, though it loses, if the allocation has a fixed number of them."""
        if len(self.state) >= self.mixture.allocation.least or not self._try("fill"):
            return False
        self._may_drop = False
        self._settle(_STEPS_BEFORE_MERGES, _LOOSENESS)
        return True

    def _try(self, move: str) -> bool:
        state, accepted = getattr(self.moves, move)(*self._for_passes, self.state)
        if accepted:
            new = state.ids < 0
            ids = (self._next_id + new.cumsum(0) - 1).where(new, state.ids)
            self._next_id += int(new.sum())
            self._is_settled = False
            self._accept(move, replace(state, ids=ids))
        else:
            self.state = state  # the attempt's pass was a step like any other
        return accepted

    def _settle(self, most: int, looseness: float = 1) -> None:
        """Step until one gains less than the tolerance, or ``most`` times."""
        least = looseness * self.settings.tolerance * self.rows.mass or -torch.inf
        for _ in range(most):
            if self._is_settled:
                return
            if self._steps == self.settings.max_steps:
                raise _OutOfSteps
            self._steps += 1
            before, state = self.objective, self._without_empty(self._after_epoch(self.state))
            self._accept("step", step(*self._for_passes, state))
            self._is_settled = self.objective - before < least

    def _after_epoch(self, state: State) -> State:
        """Minibatch steps, for as long as an epoch of them gains more than its noise loses."""
        if self._batch_size is None:
            return state
        mixture, rows, generator = self.mixture, self.rows, self.moves.generator
        assert isinstance(rows, Rows)
        table = epoch(mixture, rows, state.table, self._batch_size, self._epochs, generator)
        table, entropy, _ = local_pass(mixture, rows, mixture.posterior(table), len(table))
        after = summarize(mixture, table, entropy, state.ids)
        self._epochs += 1
        if after.elbo > state.elbo:
            return after
        self._batch_size = None
        return state

    def _without_empty(self, state: State) -> State:
        sizes = self.mixture.sizes(state.table)
        kept = sizes >= EMPTY * sizes.max().clamp(max=1)
        if not self._may_drop or kept.all():
            return state
        return trial(self.mixture, self.rows, state, state.table[kept], state.ids[kept])

    def _accept(self, action: str, state: State) -> None:
        self.state, self.objective = state, state.elbo + self.mixture.log_hyperprior()
        self.history.append(Record(action, state.elbo, self.objective, len(state)))
        self.report(self)
