"""Data of which each rank holds a part."""

import math
from collections.abc import Iterator

import torch

from torchbnp.inference.data import Data
from torchbnp.inference.ranks import Ranks
from torchbnp.inference.rows import Rows


class Shard(Data):
    """``own`` is this rank's part. Building one is a collective call."""

    def __init__(self, own: Data, ranks: Ranks) -> None:
        self.own, self._ranks = own, ranks
        lengths, masses, limits = zip(
            *ranks.gather((len(own), own.mass, own.largest_sample)), strict=True
        )
        self._length, self._mass = sum(lengths), sum(masses)
        # A sample is drawn in proportion, so a rank that holds only part of its rows limits it.
        self._largest = min(
            (int(most * self._mass / mass) for most, mass in zip(limits, masses, strict=True)),
        )

    def __len__(self) -> int:
        return self._length

    @property
    def held(self) -> Rows:
        return self.own.held

    @property
    def mass(self) -> float:
        return self._mass

    @property
    def largest_sample(self) -> int:
        return self._largest

    @property
    def ranks(self) -> Ranks:
        return self._ranks

    def is_steady(self) -> bool:
        return all(self.ranks.gather(self.own.is_steady()))

    def chunks(self, components: int) -> Iterator[Rows]:
        return self.own.chunks(components)

    def sample(self, size: int, generator: torch.Generator) -> "Shard":
        share = len(self.own) if size >= len(self) else math.ceil(size * self.own.mass / self.mass)
        return Shard(self.own.sample(share, generator), self.ranks)
