"""The posterior of a hierarchical Dirichlet process's weights, given its groups' counts.

Each group's weights are integrated out (Teh, Kurihara and Welling 2008). A group then passes its
expected *tables* up to its parent, as that parent's counts, and the parent passes down the
``exp E log π`` that it has with those counts. The two are iterated to their fixed point.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.allocations.seats import Seats, log_normalizer, seated
from torchbnp.allocations.sticks import Sticks

_LATE_ROUNDS, _ROUNDS_PER_LEVEL = 2, 5
_TINY = 1e-300


class Level(NamedTuple):
    """One level of groups. ``priors`` are ``β exp E log π`` of each parent, ``... x K x P``."""

    counts: Tensor
    totals: Tensor
    seats: Seats
    priors: Tensor


class Franchise:
    """The fixed point for ``K x G`` counts.

    Attributes:
        levels: Outermost first.
        tables: The ``K`` counts that reach the top.
        top: The top sticks, for the components in ``order``: that of most tables first.
    """

    def __init__(
        self, top: Sticks, concentrations: Tensor, parents: Sequence[Tensor], counts: Tensor
    ) -> None:
        self.sticks, self.concentrations, self.parents = top, concentrations, parents
        self._log_weights: dict[torch.dtype, Tensor] = {}

        def log_top(tables: Tensor, is_late: bool) -> Tensor:
            if not is_late:
                return _rough_log_weights(tables, top.concentration)
            ordered, self.order = tables.sort(descending=True, stable=True)
            self.tables, self.top = tables, top.posterior(ordered[:, None])
            logs = top.expected_log_weights(self.top)[: len(tables)]
            return torch.empty_like(logs).index_copy_(0, self.order, logs)

        self.levels, self.tables, self.terms = self._settle(counts, log_top, [0] * len(parents))
        self.log_evidence = self.terms.sum() + top.log_evidence(self.top)
        for concentration, level in zip(concentrations, self.levels, strict=True):
            self.log_evidence -= log_normalizer(concentration, level.totals).sum()

    def log_weights(self, dtype: torch.dtype) -> Tensor:
        """``K x G``: the slopes of the evidence in the counts, which stand for ``E log π_gk``."""
        if dtype not in self._log_weights:
            counts, totals, _, priors = self.levels[-1]
            priors = priors.clamp(min=torch.finfo(dtype).tiny).to(dtype)
            logs = seated(counts.to(dtype)).add_(_inherit(priors, self.parents[-1])).log_()
            self._log_weights[dtype] = logs.sub_(_slope(self.concentrations[-1], totals).to(dtype))
        return self._log_weights[dtype]

    def tangent(self) -> Tensor:
        """``Σ counts · log_weights``."""
        logs = next(iter(self._log_weights.values()), None)  # as the rows' terms had them
        return (
            self.levels[-1].counts * (self.log_weights(torch.float64) if logs is None else logs)
        ).sum()

    def curvature(self, totals: Tensor) -> Tensor:
        """What the tangent overstates for rows whose groups have other ``totals`` than these."""
        beta, own = self.concentrations[-1], self.levels[-1].totals[0]
        line = log_normalizer(beta, own) + _slope(beta, own) * (totals - own)
        return (log_normalizer(beta, totals) - line).sum()

    @cached_property
    def mean_weights(self) -> Tensor:
        """``E π_g = (β E π_parent + n_g) / (β + Σ n_g)``, for each place of the tree."""
        top = self.top.mean
        means = [top.index_copy(0, self.order, top[: len(self.order)])[None]]
        for beta, parents, level in zip(
            self.concentrations, self.parents, self.levels, strict=True
        ):
            counts = torch.nn.functional.pad(level.counts.T, (0, len(top) - len(self.order)))
            means.insert(0, (beta * means[0][parents] + counts) / (beta + level.totals.T))
        return torch.cat(means)

    def gain(self, removed: Tensor, added: Tensor) -> Tensor:
        """The change in evidence for each of ``P`` replacements, at the others' present tables.

        Only the ``P x B x G`` new components are fitted, so the cost does not grow with ``K``.
        """
        left = self.tables.sum() - self.tables[removed].sum(1, True) + self.sticks.concentration
        others = [
            (level.totals - level.counts[removed].sum(1, True)).clamp_(min=0)
            for level in self.levels[:-1]
        ]

        levels, tables, terms = self._settle(
            added, lambda tables, _: _rough_log_weights(tables, left), [*others, 0]
        )
        gain = self.sticks.evidence_gain(self.tables[:, None], removed, tables[..., None])
        gain = gain + terms.sum(1) - self.terms[removed].sum(1)
        for beta, new, old in zip(self.concentrations, levels[:-1], self.levels, strict=False):
            gain -= (log_normalizer(beta, new.totals) - log_normalizer(beta, old.totals)).sum(
                (1, 2)
            )
        return gain

    def _settle(
        self,
        counts: Tensor,
        log_top: Callable[[Tensor, bool], Tensor],
        others: Sequence[Tensor | int],
    ) -> tuple[list[Level], Tensor, Tensor]:
        """The levels, the top's tables, and each component's own terms of the evidence.

        Args:
            counts: ``... x K x G``, of the innermost groups.
            log_top: ``E log π`` at the top, from its tables. Only late rounds need it exactly.
            others: For each level, what other components add to its groups' totals.
        """
        sizes = [1, *map(len, self.parents)]

        def level(depth: int, counts: Tensor) -> Level:
            seats = Seats(counts, self.parents[depth], sizes[depth])
            return Level(counts, counts.sum(-2, keepdim=True) + others[depth], seats, counts)

        levels = [level(len(self.parents) - 1, counts)] * len(self.parents)
        rounds = _LATE_ROUNDS + _ROUNDS_PER_LEVEL * len(levels)
        for sweep in range(rounds):
            for depth in reversed(range(len(levels))):
                seats, priors = levels[depth][2:]
                tables = seats.tables(priors) if sweep else seats.fewest_tables
                if depth:
                    levels[depth - 1] = level(depth - 1, tables)._replace(
                        priors=levels[depth - 1].priors
                    )
            logs = [log_top(tables[..., 0], sweep >= rounds - _LATE_ROUNDS)[..., None]]
            for depth, beta in enumerate(self.concentrations):
                priors = (beta * logs[-1].exp()).clamp_(min=_TINY)
                counts, totals, _, _ = levels[depth] = levels[depth]._replace(priors=priors)
                if depth + 1 < len(levels):
                    shares = seated(counts).add_(_inherit(priors, self.parents[depth]))
                    logs.append(shares.log_().sub_(_slope(beta, totals)))

        passed_up = [tables, *(level.counts for level in levels[:-1])]
        terms = [
            level.seats.log_rising(level.priors) - (counts * log).sum(-1)
            for level, counts, log in zip(levels, passed_up, logs, strict=True)
        ]
        return levels, tables[..., 0], torch.stack(terms).sum(0)


def _rough_log_weights(tables: Tensor, rest: Tensor) -> Tensor:
    """``E log π`` but for the order of the sticks, beside ``rest`` other tables."""
    return (tables + 1).digamma() - (tables.sum(-1, True) + rest + 1).digamma()


def _inherit(values: Tensor, parents: Tensor) -> Tensor:
    return values if values.shape[-1] == 1 else values.index_select(-1, parents)


def _slope(concentration: Tensor, totals: Tensor) -> Tensor:
    """Of :func:`log_normalizer`, in the totals."""
    return (concentration + totals.clamp(min=1)).digamma()
