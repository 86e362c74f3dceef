"""How much to take at once, and when a fused form is worth loading."""

import os
import shutil
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

# Below both of these, a whole fit takes less time than loading Numba or Triton does.
FUSED_ROWS = 2048
_FUSED_PRODUCTS = 2**22


def is_fusable(rows: Tensor, products: int, *others: Tensor) -> bool:
    """Whether ``rows`` is a CPU matrix with enough work, at ``products`` a row, and no gradient."""
    return rows.is_cpu and _is_worth_fusing(rows, products, others)


def fused_form(name: str, rows: Tensor, products: int, *others: Tensor) -> ModuleType | None:
    """For a loop that is fused on both kinds of device, its module, if the work suits it."""
    suits = _is_worth_fusing(rows, products, others) and can_fuse(rows.device)
    return fused_module(name, rows.device) if suits else None


def fused_module(name: str, device: torch.device) -> ModuleType:
    """``ops.<name>_cpu`` or ``ops.<name>_cuda``. Numba and Triton load only when first needed."""
    return import_module(f"{__package__}.{name}_{device.type}")


@cache
def can_fuse(device: torch.device) -> bool:
    """True of a CPU, and of an NVIDIA GPU from Ampere on where Triton can build its launchers."""
    if device.type != "cuda" or torch.version.cuda is None:
        return device.type == "cpu"
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    is_recent = torch.cuda.get_device_capability(device)[0] >= 8
    return is_recent and has_compiler and find_spec("triton") is not None


def rows_per_chunk(width: int, device: torch.device) -> int:
    """Rows of ``width`` numbers that stay in a CPU's cache, or that keep a GPU busy."""
    return max(1, (2**20 if device.type == "cpu" else 2**26) // width)


def _is_worth_fusing(rows: Tensor, products: int, others: tuple[Tensor, ...]) -> bool:
    return (
        rows.ndim == 2
        and (len(rows) >= FUSED_ROWS or len(rows) * products >= _FUSED_PRODUCTS)
        and not any(tensor.requires_grad for tensor in (rows, *others))
    )
