"""Data that is read again for every pass, and never held whole."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch

from torchbnp.inference.data import Data
from torchbnp.inference.rows import Rows, uniform
from torchbnp.memory import available_memory

_HELD_CELLS, _HELD_ROWS = 2**22, 2**12
_DEVICE_SHARE = 1 / 64  # cells for each free byte of a GPU


def block_cells(device: torch.device) -> int:
    """The cells that are worth a transfer and a few kernels."""
    return 2**20 if device.type == "cpu" else 2**24


def most_held(dim: int, device: torch.device) -> int:
    """The rows of a stream that stay in memory. A GPU is far faster if it can keep them all."""
    cells = _HELD_CELLS if device.type == "cpu" else available_memory(device) * _DEVICE_SHARE
    return max(_HELD_ROWS, int(cells) // dim)


class Stream(Data):
    """Building one makes a first pass, which counts the rows and keeps a sample of them.

    Args:
        batches: Starts a pass. A batch need stay valid only until the next is asked for.
        device: Where the rows are wanted.
        generator: For the sample.
        may_vary: Whether passes could differ, as a loader's do if it augments its rows.
    """

    def __init__(
        self,
        batches: Callable[[], Iterable[Rows]],
        device: torch.device,
        generator: torch.Generator,
        may_vary: bool,
    ) -> None:
        self._batches, self._device, self._may_vary = batches, device, may_vary
        self._length, self._mass, self._is_steady = 0, 0.0, True
        self._checksum: float | None = None
        kept: list[Rows] = []
        chance, most = 1.0, 0

        def thinned(rows: Rows, chance: float) -> Rows:
            return rows[(uniform((len(rows),), generator) <= chance).nonzero()[:, 0]]

        for block in self._blocks():
            self._length, self._mass = self._length + len(block), self._mass + block.mass
            most = most or most_held(block.dim, device)
            kept.append(thinned(block, chance))
            while sum(map(len, kept)) > most:
                kept, chance = [thinned(rows, 0.75) for rows in kept], 0.75 * chance
        self._held = Rows.join(kept)

    def __len__(self) -> int:
        return self._length

    @property
    def held(self) -> Rows:
        return self._held

    @property
    def mass(self) -> float:
        return self._mass

    @property
    def largest_sample(self) -> int:
        return len(self._held)

    def holding(self, rows: Rows) -> "Stream":
        """With its sample replaced."""
        self._held = rows
        return self

    def is_steady(self) -> bool:
        return self._is_steady

    def chunks(self, components: int) -> Iterator[Rows]:
        for block in self._blocks():
            yield from block.chunks(components)

    def sample(self, size: int, generator: torch.Generator) -> Rows:
        return self._held.sample(size, generator)

    def _blocks(self) -> Iterator[Rows]:
        """The batches, joined into blocks worth a transfer and a kernel each."""
        checksum = torch.zeros((), dtype=torch.float64, device=self._device)
        for block in _transferred(_joined(self._batches(), self._device), self._device):
            if self._may_vary:
                checksum = checksum + block.x.abs().nansum(dtype=torch.float64)
            yield block
        self._checksum = float(checksum) if self._checksum is None else self._checksum
        self._is_steady &= math.isclose(self._checksum, checksum, rel_tol=1e-11)


def _joined(batches: Iterable[Rows], device: torch.device) -> Iterator[Rows]:
    pending: list[Rows] = []
    cells, enough = 0, block_cells(device)
    for batch in filter(len, batches):
        cells += batch.x.numel()
        if 2 * cells < enough:
            pending.append(batch.clone())
        else:
            yield Rows.join([*pending, batch]) if pending else batch
            pending, cells = [], 0
    if pending:
        yield Rows.join(pending)


def _transferred(blocks: Iterable[Rows], device: torch.device) -> Iterator[Rows]:
    """Each block is read, and copied on a stream of its own, while a GPU works on the last."""
    if device.type != "cuda":
        yield from (block.to(device) for block in blocks)
        return
    working, copying = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    in_flight: list[torch.cuda.Event] = []
    for block in blocks:
        if block.x.is_cpu:
            if len(in_flight) > 1:  # or a quick reader would fill the GPU with waiting blocks
                in_flight.pop(0).synchronize()
            with torch.cuda.stream(copying):
                block = block.to(device)
            for tensor in (block.x, block.weights, block.groups):
                if tensor is not None:
                    tensor.record_stream(working)
        yield block.to(device)
        in_flight = [*in_flight[-1:], working.record_event()]
