"""Arguments other than the data."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from torchbnp.inputs.tables import as_table


class NotFittedError(RuntimeError):
    """A model was asked for a result before it had seen data."""


def as_weights(weights: Any, rows: Tensor, name: str = "sample_weight") -> Tensor | None:
    """Read one non-negative weight for each of ``rows``, as float64 on their device."""
    if weights is None:
        return None
    values = as_table(weights, name, width=1).values[:, 0].detach()
    if len(values) != len(rows):
        raise ValueError(f"{name} has {len(values)} entries for {len(rows)} rows")
    if values.min() < 0:
        row = int(values.argmin())
        raise ValueError(f"{name} is negative in row {row}: {float(values[row]):g}")
    if values.max() == 0:
        raise ValueError(f"{name} is zero in every row")
    return values.to(rows.device, torch.float64)


def as_count(value: Any, name: str, minimum: int = 1) -> int:
    """Read a whole-number argument that has a lower limit."""
    if isinstance(value, Tensor) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def as_tolerance(tolerance: float) -> float:
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be finite and non-negative, not {tolerance}")
    return float(tolerance)


def as_half_life(half_life: float | None, unit: str) -> float | None:
    if half_life is not None and not 0 < half_life < math.inf:
        raise ValueError(f"half_life must be a positive number of {unit}, not {half_life}")
    return None if half_life is None else float(half_life)


def as_seed(seed: Any) -> int:
    """Read a seed. With none, take one from torch's global generator."""
    return int(torch.randint(2**62, ())) if seed is None else as_count(seed, "seed", minimum=0)
