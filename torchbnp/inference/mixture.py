"""An allocation with a family: the local step, the global step and the objective.

A *table* holds the statistics of ``K`` components, one row each: the allocation's counts, then
the family's statistics. Tables add up over rows of data, so merging two components adds two
rows of the table.
"""

import copy
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import kl_divergence

from torchbnp.allocations import Allocation
from torchbnp.families import Family
from torchbnp.inference.rows import Rows
from torchbnp.ops.softmax import Assignment, assign, log_sum_exp
from torchbnp.state import fit_buffers_to_state


class Posterior(NamedTuple):
    """The variational posterior of the global variables."""

    weights: Any
    components: Any


@dataclass(frozen=True)
class Mixture:
    allocation: Allocation
    family: Family

    def parts(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """The allocation's columns of a table, and the family's."""
        return table[..., : self.allocation.width], table[..., self.allocation.width :]

    def sizes(self, table: Tensor) -> Tensor:
        """Each component's expected number of rows."""
        return table[..., : self.allocation.width].sum(-1)

    def width(self, table: Tensor) -> int:
        """The statistics of one component, with its counts as one however many groups there are."""
        return table.shape[-1] - self.allocation.width + 1

    @property
    def pooled(self) -> "Mixture":
        """The flat mixture that ignores the groups."""
        return Mixture(self.allocation.pooled, self.family)

    def pool(self, table: Tensor) -> Tensor:
        """The table as :attr:`pooled` has it."""
        return torch.cat([self.sizes(table)[..., None], self.parts(table)[1]], -1)

    def extrapolate(self, table: Tensor, factor: float) -> Tensor:
        """The table to expect of ``factor`` times as many rows."""
        counts, statistics = self.parts(table)
        return torch.cat([self.allocation.extrapolate(counts, factor), statistics * factor], -1)

    def statistics(
        self,
        x: Tensor,
        responsibilities: Tensor,
        groups: Tensor | None = None,
        components: Any = None,
    ) -> Tensor:
        """The table of some rows. ``components`` is the posterior behind the responsibilities."""
        counts = self.allocation.statistics(responsibilities, groups)
        if components is None:
            return torch.cat([counts, self.family.statistics(x, responsibilities)], -1)
        return torch.cat(
            [counts, self.family.expected_statistics(components, x, responsibilities)], -1
        )

    def posterior(self, table: Tensor) -> Posterior:
        """The global step."""
        counts, statistics = self.parts(table)
        return Posterior(self.allocation.posterior(counts), self.family.posterior(statistics))

    def local_terms(
        self, posterior: Posterior, x: Tensor, groups: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """``N x K`` and ``K`` terms that sum to the logits ``E log p(x_n | θ_k) + E log π_k``."""
        log_likelihood = self.family.expected_log_likelihood(posterior.components, x)
        return self.allocation.local_terms(posterior.weights, log_likelihood, groups)

    def assign(self, posterior: Posterior, rows: Rows) -> Assignment:
        """The local step."""
        return assign(*self.local_terms(posterior, rows.x, rows.groups), rows.weights)

    def log_normalizer(self, posterior: Posterior, rows: Rows, size: int) -> Tensor:
        """The rows' part of the ELBO at the best responsibilities, differentiable in the rows."""
        total = rows.x.new_zeros((), dtype=torch.float64)
        for chunk in rows.chunks(size):
            bounds = log_sum_exp(torch.add(*self.local_terms(posterior, chunk.x, chunk.groups)))
            total = total + (bounds.sum() if chunk.weights is None else bounds @ chunk.weights)
        return total

    def kl(self, posterior: Posterior, table: Tensor) -> Tensor:
        """From the posterior of ``table`` to the prior: the rest of the ELBO, negated."""
        prior = self.family.posterior(torch.zeros_like(self.parts(table)[1]))
        components = kl_divergence(posterior.components, prior)
        return self.allocation.kl(posterior.weights) + components.sum()

    def elbo(self, posterior: Posterior, table: Tensor, rows: Rows) -> Tensor:
        """The ELBO of ``rows`` at the posterior of ``table``, differentiable in the rows."""
        return self.log_normalizer(posterior, rows.counted(), len(table)) - self.kl(
            posterior, table
        )

    def learn_prior(self, posterior: Posterior) -> None:
        self.allocation.learn_prior(posterior.weights)
        self.family.learn_prior(posterior.components)

    def save_prior(self) -> Callable[[], None]:
        """A function that puts the hyperparameters back as they are now."""
        modules = [*self.allocation.modules(), *self.family.modules()]
        saved: list[tuple[Any, str, Any]] = [
            (m, name, value) for m in modules for name, value in m.named_buffers(recurse=False)
        ]
        saved.append((self.family, "is_coarse", self.family.is_coarse))

        def restore() -> None:
            for module, name, value in saved:
                setattr(module, name, value)

        return restore

    def fork(self) -> "Mixture":
        """A cheap copy to train. It shares the buffers, which training replaces and never edits."""
        return Mixture(_forked(self.allocation), _forked(self.family))

    def settings(self) -> str:
        """What the user chose, as text that training does not change."""
        allocation = _forked(self.allocation)
        allocation.reset()
        labels = zlib.crc32(repr(allocation.get_extra_state()).encode())
        return " ".join(f"{allocation} {self.family} {labels:x}".split())

    def state(self) -> list[dict[str, Any]]:
        return [self.allocation.state_dict(), self.family.state_dict()]

    def load_state(self, state: list[dict[str, Any]]) -> None:
        for module, saved in zip((self.allocation, self.family), state, strict=True):
            fit_buffers_to_state(module, saved, "")
            module.load_state_dict(saved)

    def log_hyperprior(self) -> float:
        return float(self.allocation.log_hyperprior() + self.family.log_hyperprior())

    def move_gain(self, table: Tensor, removed: Tensor, added: Tensor) -> Tensor:
        """The change in the ELBO, less that in entropy, for each of ``P`` replacements.

        Args:
            table: The components before any replacement.
            removed: ``P x A`` indices of the components that go.
            added: The ``P x B`` table of those that come.
        """
        (counts, statistics), (new_counts, new_statistics) = self.parts(table), self.parts(added)
        gain = self.family.evidence_gain(statistics, removed, new_statistics)
        return gain + self.allocation.evidence_gain(counts, removed, new_counts)


def _forked(module: Any) -> Any:
    fork = copy.copy(module)
    fork._buffers = dict(module._buffers)
    fork._modules = {name: _forked(child) for name, child in module._modules.items()}
    return fork
