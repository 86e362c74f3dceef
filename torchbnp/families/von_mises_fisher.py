"""Components that emit directions."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import normalize

from torchbnp.distributions.direction_concentration import DirectionConcentration
from torchbnp.distributions.sphere import concentration_for, rsample_directions, sphere
from torchbnp.families.base import Cells, Family, mix_cells
from torchbnp.families.row_law import RowLaw, drawing_from, select
from torchbnp.inputs import Schema
from torchbnp.ops.dispatch import is_fusable, rows_per_chunk
from torchbnp.ops.gaussian import Units, moments

TOLERANCE = 0.02  # in a row's length; half precision needs a quarter of it
_SHORTENING = 1 - 1e-10  # of each row, so that copies of one have a finite concentration
_PRIOR_SPREAD = 1.0  # of log κ
_NODES, _NODE_WEIGHTS = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(7))
_SEARCH = ((19, 2.0), (9, 0.4), (3, 0.1), (3, 0.01))  # points and their spacing, in log κ
_FIRST_GUESS = 12.0
_LOOSE = 1e3  # natural parameters below which float32 products lose under 0.01 nats


class _Posterior(DirectionConcentration):
    count: Tensor


class _Rows(NamedTuple):
    """Unit rows with zeros in their gaps, and the sphere on which each row's gaps must lie."""

    x: Tensor
    missing: Tensor
    dims: Tensor  # ... x N x 1
    radii: Tensor  # ... x N x 1


