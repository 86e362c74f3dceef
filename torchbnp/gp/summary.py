"""A fitted model in words, in the user's units."""

import torch

from torchbnp.gp.data import Data
from torchbnp.gp.kernels.composite import CompositeKernel
from torchbnp.gp.process import Process
from torchbnp.inputs import Columns


@torch.no_grad()
def summary(process: Process, data: Data, columns: Columns | None) -> str:
    """The covariance of the targets as a sum, one term a line."""
    kernel, scale = process.kernel, float(process.scale)
    if isinstance(kernel, CompositeKernel):
        lines = kernel.describe(scale, columns or [f"x{d}" for d in range(data.x.shape[1])])
    else:
        lines = [f"{scale:.3g}² × {type(kernel).__name__}"]
    deviation = process.noise(data).mean().sqrt()
    noise = f"{deviation:.3g}² × noise" + (", on average" if data.has_row_noise else "")
    return f"GPRegression on {len(data.y):,} rows\n    " + "\n  + ".join([*lines, noise])
