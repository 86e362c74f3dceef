"""The moves of a search, and the memory of which have failed."""

from collections import Counter

import torch

from torchbnp.inference.data import Data
from torchbnp.inference.delete import delete
from torchbnp.inference.merge import merge, thin
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.reassign import reassign
from torchbnp.inference.split import force_split, split
from torchbnp.inference.sweep import State

_WIDE_ROWS = 100  # the least that are worth splitting in more than two
_SIZE_CHANGED = 0.2  # as a share of the size
_PRIOR_CHANGED = 0.03  # nats of log-hyperprior for each statistic of a component


class Moves:
    """Each method returns a state whose objective is no lower, and whether the move was made."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator
        self._may_thin = True  # until it first fails: only the start tiles clusters
        self._hyperprior = 0.0
        self._sizes: dict[int, float] = {}
        self._failed_splits: Counter[int] = Counter()
        self._spared: set[int] = set()

    def merge(self, mixture: Mixture, rows: Data, state: State) -> tuple[State, bool]:
        result = merge(mixture, rows, state)
        return result, len(result) < len(state)

    def thin(self, mixture: Mixture, rows: Data, state: State) -> tuple[State, bool]:
        if not self._may_thin:
            return state, False
        result = thin(mixture, rows, state)
        self._may_thin = len(result) < len(state)
        return result, self._may_thin

    def delete(self, mixture: Mixture, rows: Data, state: State) -> tuple[State, bool]:
        self._forget_changed(mixture, state)
        result = delete(mixture, rows, state, self._spared)
        return result, len(result) < len(state)

    def split(self, mixture: Mixture, rows: Data, state: State) -> tuple[State, bool]:
        """In two first. Then in more, since evenly spread clusters gain nothing from halving."""
        self._forget_changed(mixture, state)
        ids = state.ids.tolist()
        for failures, wide in enumerate((False, True)):
            least = _WIDE_ROWS if wide else 0
            parents = [
                k
                for k, name in enumerate(ids)
                if self._failed_splits[name] == failures and self._sizes[name] >= least
            ]
            state, divided = split(
                mixture, rows, state, state.ids.new_tensor(parents), wide, self.generator
            )
            self._failed_splits.update(ids[k] for k in parents if ids[k] not in divided)
            if divided:
                return state, True
        return state, False

    def fill(self, mixture: Mixture, rows: Data, state: State) -> tuple[State, bool]:
        """The one move that is made even if it loses."""
        result = force_split(mixture, rows, state, self.generator)
        return result, result is not state

    def reassign(self, mixture: Mixture, rows: Data, state: State) -> tuple[State, bool]:
        result = reassign(mixture, rows, state, self.generator)
        return result, result is not state

    def _forget_changed(self, mixture: Mixture, state: State) -> None:
        """A failure says little once the prior, or the component's size, has moved."""
        hyperprior = mixture.log_hyperprior()
        if abs(hyperprior - self._hyperprior) > _PRIOR_CHANGED * mixture.width(state.table):
            self._hyperprior = hyperprior
            self._failed_splits.clear()
        for name, size in zip(state.ids.tolist(), mixture.sizes(state.table).tolist(), strict=True):
            if abs(size - self._sizes.setdefault(name, size)) > _SIZE_CHANGED * size:
                self._sizes[name] = size
                self._failed_splits.pop(name, None)
                self._spared.discard(name)
