"""Natural-gradient steps and moves inside Pyro's own ``SVI``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from pyro.infer import Trace_ELBO
from pyro.poutine.runtime import get_mask
from torch import Tensor, nn

from torchbnp.inference.learner import Batch, Learner, Update, check_step_size
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.parameters import TableParameters
from torchbnp.inference.sweep import local_pass
from torchbnp.inputs import as_count

Learn = Callable[["NaturalELBO"], None]
_UPDATES: ContextVar[dict[nn.Module, Learn] | None] = ContextVar("updates", default=None)


def is_natural() -> bool:
    """Whether a :class:`NaturalELBO` is running the current model or guide."""
    return _UPDATES.get() is not None


def defer(owner: nn.Module, learn: Learn) -> None:
    """Have the running :class:`NaturalELBO` call ``learn`` after the loss, if it is learning.

    Only the last call for each ``owner`` counts, and none that is masked out.
    """
    updates = _UPDATES.get()
    assert updates is not None
    if get_mask() is not False:
        updates[owner] = learn


def natural_bound(mixture: Mixture, parameters: TableParameters, batch: Batch) -> Tensor:
    """The batch's closed-form estimate of the ELBO. Its statistics are kept for the update."""
    components = parameters.read(mixture)
    posterior, size = mixture.posterior(components.table), len(parameters)
    target, _, log_normalizer = local_pass(mixture, batch.rows.detach().counted(), posterior, size)
    if batch.rows.x.requires_grad:
        log_normalizer = mixture.log_normalizer(posterior, batch.rows.counted(), size)
    scale = batch.total / len(batch.rows)
    if parameters.blocks[0].requires_grad:
        update = Update(mixture, batch, components, posterior, target.mul_(scale))
        defer(parameters, lambda elbo: elbo._learn(parameters, update))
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
            check_step_size(step_size)
        self.step_size = step_size
        self.moves_every = None if moves_every is None else as_count(moves_every, "moves_every")
        self._learners: WeakKeyDictionary[TableParameters, Learner] = WeakKeyDictionary()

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
        updates: dict[nn.Module, Learn] = {}
        token = _UPDATES.set(updates)
        try:
            yield
        finally:
            _UPDATES.reset(token)
        for update in updates.values() if learn else ():
            update(self)

    def _learn(self, parameters: TableParameters, update: Update) -> None:
        if parameters not in self._learners:
            self._learners[parameters] = Learner(self.step_size, self.moves_every)
        parameters.write(update.mixture, self._learners[parameters].learn(update))
