"""The covariance that clusters share, estimated before any cluster is known."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

_NEIGHBOURS, _CANDIDATES = 6, 4096
_MARGIN = 1.25  # over the largest eigenvalue that chance would give
# In each round, the squared Wasserstein distance from a normal law, beyond that of chance, within
# which a direction may be noise. At first the principal directions mix noise and clusters.
_NOT_NORMAL = 0.003, 0.05
# Bins, and a depth in the roots of their counts, which chance varies by a half.
_VALLEY, _CLEAR_VALLEY = (32, 2.0), (64, 3.0)
_SHARPENINGS = 6
_TELLING, _NARROW = 0.25, (0.05, 0.5)  # variances between and within cells, over the usual one
_LEAST = 1e-4  # of the mean variance


def noise_shape(z: Tensor) -> tuple[Tensor, bool]:
    """The covariance within clusters of ``N x D`` rows, up to a factor, and if it has correlations.

    In many dimensions a row's neighbours are from its cluster, but are hardly nearer to it than
    the cluster's other rows are, so its offset from their mean is mostly its own noise. A
    direction that dominates the distances would be understated, so each round evens those out.
    Eigenvalues that chance explains (Marchenko and Pastur 1967) are replaced by their mean.
    """
    (rows, dim), points = z.shape, z
    if rows < 3 * _NEIGHBOURS:
        return torch.eye(dim, dtype=z.dtype, device=z.device), False
    for leeway in _NOT_NORMAL:
        residuals = z - _neighbourhood_means(z, _evened(points, leeway))
        second = residuals.T @ residuals / rows
        variances = second.diagonal()
        scale = (variances + _LEAST * variances.mean() + 1e-30).sqrt()
        values, vectors = torch.linalg.eigh(second / scale.outer(scale))
        means = values.cumsum(0) / torch.arange(1, dim + 1, device=z.device)
        is_chance = values <= _MARGIN * (1 + (dim / rows) ** 0.5) ** 2 * means + _LEAST
        bulk = int(is_chance.nonzero().max()) + 1
        if bulk == dim:
            return scale.square().diag(), False
        values = torch.cat([means[bulk - 1].expand(bulk), values[bulk:]]).clamp(min=_LEAST)
        points = (z / scale) @ (vectors * values.rsqrt())
    return scale[:, None] * ((vectors * values) @ vectors.T) * scale, True


def narrowing(whitened: Tensor, members: Tensor) -> Tensor:
    """A ``D x D`` covariance that is the identity, but small where the cells of k-means are narrow.

    Where clusters are faint, some of a row's neighbours are from others, and so the shape takes in
    part of their gaps. The ``N x C`` cells show that, and better each time that they are redrawn.
    """
    points, weights = whitened - whitened.mean(0), members.sum(1, keepdim=True) / members.sum()
    members = members / members.sum()
    for _ in range(_SHARPENINGS):
        members = members[:, members.sum(0) > 0]
        sizes = members.sum(0)[:, None]
        centres = members.T @ points / sizes
        residuals = (points - centres[members.argmax(1)]) * weights.sqrt()
        usual = residuals.square().sum() / points.shape[1] + 1e-30
        _, spreads, axes = torch.linalg.svd(centres * sizes.sqrt(), full_matrices=False)
        axes = axes[spreads.square() > _TELLING * usual].T
        values, vectors = torch.linalg.eigh((residuals @ axes).T @ (residuals @ axes) / usual)
        values, axes = values.clamp(min=_NARROW[0]).where(values < _NARROW[1], 1), axes @ vectors
        slopes = centres + (centres @ axes * (1 / values - 1)) @ axes.T
        nearest = (points @ slopes.T - (centres * slopes).sum(1) / 2).argmax(1, keepdim=True)
        members = torch.zeros_like(members).scatter_(1, nearest, weights)
    return torch.eye(len(axes)).to(axes) + (axes * (values - 1)) @ axes.T


def _evened(points: Tensor, leeway: float) -> Tensor:
    """Principal components, with those that are large but show no gap shrunk to the usual size.

    They hold either noise, or so many clusters that together they still tell them apart.
    """
    rows, centred = len(points), (points - points.mean(0)).float()
    values, vectors = torch.linalg.eigh(centred.T @ centred / rows)
    scores, usual = centred @ vectors, values[-rows:].median().clamp(min=_LEAST * values.mean())
    large = (values > usual).nonzero()[:, 0]
    quantiles = torch.special.ndtri((torch.arange(rows).to(scores) + 0.5) / rows)
    ordered = (scores.T[large] * values[large, None].rsqrt()).sort().values
    is_normal = (ordered - quantiles).square().mean(1) < leeway + 6 / rows
    is_normal &= _valleys(ordered, *_VALLEY) == 0
    scores[:, large] *= (usual / values[large]).sqrt().where(is_normal, 1)
    valleys = _valleys(ordered, *_CLEAR_VALLEY)
    if valleys.count_nonzero() == 1 < valleys.sum():  # clusters in a row differ in angle from above
        return pad(scores, (0, 1), value=float(scores.square().sum(1).mean().sqrt()))
    return scores


def _valleys(ordered: Tensor, bins: int, depth: float) -> Tensor:
    """For each row of sorted standard scores, the dips of that depth in its histogram."""
    edges = torch.linspace(-4, 4, bins + 1).to(ordered).repeat(len(ordered), 1)
    heights = torch.searchsorted(ordered.contiguous(), edges).diff().sqrt()
    left, right = heights.cummax(1).values, heights.flip(1).cummax(1).values.flip(1)
    return ((left.minimum(right) - heights > depth).int().diff() > 0).sum(1)


def _neighbourhood_means(z: Tensor, points: Tensor) -> Tensor:
    """Neighbours are by angle, under which no row is everyone's neighbour for being central."""
    unit, step = normalize(points), -(-len(z) // _CANDIDATES)
    candidates, found = torch.arange(0, len(z), step, device=z.device), []
    for own in torch.arange(len(z), device=z.device).split(1024):
        cosines = unit[own] @ unit[::step].T
        nearest = cosines.masked_fill_(cosines > 1 - 1e-5, -2).topk(_NEIGHBOURS).indices
        found.append(z[candidates[nearest]].mean(1))
    return torch.cat(found)
