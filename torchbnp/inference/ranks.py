"""The processes that share a fit. For one process, every call here does nothing."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """Every rank of ``group`` must make the same calls, in the same order.

    Args:
        group: A ``torch.distributed`` process group. ``None`` is this process alone, whatever
            groups are open.
        device: Where tensors from other ranks arrive.
    """

    group: Any = None
    device: torch.device = torch.device("cpu")

    def __post_init__(self) -> None:
        if self.group is not None and not isinstance(self.group, dist.ProcessGroup):
            raise TypeError(
                "process_group must be a group that this rank is in, such as "
                f"torch.distributed.group.WORLD, not {self.group!r}"
            )

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    def sum(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Each tensor's sum over the ranks, in one message. All ranks get the same bits."""
        if self.group is None:
            return tensors
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        flat = flat.cuda() if flat.is_cpu and dist.get_backend(self.group) == "nccl" else flat
        dist.all_reduce(flat, group=self.group)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return tuple(part.view(t.shape).to(t) for part, t in zip(parts, tensors, strict=True))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the ranks' order. Values may differ in shape."""
        if self.group is None:
            return [value]
        packed: list[Any] = [None] * self.size
        with self._on_device():
            dist.all_gather_object(packed, _pack(value), self.group)
        return list(map(self._unpack, packed))

    def from_first(self, work: Callable[[], T]) -> T:
        """What ``work`` returns or raises on the first rank, which alone runs it.

        Whatever is random, or could round differently on another machine, is decided this way.
        """
        if self.group is None:
            return work()
        packed: list[Any] = [None]
        if self.rank == 0:
            try:
                packed = [_pack((work(), None))]
            except Exception as error:
                packed = [_pack((None, error))]
        with self._on_device():
            dist.broadcast_object_list(packed, group=self.group, group_src=0)
        value, failure = self._unpack(packed[0])
        if failure is not None:
            raise failure
        return value

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block with no collective call, whose failure on any rank is raised on all."""
        try:
            yield
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.gather("")):
            if failure:
                raise RuntimeError(f"rank {rank} failed with {failure}")

    def _on_device(self) -> Any:
        return torch.cuda.device(self.device if self.device.type == "cuda" else -1)

    def _unpack(self, packed: bytes) -> Any:
        return torch.load(io.BytesIO(packed), map_location=self.device, weights_only=False)


ALONE = Ranks()


def _pack(value: Any) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()
