"""Projection pursuit for a gap that k-means misses.

Between two long parallel clusters the gap is not the direction of most variance, but it is the
least Gaussian one. Fixed-point iterations find such directions (Hyvärinen 1999).
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

_PRINCIPAL, _RANDOM, _SKEWED = 8, 8, 4  # starts: principal axes, then two kinds of random ones
_STEPS = 10
_LLOYD_STEPS = 3
_FARTHEST = 8
_TAIL = 4.0  # standard deviations


def whitened(points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """``P x M x D`` points with no mean and unit covariance, and their ``P x M x 1`` shares."""
    shares = (weights / weights.sum(-1, keepdim=True).clamp(min=1e-300))[..., None]
    centred = points - shares.mT @ points
    variances, axes = torch.linalg.eigh((centred * shares).mT @ centred)
    scales = variances.maximum(1e-12 * variances[:, -1:] + 1e-300).rsqrt()
    # Directions need no more than float32. Padding may lie anywhere, and so is zeroed.
    return (centred @ (axes * scales[:, None])).where(shares > 0, 0).float(), shares.float()


def peel(z: Tensor, shares: Tensor) -> Tensor:
    """As :func:`bisect`, for a cluster too rare to show in any moment.

    Each of the farthest points gives a direction, which then moves to the mean of its tail.
    """
    farthest = z.square().sum(-1).topk(min(_FARTHEST, z.shape[1])).indices
    centres = z.take_along_dim(farthest[..., None], 1)
    for _ in range(_LLOYD_STEPS):
        sides = (normalize(centres, dim=-1) @ z.mT > _TAIL).float()
        tails = (sides @ shares).clamp(min=1e-30)
        centres = sides @ (z * shares) / tails
    return _best(sides, tails * (centres.square().sum(-1, True) / 2 + tails.log()))


def bisect(z: Tensor, shares: Tensor, generator: torch.Generator) -> Tensor:
    """Cut each set of points in two along the direction where they look most like two clusters.

    Args:
        z: ``P x M x D``, from :func:`whitened`.
        shares: Likewise.
        generator: For the starts.

    Returns:
        ``P x M x 2``: a one on each point's side.
    """
    dim = z.shape[-1]
    principal = torch.eye(dim, device=z.device, dtype=z.dtype)[-_PRINCIPAL:].expand(len(z), -1, -1)
    random = z.new_empty(len(z), min(dim, _RANDOM) + _SKEWED, dim).normal_(generator=generator)
    directions, weighted = torch.cat([principal, random], 1), z * shares
    for _ in range(_STEPS):
        projections = normalize(directions, dim=-1, out=directions) @ z.mT
        # The contrast cos(1.5 u) sees clusters of like size, and u³ sees a small one.
        waves, squares = 1.5 * projections[:, :-_SKEWED], projections[:, -_SKEWED:].square()
        even = waves.sin() @ weighted - 1.5 * (waves.cos() @ shares) * directions[:, :-_SKEWED]
        directions = torch.cat([even, squares @ weighted], 1)

    # With few points the iteration can lose a principal axis that already shows the gap.
    return _best(*_two_means(torch.cat([projections, principal @ z.mT], 1), shares))


def _best(sides: Tensor, gains: Tensor) -> Tensor:
    side = sides.take_along_dim(gains.argmax(1, keepdim=True), 1).mT
    return torch.cat([side, 1 - side], -1).double()


def _two_means(projections: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Sides for standardised ``P x R x M`` projections, and each cut's gain in nats a point."""
    threshold = torch.zeros_like(projections[..., :1])
    for _ in range(_LLOYD_STEPS):
        sides = (projections > threshold).float()
        upper = (sides @ shares).clamp(1e-6, 1 - 1e-6)
        moment = (sides * projections) @ shares
        threshold = (moment / upper - moment / (1 - upper)) / 2
    within = (1 - moment.square() / (upper * (1 - upper))).clamp(min=1e-6)
    return sides, upper * upper.log() + (1 - upper) * (1 - upper).log() - within.log() / 2
