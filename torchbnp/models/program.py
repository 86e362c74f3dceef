"""A stick-breaking mixture as a Pyro model and guide."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.ops.indexing import Vindex
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful, get_plates
from torch import Tensor

from torchbnp.inference.learner import Batch
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.natural_elbo import is_natural, natural_bound
from torchbnp.inference.parameters import TableParameters
from torchbnp.inference.rows import Rows

_PYROS_OWN_PLATES = ("num_particles_vectorized", "_num_predictive_samples")


@dataclass(frozen=True)
class Program:
    """One call of a mixture's model or guide.

    There is a slot for every stick of the truncation; with none given, for each component and
    one more. The guide keeps the prior in the slots that no component has, and assigns them no row.
    """

    name: str
    mixture: Mixture
    parameters: TableParameters
    rows: Rows | None
    places: Tensor | None  # of the rows to draw, if none are given
    batch_size: int | None
    total: int
    marginalize: bool

    def __post_init__(self) -> None:
        refuse_other_plates()

    def model(self) -> Tensor | None:
        if is_natural() and self.rows is not None:
            with self._plate() as index:
                batch = Batch(self._batch(index), self.rows, self.total)
            pyro.factor(f"{self.name}.elbo", natural_bound(self.mixture, self.parameters, batch))
            return None

        empty = torch.zeros_like(self.parameters.read(self.mixture).table)
        with KeepingShape():
            log_weights, prior, draw = self._sample_globals(empty)
        record_weights(self.name, log_weights)
        with self._plate() as index, self._scale(index):
            x = None if self.rows is None else self._batch(index).x.double()
            choice = dist.Categorical(logits=self._of_rows(log_weights, index))
            labels = None if self.marginalize else pyro.sample(f"{self.name}.assignments", choice)
            likelihood = self.mixture.family.likelihood(prior, draw, labels)
            if self.marginalize:
                likelihood = dist.MixtureSameFamily(choice, likelihood)
            return pyro.sample(f"{self.name}.x", likelihood, obs=x)

    def guide(self) -> None:
        if is_natural() and self.rows is not None:
            return
        blocks = [
            owned_param(f"{self.name}.table.{n}", block)
            for n, block in enumerate(self.parameters.live_blocks())
        ]
        table = self.parameters.table(self.mixture, blocks)
        log_weights, components, _ = self._sample_globals(table)
        if self.marginalize or self.rows is None:
            return
        with self._plate() as index, self._scale(index):
            # These responsibilities maximise the ELBO, so no gradient need pass through them.
            with torch.no_grad():
                x, allocation = self._batch(index).x.double(), self.mixture.allocation
                logits = self.mixture.family.expected_log_likelihood(components, x)
                if self.rows.groups is None:
                    sticks = allocation.posterior(self.mixture.parts(self._slots(table))[0])
                    logits = torch.add(*allocation.local_terms(sticks, logits, None))
                else:  # a group's weights are drawn given its parent's, and its rows given them
                    logits = logits + self._of_rows(log_weights, index)
                logits[..., len(table) :] = -torch.inf
            choice = dist.Categorical(logits=logits)
            pyro.sample(f"{self.name}.assignments", choice, infer={"enumerate": "parallel"})

    def _slots(self, table: Tensor) -> Tensor:
        slots = self.mixture.allocation.truncation or len(table) + 1
        return torch.nn.functional.pad(table, (0, 0, 0, slots - len(table)))

    def _sample_globals(self, table: Tensor) -> tuple[Tensor, Any, Tensor]:
        """Every place's log-weights; and the law of the components, with a draw from it."""
        counts, statistics = self.mixture.parts(self._slots(table))
        log_weights = self.mixture.allocation.sample_log_weights(self.name, counts)
        law = self.mixture.family.posterior(statistics)
        return log_weights, law, pyro.sample(f"{self.name}.components", law.to_event())

    def _of_rows(self, log_weights: Tensor, index: Tensor) -> Tensor:
        places = self.places if self.rows is None else self.rows.groups
        if places is None:
            return log_weights[..., -1, :]
        return Vindex(log_weights)[..., places[index], :]

    def _plate(self) -> AbstractContextManager[Any]:
        size = self.total if self.rows is None else len(self.rows)
        subsample = None if self.batch_size is None else min(self.batch_size, size)
        return pyro.plate(
            f"{self.name}.rows", size, subsample, device=str(self.parameters.ids.device)
        )

    def _batch(self, index: Tensor) -> Rows:
        assert self.rows is not None
        return self.rows if len(index) == len(self.rows) else self.rows[index]

    def _scale(self, index: Tensor) -> AbstractContextManager[Any]:
        if self.rows is None:
            return pyro.poutine.scale(scale=1.0)
        weights = self.rows.weights
        if weights is not None and len(index) < len(weights):
            weights = weights[index]
        # Pyro takes only positive scales.
        each = 1.0 if weights is None else weights.clamp(min=1e-300)
        return pyro.poutine.scale(scale=each * (self.total / len(self.rows)))


class KeepingShape(Messenger):
    """Gives values their site's shape. A parallel ``Predictive`` drops batch dimensions of 1."""

    def _pyro_post_sample(self, msg: Any) -> None:
        shape = msg["fn"].batch_shape + msg["fn"].event_shape
        if msg["value"].shape != shape and msg["value"].numel() == shape.numel():
            msg["value"] = msg["value"].reshape(shape)


def users_plates() -> list[str]:
    """The enclosing vectorised plates, less those that Pyro's own inference adds."""
    return [f.name for f in get_plates() if f.dim is not None and f.name not in _PYROS_OWN_PLATES]


def refuse_other_plates() -> None:
    if plates := users_plates():
        raise ValueError(
            f"the model has its own plate, so call it outside {plates[0]!r}; "
            "for a minibatch, pass total= the number of rows in all"
        )


def record_weights(name: str, log_weights: Tensor) -> None:
    """The deterministic sites ``weights`` and, below the top, ``group_weights``.

    As ``pyro.deterministic``, whose float32 zero ``TraceEnum_ELBO`` cannot mix with float64 terms.
    """
    weights = log_weights.exp()
    sites = [("weights", weights[..., -1, :], 1), ("group_weights", weights[..., :-1, :], 2)]
    for site, value, dims in sites:
        if value.numel():
            law = dist.Delta(value).to_event(dims)
            pyro.sample(f"{name}.{site}", law, obs=value, infer={"_deterministic": True})


def owned_param(name: str, parameter: Tensor) -> Tensor:
    """Like ``pyro.param``, but the module owns the value and the store only lists it.

    Reading from the store would let two instances with one name, or a copy and its original,
    share their parameters.
    """
    if not parameter.requires_grad:
        return parameter
    pyro.get_param_store()[name] = parameter
    value = parameter.view_as(parameter)
    value.unconstrained = lambda: parameter  # type: ignore[attr-defined]
    return effectful(lambda *_, **__: value, type="param")(
        name, name=name, constraint=dist.constraints.real
    )
