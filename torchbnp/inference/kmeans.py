"""Batched k-means, which proposes the first components and the parts of a split."""

import torch
from torch import Tensor

from torchbnp.inference.rows import uniform


def kmeans(
    points: Tensor, weights: Tensor, counts: tuple[int, ...], steps: int, generator: torch.Generator
) -> Tensor:
    """Lloyd's algorithm from k-means++ seeds (Arthur and Vassilvitskii 2007), in ``R`` runs.

    Args:
        points: ``... x R x N x D``, where ``R`` may be 1.
        weights: ``... x R x N``.
        counts: The number of clusters in each run.
        steps: How many times to move the centres.
        generator: For the seeds.

    Returns:
        ``... x R x N x max(counts)``: a one in each point's cluster.
    """
    centres = _seeds(points, weights, max(counts), generator)
    unused = points.new_tensor([[0] * n + [torch.inf] * (max(counts) - n) for n in counts])
    for step in range(steps + 1):
        scores = points @ centres.mT - (centres.square().sum(-1) / 2 + unused)[..., None, :]
        nearest = scores.argmax(-1, keepdim=True)
        if step < steps:
            members = scores.zero_().scatter_(-1, nearest, weights[..., None])
            centres = members.mT @ points / members.sum(-2)[..., None].clamp(min=1e-300)
    return scores.zero_().scatter_(-1, nearest, 1.0)


def _seeds(points: Tensor, weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Each seed is drawn in proportion to weight times squared distance from those before it."""
    lengths = points.square().sum(-1).expand_as(weights)
    nearest, seeds = None, []
    for draw in uniform((count, *weights.shape[:-1], 1), generator):
        running = (weights if nearest is None else weights * nearest).cumsum(-1)
        index = torch.searchsorted(running, draw * running[..., -1:])
        seeds.append(points.take_along_dim(index[..., None], -2))
        distances = (lengths + lengths.gather(-1, index)).sub_(
            (points @ seeds[-1].mT)[..., 0], alpha=2
        )
        nearest = (
            distances.clamp_(min=0) if nearest is None else nearest.minimum(distances.clamp_(min=0))
        )
    return torch.cat(seeds, -2)
