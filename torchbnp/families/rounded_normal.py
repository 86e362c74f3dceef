"""The likelihood of a rounded row, for Pyro."""

import math
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import MultivariateNormal, constraints

from torchbnp.families.row_law import rows_with_gaps


class RoundedNormal(TorchDistribution):
    """A normal whose log-density is averaged over the cell that a value was rounded from.

    The average is the log-density at the cell's centre less ``penalty = ½ tr(Λ R)``, where ``R``
    is the covariance of a uniform point in the cell. It bounds the log of the cell's mean density
    from below, so ties in the data cannot make it infinite. Missing cells are marginalised.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = rows_with_gaps
    has_rsample = True

    def __init__(self, normal: Any, penalty: Tensor) -> None:
        self.normal, self.penalty = normal, penalty
        super().__init__(normal.batch_shape, normal.event_shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "RoundedNormal":
        return RoundedNormal(self.normal.expand(batch_shape), self.penalty)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.normal.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        gaps, normal = value.isnan(), self.normal
        if not gaps.any():
            return normal.log_prob(value) - self.penalty
        if not isinstance(normal, MultivariateNormal):
            return (normal.base_dist.log_prob(value.nan_to_num()) * ~gaps).sum(-1) - self.penalty
        # Each gap becomes an independent standard normal, which is observed at its mean.
        identity = torch.eye(value.shape[-1], dtype=value.dtype, device=value.device)
        covariance = identity.where(gaps[..., None] | gaps[..., None, :], normal.covariance_matrix)
        padded = MultivariateNormal(normal.loc * ~gaps, covariance, validate_args=False)
        padding = gaps.to(value).sum(-1) * math.log(2 * math.pi) / 2
        return padded.log_prob(value.nan_to_num()) + padding - self.penalty
