"""Corpora drawn from known topics."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse


class Planted(NamedTuple):
    counts: sparse.csr_array
    topics: np.ndarray
    shares: np.ndarray


def planted(size, documents=600, words=200, length=100, *, beta=1.5, eta=0.05, seed=0):
    rng = np.random.default_rng(seed)
    topics = rng.dirichlet(np.full(words, eta), size)
    shares = rng.dirichlet(np.full(size, beta / size), documents)
    return Planted(draw(shares, topics, length, seed), topics, shares)


def draw(shares, topics, length, seed):
    cells = shares @ topics
    rng = np.random.default_rng([seed, 1])
    return sparse.csr_array(rng.multinomial(length, cells / cells.sum(1, keepdims=True)))


def disjoint(groups=3, documents=60, words=10, length=30, seed=0):
    """Document ``d`` has only words of group ``d mod groups``."""
    topics = np.kron(np.eye(groups), np.full(words, 1 / words))
    return draw(np.eye(groups)[np.arange(documents) % groups], topics, length, seed)


def distances(model, topics):
    """The total variation from each true topic to the nearest of the model's."""
    found = model.topics.cpu().double()
    return torch.cdist(torch.as_tensor(topics), found, p=1).amin(1) / 2
