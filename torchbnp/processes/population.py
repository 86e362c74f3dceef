"""What a sample of types says about the population that it came from."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor

from torchbnp.distributions import NewTypes
from torchbnp.distributions.parameters import require
from torchbnp.inputs import as_table
from torchbnp.memory import require_memory
from torchbnp.processes.estimation import Estimate, estimate_urn


class Population:
    """A sample of types, such as species, words or alleles, taken as draws from a Pitman–Yor urn.

    Args:
        sample: One hashable type for each draw, in a list, array, series or tensor. The rows of a
            two-dimensional array or a data frame are types too.

    Attributes:
        types: The distinct types, the most frequent first.
        counts: How often each of them was drawn.
    """

    def __init__(self, sample: Any) -> None:
        device = sample.device if isinstance(sample, Tensor) else None
        tally = _tally(sample)
        self._store(list(tally), torch.tensor(list(tally.values()), device=device))

    @classmethod
    def from_counts(cls, counts: Any) -> Self:
        """From a mapping or pandas series of types to counts, or the counts of types 0, 1, …."""
        if hasattr(counts, "items"):
            types, counts = [key for key, _ in counts.items()], [n for _, n in counts.items()]
        else:
            types = list(range(len(counts)))
        values = as_table(counts, "counts", width=1).values[:, 0].detach()
        require((values >= 0) & (values % 1 == 0), values, "counts must be whole and at least 0")
        population = cls.__new__(cls)
        population._store(types, values.long())
        return population

    def _store(self, types: list[Any], counts: Tensor) -> None:
        if not counts.any():
            raise ValueError("the sample is empty")
        counts, order = counts.sort(descending=True, stable=True)
        self.counts = counts[counts > 0]
        self.types = [types[position] for position in order[: len(self.counts)].tolist()]

    def __repr__(self) -> str:
        return f"Population({self.num_draws:,} draws, {self.num_types:,} types)"

    @property
    def num_draws(self) -> int:
        return int(self.counts.sum())

    @property
    def num_types(self) -> int:
        return len(self.counts)

    @property
    def frequencies(self) -> Tensor:
        """Each type's share of the sample, in the order of ``types``."""
        return self.counts.double() / self.num_draws

    @property
    def spectrum(self) -> Tensor:
        """Entry ``j − 1`` of ``n`` counts the types seen ``j`` times: a value of :class:`Ewens`."""
        work = f"The spectrum of {self.num_draws:,} draws"
        require_memory(8 * self.num_draws, self.counts.device, work, "Tally the counts instead.")
        return torch.bincount(self.counts - 1, minlength=self.num_draws)

    def estimate(self, discount: float | None = None) -> Estimate:
        """The most likely concentration and discount. ``discount=0`` fits a Dirichlet process.

        A sample without repeats gives an infinite concentration, and one of a single type gives the
        least that there is, ``−discount``.
        """
        if discount is not None and not 0 <= discount < 1:
            raise ValueError(f"discount must be at least 0 and less than 1, not {discount}")
        return estimate_urn(
            self.counts.cpu().numpy(), None if discount is None else float(discount)
        )

    def new_types(
        self, num_draws: int, concentration: Any = None, discount: Any = None
    ) -> NewTypes:
        """The law of the number of unseen types that ``num_draws`` more draws will bring.

        Without a concentration, the parameters come from :meth:`estimate` and are taken as exact.
        With one, the discount defaults to zero.
        """
        if concentration is None:
            concentration, discount = self.estimate(discount)
            concentration = min(
                max(concentration, 1e-15 - discount), 1e100
            )  # just inside the limits
        alpha = torch.as_tensor(concentration, dtype=torch.float64, device=self.counts.device)
        seen: dict[str, Any] = {"seen_draws": self.num_draws, "seen_types": self.num_types}
        return NewTypes(alpha, num_draws, 0.0 if discount is None else discount, **seen)


def _tally(sample: Any) -> Counter[Any]:
    if isinstance(sample, Mapping):
        raise TypeError(
            "sample is a mapping; pass types with their counts to Population.from_counts"
        )
    if isinstance(sample, str | bytes) or not isinstance(sample, Iterable):
        raise TypeError(f"sample must be a sequence of types, not one {type(sample).__name__}")
    frame = nw.from_native(sample, pass_through=True, eager_only=True, allow_series=True)
    if isinstance(frame, nw.Series):
        sample = frame.to_list()
    elif isinstance(frame, nw.DataFrame):
        sample = frame.rows() if frame.shape[1] > 1 else frame[:, 0].to_list()
    elif isinstance(sample, Tensor | np.ndarray):
        sample = sample.tolist()
    tally = Counter(map(_hashable, sample))
    if any(map(_is_missing, tally)):
        raise ValueError("sample has a missing value; drop it, or give it a type of its own")
    return tally


def _hashable(item: Any) -> Any:
    if isinstance(item, Tensor | np.ndarray):  # a tensor hashes by identity, not by value
        item = item.tolist()
    return tuple(map(_hashable, item)) if isinstance(item, list) else item


def _is_missing(item: Any) -> bool:
    if isinstance(item, tuple):
        return any(map(_is_missing, item))
    same = item == item  # False for NaN, and not a boolean at all for pandas' NA
    return item is None or not (isinstance(same, bool | np.bool_) and same)
