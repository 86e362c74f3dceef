"""The fused CPU form of ``student.draw_students``, on NumPy's faster samplers."""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

Array = np.ndarray[Any, Any]


def draw_students(
    centres: Tensor, factors: Tensor, dof: Tensor, by_column: bool, labels: Tensor,
    generator: torch.Generator,
) -> Tensor:  # fmt: skip
    source = np.random.Generator(
        np.random.SFC64(int(torch.randint(2**62, (), generator=generator)))
    )
    rows = np.empty((len(labels), centres.shape[1]))
    columns = factors.mT if factors.ndim == 3 else factors[:, None]
    arrays = [t.detach().contiguous().numpy() for t in (centres, columns, dof / 2, labels)]
    _draw(source, by_column, rows, *arrays)
    return torch.from_numpy(rows)


@njit(cache=True, error_model="numpy")
def _draw(
    source: Any, by_column: bool, rows: Array, centres: Array, columns: Array, half_dofs: Array,
    labels: Array,
) -> None:  # fmt: skip
    dim, gain = rows.shape[1], 1.0
    for n, k in enumerate(labels):
        for j in range(dim):
            rows[n, j] = centres[k, j]
        for j in range(dim):
            if by_column or j == 0:
                gain = 1 / np.sqrt(2 * max(source.standard_gamma(half_dofs[k]), 1e-300))
            noise = gain * source.standard_normal()
            if columns.shape[1] == 1:
                rows[n, j] += noise * columns[k, 0, j]
            else:
                for i in range(np.uint64(j), np.uint64(dim)):
                    rows[n, i] += noise * columns[k, j, i]
