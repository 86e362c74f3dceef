"""What every mixture model has: its state, its device and its inputs."""

import copy
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from torchbnp.allocations import Allocation
from torchbnp.families import Family, Gaussian
from torchbnp.families.kinds import family_of_kind, kind_of, named_family
from torchbnp.families.support import require_values
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.parameters import TableParameters
from torchbnp.inference.rows import Rows
from torchbnp.inference.search import Components, Record
from torchbnp.inputs import NotFittedError, Schema, as_weights, read_table
from torchbnp.models.choice import family_for
from torchbnp.models.predictive import Predictive
from torchbnp.state import check_stamp, fit_buffers_to_state, keeping_dtype, require_keys, stamp


class _Kept(NamedTuple):
    predictive: Predictive
    sources: list[Tensor]
    blocks: list[Tensor]
    is_inference: bool


# Outside the modules, so that no copy or pickle takes one along.
_PREDICTIVES: WeakKeyDictionary[nn.Module, _Kept] = WeakKeyDictionary()


class MixtureModule(nn.Module):
    """An allocation, a family and their posterior, as a module.

    The state is float64 whatever the module is cast to. ``dtype``, which follows the training
    data and casts such as ``.float()``, is that of the results that depend on no input.
    """

    _saved_as: str

    def __init__(self, allocation: Allocation, family: Family | str) -> None:
        super().__init__()
        self.allocation = allocation
        self._chooses_family = family == "auto"
        if isinstance(family, Family):
            self.family = copy.deepcopy(family)
        else:
            self.family = Gaussian() if self._chooses_family else named_family(family)
        self.table = TableParameters()
        self.dtype = torch.float64
        self.history: list[Record] = []
        self.converged = False
        self.stop_reason = "fit has not run"
        self._schema: Schema | None = None

    @property
    def device(self) -> torch.device:
        return self.table.ids.device

    @property
    def _mixture(self) -> Mixture:
        return Mixture(self.allocation, self.family)

    def _components(self) -> Components:
        self._require_fitted()
        return self.table.read(self._mixture)

    def _predictive(self) -> Predictive:
        """Kept while the parameters' values and the buffers, which are never edited, stay."""
        self._require_fitted()
        blocks = self.table.live_blocks()
        sources = [self.table.ids, *self.allocation.buffers(), *self.family.buffers()]
        kept = _PREDICTIVES.get(self)
        if (
            kept is None
            or not all(map(operator.is_, kept.sources, sources))
            or not all(map(torch.equal, kept.blocks, blocks))
            or kept.is_inference != torch.is_inference_mode_enabled()
        ):
            predictive = Predictive(self._mixture, self._components().table)
            copies = [block.detach().clone() for block in blocks]
            kept = _Kept(predictive, sources, copies, torch.is_inference_mode_enabled())
            _PREDICTIVES[self] = kept
        return kept.predictive

    def _require_fitted(self) -> Schema:
        if self._schema is None:
            raise NotFittedError(f"this {self._saved_as} has not been trained; call fit(x) first")
        return self._schema

    def _read(self, x: Any, sample_weight: Any = None) -> Rows:
        """Rows with the training data's columns, on the model's device."""
        return read_rows(x, sample_weight, self._require_fitted(), self.family, self.device)

    def _read_new(self, x: Any, sample_weight: Any) -> tuple[Rows, Schema]:
        """Rows with any columns: on their own accelerator, or else on the model's device."""
        values, schema, _ = read_table(x)
        values = values.to(self.device) if values.is_cpu else values
        return Rows(values, as_weights(sample_weight, values)), schema

    def _read_more(self, x: Any, sample_weight: Any) -> tuple[Mixture, Rows, Schema]:
        """A copy to train on more rows, with room for their new categories."""
        values, schema, has_gaps = read_table(x, schema=self._require_fitted(), grow=True)
        values, mixture = values.to(self.device), self._mixture.fork()
        rows = Rows(values, as_weights(sample_weight, values))
        cells = _counted_cells(rows)
        mixture.family.grow(cells, schema, has_gaps)
        mixture.family.admit(cells, schema, has_gaps)
        return mixture, rows, schema

    def _fresh(self, rows: Rows, schema: Schema) -> Mixture:
        """A copy to train from nothing, whose family suits new rows and has admitted them."""
        x, mixture = _counted_cells(rows), self._blank(rows.x.device)
        if has_gaps := bool(rows.x.amax().isnan()):
            require_values(x, schema)
        if self._chooses_family:
            mixture = Mixture(mixture.allocation, family_for(x, schema, has_gaps).to(x.device))
        mixture.family.bind(schema)
        mixture.family.admit(x, schema, has_gaps)
        return mixture

    def _blank(self, device: torch.device) -> Mixture:
        """A copy to train, so that a failure leaves this model as it was."""
        return Mixture(
            copy.deepcopy(self.allocation).to(device), copy.deepcopy(self.family).to(device)
        )

    @torch.inference_mode(False)
    def _adopt(self, mixture: Mixture, components: Components, rows: Rows, schema: Schema) -> None:
        self.to(rows.x.device)
        self.table.write(mixture, components)
        # The copies are ordinary tensors, even of those made in inference mode.
        self.allocation, self.family = (
            module._apply(torch.clone) for module in (mixture.allocation, mixture.family)
        )
        self.dtype, self._schema = rows.x.dtype, schema

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        return super()._apply(keeping_dtype(fn), recurse)

    def get_extra_state(self) -> dict[str, Any]:
        return stamp(
            self._saved_as,
            schema=self._schema and tuple(self._schema),
            family=kind_of(self.family),
            chooses_family=self._chooses_family,
            dtype=self.dtype,
            history=[tuple(record) for record in self.history],
            converged=self.converged,
            stop_reason=self.stop_reason,
        )

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._schema = state["schema"] and Schema(*state["schema"])
        self._chooses_family = state.get("chooses_family", False)
        self.history = [Record(*record) for record in state["history"]]
        self.dtype, self.converged = state["dtype"], state["converged"]
        self.stop_reason = state["stop_reason"]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if any(key.startswith(prefix) for key in state):
            header = check_stamp(state.get(f"{prefix}_extra_state"), self._saved_as)
            family = family_of_kind(header.get("family", "gaussian"), self.family).to(self.device)
            own = f"{prefix}family."
            needed = {key for key in self.state_dict(prefix=prefix) if not key.startswith(own)}
            require_keys(state, needed.union(family.state_dict(prefix=own)), self._saved_as)
            self.family = family
            fit_buffers_to_state(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *args)


def read_rows(
    x: Any, sample_weight: Any, schema: Schema, family: Family, device: torch.device
) -> Rows:
    """Rows with the columns of ``schema``, which ``family`` has admitted."""
    values, _, has_gaps = read_table(x, schema=schema)
    values = values.to(device)
    rows = Rows(values, as_weights(sample_weight, values))
    family.admit(_counted_cells(rows), schema, has_gaps)
    return rows


def _counted_cells(rows: Rows) -> Tensor:
    """With gaps for the rows of weight zero, which may hold anything."""
    x, weights = rows.x.detach(), rows.weights
    return x if weights is None or weights.all() else x.where(weights[:, None] > 0, torch.nan)
