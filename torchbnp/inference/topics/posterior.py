"""The state of a topic model, and the updates of its weights and concentrations."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize, pad

from torchbnp.allocations import Sticks
from torchbnp.inference.ranks import Ranks
from torchbnp.ops.dispatch import rows_per_chunk

_ALIKE = 0.4


class Prior(NamedTuple):
    """What the user fixed. A value left out is learned."""

    truncation: int | None = None
    concentration: float | None = None
    group_concentration: float | None = None
    smoothing: float | None = None


class Tally(NamedTuple):
    """What some documents add to the posterior.

    Attributes:
        counts: ``V x K`` expected tokens; float32, on the documents' device.
        tables: ``K`` expected tables of the Chinese restaurant franchise; float64, on the CPU.
    """

    counts: Tensor
    tables: Tensor

    def plus(self, other: "Tally | None") -> "Tally":
        return self if other is None else Tally(*map(torch.add, self, other))

    def scaled(self, factor: float) -> "Tally":
        return Tally(self.counts * factor, self.tables * factor)


@dataclass(frozen=True)
class Topics:
    """Topics ``Dirichlet(smoothing + counts)``, and top sticks that have seen the tables.

    Attributes:
        active: From the documents that are still being fitted.
        past: From those that a stream has let go of.
        ids: ``K`` names, on the CPU, that stay with their topics.
    """

    prior: Prior
    active: Tally
    past: Tally | None
    ids: Tensor
    next_id: int
    concentration: float
    group_concentration: float
    smoothing: float

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def whole(self) -> Tally:
        return self.active.plus(self.past)

    @cached_property
    def sizes(self) -> Tensor:
        """Each topic's ``K`` expected tokens."""
        return self.whole.counts.sum(0)

    @cached_property
    def is_seen(self) -> Tensor:
        """Whether each of the ``V`` words has occurred."""
        return self.whole.counts.amax(1) > 0

    @cached_property
    def weights(self) -> Tensor:
        """The ``K`` expected top weights, scaled to sum to one, with the sticks in their order."""
        tables, order = self.whole.tables.sort(descending=True, stable=True)
        means = self.sticks().posterior(tables[:, None]).mean[: len(self)]
        return (means / means.sum())[order.argsort()]

    @cached_property
    def document_prior(self) -> Tensor:
        """``β π``, as float32 on the device of the counts."""
        return (self.group_concentration * self.weights).to(self.active.counts)

    def sticks(self) -> Sticks:
        return Sticks(self.prior.truncation, self.concentration)

    def probabilities(self, words: Tensor | slice = slice(None)) -> Tensor:
        """The posterior mean of each of ``words`` in each topic; ``... x K``, float32."""
        counts = self.whole.counts
        return (counts[words] + self.smoothing) / (self.sizes + len(counts) * self.smoothing)

    def with_active(self, active: Tally) -> "Topics":
        """With another tally of the active documents, and a step of the top concentration."""
        new = replace(self, active=active)
        if self.prior.concentration is None:
            sticks = Sticks(self.prior.truncation)
            sticks.concentration.fill_(self.concentration)
            sticks.learn_prior(sticks.posterior(new.whole.tables.sort(descending=True)[0][:, None]))
            new = replace(new, concentration=float(sticks.concentration))
        return new

    def selected(self, index: Tensor) -> "Topics":
        active, past = (
            tally and Tally(tally.counts[:, index.to(tally.counts.device)], tally.tables[index])
            for tally in (self.active, self.past)
        )
        assert active is not None
        return replace(self, active=active, past=past, ids=self.ids[index])

    def widened(self, num_words: int) -> "Topics":
        """With no tokens yet of the words that are new."""
        extra = (0, 0, 0, num_words - len(self.active.counts))
        if not extra[-1]:
            return self
        active = self.active._replace(counts=pad(self.active.counts, extra))
        past = self.past and self.past._replace(counts=pad(self.past.counts, extra))
        return replace(self, active=active, past=past)

    def named_after(self, before: "Topics | None", ranks: Ranks) -> "Topics":
        """With the ids of the earlier topics that they most resemble, and new ones for the rest."""
        ids, first = torch.full((len(self),), -1), 0 if before is None else before.next_id
        if before is not None:
            likeness = ranks.from_first(lambda: self.roots().T @ before.roots()).cpu()
            new, old = map(torch.tensor, linear_sum_assignment(likeness.square(), maximize=True))
            ids[new] = before.ids[old].where(likeness[new, old] > _ALIKE, -1)
        added = int((ids < 0).sum())
        ids[ids < 0] = first + torch.arange(added)
        return replace(self, ids=ids, next_id=first + added)

    def roots(self) -> Tensor:
        """``V x K`` unit columns, whose products are Bhattacharyya coefficients."""
        return normalize(self.whole.counts.sqrt(), dim=0)

    def packed(self) -> dict[str, Any]:
        """As tensors and plain values, without a past."""
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        return plain | {"prior": tuple(self.prior), "active": tuple(self.whole), "past": None}

    @staticmethod
    def unpacked(saved: dict[str, Any]) -> "Topics":
        counts, tables = saved["active"]
        rest = Topics(**saved)
        active, ids = Tally(counts, tables.cpu()), rest.ids.cpu()
        return replace(rest, prior=Prior(*rest.prior), active=active, ids=ids)

    def heaviest_first(self) -> "Topics":
        return self.selected(self.whole.tables.argsort(descending=True, stable=True))


def seat(topics: Topics, document_counts: Tensor) -> Tensor:
    """The ``K`` expected tables of documents with ``D x K`` expected tokens; float64.

    A count ``n ≥ 1`` with prior ``a`` lays ``a (ψ(a + n) − ψ(a))`` tables, and a smaller one is
    the chance of one token.
    """
    prior = topics.document_prior
    tables = torch.zeros_like(prior, dtype=torch.float64)
    for counts in document_counts.split(rows_per_chunk(len(prior), prior.device)):
        laid = counts.clamp(max=1)
        if counts.is_cpu:  # few counts exceed one, but a GPU would wait to learn which
            d, k = (counts > 1).nonzero(as_tuple=True)
            laid[d, k] += _later_tables(prior[k], counts[d, k])
        else:
            laid += _later_tables(prior, counts.clamp(min=1))
        tables += laid.sum(0, dtype=torch.float64)
    return tables


def _later_tables(prior: Tensor, counts: Tensor) -> Tensor:
    return prior * ((prior + counts).digamma() - (prior + 1).digamma())
