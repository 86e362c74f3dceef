"""What the Triton kernels share."""

from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

# Inside a kernel, everything but a constant is a `tl.tensor`. These names say what it holds.
Pointer: TypeAlias = tl.tensor
Size: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor

_PROGRAMS = 2048  # enough for several waves on a large GPU


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **options: Any) -> None:
    """Run ``kernel`` on the device of its first argument, which need not be the current one."""
    with torch.cuda.device_of(first):
        kernel[grid](first, *args, **options)


def segment_length(size: int, programs: int, unit: int) -> int:
    """A multiple of ``unit``: how much of a sum of ``size`` terms to give each program.

    Each of ``programs`` is repeated for every segment and writes a partial sum of its own, so
    that the GPU is full, and results do not depend on the order in which programs run.
    """
    return unit * triton.cdiv(size, unit * triton.cdiv(_PROGRAMS, programs))
