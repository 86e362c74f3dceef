"""The ways to train a mixture: by ``fit`` and ``partial_fit``, and as a Pyro model and guide."""

import warnings
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbnp.allocations import Allocation
from torchbnp.families import Family
from torchbnp.files import PathLike
from torchbnp.inference.checkpoint import EVERY, Checkpoint, identify
from torchbnp.inference.data import Data
from torchbnp.inference.fit import Fit, Outcome
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.natural_elbo import is_natural
from torchbnp.inference.online import Memory, begin, follow
from torchbnp.inference.ranks import Ranks
from torchbnp.inference.rows import Rows, make_generator
from torchbnp.inference.search import Components, Settings
from torchbnp.inference.start import start
from torchbnp.inputs import Schema, as_count, as_half_life, as_seed, as_tolerance
from torchbnp.models.parts import Part, is_batches
from torchbnp.models.program import Program
from torchbnp.models.queries import MixtureQueries
from torchbnp.models.sources import open_data, open_table


class MixtureModel(MixtureQueries):
    """A mixture that trains, whatever its allocation."""

    def __init__(self, allocation: Allocation, family: Family | str, name: str) -> None:
        super().__init__(allocation, family)
        self.name = name
        self._memory: Memory | None = None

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
        checkpoint: PathLike | None = None,
        checkpoint_every: float = EVERY,
        process_group: Any = None,
    ) -> Self:
        """Train by natural-gradient steps with split, merge and delete moves.

        After a ``KeyboardInterrupt``, the model is the best that the fit had reached.

        Args:
            x: ``N x D`` rows, or ``N`` numbers; or a ``DataLoader`` or other iterable that gives
                the same batches each time. Neither that nor a memory map is held whole.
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
            checkpoint: A file for the progress. If it exists, the fit resumes from it.
            checkpoint_every: The least seconds between writes of that file.
            process_group: Of ``torch.distributed``. Each of its ranks passes its own rows, and all
                end with the same model.
        """
        tolerance = as_tolerance(tolerance)
        batch_size = None if batch_size is None else as_count(batch_size, "batch_size")
        settings = Settings(batch_size, moves, as_count(max_steps, "max_steps"), tolerance)
        restarts = as_count(restarts, "restarts")
        is_warm, is_loader = warm_start and self._schema is not None, is_batches(x)
        if batch_size is not None and (is_loader or process_group is not None):
            raise ValueError("batch_size is for one table in one process; leave it out")
        ranks = Ranks(process_group, self.device)
        request = self._saved_as, is_warm, settings, restarts, not checkpoint
        if len(set(ranks.gather(request))) > 1:
            raise ValueError(
                "the ranks differ in their models or their arguments of fit; "
                "for a warm start, each must hold a trained model"
            )
        own_seed = (as_seed(seed) + ranks.rank) % 2**63

        # A loader draws from the global generator, which each pass sets alike.
        with torch.random.fork_rng([], enabled=is_loader):
            given, may_slice = Part(x, groups, sample_weight), batch_size is None
            mixture, data, schema = open_data(
                self, given, is_warm, may_slice, own_seed, process_group
            )
            if len(data) > 2 > data.mass:
                message = f"sample_weight counts copies, and sums to only {data.mass:.3g} rows"
                warnings.warn(f"{message}; scale it to a mean of 1", stacklevel=2)
            warm = self._widened(mixture) if is_warm else None
            if is_warm and data.ranks.size > 1:  # the start is the first rank's
                state, warm = data.ranks.from_first(lambda: (mixture.state(), warm))
                mixture.load_state(state)
            identity: dict[str, Any] = {"model": self._saved_as, "tolerance": float(tolerance)}
            identity |= {"seed": None if seed is None else int(seed), "moves": bool(moves)}
            if checkpoint is not None:
                identity |= {**identify(data, may_vary=is_loader), "settings": mixture.settings()}
            ranks = replace(ranks, device=data.device)
            kept = Checkpoint(checkpoint, identity, checkpoint_every, ranks)
            fit = Fit(mixture, data, settings, make_generator(own_seed, data.device), kept)
            try:
                with torch.inference_mode():
                    outcome = fit.run(warm, restarts, progress)
            except KeyboardInterrupt:
                if (reached := fit.salvage()) is not None:
                    self._conclude(reached._replace(converged=False), data, schema)
                    self.stop_reason = "the fit was interrupted"
                raise
        self._conclude(outcome, data, schema)
        self._explain(settings)
        return self

    def partial_fit(
        self,
        x: Any,
        groups: Any = None,
        *,
        sample_weight: Any = None,
        half_life: float | None = None,
        seed: int | None = None,
    ) -> Self:
        """Learn from one more batch of a stream, adding components as new clusters appear.

        Each row counts once, on top of whatever the model was trained on. Components keep their
        ``component_ids``. The model holds the latest few thousand rows, and so does its state.

        Args:
            x: The batch, of any size.
            groups: For an ``HDPMixture``, its labels, which may be new.
            sample_weight: How many times each row counts.
            half_life: The number of later rows after which a row counts half; none if left out.
            seed: Makes this call and the later ones repeatable.
        """
        half_life = as_half_life(half_life, "rows")
        if is_batches(x):
            raise TypeError(
                "partial_fit takes one batch; call it for each, or pass them all to fit"
            )
        is_warm = self._schema is not None
        mixture, rows, schema = open_table(self, Part(x, groups, sample_weight), is_warm)
        with torch.inference_mode():
            if is_warm:
                components = self._widened(mixture)
                memory = self._recall(mixture, components.table, rows, seed)
                mixture, components, memory = follow(mixture, components, memory, rows, half_life)
            else:
                mixture, components, memory = begin(mixture, rows, as_seed(seed))
        self._adopt(mixture, components, rows, schema)
        self._memory, self.history, self.converged = memory, [], False
        self.stop_reason = f"partial_fit has seen {memory.seen:,} rows"
        return self

    def get_extra_state(self) -> dict[str, Any]:
        return {**super().get_extra_state(), "memory": self._memory and self._memory.saved()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self._memory = Memory.loaded(state["memory"]) if state.get("memory") else None

    def _recall(self, mixture: Mixture, table: Tensor, rows: Rows, seed: int | None) -> Memory:
        """The stream's memory, unless the model has been trained another way since."""
        if self._memory is not None and self._memory.tables.shape[1] == len(table):
            memory = self._memory.to(self.device)
            sizes = memory.tables[..., : self.allocation.width].sum((0, 2))
            if torch.allclose(sizes, mixture.sizes(table), rtol=1e-9):
                has_gaps = (memory.checked.x.sum() + memory.fresh.x.sum()).isnan()
                mixture.family.admit(rows.x[:1], self._require_fitted(), bool(has_gaps))
                tables = self._widen(memory.tables, mixture)
                return replace(
                    memory, tables=tables, seed=memory.seed if seed is None else as_seed(seed)
                )
        return Memory.of(table, rows, as_seed(seed))

    def _conclude(self, outcome: Outcome, data: Data, schema: Schema) -> None:
        self._adopt(outcome.mixture, outcome.components, data.held, schema)
        self.history, self.converged, self._memory = outcome.history, outcome.converged, None

    def _explain(self, settings: Settings) -> None:
        """Say why the fit stopped, and warn of what held it back."""
        if not self.converged:
            self.stop_reason = f"max_steps={settings.max_steps} was reached"
            warnings.warn(f"the fit has not converged: {self.stop_reason}", stacklevel=3)
        else:
            self.stop_reason = f"a step gained less than {settings.tolerance:g} nats a row"
            self.stop_reason += ", and no move gained" if settings.moves else ""
        size, least = len(self.table), self.allocation.least
        if least > 1 and self.num_components < least:
            message = f"only {self.num_components} of the {least} components kept any rows"
            warnings.warn(message, stacklevel=3)
        elif settings.moves and least < size == self.allocation.truncation:
            pressing = f"all {size} components that the truncation allows are in use"
            self.stop_reason += f"; {pressing}"
            warnings.warn(f"{pressing}; raise it or leave it out to allow more", stacklevel=3)

    def _widened(self, mixture: Mixture) -> Components:
        """The components, with empty columns for the groups that only ``mixture`` knows."""
        components = self._components()
        return components._replace(table=self._widen(components.table, mixture))

    def _widen(self, table: Tensor, mixture: Mixture) -> Tensor:
        counts, statistics = self._mixture.parts(table)
        added = mixture.allocation.width - counts.shape[-1]
        carried = mixture.family.carry(statistics, self.family)
        is_same = not added and carried is statistics
        return table if is_same else torch.cat([counts, pad(carried, (added, 0))], -1)

    def _admitting(self, rows: Rows, groups: Any) -> tuple[Mixture, Rows]:
        """This mixture, or a copy if the rows have new groups; and the rows with their groups."""
        allocation = self._mixture.fork().allocation
        mixture = Mixture(allocation, self.family)
        rows = replace(rows, groups=allocation.admit(groups, len(rows), rows.device, afresh=False))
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
            total = _total(total, len(rows))
            if mixture.allocation is not self.allocation:
                self.table.write(mixture, self._widened(mixture))
                self.allocation, self._memory = mixture.allocation, None
        return Program(
            self.name, self._mixture, self.table, rows, places, batch_size, total, marginalize
        )

    def _start(self, x: Any, groups: Any, sample_weight: Any, total: int | None) -> None:
        mixture, rows, schema = open_table(self, Part(x, groups, sample_weight), is_warm=False)
        first = start(mixture, rows, make_generator(None, rows.device))
        self._adopt(
            mixture, first.extrapolated(mixture, _total(total, len(x)) / len(x)), rows, schema
        )


def _total(total: int | None, rows: int) -> int:
    return rows if total is None else as_count(total, "total", minimum=rows)


def _length(groups: Any) -> int:
    """The rows that some labels stand for."""
    is_one = isinstance(groups, str | bytes | tuple) or getattr(groups, "ndim", 1) == 0
    return len(groups) if hasattr(groups, "__len__") and not is_one else 1
