"""Checked training data."""

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbnp.inputs import as_table


class Data(NamedTuple):
    """Float64 rows of one output: ``x`` is ``N x D``, ``y`` is ``N``.

    ``noise`` is a known variance: a scalar for all rows, ``N`` of them, or None if it is learned.
    """

    x: Tensor
    y: Tensor
    noise: Tensor | None = None

    @property
    def has_row_noise(self) -> bool:
        return self.noise is not None and self.noise.ndim == 1

    def take(self, index: Tensor | slice) -> "Data":
        noise = self.noise[index] if self.noise is not None and self.noise.ndim else self.noise
        return Data(self.x[index], self.y[index], noise)

    def observed(self) -> "Data":
        """A copy of the rows that have a target."""
        return self.take(~self.y.isnan())

    def extended(self, more: "Data") -> "Data":
        """These rows, then ``more``. Without noise of their own, they share ours."""
        noise = self.noise
        if noise is not None and more.noise is not None and not _same_scalar(noise, more.noise):
            noise = torch.cat([noise.expand_as(self.y), more.noise.expand_as(more.y)])
        return Data(torch.cat([self.x, more.x]), torch.cat([self.y, more.y]), noise)


def read_outputs(x: Tensor, y: Any, noise_variance: Any, outputs: int | None = None) -> list[Data]:
    """Pair ``x`` with each column of ``y``, which may hold NaN."""
    targets = as_table(y, "y", width=outputs, allow_nan=True).values.to(x.device, torch.float64)
    if len(targets) != len(x):
        raise ValueError(f"x has {len(x)} rows, but y has {len(targets)}")
    noises = read_noise(noise_variance, len(x), targets.shape[1], x.device, ~targets.isnan())
    return [Data(x, *pair) for pair in zip(targets.unbind(1), noises, strict=True)]


def read_noise(
    value: Any, rows: int, outputs: int, device: torch.device, needed: Tensor | None = None
) -> list[Tensor | None]:
    """Each output's variance, from a scalar, one for each row, or one for each row and output."""
    if value is None:
        return [None] * outputs
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0
    table = as_table([value] if is_scalar else value, "noise_variance", allow_nan=True).values
    if not is_scalar and table.shape not in ((rows, 1), (rows, outputs)):
        raise ValueError(
            f"noise_variance must be one number, or one for each of the {rows} rows, "
            f"but has shape {tuple(table.shape)}"
        )
    table = table.detach().to(device, torch.float64, copy=True).expand(-1, outputs)
    invalid = ~(table >= 0) if needed is None else ~(table >= 0) & needed
    if invalid.any():
        raise ValueError(f"noise_variance is negative or NaN in row {int(invalid.nonzero()[0, 0])}")
    return list((table[0] if is_scalar else table.mT).unbind())


def centre_and_scale(values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and deviation along the rows. A constant's scale is its size, or else 1."""
    deviation, centre = torch.std_mean(values, dim=0, correction=0)
    size = centre.abs()
    varies = deviation > 1e-15 * size
    return centre, torch.where(varies, deviation, torch.where(size > 0, size, 1.0))


def _same_scalar(a: Tensor, b: Tensor) -> bool:
    return a.ndim == b.ndim == 0 and bool(a == b)
