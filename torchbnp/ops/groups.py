"""The hot loops of grouped rows. Every table here is ``K x G``: components by groups."""

import torch
from torch import Tensor

from torchbnp.ops.dispatch import fused_form, is_fusable


def add_by_group(logits: Tensor, table: Tensor, groups: Tensor) -> Tensor:
    """``logits[..., n, k] + table[..., k, groups[n]]``, which may overwrite ``logits``."""
    if logits.mT.is_contiguous() and (fused := fused_form("groups", logits, 1, table)):
        fused.add_by_group(logits.mT, table.to(logits.dtype), groups)
        return logits
    return logits + table.to(logits.dtype).index_select(-1, groups).mT


def sum_by_group(total: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
    """Add ``... x N x K`` weights to their groups' columns of the float64 ``total``, in place."""
    flat = weights.mT.flatten(0, -2)
    if flat.is_contiguous() and (fused := fused_form("groups", flat.T, 1)):
        sums = total if total.is_contiguous() else total.new_zeros(total.shape)
        fused.sum_by_group(sums.view(len(flat), -1), flat, groups)
        return total if sums is total else total.add_(sums)
    if total.shape[-1] <= weights.shape[-1]:  # on a GPU, additions to so few cells would queue
        is_member = groups[:, None] == torch.arange(total.shape[-1], device=groups.device)
        return total.add_(weights.mT.double() @ is_member.double())
    return total.index_add_(-1, groups, weights.mT.double())


def tally(counts: Tensor, parents: Tensor, size: int, depth: int) -> Tensor:
    """``Σ_g clamp(counts[k, g] − j, 0, 1)`` over each parent's groups; ``K x size x depth``.

    For whole counts, that is the number of groups in which the count exceeds ``j``.
    """
    if depth == 1:
        filled = counts.new_zeros(len(counts), size).index_add_(1, parents, counts.clamp(max=1))
        return filled[..., None]
    if is_fusable(counts.mT, 1):
        from torchbnp.ops import groups_cpu

        whole, parts = groups_cpu.bin_counts(counts, parents, size, depth)
    else:
        floors = counts.floor().clamp_(max=depth)
        bins = floors.long().add_(parents * (depth + 1))
        whole, parts = counts.new_zeros(2, len(counts), size * (depth + 1))
        whole.scatter_add_(1, bins, torch.ones_like(floors))
        parts.scatter_add_(1, bins, counts - floors)
    whole, parts = (part.view(len(counts), size, depth + 1) for part in (whole, parts))
    return whole.sum(-1, keepdim=True) - whole.cumsum(-1)[..., :-1] + parts[..., :-1]
