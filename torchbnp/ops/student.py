"""Draws from several of Student's t, in any order."""

import torch
from torch import Tensor

_FUSED_CELLS = 2**15


def draw_students(
    centres: Tensor,
    factors: Tensor,
    dof: Tensor,
    by_column: bool,
    labels: Tensor,
    generator: torch.Generator,
) -> Tensor:
    """``centre_k + F_k ε / χ`` for each label ``k``, with ``χ²`` of ``dof_k`` degrees of freedom.

    Args:
        centres: ``K x D``.
        factors: ``K x D x D`` and lower triangular, or ``K x D`` for diagonals.
        dof: ``K``.
        by_column: Whether each cell has its own ``χ``, and not each row.
        labels: ``N``.
        generator: The source of all randomness.
    """
    dim = centres.shape[1]
    if centres.is_cpu and len(labels) * dim >= _FUSED_CELLS:
        from torchbnp.ops import student_cpu

        return student_cpu.draw_students(centres, factors, dof, by_column, labels, generator)
    sizes = labels.bincount(minlength=len(centres)).tolist()
    rows = centres.new_empty(len(labels), dim)
    for k, places in enumerate(labels.argsort(stable=True).split(sizes)):
        if sizes[k]:
            half_dofs = (dof[k] / 2).repeat(sizes[k], dim if by_column else 1)
            chi = (2 * torch._standard_gamma(half_dofs, generator)).sqrt()
            noise = rows.new_empty(sizes[k], dim).normal_(generator=generator) / chi
            offsets = noise * factors[k] if factors.ndim == 2 else noise @ factors[k].T
            rows[places] = centres[k] + offsets
    return rows
