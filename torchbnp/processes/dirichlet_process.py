"""The Dirichlet process."""

from collections.abc import Sized
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchbnp.distributions import Dirichlet, NumberOfTypes
from torchbnp.distributions.log_sampling import least_concentration
from torchbnp.distributions.parameters import require
from torchbnp.inputs import as_count
from torchbnp.processes.arguments import as_array, common_batch
from torchbnp.processes.bands import Band, cdf_band
from torchbnp.processes.base_measure import (
    as_points,
    base_placement,
    cdf_at,
    cell_masses,
    support_of,
)
from torchbnp.processes.franchise import Seating, seat_franchise
from torchbnp.processes.posterior_base import PosteriorBase
from torchbnp.processes.random_measure import TOLERANCE, RandomMeasure, draw_measure


class DirichletProcess:
    """The law of ``G = Σ_k w_k δ(atom_k)``, with ``w ~ GEM(α)`` and atoms drawn from ``H``.

    Args:
        concentration: ``α``. Near zero a draw is one atom; as it grows, draws approach the base.
        base: ``H``, any torch distribution. Its batch shape broadcasts with the concentration's.
            If it is a :class:`RandomMeasure`, draws share its atoms.
    """

    def __init__(self, concentration: Any, base: Distribution) -> None:
        alpha = as_array(concentration, "concentration").to(**base_placement(base, concentration))
        require(alpha > 0, alpha, "concentration must be positive")
        self.batch_shape = common_batch(concentration=alpha.shape, base=base.batch_shape)
        self.concentration, self.base = alpha.expand(self.batch_shape), base
        self._data: Tensor | None = None  # a posterior remembers it, and the prior that saw it
        self._prior = self.concentration, base

    def __repr__(self) -> str:
        return f"DirichletProcess(concentration={self.concentration}, base={self.base})"

    def rsample(self, sample_shape: Any = (), *, tolerance: float = TOLERANCE) -> RandomMeasure:
        """As :meth:`sample`, and differentiable in ``α``, and in a base that has ``rsample``."""
        shape = torch.Size(sample_shape) + self.batch_shape
        return draw_measure(*self._prior, shape, tolerance, observed=self._data)

    @torch.no_grad()
    def sample(self, sample_shape: Any = (), *, tolerance: float = TOLERANCE) -> RandomMeasure:
        """Random measures, broken into sticks until less than ``tolerance`` of each is left."""
        return self.rsample(sample_shape, tolerance=tolerance)

    def restaurant(self, num_draws: int, sample_shape: Any = ()) -> Seating:
        """Draws from one ``G`` that is integrated out, with the tables that they sit at."""
        size = torch.tensor(as_count(num_draws, "num_draws"), device=self.concentration.device)
        alpha = self.concentration.expand(torch.Size(sample_shape) + self.batch_shape)
        return seat_franchise(size, alpha[..., None], self.base)

    def number_of_types(self, num_draws: int) -> NumberOfTypes:
        """The law of the number of tables: of distinct draws, if the base has no atoms."""
        return NumberOfTypes(self.concentration, num_draws)

    def partition(self, edges: Any = None, *, masses: Any = None) -> Dirichlet:
        """The law ``Dirichlet(α H(A_1), …, α H(A_R))`` of a draw's masses on a partition.

        Args:
            edges: Increasing points, for the cells ``(−∞, e_1], (e_1, e_2], …, (e_last, ∞)``.
            masses: Or the base's masses ``... x R`` on any partition of any space.
        """
        alpha = self.concentration[..., None]
        shares = (alpha * cell_masses(self.base, edges, masses).to(alpha.device)).to(alpha.dtype)
        return Dirichlet(shares.clamp(min=least_concentration(alpha.dtype)))

    def posterior(self, data: Any) -> "DirichletProcess":
        """``DP(α + n, (α H + Σ_i δ(x_i))/(α + n))``, given ``n`` draws from ``G``.

        ``data`` is ``n x event``, or ``n x batch x event`` to give each process its own.
        """
        if isinstance(data, Sized) and getattr(data, "ndim", 1) > 0 and len(data) == 0:
            return self
        (alpha, base), values = self._prior, self._as_observations(data)
        if self._data is not None:
            shape = torch.broadcast_shapes(self._data.shape[1:], values.shape[1:])
            values = torch.cat([self._data.expand(-1, *shape), values.expand(-1, *shape)])
        posterior = DirichletProcess(alpha + len(values), PosteriorBase(alpha, base, values))
        posterior._prior, posterior._data = self._prior, values
        return posterior

    def predictive(self, data: Any = ()) -> Distribution:
        """The law of one more draw, after ``data`` if any is given."""
        return self.posterior(data).base

    def cdf_band(self, points: Any, level: float = 0.95, *, simultaneous: bool = False) -> Band:
        """Equal-tailed credible limits for ``G((−∞, x])`` at ``P`` points, each ``batch x P``.

        They hold with probability ``level`` at each point. With ``simultaneous`` they are widened,
        by simulation, to hold at all the points at once.
        """
        mean = cdf_at(self.base, as_points(points, "points", self.base)).to(
            self.concentration.device
        )
        alpha, mean = torch.broadcast_tensors(self.concentration.double()[..., None], mean)
        band = cdf_band(alpha, mean, level, simultaneous)
        return Band(*(curve.to(self.concentration.dtype) for curve in band))

    def _as_observations(self, data: Any) -> Tensor:
        """``n x batch x event``, with ones for the batch if the data is shared."""
        values = torch.atleast_1d(as_array(data, "data")).to(self.concentration.device)
        event_shape, shape = self.base.event_shape, values.shape[1:]
        if shape == event_shape or (shape == (1,) and not event_shape):
            values = values.reshape(-1, *(1,) * len(self.batch_shape), *event_shape)
        elif shape != self.batch_shape + event_shape:
            expected = ", ".join(["n", *map(str, event_shape)])
            raise ValueError(f"data must have shape ({expected}), but has {tuple(values.shape)}")
        support = support_of(self.base)
        if not (possible := support.check(values)).all():
            row = int(possible.logical_not().nonzero()[0, 0])
            raise ValueError(f"row {row} of data is outside the base's support, {support}")
        return values
