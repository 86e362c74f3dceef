"""Families that are given by their sufficient statistics."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbnp.families.base import Family
from torchbnp.ops.dispatch import rows_per_chunk


class ExponentialFamily(Family):
    """``log p(x | θ) = features(x) · η(θ) + log_base_measure(x)``, with features that are ``≥ 0``.

    The statistics are the summed features, then the summed base measure. A posterior has a
    ``log_normalizer``, whose first dimensions are the ``... x K`` of its statistics.

    Both functions of a row get ``x`` in float64 with zeros in its gaps, and ``observed``, which
    has the same shape and is 0 in the gaps and 1 elsewhere.
    """

    @abstractmethod
    def features(self, x: Tensor, observed: Tensor) -> Tensor:
        """Each row's sufficient statistics; ``... x N x F``."""

    def log_base_measure(self, x: Tensor, observed: Tensor) -> Tensor:
        """``... x N``."""
        return x.new_zeros(x.shape[:-1])

    @abstractmethod
    def update(self, sums: Tensor) -> Any:
        """The posterior, given ``... x K x F`` summed features."""

    @abstractmethod
    def expected_natural_parameters(self, posterior: Any) -> Tensor:
        """``E η``; ``... x K x F``."""

    def statistics(self, x: Tensor, responsibilities: Tensor) -> Tensor:
        total, start = responsibilities.new_zeros((), dtype=torch.float64), 0
        for cells in self.chunks(x):
            weights = responsibilities[..., start : start + cells[0].shape[-2], :].mT.double()
            start += weights.shape[-1]
            base = weights @ self.log_base_measure(*cells)[..., None]
            total = total + torch.cat([weights @ self.features(*cells), base], -1)
        return total

    def log_base(self, statistics: Tensor) -> Tensor:
        return statistics[..., -1].sum(-1)

    def posterior(self, statistics: Tensor) -> Any:
        return self.update(statistics[..., :-1])

    def expected_log_likelihood(self, posterior: Any, x: Tensor) -> Tensor:
        natural = self.expected_natural_parameters(posterior)
        parts = [
            natural @ self.features(*cells).mT + self.log_base_measure(*cells)[..., None, :]
            for cells in self.chunks(x)
        ]
        return torch.cat(parts, -1).mT

    def unconstrain(self, statistics: Tensor) -> Tensor:
        return statistics[:, :-1].clamp(min=1e-30).log()

    def constrain(self, free: Tensor) -> Tensor:
        return pad(free.exp(), (0, 1))

    def chunks(self, x: Tensor, width: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """``x`` and ``observed``, for so few rows that ``width`` more numbers each stay small."""
        width = x[..., :1, 0].numel() * (width + self.width(x.shape[-1]))
        return map(self.cells, x.split(max(16, rows_per_chunk(width, x.device)), -2))

    def cells(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """``x`` and ``observed``."""
        x = x.double()
        if self.has_gaps(x):
            return x.nan_to_num(), x.isfinite().double()
        return x, x.new_ones(()).expand_as(x)

    def totals(self, x: Tensor, weights: Tensor | None) -> Tensor:
        """The ``F`` features, summed over all rows."""
        shares = x.new_ones(()).expand(len(x)) if weights is None else weights
        return self.statistics(x, shares[:, None])[0, :-1]
