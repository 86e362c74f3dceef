"""The exact laws of how many types the draws from a Pitman–Yor urn hold."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints, register_kl

from torchbnp.distributions.parameters import require
from torchbnp.distributions.seating import blocks, count_tables, require_seats
from torchbnp.distributions.special import harmonic, later_sums, log_rising
from torchbnp.distributions.urn import UrnDistribution, log_products, look_up
from torchbnp.inputs import as_count
from torchbnp.memory import require_memory


class NewTypes(UrnDistribution):
    """The number of new types in ``m`` more draws, after ``n`` draws that held ``k`` types.

    ``P(j) = S(m, j) Π_{i<j} (α + (k + i)·d) / (α + n)_m``, with generalised Stirling numbers
    ``S(m + 1, j) = (n + m − (k + j)·d) S(m, j) + S(m, j − 1)``. The mean takes constant time;
    probabilities take time in proportion to ``m`` times the largest ``j`` asked for.

    Args:
        concentration: ``α > −d``.
        num_draws: ``m``.
        discount: ``0 ≤ d < 1``.
        seen_draws: ``n``.
        seen_types: ``k``.
    """

    has_enumerate_support = True
    _least = 0

    def __init__(
        self,
        concentration: Any,
        num_draws: int,
        discount: Any = 0.0,
        *,
        seen_draws: int,
        seen_types: int,
        validate_args: bool | None = None,
    ) -> None:
        self.seen_types = as_count(seen_types, "seen_types")
        self.seen_draws = as_count(seen_draws, "seen_draws", minimum=self.seen_types)
        num_draws = as_count(num_draws, "num_draws", minimum=self._least)
        super().__init__(concentration, num_draws, discount, (), validate_args)
        self._steps = num_draws - self._least

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(self._least, self.num_draws)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(self._range(self._least, self.num_draws + 1).long(), expand)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = (*self._extended_shape(sample_shape), self._steps)
        alpha, d = self._parameters()
        require_seats(torch.Size(shape).numel(), d.device)
        uniform = torch.rand(shape, dtype=d.dtype, device=d.device)
        draw = uniform * (alpha + self._positions()) - (alpha + d * self.seen_types)
        first = torch.arange(draw.numel(), device=d.device).view(shape)[..., :1].expand(shape)
        draw, d, first = draw.flatten(), d.expand(shape).flatten(), first.flatten()
        opened = first.new_zeros(len(draw) + 1)
        for block in blocks(len(draw), d.device):
            count_tables(draw[block], d[block], first[block], opened, block)
        return opened.diff().view(shape).sum(-1) + self._least

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        new = value - self._least
        index = new.clamp(0, self._steps)
        log_probs = look_up(self._log_probs(_largest(index)), index)
        return self._cast(log_probs.where(new == index, -torch.inf))

    def cdf(self, value: Any) -> Tensor:
        new = torch.as_tensor(value, device=self.discount.device).floor() - self._least
        index = new.clamp(0, self._most_likely())
        sums = self._log_probs(_largest(index)).exp().cumsum(-1).clamp(max=1)
        return self._cast(look_up(sums, index) * (new >= 0))

    def icdf(self, value: Any) -> Tensor:
        """The least count whose :meth:`cdf` reaches ``value``."""
        sums = self._log_probs(self._most_likely()).exp().cumsum(-1)
        level = torch.as_tensor(value, dtype=sums.dtype, device=sums.device)
        require((level >= 0) & (level <= 1), level, "a probability must lie between 0 and 1")
        return (sums[..., :-1] < level[..., None]).sum(-1) + self._least

    @property
    def mean(self) -> Tensor:
        """``(k + α/d)((α + n + d)_m/(α + n)_m − 1)``; at d = 0, ``α(ψ(α + n + m) − ψ(α + n))``."""
        return self._cast(self._expected_new(self._steps).squeeze(-1) + self._least)

    @property
    def variance(self) -> Tensor:
        """Each draw adds ``p(1 − p)``, and multiplies what came before by ``1 + 2d/(α + i)``."""
        alpha, d = self._parameters()
        self._require_memory(12)
        totals = alpha + self._positions()
        growth = log_products(1 + d / totals)[..., :-1].exp()
        opens = (alpha + d * self.seen_types) * growth / totals
        later = (2 * d / totals).log1p()
        return self._cast((opens * (1 - opens) * (later_sums(later) - later).exp()).sum(-1))

    def entropy(self) -> Tensor:
        log_probs = self._log_probs(self._most_likely())
        return self._cast(-(log_probs.exp() * log_probs).sum(-1))

    def _positions(self) -> Tensor:
        """How many draws precede each of the new ones."""
        return self._range(self.seen_draws, self.seen_draws + self._steps)

    def _expected_new(self, steps: int) -> Tensor:
        # The log of the ratio of factorials is d times the mean over t in (0, d) of
        # Σ_i 1/(α + n + t + i). That form has no 0/0 at d = 0. The first term is done exactly.
        alpha, d = self._parameters()
        if steps == 0:
            return 0 * alpha
        start = alpha + self.seen_draws
        nodes, weights = (d.new_tensor(x) for x in np.polynomial.legendre.leggauss(10))
        rest = harmonic(start + 1 + d * (nodes + 1) / 2, float(steps - 1)) @ weights / 2
        slope = _over(torch.log1p, d / start, -0.5) / start + rest[..., None]
        return (alpha + d * self.seen_types) * slope * _over(torch.expm1, d * slope, 0.5)

    def _most_likely(self) -> int:
        """A number of new types that is exceeded with negligible probability."""
        alpha, d = self.concentration.detach().double(), self.discount.detach()
        seen = {"seen_draws": self.seen_draws, "seen_types": self.seen_types}
        wider = NewTypes(alpha.clamp(min=1), self._steps, d, **seen, validate_args=False)
        return min(self._steps, int((wider.mean + 15 * wider.stddev).max()) + 30)

    def _log_probs(self, most: int) -> Tensor:
        """The log-probabilities of 0 to ``most`` new types."""
        alpha, d = self._parameters()
        keeps_graph = d.requires_grad and torch.is_grad_enabled()
        self._require_memory(6 * (most + 1 if keeps_graph else 1))
        positions = self._positions()
        # Entry r of column j is log S(j + r, j). It solves a linear recurrence in r.
        column = log_products(positions - self.seen_types * d)
        stirling = [column[..., -1]]
        for j in range(1, most + 1):
            repeats = log_products(positions[j:] - (self.seen_types + j) * d)
            column = repeats + (column[..., :-1] - repeats).logcumsumexp(-1)
            stirling.append(column[..., -1].clone())
        openings = log_products(alpha + d * self._range(self.seen_types, self.seen_types + most))
        total = log_rising(alpha + self.seen_draws, self._steps)
        return torch.stack(stirling, -1) + openings - total

    def _require_memory(self, copies: int) -> None:
        size = 8 * copies * self._steps * self.batch_shape.numel()
        work = f"The law of the number of types in {self.num_draws:,} draws"
        require_memory(size, self.discount.device, work, "Its mean needs no memory.")


class NumberOfTypes(NewTypes):
    """The number of types in ``n`` draws: the tables of a Chinese restaurant with ``n`` customers.

    Without a discount, ``P(k) = |s(n, k)| α^k / (α)_n`` and the mean is ``α(ψ(α + n) − ψ(α))``.
    The first draw is always a new type, and the others follow :class:`NewTypes`.
    """

    _least = 1

    def __init__(
        self,
        concentration: Any,
        num_draws: int,
        discount: Any = 0.0,
        validate_args: bool | None = None,
    ) -> None:
        seen = {"seen_draws": 1, "seen_types": 1}
        super().__init__(concentration, num_draws, discount, **seen, validate_args=validate_args)


def _largest(counts: Tensor) -> int:
    return int(counts.max()) if counts.numel() else 0


def _over(function: Callable[[Tensor], Tensor], x: Tensor, slope: float) -> Tensor:
    """``function(x)/x``, which is ``1 + slope·x`` near zero."""
    small = x.abs() < 1e-8
    safe = x.masked_fill(small, 1)
    return torch.where(small, 1 + slope * x, function(safe) / safe)


@register_kl(NewTypes, NewTypes)
def _kl_types(p: NewTypes, q: NewTypes) -> Tensor:
    if (p._least, p.num_draws) != (q._least, q.num_draws):
        raise ValueError(f"a KL needs equal supports, not {p.support} and {q.support}")
    most = p._most_likely()
    log_p, log_q = p._log_probs(most), q._log_probs(most)
    return p._cast((log_p.exp() * (log_p - log_q)).sum(-1).clamp(min=0))
