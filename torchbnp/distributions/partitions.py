"""The laws of a random partition and of its frequency spectrum."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints, register_kl
from torch.nn.functional import pad

from torchbnp.distributions.parameters import require
from torchbnp.distributions.seating import renumber, require_seats, seat
from torchbnp.distributions.special import log_rising
from torchbnp.distributions.type_counts import NumberOfTypes
from torchbnp.distributions.urn import UrnDistribution, log_products, look_up
from torchbnp.inputs import as_count
from torchbnp.memory import require_memory


def canonical_labels(labels: Any) -> Tensor:
    """Renumber each row of ``... x n`` labels as 0, 1, 2, … in order of first appearance."""
    if not isinstance(labels, Tensor):  # through NumPy, which keeps the digits of floats
        labels = torch.from_numpy(np.array(labels))
    labels = (labels.long() if labels.dtype == torch.bool else labels).contiguous()
    require(~labels.isnan(), labels, "labels must not be missing")
    ordered, order = labels.sort(stable=True)
    first = order.gather(-1, torch.searchsorted(ordered, labels))
    is_first = first == torch.arange(labels.shape[-1], device=labels.device)
    return (is_first.cumsum(-1) - 1).gather(-1, first)


def frequency_spectrum(labels: Any) -> Tensor:
    """For ``... x n`` labels, how many of them occur once, twice, …, ``n`` times."""
    return _spectrum(canonical_labels(labels))


def _spectrum(labels: Tensor) -> Tensor:
    """The same for canonical labels, which need no sorting."""
    return _tally(_tally(labels, labels.shape[-1]), labels.shape[-1] + 1)[..., 1:]


def _tally(values: Tensor, size: int) -> Tensor:
    values = values.long()
    counts = values.new_zeros(*values.shape[:-1], size)
    return counts.scatter_add_(-1, values, values.new_ones(()).expand_as(values))


class _CanonicalLabels(constraints.Constraint):
    is_discrete = True
    event_dim = 1

    def __repr__(self) -> str:
        return "labels 0, 1, 2, ... in order of first appearance; see canonical_labels"

    def check(self, value: Tensor) -> Tensor:
        unused = pad(value.cummax(-1).values[..., :-1] + 1, (1, 0))
        return (constraints.nonnegative_integer.check(value) & (value <= unused)).all(-1)


class _Spectrum(constraints.Constraint):
    is_discrete = True
    event_dim = 1

    def __repr__(self) -> str:
        return "n counts m with 1·m[0] + 2·m[1] + ... + n·m[n - 1] = n"

    def check(self, value: Tensor) -> Tensor:
        sizes = torch.arange(1, value.shape[-1] + 1, device=value.device)
        whole = constraints.nonnegative_integer.check(value).all(-1)
        return whole & ((value.long() * sizes).sum(-1) == len(sizes))


class _Partition(UrnDistribution):
    """What follows from the probability of one partition with ``K`` blocks of sizes ``n_k``.

    It is ``Π_{j=1}^{K−1} (α + j·d) Π_k (1 − d)_{n_k − 1} / (α + 1)_{n − 1}``.
    """

    def __init__(
        self,
        concentration: Any,
        num_draws: int,
        discount: Any = 0.0,
        validate_args: bool | None = None,
    ) -> None:
        n = as_count(num_draws, "num_draws")
        super().__init__(concentration, n, discount, (n,), validate_args)

    def number_of_types(self) -> NumberOfTypes:
        """The law of the number of blocks."""
        return NumberOfTypes(self.concentration, self.num_draws, self.discount, self._validate_args)

    def _sample_labels(self, sample_shape: Any) -> Tensor:
        shape = self._extended_shape(sample_shape)
        require_seats(shape.numel(), self.discount.device)
        alpha, d = (x.expand(shape[:-1]).flatten() for x in (self.concentration, self.discount))
        sizes = torch.full_like(d, self.num_draws, dtype=torch.long)
        return renumber(seat(sizes, alpha, d).tables.view(shape))

    def _log_openings(self) -> Tensor:
        """``log Π_{j<K} (α + j·d)`` for ``K = 1, …, n``."""
        alpha, d = self._parameters()
        return log_products(alpha + d * self._range(1, self.num_draws))

    def _log_joinings(self) -> Tensor:
        """``log (1 − d)_{j − 1}`` for blocks of size ``j = 1, …, n``."""
        return log_products(self._range(1, self.num_draws) - self._parameters()[1])

    def _log_total(self) -> Tensor:
        return log_rising(self.concentration.double() + 1, self.num_draws - 1)

    def _log_partition(self, spectrum: Tensor) -> Tensor:
        openings = look_up(self._log_openings(), spectrum.sum(-1) - 1)
        return openings + (spectrum * self._log_joinings()).sum(-1) - self._log_total()

    def _factorial_moment(self, order: int) -> Tensor:
        """``E m_j (m_j − 1) … (m_j − order + 1)``: the ways to pick blocks, times their chance."""
        (alpha, d), n = self._parameters(), self.num_draws
        sizes = self._range(1, n // order + 1)
        rest = n - order * sizes
        ways = math.lgamma(n + 1) - order * (sizes + 1).lgamma() - (rest + 1).lgamma()
        blocks = order * self._log_joinings()[..., : len(sizes)]
        openings = (alpha + d * self._range(1, order)).log().sum(-1) - self._log_total()
        logs = ways + blocks + log_rising(alpha + order * d, rest) + openings[..., None]
        return pad(logs.exp(), (0, n - len(sizes)))

    def _expected_log_partition(self, other: "_Partition") -> Tensor:
        """The mean of ``other``'s log-probability of a partition that is drawn from this law."""
        types = self.number_of_types()
        probs = types._log_probs(types._most_likely()).exp()
        openings = (probs * other._log_openings()[..., : probs.shape[-1]]).sum(-1)
        joinings = (self._factorial_moment(1) * other._log_joinings()).sum(-1)
        return openings + joinings - other._log_total()


