"""Independent Dirichlets of any sizes, side by side on one unconstrained vector."""

import functools
from typing import Any, NamedTuple

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints, register_kl

from torchbnp.distributions.log_sampling import rsample_log_gamma
from torchbnp.distributions.parameters import expanded


class Segments(NamedTuple):
    """A vector of ``L`` levels, cut into ``G`` runs."""

    sizes: Tensor  # G
    starts: Tensor  # G
    owners: Tensor  # L: each level's run
    later: Tensor  # L − G: the levels that do not start a run

    def sum(self, values: Tensor) -> Tensor:
        """From ``... x L`` to ``... x G``."""
        if len(self.sizes) == 1:
            return values.sum(-1, keepdim=True)
        totals = values.new_zeros(*values.shape[:-1], len(self.sizes))
        return totals.index_add(-1, self.owners, values)

    def log_softmax(self, logits: Tensor) -> Tensor:
        largest = logits.new_empty(*logits.shape[:-1], len(self.sizes)).scatter_reduce(
            -1, self.owners.expand_as(logits), logits.detach(), "amax", include_self=False
        )
        logits = logits - largest[..., self.owners]
        return logits - self.sum(logits.exp()).log()[..., self.owners]


@functools.lru_cache(64)
@torch.inference_mode(False)
def segments(sizes: tuple[int, ...], device: torch.device) -> Segments:
    lengths = torch.tensor(sizes)
    starts, owners = lengths.cumsum(0) - lengths, torch.repeat_interleave(lengths)
    later = (torch.arange(len(owners)) > starts[owners]).nonzero()[:, 0]
    return Segments(*(part.to(device) for part in (lengths, starts, owners, later)))


class LogitDirichlets(TorchDistribution):
    """``θ_g ~ Dirichlet(α_g)`` for each run ``g``. A draw holds every ``log θ_gl − log θ_g0``.

    Args:
        concentration: ``... x L`` in float64.
        runs: How the ``L`` levels are divided.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, concentration: Tensor, runs: Segments) -> None:
        self.concentration, self.runs = concentration, runs
        super().__init__(concentration.shape[:-1], runs.later.shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "LogitDirichlets":
        return expanded(self, batch_shape, concentration=1)

    @property
    def totals(self) -> Tensor:
        """For each level, the sum of its run's concentrations."""
        return self.runs.sum(self.concentration)[..., self.runs.owners]

    @property
    def expected_weights(self) -> Tensor:
        return self.concentration / self.totals

    @property
    def expected_log_weights(self) -> Tensor:
        totals = self.runs.sum(self.concentration).digamma()
        return self.concentration.digamma() - totals[..., self.runs.owners]

    @property
    def log_normalizer(self) -> Tensor:
        alpha = self.concentration
        return alpha.lgamma().sum(-1) - self.runs.sum(alpha).lgamma().sum(-1)

    def log_weights(self, value: Tensor) -> Tensor:
        """A draw's ``log θ``; ``... x L``."""
        logits = value.new_zeros(*value.shape[:-1], len(self.runs.owners))
        return self.runs.log_softmax(logits.index_copy(-1, self.runs.later, value))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        shape = torch.Size(sample_shape) + self.concentration.shape
        logs, (_, starts, owners, later) = rsample_log_gamma(self.concentration, shape), self.runs
        return logs[..., later] - logs[..., starts[owners[later]]]

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.concentration * self.log_weights(value)).sum(-1) - self.log_normalizer


@register_kl(LogitDirichlets, LogitDirichlets)
def _kl_logit_dirichlets(q: LogitDirichlets, p: LogitDirichlets) -> Tensor:
    linear = ((q.concentration - p.concentration) * q.expected_log_weights).sum(-1)
    return linear + p.log_normalizer - q.log_normalizer
