"""The weights of a DP or an HDP, as the same sites that the built-in mixtures have."""

from collections.abc import Callable
from typing import Any, Self

import pyro
import torch
from pyro.distributions import Independent
from pyro.ops.indexing import Vindex
from torch import Tensor, nn
from torch.distributions import Distribution

from torchbnp.allocations import Allocation, HierarchicalSticks, Sticks
from torchbnp.models.program import KeepingShape, record_weights, users_plates
from torchbnp.pyro.parameters import param
from torchbnp.pyro.precision import ScoredIn
from torchbnp.pyro.start import Start
from torchbnp.state import keeping_dtype

_PRIOR_STEPS = 30
_LEAST_COUNT = 0.2  # from which a gradient can still raise it


class Weights(nn.Module):
    """What :class:`DP` and :class:`HDP` share.

    The guide is the prior's conjugate update by some counts, whose logs are the parameters. That
    family holds the exact posterior given the assignments, at any concentration.
    """

    def __init__(self, name: str, start: Start, allocation: Allocation) -> None:
        super().__init__()
        shares = start.responsibilities
        self.name, self.truncation = name, start.truncation
        self.allocation, self.dtype = allocation.to(shares.device), start.dtype
        labels = start.groups if isinstance(allocation, HierarchicalSticks) else None
        groups = allocation.admit(labels, len(shares), shares.device, afresh=True)
        counts = allocation.statistics(shares, groups)
        is_used = counts.sum(1) > 0
        for _ in range(_PRIOR_STEPS):
            allocation.learn_prior(allocation.posterior(counts[is_used]))
        floor = torch.where(is_used, _LEAST_COUNT, _LEAST_COUNT / counts.shape[1])
        self.log_counts = nn.Parameter(counts.clamp(min=floor[:, None]).log())

    def atoms(self, name: str, prior: Distribution) -> Tensor:
        """``T`` independent draws from ``prior``, as one site with the block's prefix."""
        self._require_no_plate()
        law: Any = prior.expand(torch.Size([self.truncation, *prior.batch_shape]))
        with KeepingShape():
            return pyro.sample(f"{self.name}.{name}", Independent(law, len(law.batch_shape)))

    @property
    def weights(self) -> Tensor:
        """The ``T`` expected weights under the guide."""
        return self._mean_weights()[-1]

    @property
    def concentration(self) -> float:
        return float(self.allocation.pooled.concentration)

    def _require_no_plate(self) -> None:
        if plates := users_plates():
            raise ValueError(f"all rows share {self.name!r}, so call it outside {plates[0]!r}")

    def _prior_draw(self) -> Tensor:
        self._require_no_plate()
        logs = self._draw(torch.zeros_like(self.log_counts))
        record_weights(self.name, logs)
        return logs

    def _posterior_draw(self) -> Tensor:
        return self._draw(param(f"{self.name}.log_counts", self.log_counts).exp())

    def _draw(self, counts: Tensor) -> Tensor:
        with KeepingShape(), ScoredIn(self.dtype):
            return self.allocation.sample_log_weights(self.name, counts).to(self.dtype)

    def _mean_weights(self) -> Tensor:
        posterior = self.allocation.posterior(self.log_counts.detach().exp())
        return self.allocation.mean_weights(posterior).to(self.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The state and the sites stay float64. ``dtype`` is that of the results."""
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        return super()._apply(keeping_dtype(fn), recurse)


class DP(Weights):
    """Weights ``π ~ GEM(concentration, start.truncation, discount)``, with their guide.

    The sites are ``<name>.sticks`` (logits) and ``<name>.weights`` (deterministic).

    Args:
        name: The prefix of the sites, which two blocks in one program must not share.
        start: It gives the truncation and the guide's first state.
        concentration: Larger values favour more components; estimated from ``start`` if left out.
        discount: In [0, 1). A positive one gives a Pitman–Yor process.
    """

    def __init__(
        self, name: str, start: Start, concentration: float | None = None, discount: float = 0.0
    ) -> None:
        super().__init__(name, start, Sticks(start.truncation, concentration, discount))

    def model(self) -> Tensor:
        """Sample the ``T`` log-weights from the prior. Call it outside your plates."""
        return self._prior_draw()[..., -1, :]

    def guide(self) -> Tensor:
        """Sample the ``T`` log-weights from the posterior."""
        return self._posterior_draw()[..., -1, :]


class HDP(Weights):
    """Top weights as in :class:`DP`, and ``π_g ~ Dirichlet(group_concentration · π)`` in a group.

    There are also the sites ``<name>.group_sticks.0``, and on for nested groups, and
    ``<name>.group_weights`` (deterministic).

    Args:
        name: The prefix of the sites, which two blocks in one program must not share.
        start: It gives the groups, the truncation and the guide's first state.
        concentration: Larger values favour more components; estimated from ``start`` if left out.
        group_concentration: Larger values make groups more alike; likewise estimated.
    """

    allocation: HierarchicalSticks

    def __init__(
        self,
        name: str,
        start: Start,
        concentration: float | None = None,
        group_concentration: float | None = None,
    ) -> None:
        if start.groups is None:
            raise ValueError("an HDP needs a start with groups: warm_start(x, groups)")
        allocation = HierarchicalSticks(start.truncation, concentration, group_concentration)
        super().__init__(name, start, allocation)

    def model(self) -> Tensor:
        """Sample all groups' log-weights for :meth:`select`. Call it outside your plates."""
        return self._prior_draw()

    def guide(self) -> Tensor:
        """Sample all groups' log-weights from the posterior."""
        return self._posterior_draw()

    def select(self, log_weights: Tensor, groups: Any) -> Tensor:
        """``N x T``: those of each row's group, or the top's for a label that the start lacked."""
        places = self.allocation.locate(groups, len(groups), self.log_counts.device)
        return Vindex(log_weights)[..., places, :]

    @property
    def group_labels(self) -> list[Any]:
        """The ``G`` innermost groups, sorted. Nested ones are tuples."""
        paths = self.allocation.tree.paths(len(self.allocation.tree.levels))
        return [path if len(path) > 1 else path[0] for path in paths]

    @property
    def group_weights(self) -> Tensor:
        """``G x T``: the expected weights of each of :attr:`group_labels` under the guide."""
        return self._mean_weights()[: self.allocation.width]