class VonMisesFisher(Family):
    """``x ~ vMF(μ_k, κ_k)`` on the unit sphere, with density ``∝ exp(κ μᵀx)``.

    The prior is ``μ ~ vMF(m, κ₀)`` about the data's mean direction, and ``log κ ~ N(a, 1)``. Both
    ``a`` and ``κ₀`` are learned, the latter as if one more component stood at right angles to
    ``m``. The posterior keeps ``μ`` and ``κ`` independent. The predictive is the vMF law that has
    the exact predictive's mean. Missing cells lie on a smaller sphere, and are vMF on it.

    The statistics are the count, the sum of the rows, and the entropy of their gaps.
    """

    direction: Tensor
    pull: Tensor
    log_concentration: Tensor  # of the prior's mean of κ

    def __init__(self) -> None:
        super().__init__("direction", "pull", "log_concentration")

    def bind(self, schema: Schema) -> None:
        super().bind(schema)
        if schema.width < 2:
            raise ValueError("VonMisesFisher needs two columns or more; for angles, cos and sin")

    def admit(self, x: Tensor, schema: Schema, has_gaps: bool) -> None:
        if (found := first_off_sphere(x, has_gaps)) is not None:
            raise ValueError(
                f"columns {schema.key(0)!r} to {schema.key(schema.width - 1)!r} have length "
                f"{found[1]:.4g} in row {found[0]}, but VonMisesFisher needs unit vectors; divide "
                "each row by its length"
            )
        super().admit(x, schema, has_gaps)

    def width(self, dim: int) -> int:
        return dim + 2

    def prepare(self, x: Tensor, weights: Tensor | None) -> None:
        step = rows_per_chunk(x.shape[1], x.device)
        shares = x.new_ones(()).expand(len(x)) if weights is None else weights
        parts = map(self.statistics, x.split(step), shares[:, None].split(step))
        total = torch.cat(list(parts)).sum(0)
        mean = total[1:-1] / total[0]
        self.direction = normalize(mean + 1e-100, dim=0, eps=1e-300)
        self.pull = mean.new_zeros(())
        self.log_concentration = concentration_for(len(mean), mean.norm().clamp(0.3, 0.9)).log()

    def embed(self, x: Tensor, whiten: bool) -> Tensor:
        if not self.has_gaps(x):
            return x.double()
        return x.where(~x.isnan(), x.nanmean(-2, keepdim=True).nan_to_num()).double()

    def statistics(self, x: Tensor, responsibilities: Tensor) -> Tensor:
        count, dim = responsibilities.sum(-2, dtype=torch.float64)[..., None], x.shape[-1]
        if is_fusable(x, count.numel() * dim) and not self.has_gaps(x):  # skips the zero weights
            x, units = x.double(), Units(count.new_zeros(dim), count.new_ones(dim))
            weights = responsibilities * (_SHORTENING / x.norm(dim=-1, keepdim=True))
            sums = moments(x, units, weights, diagonal=True)[..., 1 : 1 + dim]
        else:
            sums = responsibilities.mT.double() @ self._unit(x)
        return torch.cat([count, sums, torch.zeros_like(count)], -1)

    def expected_statistics(
        self, posterior: _Posterior, x: Tensor, responsibilities: Tensor
    ) -> Tensor:
        found = self.statistics(x, responsibilities)
        if self.has_gaps(x):
            natural, rows = _expected_natural(posterior), self._rows(x)
            log_integrals, gains = _over_gaps(natural, rows)
            sums = (responsibilities * gains).mT @ rows.missing * natural
            found[..., 1:-1] += sums * _SHORTENING
            found[..., -1] = (responsibilities * log_integrals).sum(-2) - (sums * natural).sum(-1)
        return found

    def log_base(self, statistics: Tensor) -> Tensor:
        return statistics[..., -1].sum(-1)

    def posterior(self, statistics: Tensor) -> _Posterior:
        """``E κ`` maximises the bound with ``μ`` integrated out; the variance is Laplace's."""
        count, sums, dim = statistics[..., 0], statistics[..., 1:-1], len(self.direction)
        terms = count, sums.square().sum(-1), sums @ self.direction
        peak = torch.full_like(count, _FIRST_GUESS)
        for points, spacing in _SEARCH:
            # The last step is Newton's, which carries the gradient of the maximum.
            with torch.set_grad_enabled(torch.is_grad_enabled() and spacing == _SEARCH[-1][1]):
                peak = self._climb(peak, points, spacing, *terms)
        kappa, half = peak.exp(), (dim - 1) / 2
        radius = (kappa.square() + half**2).sqrt()
        information = count * half * kappa.square() / (radius * (radius + half))
        variance = 1 / (information + _PRIOR_SPREAD**-2)
        natural = self.pull * self.direction + kappa[..., None] * sums
        found = _Posterior(natural, Normal(peak - variance / 2, variance.sqrt(), False))
        found.count = count
        return found

    def expected_log_likelihood(self, posterior: _Posterior, x: Tensor) -> Tensor:
        return self._log_kernels(_expected_natural(posterior), _expected_constant(posterior), x)

    def log_evidence(self, posterior: _Posterior) -> Tensor:
        spread = torch.full_like(self.pull, _PRIOR_SPREAD)
        prior = Normal(self.log_concentration - spread**2 / 2, spread, False)
        kl = kl_divergence(posterior.log_concentration, prior)
        each = posterior.count * _expected_constant(posterior) + posterior.log_normalizer - kl
        return (each + self.log_hyperprior()).sum(-1)

    def learn_prior(self, posterior: _Posterior) -> None:
        cosines = posterior.expected_direction @ self.direction
        self.pull = concentration_for(posterior.dim, cosines.sum() / (len(cosines) + 1))
        self.log_concentration = posterior.log_concentration.loc.mean() + _PRIOR_SPREAD**2 / 2

    def log_hyperprior(self) -> Tensor:
        """The log of the normalising constant of the directions' prior."""
        return -sphere(len(self.direction), self.pull).log_integral - self.pull

    def log_predictive(self, posterior: _Posterior, x: Tensor) -> Tensor:
        law = _predictive(posterior)
        return self._log_kernels(law.natural, -law.log_normalizer, x)

    def sample_predictive(
        self, posterior: _Posterior, labels: Tensor, generator: torch.Generator
    ) -> Tensor:
        with drawing_from(generator):
            return rsample_directions(_predictive(posterior).natural[labels])

    def impute(self, posterior: _Posterior, x: Tensor, shares: Tensor) -> Cells:
        natural, rows = _predictive(posterior).natural, self._rows(x)
        gains = _over_gaps(natural, rows)[1].T[..., None]
        squares = natural.square()[:, None]
        along = squares / (squares @ rows.missing.T).mT.clamp(min=1e-300)
        second = gains + (rows.radii.square() - rows.dims * gains) * along
        means = gains * natural[:, None]
        return mix_cells(means, (second - means.square()).clamp(min=0), shares)

    def likelihood(
        self, posterior: _Posterior, draw: Tensor, labels: Tensor | None
    ) -> TorchDistribution:
        directions, kappa = posterior.unpack(draw)
        natural = select(directions * kappa[..., None], labels)
        constants = select(-sphere(posterior.dim, kappa).log_integral - kappa, labels, 0)

        def log_density(x: Tensor) -> Tensor:
            one = natural[..., None, :], constants[..., None], x[..., None, :]
            return self._log_kernels(*one)[..., 0, 0]

        def sample(shape: torch.Size) -> Tensor:
            return rsample_directions(natural.expand(*shape, -1))

        return RowLaw(log_density, sample, constants.shape, posterior.dim)

    def unconstrain(self, statistics: Tensor) -> Tensor:
        """The log-count, and the mean stretched from the unit ball to the whole space."""
        count = statistics[:, :1].clamp(min=1e-30)
        mean = statistics[:, 1:-1] / count
        room = (1 - mean.square().sum(-1, keepdim=True)).clamp(min=1e-15)
        return torch.cat([count.log(), mean / room.sqrt()], -1)

    def constrain(self, free: Tensor) -> Tensor:
        one, stretched = torch.ones_like(free[:, :1]), free[:, 1:]
        mean = stretched / (1 + stretched.square().sum(-1, keepdim=True)).sqrt()
        return free[:, :1].exp() * torch.cat([one, mean, 0 * one], -1)

    def moments(self, posterior: _Posterior) -> tuple[Tensor, Tensor]:
        directions, kappa = normalize(posterior.natural, dim=-1), posterior.expected_concentration
        ratio = sphere(posterior.dim, kappa).ratio[:, None]
        means = ratio * kappa[:, None] * directions
        second = ratio + (1 - posterior.dim * ratio) * directions.square()
        return means, (second - means.square()).clamp(min=0)

    def estimates(self, posterior: _Posterior, schema: Schema) -> dict[Any, Any]:
        return {
            "directions": normalize(posterior.natural, dim=-1),
            "concentrations": posterior.expected_concentration,
        }

    def _climb(
        self,
        start: Tensor,
        points: int,
        spacing: float,
        count: Tensor,
        square: Tensor,
        along: Tensor,
    ) -> Tensor:
        """The vertex of the parabola through the best of a grid of ``log κ`` about ``start``."""
        steps = torch.arange(points, dtype=start.dtype, device=start.device) - points // 2
        grid = start + spacing * steps.view(-1, *[1] * start.ndim)
        kappa = grid.exp()
        length = (self.pull**2 + kappa * (2 * self.pull * along + kappa * square) + 1e-100).sqrt()
        own, joined = sphere(len(self.direction), torch.stack([kappa, length])).log_integral
        prior = ((grid - self.log_concentration) / _PRIOR_SPREAD).square() / 2
        heights = joined - count * own + (length - count * kappa) - prior
        best = heights.argmax(0, keepdim=True).clamp(1, points - 2)
        low, middle, high = (heights.gather(0, best + shift)[0] for shift in (-1, 0, 1))
        shift = (high - low) / (2 * (2 * middle - low - high)).clamp(min=1e-12)
        return grid.gather(0, best)[0] + spacing * shift.clamp(-4, 4)

    def _log_kernels(self, natural: Tensor, constants: Tensor, x: Tensor) -> Tensor:
        """``constant_k + log ∫ exp(natural_kᵀ x)`` over each row's gaps; ``... x N x K``."""
        has_gaps = self.has_gaps(x)
        is_single = x.dtype == torch.float32 and x.is_cpu and x.ndim == 2
        if is_single and not has_gaps and natural.abs().max() < _LOOSE:
            products = natural.float() @ x.mT / x.norm(dim=-1)
            return (products + constants.float()[..., None]).mT
        found = (natural @ self._unit(x).mT + constants[..., None]).mT
        return found + _over_gaps(natural, self._rows(x))[0] if has_gaps else found

    def _unit(self, x: Tensor) -> Tensor:
        """Rows of length 1, or of at most 1 with zeros in their gaps."""
        if not self.has_gaps(x):
            x = x.double()
            return x * (_SHORTENING / x.norm(dim=-1, keepdim=True))
        has_gap, x = x.isnan().any(-1, keepdim=True), x.double().nan_to_num()
        lengths = x.norm(dim=-1, keepdim=True)
        return x * (_SHORTENING / lengths.clamp(min=1).where(has_gap, lengths))

    def _rows(self, x: Tensor) -> _Rows:
        missing, unit = x.isnan().double(), self._unit(x)
        radii = (1 - unit.square().sum(-1, keepdim=True)).sqrt()
        return _Rows(unit, missing, missing.sum(-1, keepdim=True), radii)


