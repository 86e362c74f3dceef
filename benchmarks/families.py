"""Families and missing cells: python -m benchmarks.families [parts]."""

import warnings

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer
from sklearn.metrics import adjusted_rand_score

from benchmarks.harness import best_time, main, print_table, timed
from tests.planted import planted
from torchbnp import DPMixture


def embeddings(rows, dim, clusters, seed=0, cosine=0.6, decay=0.0):
    """Unit rows whose cosine with their cluster's centre is about ``cosine``.

    All centres share a direction, as a text model's do. With ``decay``, the noise along a random
    basis has deviations that fall as that power of the rank.
    """
    rng = np.random.default_rng(seed)
    labels = rng.choice(clusters, rows, p=rng.dirichlet(np.full(clusters, 5.0)))
    centres = rng.normal(size=(clusters, dim)) + 0.5 * rng.normal(size=dim)
    centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    noise = rng.standard_normal((rows, dim), np.float32)
    spread = np.arange(1, dim + 1) ** -decay
    basis = np.linalg.qr(rng.normal(size=(dim, dim)))[0] * (spread / np.linalg.norm(spread))
    x = noise @ (np.sqrt(cosine**-2 - 1) * basis.T).astype(np.float32)
    x += centres.astype(np.float32)[labels]
    return x / np.linalg.norm(x, axis=1, keepdims=True), labels


def with_gaps(x, share, seed=0):
    return np.where(np.random.default_rng(seed + 1000).random(x.shape) < share, np.nan, x)
