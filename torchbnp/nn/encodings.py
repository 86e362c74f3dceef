"""What an encoder says of a batch: points, or a Gaussian for each row."""

from typing import NamedTuple

from torch import Tensor
from torch.distributions import (
    Distribution,
    Independent,
    LowRankMultivariateNormal,
    MultivariateNormal,
    Normal,
)


class Encoding(NamedTuple):
    """Means ``... x D``, with standard deviations like them or Cholesky factors ``... x D x D``.

    Points have no ``scale``.
    """

    loc: Tensor
    scale: Tensor | None = None

    @property
    def is_diagonal(self) -> bool:
        return self.scale is None or self.scale.ndim == self.loc.ndim


def read_points(z: Tensor, dim: int, name: str = "z") -> Encoding:
    if not isinstance(z, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(z).__name__}")
    if z.shape[-1:] != (dim,):
        raise ValueError(f"{name} must have shape (..., {dim}), but has {tuple(z.shape)}")
    return Encoding(z)


def read_gaussian(q: Distribution, dim: int) -> Encoding:
    """A ``Normal`` over ``... x dim``, alone or made ``Independent``, or a multivariate one."""
    if isinstance(q, Independent) and len(q.event_shape) == 1:
        q = q.base_dist
    if isinstance(q, Normal):
        return Encoding(read_points(q.loc, dim, "q").loc, q.scale)
    if isinstance(q, MultivariateNormal | LowRankMultivariateNormal):
        return Encoding(read_points(q.loc, dim, "q").loc, q.scale_tril)
    raise TypeError(
        f"q must be a Normal or a MultivariateNormal over {dim} columns, not {type(q).__name__}; "
        "for any other law, use draws from it with log_prob and update"
    )
