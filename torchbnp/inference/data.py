"""What the training loop asks of its data, wherever that is kept."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchbnp.inference.ranks import ALONE, Ranks

if TYPE_CHECKING:
    from torchbnp.inference.rows import Rows


class Data(ABC):
    """Rows in memory, in a stream, or spread over ranks. Sizes are totals over all ranks."""

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def held(self) -> "Rows":
        """This rank's rows that are in memory: all of them, or else a uniform sample."""

    @property
    @abstractmethod
    def mass(self) -> float:
        """The rows' total weight."""

    @property
    @abstractmethod
    def largest_sample(self) -> int:
        """The most rows that :meth:`sample` should be asked for."""

    @abstractmethod
    def chunks(self, components: int) -> Iterator["Rows"]:
        """This rank's rows, in parts small enough to hold a number for each row and component."""

    @abstractmethod
    def sample(self, size: int, generator: torch.Generator) -> "Data":
        """At most about ``size`` rows in memory that stand for all."""

    @property
    def dim(self) -> int:
        return self.held.x.shape[1]

    @property
    def device(self) -> torch.device:
        return self.held.x.device

    @property
    def ranks(self) -> Ranks:
        """Those over which the sums of a pass are to be added."""
        return ALONE

    def is_steady(self) -> bool:
        """Whether every pass has seen the same rows, so that their objectives can be compared."""
        return True

    def with_past(self, table: Tensor, ids: Tensor) -> Tensor:
        """The table of a pass, plus that of any rows which are gone but still count."""
        return table

    def gathered(self, size: int, generator: torch.Generator) -> "Rows":
        """:meth:`sample`, whole on every rank."""
        mine = self.sample(size, generator).held
        return mine if self.ranks.size == 1 else mine.join(self.ranks.gather(mine.clone()))
