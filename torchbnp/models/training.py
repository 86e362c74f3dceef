"""The ways to train a mixture: by ``fit``, and as a Pyro model and guide."""

import copy
import math
import warnings
from dataclasses import replace
from typing import Any, Self

import torch

from torchbnp.allocations import Allocation
from torchbnp.families import Family
from torchbnp.inference.fit import fit
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.natural_elbo import is_natural
from torchbnp.inference.rows import Rows, make_generator
from torchbnp.inference.search import Components, Settings
from torchbnp.inference.start import start
from torchbnp.inputs import as_count
from torchbnp.models.program import Program
from torchbnp.models.queries import MixtureQueries


class MixtureModel(MixtureQueries):
    """A mixture that trains, whatever its allocation."""

    def __init__(self, allocation: Allocation, family: Family | str, name: str) -> None:
        super().__init__(allocation, family)
        self.name = name

    def fit(
        self,
        x: Any,
        groups: Any = None,
        *,
        sample_weight: Any = None,
        seed: int | None = None,
        restarts: int = 1,
        batch_size: int | None = None,
        moves: bool = True,
        warm_start: bool = False,
        max_steps: int = Settings.max_steps,
        tolerance: float = Settings.tolerance,
        progress: bool = True,
    ) -> Self:
        """Train by natural-gradient steps with split, merge and delete moves.

        Args:
            x: ``N x D`` rows, or ``N`` numbers.
            groups: For an ``HDPMixture``, ``N`` labels, or ``N x L`` with the outermost first.
            sample_weight: How many times each row counts.
            seed: Makes the fit repeatable, and leaves the global generators alone.
            restarts: The number of searches, of which the best is kept.
            batch_size: Rows to a minibatch step; full batches if left out.
            moves: Whether to search for the number of components.
            warm_start: Whether to go on from the current posterior, if there is one.
            max_steps: The most full-batch steps, or epochs, in a search.
            tolerance: The gain in nats a row below which steps have converged.
            progress: Whether a fit that takes more than a few seconds shows its progress.
        """
        if not 0 <= tolerance < math.inf:
            raise ValueError(f"tolerance must be finite and non-negative, not {tolerance}")
        batch_size = None if batch_size is None else as_count(batch_size, "batch_size")
        settings = Settings(batch_size, moves, as_count(max_steps, "max_steps"), tolerance)
        restarts = as_count(restarts, "restarts")
        is_warm = warm_start and self._schema is not None
        if is_warm:
            rows, schema = self._read(x, sample_weight), self._require_fitted()
        else:
            rows, schema = self._read_new(x, sample_weight)
        if len(rows) > 2 > rows.mass:
            message = f"sample_weight counts copies, and sums to only {rows.mass:.3g} rows"
            warnings.warn(f"{message}; scale it to a mean of 1", stacklevel=2)
        mixture = self._blank(rows.x.device) if is_warm else self._fresh(rows, schema)
        generator = make_generator(seed, rows.x.device)
        rows = self._grouped(mixture, rows, groups, afresh=not is_warm)
        warm = self._widened(mixture) if is_warm else None
        with torch.inference_mode():
            search = fit(
                mixture, rows.detach().counted(), warm, settings, restarts, generator, progress
            )

        self._adopt(search.mixture, search.components, rows, schema)
        self.history, self.converged = search.history, search.converged
        if not search.converged:
            self.stop_reason = f"max_steps={max_steps} was reached"
            warnings.warn(f"the fit has not converged: {self.stop_reason}", stacklevel=2)
        else:
            self.stop_reason = f"a step gained less than {tolerance:g} nats a row"
            self.stop_reason += ", and no move gained" if moves else ""
        if moves and 1 < len(search.state) == self.allocation.truncation:
            pressing = f"all {len(search.state)} components that the truncation allows are in use"
            self.stop_reason += f"; {pressing}"
            warnings.warn(f"{pressing}; raise it or leave it out to allow more", stacklevel=2)
        return self

    def _grouped(self, mixture: Mixture, rows: Rows, groups: Any, afresh: bool) -> Rows:
        """The rows with their groups, which the allocation of ``mixture`` now knows."""
        numbers = mixture.allocation.admit(groups, len(rows), rows.x.device, afresh)
        return replace(rows, groups=numbers)

    def _widened(self, mixture: Mixture) -> Components:
        """The components, with empty columns for the groups that only ``mixture`` knows."""
        components = self._components()
        counts, statistics = self._mixture.parts(components.table)
        empty = counts.new_zeros(len(counts), mixture.allocation.width - counts.shape[1])
        return components._replace(table=torch.cat([counts, empty, statistics], 1))

    def _admitting(self, rows: Rows, groups: Any) -> tuple[Mixture, Rows]:
        """This mixture, or a copy if the rows have new groups; and the rows with their groups."""
        allocation = copy.copy(self.allocation)
        allocation._buffers = dict(allocation._buffers)  # which are replaced, never changed
        mixture = Mixture(allocation, self.family)
        rows = self._grouped(mixture, rows, groups, afresh=False)
        return (self._mixture if allocation.width == self.allocation.width else mixture), rows

    def _guide(self, x: Any, groups: Any, sample_weight: Any, **options: Any) -> None:
        if x is None or self._schema is None or not is_natural():  # or it has no sites
            self._program(x, groups, sample_weight, **options).guide()

    def _program(
        self,
        x: Any,
        groups: Any,
        sample_weight: Any,
        *,
        batch_size: int | None = None,
        total: int | None = None,
        marginalize: bool = False,
    ) -> Program:
        batch_size = None if batch_size is None else as_count(batch_size, "batch_size")
        rows = places = None
        if x is None:
            self._require_fitted()
            total = as_count(_length(groups) if total is None else total, "total")
            places = self._places(groups, total)
        else:
            if self._schema is None:
                self._start(x, groups, sample_weight, total)
            mixture, rows = self._admitting(self._read(x, sample_weight), groups)
            total = _total(total, rows)
            if mixture.allocation is not self.allocation:
                self.table.write(mixture, self._widened(mixture))
                self.allocation = mixture.allocation
        return Program(
            self.name, self._mixture, self.table, rows, places, batch_size, total, marginalize
        )

    def _start(self, x: Any, groups: Any, sample_weight: Any, total: int | None) -> None:
        rows, schema = self._read_new(x, sample_weight)
        mixture, factor = self._fresh(rows, schema), _total(total, rows) / len(rows)
        rows = self._grouped(mixture, rows, groups, afresh=True)
        first = start(mixture, rows.detach().counted(), make_generator(None, rows.x.device))
        self._adopt(mixture, first.extrapolated(mixture, factor), rows, schema)


def _total(total: int | None, rows: Rows) -> int:
    return len(rows) if total is None else as_count(total, "total", minimum=len(rows))


def _length(groups: Any) -> int:
    """The rows that some labels stand for."""
    is_one = isinstance(groups, str | bytes | tuple) or getattr(groups, "ndim", 1) == 0
    return len(groups) if hasattr(groups, "__len__") and not is_one else 1