def first_off_sphere(x: Tensor, has_gaps: bool) -> tuple[int, float] | None:
    """The first row that cannot be a unit vector, and its length."""
    parts = x.detach().split(rows_per_chunk(x.shape[1], x.device))
    lengths = torch.cat([(part.nan_to_num() if has_gaps else part).norm(dim=-1) for part in parts])
    errors = (lengths - 1).where(x.sum(-1).isnan(), (lengths - 1).abs())
    if not (errors > TOLERANCE).any():
        return None
    row = int((errors > TOLERANCE).nonzero()[0])
    return row, float(lengths[row])


def _expected_natural(posterior: _Posterior) -> Tensor:
    return posterior.expected_concentration[..., None] * posterior.expected_direction


def _expected_constant(posterior: _Posterior) -> Tensor:
    """The expected log of the normalising constant, by Gauss–Hermite quadrature."""
    law = posterior.log_concentration
    kappa = (law.loc[..., None] + law.scale[..., None] * _NODES.to(law.loc)).exp()
    mean = sphere(posterior.dim, kappa).log_integral @ _NODE_WEIGHTS.to(kappa)
    return -mean / math.sqrt(2 * math.pi) - posterior.expected_concentration


def _predictive(posterior: Any) -> DirectionConcentration:
    """Kept on the posterior. Only its direction counts."""
    if not hasattr(posterior, "predictive"):
        kappa = posterior.expected_concentration
        length = kappa * sphere(posterior.dim, kappa).ratio
        mean = length[:, None] * posterior.expected_direction
        natural = concentration_for(posterior.dim, mean.norm(dim=-1))[:, None] * normalize(mean)
        posterior.predictive = DirectionConcentration(natural, posterior.log_concentration)
    return posterior.predictive


def _over_gaps(natural: Tensor, rows: _Rows) -> tuple[Tensor, Tensor]:
    """``log ∫ exp(η_mᵀ x_m)`` over each row's gaps, and the gain in ``E x_m = gain · η_m``."""
    kappa = rows.radii * (rows.missing @ natural.square().mT + 1e-100).sqrt()
    found = sphere(rows.dims.clamp(min=1), kappa)
    logs = found.log_integral + kappa + (rows.dims - 2) * rows.radii.log()
    return logs.where(rows.dims > 0, 0), found.ratio * rows.radii.square()
