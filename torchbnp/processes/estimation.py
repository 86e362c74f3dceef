"""Maximum-likelihood estimates of an urn's parameters from the counts of its types."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize, special

from torchbnp.distributions.special import harmonic


class Estimate(NamedTuple):
    """The parameters of a Pitman–Yor urn."""

    concentration: float
    discount: float


def estimate_urn(counts: np.ndarray, discount: float | None) -> Estimate:
    """Maximise ``Π_{j<K} (α + j·d) Π_k (1 − d)_{n_k − 1} / (α + 1)_{n − 1}``, the likelihood.

    A ``discount`` that is given stays fixed. With one type the maximum is at ``α = −d``, and
    with no repeats it is at ``α = ∞``.
    """
    draws, types = int(counts.sum()), len(counts)
    if draws < 2:
        raise ValueError("estimating a concentration takes at least two draws")
    if types in (1, draws):
        return Estimate(math.inf if types > 1 else 0.0 - (discount or 0), discount or 0.0)
    openings = np.arange(types - 1)  # j − 1, because the unknown is α + d, which is positive
    sizes, multiplicities = np.unique(counts, return_counts=True)

    def best_concentration(d: float) -> float:
        def score(log_shifted: float) -> float:
            shifted = math.exp(log_shifted)
            total = harmonic(torch.tensor(shifted + 1 - d, dtype=torch.float64), float(draws - 1))
            return shifted * (np.sum(1 / (shifted + openings * d)) - total.item())

        return math.exp(optimize.brentq(score, -60, 2 * math.log(draws) + 3)) - d

    def discount_score(d: float) -> float:
        opened = np.sum((openings + 1) / (best_concentration(d) + (openings + 1) * d))
        return opened - multiplicities @ (special.digamma(sizes - d) - special.digamma(1 - d))

    if discount is None:
        discount = optimize.brentq(discount_score, 0, 1 - 1e-9) if discount_score(0) > 0 else 0.0
    return Estimate(best_concentration(discount), discount)