class ChineseRestaurant(_Partition):
    """The partition of ``n`` customers among tables, as labels in order of first appearance.

    Each customer joins a table of size ``n_k`` with weight ``n_k − d``, or opens a new one with
    weight ``α + d·K``. To score other labels, pass them through :func:`canonical_labels`.

    Args:
        concentration: ``α > −d``.
        num_draws: ``n``, the number of customers.
        discount: ``0 ≤ d < 1``.
    """

    support = _CanonicalLabels()
    has_enumerate_support = True

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._sample_labels(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return self._cast(self._log_partition(_spectrum(value)))

    def entropy(self) -> Tensor:
        return self._cast(-self._expected_log_partition(self))

    def spectrum(self) -> "Ewens":
        """The law of the partition's :func:`frequency_spectrum`."""
        return Ewens(self.concentration, self.num_draws, self.discount, self._validate_args)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every partition: 115,975 of them for 10 customers."""
        n, device = self.num_draws, self.discount.device
        k = self._range(1, 200)  # Dobinski's formula for their number
        count = (min(n, 100) * k.log() - (k + 1).lgamma() - 1).exp().sum().item()
        work = f"Listing the partitions of {n} customers"
        require_memory(24 * n * count, device, work, "Sample them instead.")
        labels = torch.zeros(1, 1, dtype=torch.long, device=device)
        for customer in range(1, n):
            allowed = self._range(0, customer + 1) <= labels.amax(-1, keepdim=True) + 1
            row, table = allowed.nonzero(as_tuple=True)
            labels = torch.cat([labels[row], table[:, None]], -1)
        return self._enumerated(labels, expand)


class Ewens(_Partition):
    """The frequency spectrum of ``n`` draws: entry ``j − 1`` counts the types seen ``j`` times.

    Without a discount this is Ewens's formula, ``n!/(α)_n Π_j (α/j)^{m_j}/m_j!``, and with one it
    is Pitman's. The arguments are those of :class:`ChineseRestaurant`.
    """

    support = _Spectrum()

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return _spectrum(self._sample_labels(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        spectrum, n = value.double(), self.num_draws
        symmetries = spectrum * self._range(2, n + 2).lgamma() + (spectrum + 1).lgamma()
        return self._cast(self._log_partition(spectrum) + math.lgamma(n + 1) - symmetries.sum(-1))

    @property
    def mean(self) -> Tensor:
        return self._cast(self._factorial_moment(1))

    @property
    def variance(self) -> Tensor:
        mean = self._factorial_moment(1)
        return self._cast((self._factorial_moment(2) + mean - mean**2).clamp(min=0))


@register_kl(ChineseRestaurant, ChineseRestaurant)
@register_kl(Ewens, Ewens)  # the same, because the spectrum is a sufficient statistic
def _kl_partitions(p: _Partition, q: _Partition) -> Tensor:
    if p.num_draws != q.num_draws:
        raise ValueError(f"a KL needs equal num_draws, not {p.num_draws} and {q.num_draws}")
    return p._cast((p._expected_log_partition(p) - p._expected_log_partition(q)).clamp(min=0))
