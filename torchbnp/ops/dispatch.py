"""How much to take at once, and when a fused CPU form is worth loading."""

import torch
from torch import Tensor

# Below both of these, a whole fit takes less time than loading Numba does.
FUSED_ROWS = 2048
_FUSED_PRODUCTS = 2**22


def is_fusable(rows: Tensor, products: int, *others: Tensor) -> bool:
    """Whether ``rows`` is a CPU matrix with enough work, at ``products`` a row, and no gradient."""
    return (
        rows.ndim == 2
        and (len(rows) >= FUSED_ROWS or len(rows) * products >= _FUSED_PRODUCTS)
        and rows.is_cpu
        and not any(tensor.requires_grad for tensor in (rows, *others))
    )


def rows_per_chunk(width: int, device: torch.device) -> int:
    """Rows of ``width`` numbers that stay in a CPU's cache, or that keep a GPU busy."""
    return max(1, (2**20 if device.type == "cpu" else 2**26) // width)
