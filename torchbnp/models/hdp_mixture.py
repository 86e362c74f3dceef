"""The hierarchical Dirichlet process mixture."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from torchbnp.allocations import HierarchicalSticks
from torchbnp.families import Family
from torchbnp.inference.adapt import adapt
from torchbnp.inputs import as_count
from torchbnp.models.parts import Part
from torchbnp.models.sources import open_table
from torchbnp.models.training import MixtureModel


class HDPMixture(MixtureModel):
    """A mixture for grouped rows: all groups share the components, and each has its own weights.

    The generative story, where the parent of an outermost group has the weights ``π``::

        π   ~ GEM(concentration, truncation)
        π_g ~ Dirichlet(group_concentration · the weights of g's parent)
        θ_k ~ the family's prior
        z_n ~ Categorical(the weights of row n's innermost group)
        x_n ~ the family's likelihood, given θ_{z_n}

    Train it with ``fit(x, groups)``, or give :meth:`model` and :meth:`guide` to Pyro's ``SVI``.
    It has every result that a :class:`~torchbnp.DPMixture` has.

    Args:
        family: As for :class:`~torchbnp.DPMixture`.
        truncation: An upper limit on the number of components; none if left out.
        concentration: Larger values favour more components; learned if left out.
        group_concentration: Larger values make groups more alike; learned for each level if left
            out.
        concentrations: In place of those two, one for the top and one for each level of groups,
            outermost first. Those that are ``None`` are learned.
        name: The prefix of the Pyro sites, which two models in one program must not share.
    """

    _saved_as = "HDPMixture"
    allocation: HierarchicalSticks

    def __init__(
        self,
        family: Family | str = "auto",
        *,
        truncation: int | None = None,
        concentration: float | None = None,
        group_concentration: float | None = None,
        concentrations: Sequence[float | None] | None = None,
        name: str = "hdp",
    ) -> None:
        below: float | list[float | None] | None = group_concentration
        if concentrations is not None:
            if concentration is not None or group_concentration is not None:
                raise ValueError("pass concentrations, or the other two concentrations, not both")
            if len(concentrations) < 2:
                raise ValueError("concentrations needs one for the top and one for each level")
            concentration, *below = concentrations
        super().__init__(HierarchicalSticks(truncation, concentration, below), family, name)

    @property
    def group_labels(self) -> list[Any]:
        """The ``G`` innermost groups: sorted, and then any that came after ``fit``."""
        return self.level_labels(-1)

    @property
    def group_weights(self) -> Tensor:
        """``G x K``: the expected weights of each of :attr:`group_labels`, scaled to sum to one."""
        return self.level_weights(-1)

    @property
    def group_counts(self) -> Tensor:
        """``G x K``: the expected number of each group's training rows in each component."""
        predictive = self._predictive()
        return predictive.allocation.levels[-1].counts[predictive.shown].T.to(self.dtype)

    @property
    def group_concentration(self) -> float:
        """That of the innermost groups."""
        return self.concentrations[-1]

    @property
    def concentrations(self) -> tuple[float, ...]:
        """The top's, and then each level's, outermost first."""
        self._require_fitted()
        return (self.concentration, *self.allocation.concentrations.tolist())

    def level_labels(self, level: int) -> list[Any]:
        """The groups of one column of ``groups``. Below the first, each is a tuple of labels."""
        paths = self.allocation.tree.paths(self._level(level) + 1)
        return [path if len(path) > 1 else path[0] for path in paths]

    def level_weights(self, level: int) -> Tensor:
        """As :attr:`group_weights`, for the groups of :meth:`level_labels`."""
        level, predictive = self._level(level), self._predictive()
        sizes = [len(groups) for groups in self.allocation.tree.levels]
        weights = predictive.place_weights.narrow(0, sum(sizes[level + 1 :]), sizes[level])
        weights = weights[:, predictive.shown]
        return (weights / weights.sum(1, keepdim=True)).to(self.dtype)

    def adapt(self, x: Any, groups: Any, *, sample_weight: Any = None) -> Self:
        """A copy that has learned the weights of these rows' groups, with the components fixed.

        Use it to predict for new groups from their own rows. Rows of a known group are added to
        those that it had. ``component_ids`` stay, while the components' order may change.
        """
        mixture, rows, schema = open_table(self, Part(x, groups, sample_weight), is_warm=True)
        components, adapted = self._widened(mixture), copy.deepcopy(self)
        with torch.inference_mode():
            table = adapt(mixture, rows, components.table)
        adapted._adopt(mixture, components._replace(table=table), rows, schema)
        adapted.dtype, adapted._memory = self.dtype, None
        return adapted

    def elbo(self, x: Any, groups: Any, sample_weight: Any = None) -> Tensor:
        """The lower bound on ``log p(x)`` at the current posterior and prior: a float64 total."""
        mixture, rows = self._admitting(self._read(x, sample_weight), groups)
        table = self._widened(mixture).table
        posterior = mixture.posterior(table)
        totals = mixture.allocation.statistics(rows.dense_weights()[:, None], rows.groups)
        return mixture.elbo(posterior, table, rows) - posterior.weights.curvature(totals[0])

    def model(
        self, x: Any = None, groups: Any = None, sample_weight: Any = None, **options: Any
    ) -> Tensor | None:
        """The generative story, for Pyro.

        It has the sites and the options of :meth:`DPMixture.model`, and also ``group_sticks.0``
        and on for each level (logits), and ``group_weights`` (deterministic). Without ``x``, it
        draws a row for each of ``groups``. A label that is new gets a group of its own.
        """
        return self._program(x, groups, sample_weight, **options).model()

    def guide(
        self, x: Any = None, groups: Any = None, sample_weight: Any = None, **options: Any
    ) -> None:
        """The variational posterior, for Pyro. It takes the arguments of :meth:`model`."""
        self._guide(x, groups, sample_weight, **options)

    def _level(self, level: int) -> int:
        self._require_fitted()
        depth = len(self.allocation.tree.levels)
        if as_count(level, "level", minimum=-depth) >= depth:
            raise ValueError(f"level must be below {depth}, the number of columns of groups")
        return level % depth
