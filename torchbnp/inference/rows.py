"""Rows in memory, read in bounded chunks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchbnp.inference.data import Data
from torchbnp.inputs import as_seed
from torchbnp.ops.dispatch import FUSED_ROWS, rows_per_chunk

_SAMPLE_CELLS = {"cpu": 2**25}  # a tensor may be a memory map, of which half would not fit


@dataclass(frozen=True)
class Rows(Data):
    """``N x D`` rows, their weights unless all are 1, and any groups' numbers."""

    x: Tensor
    weights: Tensor | None = None
    groups: Tensor | None = None

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: slice | Tensor) -> "Rows":
        return self._map(lambda tensor: tensor[index])

    def to(self, device: torch.device) -> "Rows":
        return self._map(lambda tensor: tensor.to(device))

    def clone(self) -> "Rows":
        return self._map(torch.clone)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        weights, groups = (None if t is None else change(t) for t in (self.weights, self.groups))
        return Rows(change(self.x), weights, groups)

    @property
    def held(self) -> "Rows":
        return self

    @property
    def largest_sample(self) -> int:
        return max(2**12, _SAMPLE_CELLS.get(self.device.type, 2**28) // self.dim)

    @property
    def mass(self) -> float:
        return len(self) if self.weights is None else float(self.weights.sum())

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        x = torch.cat([part.x for part in parts])
        groups = [part.groups for part in parts if part.groups is not None]
        is_weighted = any(part.weights is not None for part in parts)
        weights = torch.cat([part.dense_weights() for part in parts]) if is_weighted else None
        return Rows(x, weights, torch.cat(groups) if groups else None)

    def dense_weights(self) -> Tensor:
        if self.weights is None:
            return self.x.new_ones(len(self), dtype=torch.float64)
        return self.weights

    def counted(self) -> "Rows":
        """Without the rows of weight zero, which may hold a fill value of any size."""
        return self if self.weights is None or self.weights.all() else self[self.weights > 0]

    def detach(self) -> "Rows":
        return replace(self, x=self.x.detach())

    def chunks(self, components: int) -> Iterator["Rows"]:
        most = rows_per_chunk(components + self.x.shape[1] // 4, self.x.device)
        parts = -(-len(self) // max(most, 2 * FUSED_ROWS))
        for part in range(parts):
            yield self[len(self) * part // parts : len(self) * (part + 1) // parts]

    def sample(self, size: int, generator: torch.Generator) -> "Rows":
        """At most ``size`` rows that stand for all, drawn evenly along the running weight."""
        if len(self) <= size:
            return self
        steps = torch.arange(size, dtype=torch.float64, device=self.x.device)
        positions = (steps + uniform(steps.shape, generator)) * (self.mass / size)
        if self.weights is None:
            return self[positions.long().clamp(max=len(self) - 1)]
        index = torch.searchsorted(self.weights.cumsum(0), positions).clamp(max=len(self) - 1)
        index, repeats = index.unique_consecutive(return_counts=True)
        return replace(self[index], weights=repeats.double() * min(1, self.mass / size))


def uniform(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Float64 draws from (0, 1]."""
    return 1 - torch.rand(shape, dtype=torch.float64, device=generator.device, generator=generator)


def make_generator(seed: int | None, device: torch.device) -> torch.Generator:
    """A private generator. With no seed it takes one from torch's global generator."""
    return torch.Generator(device).manual_seed(as_seed(seed))
