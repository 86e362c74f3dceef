"""Flat stick-breaking: the Dirichlet and Pitman–Yor processes."""

import math
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.distributions import kl_divergence
from torch.nn.functional import pad

from torchbnp.allocations.base import Allocation
from torchbnp.distributions import BetaSticks, log_stick_weights
from torchbnp.distributions.special import later_sums, log_beta
from torchbnp.inputs import as_count


class Sticks(Allocation):
    """Weights ``π ~ GEM(concentration, truncation, discount)``.

    The posterior assigns rows to the first ``K`` components only, and the sticks after them
    keep their prior (nested truncation: Bryant and Sudderth 2012). So nothing depends on the
    truncation until ``K`` reaches it.

    If ``is_finite``, the weights are ``Dirichlet(α, …, α)`` over ``truncation`` components. Its
    sticks are ``Beta(α, (T − k) α)``.

    A concentration left out is learned, as the mode of ``log α`` under ``α ~ Gamma(1, 1)``.
    """

    concentration: Tensor

    def __init__(
        self,
        truncation: int | None = None,
        concentration: float | None = None,
        discount: float = 0,
        is_finite: bool = False,
    ) -> None:
        super().__init__()
        self.truncation = None if truncation is None else as_count(truncation, "truncation")
        self.discount, self.is_finite = float(discount), is_finite
        self.learns_concentration = concentration is None
        value = 1.0 if concentration is None else float(concentration)
        if not 0 <= self.discount < 1:
            raise ValueError(f"discount must be in [0, 1), not {discount}")
        if not -self.discount < value < math.inf:
            limit = "greater than -discount" if self.discount else "positive"
            raise ValueError(f"concentration must be finite and {limit}, not {concentration}")
        self.register_buffer("concentration", torch.tensor(value, dtype=torch.float64))

    @property
    def least(self) -> int:
        return self.truncation if self.is_finite and self.truncation else 1

    @property
    def pooled(self) -> "Sticks":
        return self

    def reset(self) -> None:
        if self.learns_concentration:
            self.concentration = torch.ones_like(self.concentration)

    def statistics(
        self, responsibilities: Tensor, groups: Tensor | None = None, total: Tensor | None = None
    ) -> Tensor:
        counts = responsibilities.sum(-2).double()[..., None]
        return counts if total is None else total.add_(counts)

    def posterior(self, counts: Tensor) -> BetaSticks:
        """``v_k ~ Beta(1 − d + N_k, α + k d + Σ_{j>k} N_j)``."""
        counts, sticks = counts[..., 0], self._sticks(counts.shape[-2])
        later = later_sums(pad(counts[..., 1:], (0, 1)))
        taken, left = self._prior(sticks)
        return BetaSticks(
            counts[..., :sticks] + taken, later[..., :sticks] + left, validate_args=False
        )

    def expected_log_weights(self, posterior: BetaSticks) -> Tensor:
        """``E log π`` for the ``K`` components, then for any that is not yet seen."""
        return posterior.expected_log_weights

    def local_terms(
        self, posterior: BetaSticks, log_likelihood: Tensor, groups: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return log_likelihood, posterior.expected_log_weights[..., : log_likelihood.shape[-1]]

    def mean_weights(self, posterior: BetaSticks) -> Tensor:
        return posterior.mean[None]

    def log_evidence(self, posterior: BetaSticks) -> Tensor:
        """``Σ_k log B(posterior stick) − log B(prior stick)``."""
        a, b = posterior.concentration1, posterior.concentration0
        return (log_beta(a, b) - log_beta(*self._prior(a.shape[-1]))).sum(-1)

    def kl(self, posterior: BetaSticks) -> Tensor:
        prior = BetaSticks(*self._prior(posterior.truncation - 1), validate_args=False)
        return kl_divergence(posterior, prior)

    def evidence_gain(self, counts: Tensor, removed: Tensor, added: Tensor) -> Tensor:
        kept = counts.new_ones(len(removed), len(counts)).scatter_(1, removed, 0)
        after = torch.cat([counts * kept[..., None], added], 1)
        both = torch.cat([pad(counts, (0, 0, 0, added.shape[1]))[None], after])
        evidence = self.log_evidence(self.posterior(both.sort(1, descending=True).values))
        return evidence[1:] - evidence[0]

    def learn_prior(self, posterior: BetaSticks) -> None:
        """A minorise–maximise step, which is the exact optimum when the discount is zero.

        ``−log B(1 − d, α + k d)`` is convex in ``log α``, so its tangent there is a lower bound.
        """
        if self.learns_concentration:
            a, b = posterior.concentration1, posterior.concentration0
            prior = self._prior(len(a))
            slope, rate = (self._score(*sticks) for sticks in (prior, (a, b)))
            self.concentration = (1 + self.concentration * slope) / (1 + rate)

    def log_hyperprior(self) -> Tensor | float:
        return self.concentration.log() - self.concentration if self.learns_concentration else 0.0

    def sample_log_weights(self, name: str, counts: Tensor) -> Tensor:
        sticks, free = self.posterior(counts), len(counts) - 1
        law = BetaSticks(sticks.concentration1[:free], sticks.concentration0[:free])
        return log_stick_weights(pyro.sample(f"{name}.sticks", law.logit_sticks()))[..., None, :]

    def _prior(self, sticks: int) -> tuple[Tensor, Tensor]:
        """The two parameters of each of the first sticks."""
        steps = torch.arange(1, sticks + 1, dtype=torch.float64, device=self.concentration.device)
        if self.is_finite:
            return self.concentration.expand(sticks), self.concentration * (self.least - steps)
        left = self.concentration.add(steps, alpha=self.discount)
        return torch.full_like(left, 1 - self.discount), left

    def _score(self, a: Tensor, b: Tensor) -> Tensor:
        """Minus what ``α`` multiplies in the log-prior, as expected of ``Beta(a, b)`` sticks."""
        total = (a + b).digamma()
        if not self.is_finite:
            return (total - b.digamma()).sum()
        later = self._prior(len(a))[1] / self.concentration
        return (total - a.digamma() + later * (total - b.digamma())).sum()

    def _sticks(self, size: int) -> int:
        return size if self.truncation is None else min(size, self.truncation - 1)

    def get_extra_state(self) -> dict[str, Any]:
        names = "truncation", "discount", "learns_concentration", "is_finite"
        return {name: getattr(self, name) for name in names}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.truncation, self.discount = state["truncation"], state["discount"]
        self.learns_concentration = state["learns_concentration"]
        self.is_finite = state.get("is_finite", False)

    def extra_repr(self) -> str:
        how = "learned" if self.learns_concentration else "fixed"
        if self.is_finite:
            return f"num_components={self.least}, concentration={self.concentration:.3g} ({how})"
        return (
            f"truncation={self.truncation}, concentration={self.concentration:.3g} ({how}), "
            f"discount={self.discount:g}"
        )
