"""When a prior steps and when it searches, counted in calls so that all processes agree."""

import math
from typing import Any

import torch
from torch import Tensor

from torchbnp.nn.window import BATCHES

_STEP_EVERY, _LATER_STEP_EVERY = 32, 64
_WAIT_GROWTH = 4
_UNSETTLED_WAIT = 512  # the longest after a search that changed the components
_NOVEL_SHARE, _NOVELTY_GROWTH = 0.02, 4
_MOVED_SHARE = 0.08  # of the weight, beyond what sampling moves
_LEAST_GAP = 48  # calls from one search to one that is brought forward


class Schedule:
    """The wait between searches grows fourfold, up to ``moves_every``.

    It starts again when many rows suddenly belong to no component, or when much weight has moved
    between components since the last search. With ``moves_every=None`` there is only the search
    that finds the first components.
    """

    def __init__(self, moves_every: int | None) -> None:
        self.moves_every = moves_every
        self.calls = self.last_change = self.last_search = 0
        self.wait = min(BATCHES, moves_every or BATCHES)
        self.novelty, self.sizes = 0.0, torch.empty(0, device="cpu")
        self._reading: Tensor | None = None
        self._arrival: torch.cuda.Event | None = None

    @property
    def is_routine(self) -> bool:
        """Whether the next search is one of a run that follows a slowly changing space."""
        return self.wait == _UNSETTLED_WAIT

    def count(self) -> int:
        """Count a call, and return how many there have been since the posterior last changed."""
        self.calls += 1
        pending = self.calls - self.last_change
        if pending >= BATCHES and self._reading is not None:
            self._await_reading()
            novelty, sizes = float(self._reading[0]), self._reading[1:]
            is_novel = novelty > max(_NOVEL_SHARE, _NOVELTY_GROWTH * self.novelty)
            if is_novel or self._has_moved(sizes):
                self.wait = min(self.wait, _LEAST_GAP)
            self.novelty, self._reading = novelty, None
        return pending

    def begins_search(self, moves: bool | None, has_components: bool) -> bool:
        if moves is None:
            is_allowed = self.moves_every is not None or not has_components
            moves = is_allowed and self.calls - self.last_search >= self.wait
        if moves:
            self.last_search = self.last_change = self.calls
            self.wait = min(_WAIT_GROWTH * self.wait, self.moves_every or BATCHES)
            self._reading = self._arrival = None
        return moves

    def begins_step(self) -> bool:
        every = _STEP_EVERY if self.wait < _UNSETTLED_WAIT else _LATER_STEP_EVERY
        is_due = self.calls - self.last_change >= every
        if is_due:
            self.last_change = self.calls
        return is_due

    def searched(self, sizes: Tensor, has_changed: bool) -> None:
        self.sizes = sizes.cpu()
        if has_changed:
            self.wait = min(self.wait, _UNSETTLED_WAIT)

    def report(self, novelty: Tensor, sizes: Tensor) -> None:
        """Send for the share of rows that fit no component, and for the components' sizes.

        They are read many calls later, by when they have long arrived.
        """
        self._reading = torch.cat([novelty[None], sizes]).to("cpu", non_blocking=novelty.is_cuda)
        if novelty.is_cuda:
            self._arrival = torch.cuda.current_stream(novelty.device).record_event()

    def _has_moved(self, sizes: Tensor) -> bool:
        by_chance = self.sizes.sqrt().sum() / math.sqrt(math.pi)
        return bool((sizes - self.sizes).abs().sum() / 2 > by_chance + _MOVED_SHARE * sizes.sum())

    def _await_reading(self) -> None:
        if self._arrival is not None:
            self._arrival.synchronize()
            self._arrival = None

    def state(self) -> dict[str, Any]:
        self._await_reading()
        return dict(vars(self))

    def load(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    __getstate__ = state
