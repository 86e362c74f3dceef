"""Natural-gradient steps and moves inside Pyro's own ``SVI``."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from pyro.infer import Trace_ELBO
from pyro.poutine.runtime import get_mask
from torch import Tensor

from torchbnp.inference.fit import rehearse
from torchbnp.inference.mixture import Mixture, Posterior
from torchbnp.inference.moves import Moves
from torchbnp.inference.parameters import TableParameters
from torchbnp.inference.rows import Rows, make_generator
from torchbnp.inference.search import Components, Search, Settings
from torchbnp.inference.stochastic import step_size
from torchbnp.inference.sweep import local_pass, step, summarize
from torchbnp.inputs import as_count

_REMEMBERED_CELLS = 2**24  # of recent batches, on which moves are judged


class Batch(NamedTuple):
    """What a mixture's ``model`` was called with.

    ``rows`` are this step's. They were drawn from ``given``, and that from ``total`` rows.
    """

    rows: Rows
    given: Rows
    total: int


class _Update(NamedTuple):
    mixture: Mixture
    batch: Batch
    components: Components
    posterior: Posterior
    target: Tensor


_UPDATES: ContextVar[dict[TableParameters, _Update] | None] = ContextVar("updates", default=None)


def is_natural() -> bool:
    """Whether a :class:`NaturalELBO` is running the current model or guide."""
    return _UPDATES.get() is not None


def natural_bound(mixture: Mixture, parameters: TableParameters, batch: Batch) -> Tensor:
    """The batch's closed-form estimate of the ELBO. Its statistics are kept for the update."""
    updates, components = _UPDATES.get(), parameters.read(mixture)
    assert updates is not None
    posterior, size = mixture.posterior(components.table), len(parameters)
    target, _, log_normalizer = local_pass(mixture, batch.rows.detach().counted(), posterior, size)
    if batch.rows.x.requires_grad:
        log_normalizer = mixture.log_normalizer(posterior, batch.rows.counted(), size)
    scale = batch.total / len(batch.rows)
    if parameters.blocks[0].requires_grad and get_mask() is not False:
        updates[parameters] = _Update(mixture, batch, components, posterior, scale * target)
    return scale * log_normalizer - mixture.kl(posterior, components.table)


class NaturalELBO(Trace_ELBO):
    """An ELBO for ``pyro.infer.SVI`` that trains torchbnp's mixtures by natural gradients.

    A mixture's part of the loss is in closed form, and each ``svi.step`` updates its posterior
    and its learned prior. The rest of the program is scored as by ``Trace_ELBO``, and its
    parameters are left to the optimiser. ``svi.evaluate_loss`` changes nothing, and a mixture
    that is frozen by ``requires_grad_(False)`` stays as it is.

    Args:
        step_size: The weight of each batch in (0, 1], or a function from the step's number to
            it. By default it is 1 for a full batch, and decays for minibatches.
        moves_every: Steps between searches for a better number of components, or ``None`` for no
            moves. The wait grows while searches find nothing.
        **options: For ``Trace_ELBO``.
    """

    def __init__(
        self,
        step_size: float | Callable[[int], float] | None = None,
        moves_every: int | None = 10,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if isinstance(step_size, int | float):
            _check_step_size(step_size)
        self.step_size = step_size
        self.moves_every = None if moves_every is None else as_count(moves_every, "moves_every")
        self._learners: WeakKeyDictionary[TableParameters, _Learner] = WeakKeyDictionary()

    def loss(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> float:
        with self._collecting(learn=False):
            return super().loss(model, guide, *args, **kwargs)

    def loss_and_grads(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> float:
        with self._collecting(learn=True):
            return super().loss_and_grads(model, guide, *args, **kwargs)

    def differentiable_loss(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> Tensor:
        """For a torch optimiser. It updates the mixtures unless gradients are disabled."""
        with self._collecting(learn=torch.is_grad_enabled()):
            return super().differentiable_loss(model, guide, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts its schedules afresh, since they belong to particular mixtures."""
        return {**vars(self), "_learners": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _learners=WeakKeyDictionary())

    @contextmanager
    def _collecting(self, learn: bool) -> Iterator[None]:
        updates: dict[TableParameters, _Update] = {}
        token = _UPDATES.set(updates)
        try:
            yield
        finally:
            _UPDATES.reset(token)
        for parameters, update in updates.items() if learn else ():
            if parameters not in self._learners:
                self._learners[parameters] = _Learner(self.step_size, self.moves_every)
            parameters.write(update.mixture, self._learners[parameters].learn(update))


class _Learner:
    """The schedule of one mixture's steps and searches."""

    def __init__(
        self, step_size: float | Callable[[int], float] | None, moves_every: int | None
    ) -> None:
        self.step_size, self.moves_every = step_size, moves_every
        self.steps = 0
        self.wait = self.next_search = moves_every or 0
        self.recent: deque[Rows] = deque()
        self.recent_rows = 0

    def learn(self, update: _Update) -> Components:
        mixture, batch, components, posterior, target = update
        size = self.step_size(self.steps) if callable(self.step_size) else self.step_size
        if size is None:
            size = step_size(self.steps, len(batch.rows) / batch.total)
        components = components._replace(
            table=components.table.lerp(target, _check_step_size(size))
        )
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
        return found.scaled(1 / share) if found else components

    def _remember(self, rows: Rows, enough: int) -> None:
        self.recent.append(Rows.join([rows.detach()]))  # a copy: loaders reuse their buffers
        self.recent_rows += len(rows)
        while self.recent_rows - len(self.recent[0]) >= enough:
            self.recent_rows -= len(self.recent.popleft())


def _search_afresh(mixture: Mixture, rows: Rows, first_id: int, refine: bool) -> Components | None:
    """What ``fit`` finds. It takes new units too, as the first batch may have been a poor guide."""
    generator = make_generator(None, rows.x.device)
    first = rehearse(mixture, rows, Settings(), generator)
    found = Search(mixture, rows, first, Settings(), Moves(generator)).run(refine).components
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


def _check_step_size(size: float) -> float:
    if not 0 < size <= 1:
        raise ValueError(f"step_size must be in (0, 1], not {size}")
    return size
