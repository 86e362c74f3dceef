"""Flat stick-breaking: the Dirichlet and Pitman–Yor processes."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbnp.allocations.base import Allocation
from torchbnp.distributions import BetaSticks
from torchbnp.distributions.special import later_sums, log_beta
from torchbnp.inputs import as_count


class Sticks(Allocation):
    """Weights ``π ~ GEM(concentration, truncation, discount)``.

    The posterior assigns rows to the first ``K`` components only, and the sticks after them
    keep their prior (nested truncation: Bryant and Sudderth 2012). So nothing depends on the
    truncation until ``K`` reaches it.

    A concentration left out is learned, as the mode of ``log α`` under ``α ~ Gamma(1, 1)``.
    """

    width = 1
    concentration: Tensor

    def __init__(
        self, truncation: int | None = None, concentration: float | None = None, discount: float = 0
    ) -> None:
        super().__init__()
        self.truncation = None if truncation is None else as_count(truncation, "truncation")
        self.discount = float(discount)
        self.learns_concentration = concentration is None
        value = 1.0 if concentration is None else float(concentration)
        if not 0 <= self.discount < 1:
            raise ValueError(f"discount must be in [0, 1), not {discount}")
        if not -self.discount < value < math.inf:
            limit = "greater than -discount" if self.discount else "positive"
            raise ValueError(f"concentration must be finite and {limit}, not {concentration}")
        self.register_buffer("concentration", torch.tensor(value, dtype=torch.float64))

    def reset(self) -> None:
        if self.learns_concentration:
            self.concentration = torch.ones_like(self.concentration)

    def statistics(self, responsibilities: Tensor) -> Tensor:
        return responsibilities.sum(-2).double()[..., None]

    def posterior(self, counts: Tensor) -> BetaSticks:
        """``v_k ~ Beta(1 − d + N_k, α + k d + Σ_{j>k} N_j)``."""
        counts, sticks = counts[..., 0], self._sticks(counts.shape[-2])
        later = later_sums(pad(counts[..., 1:], (0, 1)))
        taken = counts[..., :sticks] + (1 - self.discount)
        return BetaSticks(taken, later[..., :sticks] + self._left(sticks), validate_args=False)

    def expected_log_weights(self, posterior: BetaSticks) -> Tensor:
        return posterior.expected_log_weights

    def log_evidence(self, counts: Tensor) -> Tensor:
        """``Σ_k log B(posterior stick) − log B(prior stick)``."""
        posterior = self.posterior(counts)
        a, b = posterior.concentration1, posterior.concentration0
        prior = log_beta(a.new_tensor(1 - self.discount), self._left(a.shape[-1]))
        return (log_beta(a, b) - prior).sum(-1)

    def learn_prior(self, posterior: BetaSticks) -> None:
        """A minorise–maximise step, which is the exact optimum when the discount is zero.

        ``−log B(1 − d, α + k d)`` is convex in ``log α``, so its tangent there is a lower bound.
        """
        if self.learns_concentration:
            a, b = posterior.concentration1, posterior.concentration0
            left = self._left(len(a))
            slope = ((left + (1 - self.discount)).digamma() - left.digamma()).sum()
            rate = ((a + b).digamma() - b.digamma()).sum()
            self.concentration = (1 + self.concentration * slope) / (1 + rate)

    def log_hyperprior(self) -> Tensor | float:
        return self.concentration.log() - self.concentration if self.learns_concentration else 0.0

    def _sticks(self, size: int) -> int:
        return size if self.truncation is None else min(size, self.truncation - 1)

    def _left(self, sticks: int) -> Tensor:
        """``α + k d``, the second parameter of each prior stick."""
        steps = torch.arange(1, sticks + 1, dtype=torch.float64, device=self.concentration.device)
        return self.concentration.add(steps, alpha=self.discount)

    def get_extra_state(self) -> dict[str, Any]:
        return {k: getattr(self, k) for k in ("truncation", "discount", "learns_concentration")}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.truncation, self.discount = state["truncation"], state["discount"]
        self.learns_concentration = state["learns_concentration"]

    def extra_repr(self) -> str:
        how = "learned" if self.learns_concentration else "fixed"
        return (
            f"truncation={self.truncation}, concentration={self.concentration:.3g} ({how}), "
            f"discount={self.discount:g}"
        )
