"""Gaussian mixtures whose true components are known, for tests and benchmarks."""

import numpy as np


def separated_centres(count, dim, separation, rng):
    """Random centres that are at least ``separation`` apart, and packed about that closely."""
    centres, radius = np.empty((0, dim)), separation / (4 * dim**0.5)
    while len(centres) < count:
        candidates = radius * rng.normal(size=(200, dim))
        gaps = np.linalg.norm(candidates[:, None] - centres, axis=-1).min(1, initial=np.inf)
        if gaps.max() >= separation:
            centres = np.vstack([centres, candidates[np.argmax(gaps >= separation)]])
        else:
            radius *= 1.1
    return centres


def planted(sizes, dim, seed=0, separation=8.0, correlation=0.0):
    """Shuffled rows and labels. ``separation`` is in standard deviations along the gap."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x = rng.normal(size=(len(labels), dim))
    x += separated_centres(len(sizes), dim, separation, rng)[labels]
    if correlation:
        x = x @ np.linalg.cholesky(correlation + (1 - correlation) * np.eye(dim)).T
    return x, labels


def planted_groups(sizes, count, dim, seed=0, separation=8.0, concentration=2.0):
    """Shuffled rows, their groups and labels, and each group's ``Dirichlet`` weights."""
    rng = np.random.default_rng(seed)
    weights = rng.dirichlet(np.full(count, concentration / count), len(sizes))
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    labels = (rng.random((len(groups), 1)) > weights.cumsum(1)[groups, :-1]).sum(1)
    x = rng.normal(size=(len(groups), dim)) + separated_centres(count, dim, separation, rng)[labels]
    return x, groups, labels, weights
