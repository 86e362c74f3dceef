"""The posterior predictive of a mixture."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from torchbnp.families import Cells
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.rows import Rows, make_generator
from torchbnp.models.hierarchy import overlap_linkage
from torchbnp.ops.dispatch import FUSED_ROWS, rows_per_chunk
from torchbnp.ops.groups import add_by_group

_ONE_ROW = 0.99  # an expected count of one, less what a lone row leaks to its neighbours
_OVERLAP_DRAWS = 1024


class Predictive:
    """A mixture of the components' predictives and, in the last place, the prior's.

    ``shown`` indexes the components that users see: those with an expected count of at least
    one, heaviest first. The others, and the prior's, make up the *new* component.

    ``weights`` are the population's. ``place_weights`` have a row for each of the allocation's
    places, which is what the ``groups`` of the rows passed in here number.
    """

    def __init__(self, mixture: Mixture, table: Tensor) -> None:
        self.family = mixture.family
        counts, statistics = mixture.parts(table)
        self.allocation = mixture.allocation.posterior(counts)
        self.place_weights = mixture.allocation.mean_weights(self.allocation)
        self.weights = self.place_weights[-1]
        self.log_weights = self.weights.log()
        unseen = len(self.weights) - len(table)
        self.components = self.family.posterior(
            torch.nn.functional.pad(statistics, (0, 0, 0, unseen))
        )
        sizes = mixture.sizes(table)
        order = self.weights[: len(table)].argsort(descending=True, stable=True)
        self.shown = order[sizes[order] >= sizes.max().clamp(max=_ONE_ROW)]

    def map(self, rows: Rows, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """``reduce`` of ``log p(x_n, k)``, a chunk of rows at a time."""
        if len(rows) > FUSED_ROWS:
            return torch.cat([reduce(self._joint(part)) for part in rows.chunks(len(self.weights))])
        return reduce(self._joint(rows))

    def _joint(self, rows: Rows) -> Tensor:
        log_density = self.family.log_predictive(self.components, rows.x)
        return self.add_log_weights(log_density, rows.groups)

    def impute(self, rows: Rows) -> Cells:
        """Every cell, in the rows' dtype. An observed one is itself, with no variance."""
        x, gaps = rows.x, rows.x.isnan()
        values, variances, probabilities = x.clone(), torch.zeros_like(x), {}
        for column, table in self.family.category_probabilities(self.components).items():
            codes = torch.arange(table.shape[1], device=x.device)
            probabilities[column] = (x[:, column, None] == codes).to(x.dtype)
            gaps[:, column] = probabilities[column].sum(1) == 0
        step = rows_per_chunk(len(self.weights) * x.shape[1], x.device)
        for index in gaps.any(1).nonzero()[:, 0].split(step) if gaps.any() else ():
            part, holes = rows[index], gaps[index]
            shares = self.map(part, lambda joint: joint.double().softmax(-1))
            found = self.family.impute(self.components, part.x, shares)
            values[index] = found.values.to(x).where(holes, part.x)
            variances[index] = found.variances.to(x).where(holes, 0)
            for column, table in found.probabilities.items():
                probabilities[column][index[holes[:, column]]] = table[holes[:, column]].to(x)
        return Cells(values, variances, probabilities)

    def add_log_weights(self, log_density: Tensor, places: Tensor | None) -> Tensor:
        """Add each row's log-weights to an ``N x K`` tensor, which may be overwritten."""
        if places is None:
            return log_density.add_(self.log_weights.to(log_density))
        if len(places) < len(self.place_weights):
            return log_density + self._log_place_weights[:, places].T.to(log_density)
        return add_by_group(log_density, self._log_place_weights, places)

    @cached_property
    def _log_place_weights(self) -> Tensor:
        return self.place_weights.log().T.contiguous()

    def only_shown(self, log_joint: Tensor) -> Tensor:
        return log_joint.mT.index_select(0, self.shown).mT

    def shares(self, log_joint: Tensor, clusters: Tensor | None) -> Tensor:
        """Probabilities among the shown components, summed over ``clusters`` if given."""
        shares = self.only_shown(log_joint).mT.softmax(0)
        if clusters is not None:
            shares = shares.new_zeros(int(clusters.max()) + 1, len(log_joint)).index_add(
                0, clusters, shares
            )
        return shares.mT

    def sample(
        self, size: int, groups: Tensor | None, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Rows, and their places in ``shown``, or -1 for a new component."""
        if groups is None:
            labels = torch.multinomial(self.weights, size, replacement=True, generator=generator)
        else:
            parts = groups.split(rows_per_chunk(len(self.weights), groups.device))
            labels = torch.cat(
                [
                    self.place_weights[part].multinomial(1, generator=generator)[:, 0]
                    for part in parts
                ]
            )
        places = torch.full_like(self.weights, -1, dtype=torch.long)
        places[self.shown] = torch.arange(len(self.shown), device=places.device)
        return self.family.sample_predictive(self.components, labels, generator), places.take(
            labels
        )

    @cached_property
    def linkage(self) -> Tensor:
        """The hierarchy of the shown components, from fixed draws of each."""
        generator = make_generator(0, self.weights.device)
        overlaps = []
        for k in self.shown:
            x = self.family.sample_predictive(self.components, k.repeat(_OVERLAP_DRAWS), generator)
            overlaps.append(self.map(Rows(x), self.only_shown).log_softmax(-1).logsumexp(0))
        return overlap_linkage(torch.stack(overlaps) + self.log_weights[self.shown, None])
