"""The hierarchical Dirichlet process, of any depth."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributions import Distribution

from torchbnp.inputs import as_count
from torchbnp.processes.arguments import as_concentrations, common_batch, tensors_among
from torchbnp.processes.base_measure import base_placement, cell_masses
from torchbnp.processes.franchise import Seating, as_sizes, seat_franchise
from torchbnp.processes.nested_dirichlet import NestedDirichlet
from torchbnp.processes.random_measure import TOLERANCE, RandomMeasure, draw_measure

Groups = int | Sequence[int] | None


class HierarchicalDirichletProcess:
    """``G_1 ~ DP(α_1, H)`` and ``G_l ~ DP(α_l, G_{l−1})``: each measure is the base of the next.

    All the measures sit on the same atoms, with weights of their own.

    Args:
        concentrations: One for each of ``L`` levels, top first: a list, or a ``... x L`` tensor.
        base: ``H``, any torch distribution.
    """

    def __init__(self, concentrations: Any, base: Distribution) -> None:
        place = base_placement(base, *tensors_among(concentrations))
        levels = as_concentrations(concentrations).to(**place)
        self.batch_shape = common_batch(concentrations=levels.shape[:-1], base=base.batch_shape)
        self.concentrations, self.base = levels.expand(*self.batch_shape, -1), base

    def __repr__(self) -> str:
        name = type(self).__name__
        return f"{name}(concentrations={self.concentrations}, base={self.base})"

    @property
    def depth(self) -> int:
        """``L``, the number of levels."""
        return self.concentrations.shape[-1]

    def rsample(
        self, sample_shape: Any = (), *, groups: Groups = None, tolerance: float = TOLERANCE
    ) -> tuple[RandomMeasure, ...]:
        """As :meth:`sample`, and differentiable in the concentrations and the base."""
        shape = torch.Size(sample_shape) + self.batch_shape
        measures = [draw_measure(self.concentrations[..., 0], self.base, shape, tolerance)]
        for level, branches in enumerate(self._branches(groups), start=1):
            shape += branches
            beta = self.concentrations[..., level, *(None,) * (level * len(branches))]
            child = draw_measure(beta, measures[-1], shape, tolerance, trailing=len(branches))
            measures.append(child)
        return tuple(measures)

    @torch.no_grad()
    def sample(
        self, sample_shape: Any = (), *, groups: Groups = None, tolerance: float = TOLERANCE
    ) -> tuple[RandomMeasure, ...]:
        """The random measures of every level, top first.

        Args:
            sample_shape: The shape of the independent hierarchies to draw.
            groups: How many children each measure has, for each level below the top. Every level
                then adds a last dimension to the batch shape. Left out, each has one child.
            tolerance: The most mass that any measure leaves unbroken.
        """
        return self.rsample(sample_shape, groups=groups, tolerance=tolerance)

    def franchise(self, sizes: Any, sample_shape: Any = ()) -> Seating:
        """Draws for each group with all measures integrated out, and their tables and dishes.

        ``sizes`` gives each group's number of draws, with one dimension for each level below the
        top. Zeros pad an uneven tree, and a single number is a single group.
        """
        levels = self.concentrations.expand(*sample_shape, *self.batch_shape, -1)
        return seat_franchise(as_sizes(sizes, self.depth, levels.device), levels, self.base)

    def partition(self, edges: Any = None, *, masses: Any = None) -> NestedDirichlet:
        """The law of a group's masses on a partition, given as for :class:`DirichletProcess`."""
        return NestedDirichlet(self.concentrations, cell_masses(self.base, edges, masses))

    def _branches(self, groups: Groups) -> list[tuple[int, ...]]:
        if groups is None:
            return [()] * (self.depth - 1)
        counts = torch.as_tensor(groups).flatten().tolist()
        if len(counts) != self.depth - 1:
            raise ValueError(
                f"groups needs {self.depth - 1} number(s), one for each level below the top, "
                f"but is {groups}"
            )
        return [(as_count(count, "groups"),) for count in counts]
