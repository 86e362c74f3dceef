"""The likelihood of a rounded row, for Pyro."""

from typing import Any

from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution, constraints


class RoundedNormal(TorchDistribution):
    """A normal whose log-density is averaged over the cell that a value was rounded from.

    The average is the log-density at the cell's centre less ``penalty = ½ tr(Λ R)``, where ``R``
    is the covariance of a uniform point in the cell. It bounds the log of the cell's mean density
    from below, so ties in the data cannot make it infinite.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, normal: Distribution, penalty: Tensor) -> None:
        self.normal, self.penalty = normal, penalty
        super().__init__(normal.batch_shape, normal.event_shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "RoundedNormal":
        return RoundedNormal(self.normal.expand(batch_shape), self.penalty)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.normal.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.normal.log_prob(value) - self.penalty
