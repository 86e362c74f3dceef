"""Refusal of work that cannot fit in memory."""

import psutil
import torch

_NEGLIGIBLE = 2**26  # asking the system costs more than work this small


def available_memory(device: torch.device) -> int:
    """Bytes that torch can still allocate on ``device``."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available


def require_memory(size: float, device: torch.device, work: str, way_out: str) -> None:
    """Raise ``MemoryError`` unless ``size`` bytes are free, naming the work and the way out."""
    if size > _NEGLIGIBLE and size > (free := available_memory(device)):
        raise MemoryError(
            f"{work} needs {size / 1e9:,.1f} GB, but {device} has {free / 1e9:,.1f} GB free. "
            f"{way_out}"
        )
