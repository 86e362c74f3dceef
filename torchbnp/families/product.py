"""A family for tables with columns of several kinds."""

import copy
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from torchbnp.distributions.joint import Joint
from torchbnp.families.base import Cells, Family
from torchbnp.families.row_law import RowLaw
from torchbnp.inputs import Schema

Key = str | int


class Product(Family):
    """Groups of columns that are independent within a component, each with its own family.

    The statistics are those of the parts, side by side.

    Args:
        parts: For a column, or a tuple or range of them, its family. Columns go by name or by
            position, and each must be in exactly one part.
    """

    settings = ("keys", "positions", "free_widths")

    def __init__(self, parts: Mapping[Any, Family]) -> None:
        super().__init__()
        if not isinstance(parts, Mapping) or not parts:
            raise TypeError(
                "Product takes a dict from columns to families, with at least one entry"
            )
        for columns, family in parts.items():
            if not isinstance(family, Family):
                raise TypeError(f"the family of {columns!r} must be a Family, not {family!r}")
        self.parts = nn.ModuleList(map(copy.deepcopy, parts.values()))
        self.keys = tuple(map(_as_keys, parts))
        self.positions: tuple[tuple[int, ...], ...] = ()
        self.free_widths: tuple[int, ...] = ()

    @property
    def families(self) -> list[Family]:
        return list(self.parts)  # type: ignore[arg-type]

    @property
    def is_coarse(self) -> bool:
        return any(family.is_coarse for family in self.families)

    @is_coarse.setter
    def is_coarse(self, value: bool) -> None:
        for family in self.families:
            family.is_coarse = value

    def bind(self, schema: Schema) -> None:
        positions = tuple(tuple(map(schema.position, keys)) for keys in self.keys)
        named = [position for part in positions for position in part]
        for position in range(schema.width):
            if (times := named.count(position)) != 1:
                raise ValueError(
                    f"column {schema.key(position)!r} is in {times} parts of the Product; "
                    "each column must be in one"
                )
        self.positions = positions
        for family, part in zip(self.families, positions, strict=True):
            family.bind(schema.subset(part))

    def admit(self, x: Tensor, schema: Schema, has_gaps: bool) -> None:
        for (family, rows), part in zip(self._split(x), self.positions, strict=True):
            family.admit(rows, schema.subset(part), has_gaps)

    def adjust(self, x: Tensor, members: Tensor) -> None:
        for family, rows in self._split(x):
            family.adjust(rows, members)

    def grow(self, x: Tensor, schema: Schema, has_gaps: bool) -> None:
        widths = self._widths()
        for (family, rows), part in zip(self._split(x), self.positions, strict=True):
            family.grow(rows, schema.subset(part), has_gaps)
        if self._widths() != widths:
            self.admit(x, schema, has_gaps)
            self._measure(x)

    def carry(self, statistics: Tensor, before: Self) -> Tensor:
        pairs = zip(self.families, before._share(statistics), strict=True)
        return torch.cat([family.carry(part, old) for family, (old, part) in pairs], -1)

    def width(self, dim: int) -> int:
        return sum(self._widths())

    def prepare(self, x: Tensor, weights: Tensor | None) -> None:
        for family, rows in self._split(x):
            family.prepare(rows, weights)
        self._measure(x)

    def embed(self, x: Tensor, whiten: bool) -> Tensor:
        return torch.cat([family.embed(rows, whiten) for family, rows in self._split(x)], -1)

    def statistics(self, x: Tensor, responsibilities: Tensor) -> Tensor:
        return torch.cat([f.statistics(rows, responsibilities) for f, rows in self._split(x)], -1)

    def expected_statistics(self, posterior: Joint, x: Tensor, responsibilities: Tensor) -> Tensor:
        parts = self._each(posterior, x)
        return torch.cat([f.expected_statistics(p, x, responsibilities) for f, p, x in parts], -1)

    def log_base(self, statistics: Tensor) -> Tensor | float:
        return sum(family.log_base(part) for family, part in self._share(statistics))

    def posterior(self, statistics: Tensor) -> Joint:
        return Joint([family.posterior(part) for family, part in self._share(statistics)])

    def expected_log_likelihood(self, posterior: Joint, x: Tensor) -> Tensor:
        return _total(f.expected_log_likelihood(p, x) for f, p, x in self._each(posterior, x))

    def log_evidence(self, posterior: Joint) -> Tensor:
        return _total(family.log_evidence(part) for family, part in self._pair(posterior))

    def evidence_gain(self, statistics: Tensor, removed: Tensor, added: Tensor) -> Tensor:
        parts = zip(self._share(statistics), added.split(self._widths(), -1), strict=True)
        return _total(family.evidence_gain(old, removed, new) for (family, old), new in parts)

    def learn_prior(self, posterior: Joint) -> None:
        for family, part in self._pair(posterior):
            family.learn_prior(part)

    def coarsen(self) -> None:
        for family in self.families:
            family.coarsen()

    def loosen(self) -> bool:
        return sum(family.loosen() for family in self.families) > 0

    def log_hyperprior(self) -> Tensor | float:
        return sum(family.log_hyperprior() for family in self.families)

    def log_predictive(self, posterior: Joint, x: Tensor) -> Tensor:
        return _total(f.log_predictive(p, x) for f, p, x in self._each(posterior, x))

    def sample_predictive(
        self, posterior: Joint, labels: Tensor, generator: torch.Generator
    ) -> Tensor:
        pairs = self._pair(posterior)
        return self._join([f.sample_predictive(p, labels, generator) for f, p in pairs])

    def impute(self, posterior: Joint, x: Tensor, shares: Tensor) -> Cells:
        found = [family.impute(part, x, shares) for family, part, x in self._each(posterior, x)]
        values, variances, probabilities = zip(*found, strict=True)
        return Cells(self._join(values), self._join(variances), self._by_column(probabilities))

    def likelihood(
        self, posterior: Joint, draw: Tensor, labels: Tensor | None
    ) -> TorchDistribution:
        pairs = zip(self._pair(posterior), posterior.unpack(draw), strict=True)
        laws = [family.likelihood(part, own, labels) for (family, part), own in pairs]

        def log_density(x: Tensor) -> Tensor:
            return _total(law.log_prob(x) for law, (_, x) in zip(laws, self._split(x), strict=True))

        def sample(shape: torch.Size) -> Tensor:
            return self._join([law.expand(shape).sample() for law in laws])

        batch = torch.broadcast_shapes(*(law.batch_shape for law in laws))
        return RowLaw(log_density, sample, batch, sum(map(len, self.positions)))

    def unconstrain(self, statistics: Tensor) -> Tensor:
        return torch.cat([family.unconstrain(part) for family, part in self._share(statistics)], -1)

    def constrain(self, free: Tensor) -> Tensor:
        pairs = zip(self.families, free.split(self.free_widths, -1), strict=True)
        return torch.cat([family.constrain(part) for family, part in pairs], -1)

    def moments(self, posterior: Joint) -> tuple[Tensor, Tensor]:
        means, variances = zip(*(f.moments(part) for f, part in self._pair(posterior)), strict=True)
        return self._join(means), self._join(variances)

    def category_probabilities(self, posterior: Joint) -> dict[int, Tensor]:
        return self._by_column([f.category_probabilities(p) for f, p in self._pair(posterior)])

    def estimates(self, posterior: Joint, schema: Schema) -> dict[Any, Any]:
        """Each part's own, under the tuple of its columns."""
        schemas = map(schema.subset, self.positions)
        return {
            own.columns: family.estimates(part, own)
            for (family, part), own in zip(self._pair(posterior), schemas, strict=True)
        }

    def extra_repr(self) -> str:
        return f"columns={self.keys}"

    def _measure(self, x: Tensor) -> None:
        one = self.statistics(x[:1], x.new_ones(1, 1))
        self.free_widths = tuple(f.unconstrain(part).shape[1] for f, part in self._share(one))

    def _widths(self) -> list[int]:
        return [f.width(len(part)) for f, part in zip(self.families, self.positions, strict=True)]

    def _split(self, x: Tensor) -> Iterator[tuple[Family, Tensor]]:
        """Each family with its columns, which are a view if they are adjacent."""
        for family, part in zip(self.families, self.positions, strict=True):
            is_run = part == tuple(range(part[0], part[-1] + 1))
            yield family, x[..., part[0] : part[-1] + 1] if is_run else x[..., list(part)]

    def _share(self, statistics: Tensor) -> Iterator[tuple[Family, Tensor]]:
        return zip(self.families, statistics.split(self._widths(), -1), strict=True)

    def _pair(self, posterior: Joint) -> Iterator[tuple[Family, Any]]:
        return zip(self.families, posterior.parts, strict=True)

    def _each(self, posterior: Joint, x: Tensor) -> Iterator[tuple[Family, Any, Tensor]]:
        return ((f, p, x) for (f, x), p in zip(self._split(x), posterior.parts, strict=True))

    def _join(self, parts: Any) -> Tensor:
        """The parts' columns, in the table's order."""
        order = [position for part in self.positions for position in part]
        return torch.cat(parts, -1)[..., sorted(range(len(order)), key=order.__getitem__)]

    def _by_column(self, parts: Any) -> dict[int, Tensor]:
        pairs = zip(self.positions, parts, strict=True)
        return dict(sorted((own[n], value) for own, found in pairs for n, value in found.items()))


def _as_keys(columns: Any) -> tuple[Key, ...]:
    keys = (columns,) if isinstance(columns, str | numbers.Integral) else tuple(columns)
    if not keys:
        raise ValueError("each part of a Product needs at least one column")
    return tuple(str(key) if isinstance(key, str) else int(key) for key in keys)


def _total(terms: Iterator[Tensor]) -> Tensor:
    return sum(terms, start=next(terms))
