"""The covariance that clusters share, estimated before any cluster is known."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

_NEIGHBOURS, _CANDIDATES = 6, 4096
_ROUNDS = 2
_MARGIN = 1.25  # over the largest eigenvalue that chance would give
_NOT_NORMAL = 0.003  # squared Wasserstein distance from a normal law, beyond that of chance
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
    for _ in range(_ROUNDS):
        residuals = z - _neighbourhood_means(z, _evened(points))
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


def _evened(points: Tensor) -> Tensor:
    """Principal components, with those that are large but look normal shrunk to the usual size.

    They hold either noise, or so many clusters that together they still tell them apart.
    """
    rows, centred = len(points), (points - points.mean(0)).float()
    values, vectors = torch.linalg.eigh(centred.T @ centred / rows)
    scores, usual = centred @ vectors, values[-rows:].median().clamp(min=_LEAST * values.mean())
    large = (values > usual).nonzero()[:, 0]
    quantiles = torch.special.ndtri((torch.arange(rows).to(scores) + 0.5) / rows)
    ordered = (scores.T[large] * values[large, None].rsqrt()).sort().values
    is_normal = (ordered - quantiles).square().mean(1) < _NOT_NORMAL + 6 / rows
    scores[:, large] *= (usual / values[large]).sqrt().where(is_normal, 1)
    return scores


def _neighbourhood_means(z: Tensor, points: Tensor) -> Tensor:
    """Neighbours are by angle, under which no row is everyone's neighbour for being central."""
    unit, step = normalize(points).float(), -(-len(z) // _CANDIDATES)
    candidates, found = torch.arange(0, len(z), step, device=z.device), []
    for own in torch.arange(len(z), device=z.device).split(1024):
        cosines = unit[own] @ unit[::step].T
        nearest = cosines.masked_fill_(cosines > 1 - 1e-5, -2).topk(_NEIGHBOURS).indices
        found.append(z[candidates[nearest]].mean(1))
    return torch.cat(found)
