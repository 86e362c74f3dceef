"""Components that emit categories."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from torchbnp.distributions.logit_dirichlets import LogitDirichlets, segments
from torchbnp.families.base import Cells
from torchbnp.families.dirichlet_family import DirichletFamily
from torchbnp.families.row_law import RowLaw, select
from torchbnp.families.support import is_count, require_cells
from torchbnp.inputs import Schema, as_count
from torchbnp.inputs.categories import warn_of_unseen
from torchbnp.ops.dispatch import rows_per_chunk

_MOST_CATEGORIES = 2**16


class Categorical(DirichletFamily):
    """``x_d ~ Categorical(θ_kd)``, independently in each column: a latent class model.

    A column holds labels, or the codes 0, 1, 2 and so on. More training adds any new
    categories. In a prediction, one that training did not see counts as missing, with a warning.

    Args:
        num_categories: For columns of codes, one number for all or one for each. Left out, it is
            one more than a column's largest code.
    """

    settings = ("sizes", "num_categories", "least_sizes")

    def __init__(self, num_categories: int | Sequence[int] | None = None) -> None:
        super().__init__()
        self.num_categories: tuple[int, ...] | None = None
        if num_categories is not None:
            given = torch.as_tensor(num_categories).flatten()
            self.num_categories = tuple(as_count(size, "num_categories") for size in given)
        self.least_sizes = self.num_categories or (1,)

    def bind(self, schema: Schema) -> None:
        given = self.num_categories or (1,)
        if len(given) not in (1, schema.width):
            raise ValueError(f"num_categories has {len(given)} entries for {schema.width} columns")
        self.sizes, self.least_sizes = (
            (),
            tuple(
                len(schema.labels.get(column, ())) or given[column % len(given)]
                for column in range(schema.width)
            ),
        )

    def admit(self, x: Tensor, schema: Schema, has_gaps: bool) -> None:
        self._require_codes(x, schema)
        if self.sizes and (is_new := _largest(x) >= self.runs.sizes).any():
            for column in is_new.nonzero()[:, 0].tolist():
                codes = x[x[:, column] >= self.sizes[column], column].long().unique()
                warn_of_unseen(f"column {schema.key(column)!r}", codes.tolist())
        super().admit(x, schema, has_gaps)

    def grow(self, x: Tensor, schema: Schema, has_gaps: bool) -> None:
        """New categories come last in their column. Their prior is half their share of ``x``."""
        labelled = (len(schema.labels.get(column, ())) for column in range(schema.width))
        self.least_sizes = tuple(map(max, labelled, cycle(self.least_sizes)))
        self._require_codes(x, schema)
        if schema.labels:
            counts = [len(schema.labels.get(n, ())) or math.inf for n in range(schema.width)]
            require_cells(x, schema, lambda x: x < x.new_tensor(counts), "no label has that code")
        before, sizes = self.sizes, tuple(map(max, self.sizes, self._sizes_for(x)))
        if sizes != before:
            frequencies, strength, self.least_sizes = self.frequencies, self.strength, sizes
            super().admit(x, schema, has_gaps)
            self.prepare_levels(sizes, x, None)
            places, runs = self._places_of(before), self.runs
            new = self.frequencies.index_fill(0, places, 0) / 2
            kept = frequencies * (1 - runs.sum(new))[runs.owners[places]]
            self.frequencies, self.strength = new.index_copy(0, places, kept), strength

    def carry(self, statistics: Tensor, before: Self) -> Tensor:
        if before.sizes == self.sizes:
            return statistics
        wider = statistics.new_zeros(*statistics.shape[:-1], self.width(len(self.sizes)))
        wider[..., self._places_of(before.sizes)] = statistics[..., :-1]  # the base is zero
        return wider

    def prepare(self, x: Tensor, weights: Tensor | None) -> None:
        self.prepare_levels(self._sizes_for(x), x, weights)

    def embed(self, x: Tensor, whiten: bool) -> Tensor:
        """One-hot, with the frequencies in the gaps."""
        ones = self.features(*self.cells(x))
        return ones + (1 - self.runs.sum(ones))[..., self.runs.owners] * self.frequencies

    def features(self, x: Tensor, observed: Tensor) -> Tensor:
        levels, observed = self._levels(x, observed)
        return x.new_zeros(*x.shape[:-1], sum(self.sizes)).scatter_(-1, levels, observed)

    def log_predictive(self, posterior: LogitDirichlets, x: Tensor) -> Tensor:
        logs = posterior.expected_weights.log().T
        return torch.cat([self.features(*cells) @ logs for cells in self.chunks(x)])

    def sample_predictive(
        self, posterior: LogitDirichlets, labels: Tensor, generator: torch.Generator
    ) -> Tensor:
        """By inversion, with the components' and columns' cumulative weights laid end to end."""
        weights, runs, dim = posterior.expected_weights, self.runs, len(self.sizes)
        places = labels[:, None] * dim + torch.arange(dim, device=labels.device)
        draws = places + weights.new_empty(places.shape).uniform_(generator=generator)
        codes = torch.searchsorted(weights.flatten().cumsum(0), draws)
        codes = codes - labels[:, None] * weights.shape[1] - runs.starts
        return codes.clamp(min=0).minimum(runs.sizes - 1).double()

    def likelihood(
        self, posterior: LogitDirichlets, draw: Tensor, labels: Tensor | None
    ) -> TorchDistribution:
        logs = select(posterior.log_weights(draw), labels)

        def sample(shape: torch.Size) -> Tensor:
            noisy = logs - logs.new_empty(*shape, logs.shape[-1]).exponential_().log()
            return torch.stack([run.argmax(-1) for run in noisy.split(self.sizes, -1)], -1)

        def log_density(x: Tensor) -> Tensor:
            return torch.einsum("...l,...l", self.features(*self.cells(x)), logs)

        return RowLaw(log_density, sample, logs.shape[:-1], len(self.sizes))

    def moments(self, posterior: LogitDirichlets) -> tuple[Tensor, Tensor]:
        undefined = torch.full_like(posterior.concentration[:, : len(self.sizes)], torch.nan)
        return undefined, undefined

    def category_probabilities(self, posterior: LogitDirichlets) -> dict[int, Tensor]:
        return dict(enumerate(posterior.expected_weights.split(self.sizes, -1)))

    def estimates(self, posterior: LogitDirichlets, schema: Schema) -> dict[Any, Any]:
        found = self.category_probabilities(posterior)
        return {"probabilities": {schema.key(column): found[column] for column in found}}

    def impute(self, posterior: LogitDirichlets, x: Tensor, shares: Tensor) -> Cells:
        found = (shares @ posterior.expected_weights).split(self.sizes, -1)
        codes = torch.stack([column.argmax(-1) for column in found], -1).double()
        return Cells(codes, super().impute(posterior, x, shares).variances, dict(enumerate(found)))

    def _require_codes(self, x: Tensor, schema: Schema) -> None:
        limits = x.new_tensor(self.least_sizes if self.num_categories else _MOST_CATEGORIES)
        most = "num_categories" if self.num_categories else f"{_MOST_CATEGORIES:,}"
        rule = f"Categorical needs labels, or whole codes from 0 to below {most}"
        require_cells(x, schema, lambda x: is_count(x) & (x < limits), rule)

    def _sizes_for(self, x: Tensor) -> tuple[int, ...]:
        return tuple((_largest(x) + 1).maximum(x.new_tensor(self.least_sizes)).long().tolist())

    def _places_of(self, before: tuple[int, ...]) -> Tensor:
        """Where the levels of columns that had these sizes are now."""
        old = segments(before, self.strength.device)
        places = torch.arange(len(old.owners), device=old.owners.device)
        return places + (self.runs.starts - old.starts)[old.owners]

    def _levels(self, x: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's place among all levels, and whether it has one."""
        codes, runs = x.long(), self.runs
        return runs.starts + codes.minimum(runs.sizes - 1), observed * (codes < runs.sizes)


def _largest(x: Tensor) -> Tensor:
    parts = x.detach().split(rows_per_chunk(x.shape[1], x.device))
    return torch.stack([part.nan_to_num().amax(0) for part in parts]).amax(0)
