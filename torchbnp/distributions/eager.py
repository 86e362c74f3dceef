"""When Python may look at a tensor's values or memory."""

import torch
from torch import Tensor


def is_eager() -> bool:
    """Whether tensors hold real numbers now: nothing is being compiled or in ``torch.func``."""
    return not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())


def worth_a_branch(value: Tensor, work: int) -> bool:
    """Whether looking at ``value`` to pick a shortcut is safe, and cheap beside the ``work``."""
    return work > 1000 and value.is_cpu and is_eager() and not torch.jit.is_tracing()
