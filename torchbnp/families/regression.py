"""Components that are linear regressions."""

import math
import operator
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import MultivariateNormal, StudentT
from torch.nn.functional import pad

from torchbnp.distributions.log_gamma import LogGamma
from torchbnp.distributions.normal_gamma import NormalGamma
from torchbnp.distributions.normal_wishart import invert_tril
from torchbnp.families.base import Cells, mix_cells
from torchbnp.families.columns import (
    SLIGHT_VARIANCE,
    column_units,
    fine_rounding,
    rounding_variance,
)
from torchbnp.families.covariance import Layout
from torchbnp.families.gaussian_prior import cholesky
from torchbnp.families.quadratic import Quadratic, QuadraticFamily
from torchbnp.families.rounded_normal import RoundedNormal
from torchbnp.families.row_law import drawing_from, select
from torchbnp.families.student import in_units
from torchbnp.inputs import Schema
from torchbnp.ops.dispatch import rows_per_chunk
from torchbnp.ops.gaps import conditionals

_SHAPE = 1.5  # of the noise precision's Gamma prior, as for a Gaussian's variance


class LinearRegression(QuadraticFamily):
    """``y ~ N(a_k + b_kᵀ x, 1/τ_k)``, where ``y`` is one column and ``x`` the others.

    All components share one normal law of ``x``, so that rows are grouped by how ``y`` depends on
    ``x`` and not by where ``x`` lies. That law only serves to draw inputs and to fill their gaps.

    In standard units, with ``C`` the inputs' covariance, the prior is ``τ ~ Gamma(1.5, 1.5 s)``,
    ``a ~ N(0, 1/(κ_a τ))`` and ``b ~ N(0, C⁻¹/(κ_b τ))``. Each ``κ`` is learned on (0, 1], and
    ``s`` as if one more component had all the variance of ``y``. The coefficients are ``D``
    numbers, with the intercept in the target's place. ``y`` is taken as rounded.

    Args:
        target: The name or position of ``y``.
    """

    settings = ("target", "position", "is_coarse")
    input_covariance: Tensor  # D x D, with the identity's row and column at the target
    roundings: Tensor  # of the target: fine, then coarse
    shrinkage: Tensor  # κ_a, κ_b
    noise: Tensor

    def __init__(self, target: str | int = -1) -> None:
        super().__init__("input_covariance", "roundings", "shrinkage", "noise")
        self.target = str(target) if isinstance(target, str) else operator.index(target)
        self.position = -1

    @property
    def is_diagonal(self) -> bool:
        return False

    @property
    def layout(self) -> Layout:
        return Layout("full", len(self.scale))

    def bind(self, schema: Schema) -> None:
        super().bind(schema)
        self.position = schema.position(self.target)
        if schema.width < 2:
            raise ValueError("LinearRegression needs the inputs and the target as columns of x")

    def width(self, dim: int) -> int:
        return Layout("full", dim).width

    def prepare(self, x: Tensor, weights: Tensor | None) -> None:
        self.origin, deviation = column_units(x, weights)
        self.scale = deviation.where(deviation > 0, 1.0)
        pooled = self.pooled_moments(x, weights)[0]
        _, mean, second = self.layout.unpack(pooled / pooled[0])
        self.origin = self.origin + self.scale * mean
        covariance = (second - mean.outer(mean)) * self._is_input.outer(self._is_input)
        self.input_covariance = (
            covariance + (self._is_target + SLIGHT_VARIANCE * self._is_input).diag()
        )
        rounding = rounding_variance(x, weights, self.scale)[self.position]
        self.roundings = torch.stack([fine_rounding(rounding, pooled[0]), rounding])
        self.shrinkage, self.noise = self.scale.new_ones(2), self.scale.new_ones(())
        self.is_coarse = True

    def typical_whitener(self) -> Tensor:
        gains = self._is_input + self._is_target * self.noise.rsqrt()
        return gains[:, None] * invert_tril(cholesky(self.input_covariance))

    def from_moments(self, moments: Tensor) -> Tensor:
        """The inputs' own log-density joins the entropy, since no parameter enters it."""
        precision, log_constant = self._input_law()
        count, _, second = self.layout.unpack(moments)
        moments[..., -1] += count[..., 0] * log_constant - (second * precision).sum((-2, -1)) / 2
        return self.layout.add_rounding(moments, self._rounding * self._is_target)

    def posterior(self, statistics: Tensor) -> NormalGamma:
        count, first, second = self.layout.unpack(statistics)
        at, inputs, target = self.position, self._is_input, self._is_target
        edge = (first * inputs + count * target / 2)[..., None] * target
        gram = second * inputs.outer(inputs) + edge + edge.mT
        cross = second[..., at] * inputs + first[..., at, None] * target
        gram = gram * (1 + 1e-12 * torch.ones_like(inputs).diag())  # outweighs its rounding
        tril = cholesky(gram + self._prior_precision(), check=False)
        half = torch.linalg.solve_triangular(tril, cross[..., None], upper=False)
        loc = torch.linalg.solve_triangular(tril.mT, half, upper=True)[..., 0]
        residual = (second[..., at, at] - half.square().sum((-2, -1))).clamp(min=0)
        noise = LogGamma(_SHAPE + count[..., 0] / 2, _SHAPE * self.noise + residual / 2, False)
        return NormalGamma(loc, tril, noise)

    def quadratic(self, posterior: NormalGamma) -> Quadratic:
        """Completes the square of ``E τ (y − βᵀu)² + uᵀ τ cov(β) u + xᵀC⁻¹x``, in ``[z, 1]``."""
        precision, log_constant = self._input_law()
        inputs, target, tau = self._is_input, self._is_target, posterior.noise.expected_exp
        design = torch.cat([inputs.diag(), target[:, None]], 1)  # from [z, 1] to u
        residual = (pad(target, (0, 1)) - posterior.loc @ design) * tau.sqrt()[..., None]
        rows = torch.cat([residual[..., None, :], posterior.root @ design], -2)
        slope, offset = rows[..., :-1], rows[..., -1:]
        whitener = _whitener(slope.mT @ slope + precision)
        half = torch.linalg.solve_triangular(whitener.mT, slope.mT @ offset, upper=True)
        means = -torch.linalg.solve_triangular(whitener, half, upper=False)
        least = (slope @ means + offset).square().sum((-2, -1))
        least = least + (means * (precision @ means)).sum((-2, -1))
        constants = (posterior.noise.mean - least - tau * self._rounding) / 2 + log_constant
        return Quadratic(means[..., 0], whitener / math.sqrt(2), constants)

    def log_evidence(self, posterior: NormalGamma) -> Tensor:
        prior = self.posterior(self.scale.new_zeros(self.layout.width))
        return (posterior.log_normalizer - prior.log_normalizer).sum(-1)

    def learn_prior(self, posterior: NormalGamma) -> None:
        tau, loc = posterior.noise.expected_exp, posterior.loc
        self.noise = (len(tau) + 1) / (tau.sum() + 1)
        second = (tau[:, None] * loc).T @ loc + (posterior.root.mT @ posterior.root).sum(0)
        spreads = (second * self.input_covariance).sum(-1) / len(tau)
        slopes = spreads @ self._is_input / (len(spreads) - 1)
        self.shrinkage = 1 / torch.stack([spreads[self.position], slopes]).clamp(min=1)

    def log_hyperprior(self) -> Tensor:
        return _SHAPE * (self.noise.log() - self.noise)

    def log_predictive(self, posterior: NormalGamma, x: Tensor) -> Tensor:
        """Student's t in ``y``. With an input missing, the normal of the same first two moments."""
        if not self.has_gaps(x):
            return self._log_student(posterior, x)
        lacking = (x.isnan() & (self._is_input > 0)).any(-1)
        found = self.scale.new_empty(len(x), len(posterior.loc))
        found[~lacking] = self._log_student(posterior, x[~lacking])
        if lacking.any():
            found[lacking] = self.log_kernels(self._joint_normal(posterior), x[lacking])
        return found

    def sample_predictive(
        self, posterior: NormalGamma, labels: Tensor, generator: torch.Generator
    ) -> Tensor:
        noise = self.scale.new_empty(len(labels), len(self.scale)).normal_(generator=generator)
        z = noise @ cholesky(self.input_covariance).T
        with drawing_from(generator):
            for k in labels.unique().tolist():
                z[labels == k, self.position] = self._student(posterior, z[labels == k], k).sample()
        return self.origin + self.scale * z

    def impute(self, posterior: NormalGamma, x: Tensor, shares: Tensor) -> Cells:
        z, joint = self.units.standardize(x), self._joint_normal(posterior)
        means, variances = conditionals(z, joint.means, joint.precisions)
        exact = self._student(posterior, z.nan_to_num()).variance.T
        lacking = (z.isnan() & (self._is_input > 0)).any(-1)
        variances[..., self.position] = variances[..., self.position].where(lacking, exact)
        return in_units(mix_cells(means, variances, shares), self.units)

    def likelihood(
        self, posterior: NormalGamma, draw: Tensor, labels: Tensor | None
    ) -> TorchDistribution:
        means, covariances = self._joint(draw[..., :-1], (-draw[..., -1]).exp())
        loc = select(self.origin + self.scale * means, labels)
        tril = select(self.scale[:, None] * cholesky(covariances), labels, 2)
        penalty = select(draw[..., -1].exp() * self._rounding / 2, labels, 0)
        return RoundedNormal(MultivariateNormal(loc, scale_tril=tril), penalty)

    def unconstrain(self, statistics: Tensor) -> Tensor:
        return self.layout.unconstrain(statistics)

    def constrain(self, free: Tensor) -> Tensor:
        return self.layout.constrain(free)

    def moments(self, posterior: NormalGamma) -> tuple[Tensor, Tensor]:
        means, covariances = self._joint(posterior.loc, 1 / posterior.noise.expected_exp)
        return self.origin + self.scale * means, self.scale**2 * covariances.diagonal(0, -2, -1)

    def estimates(self, posterior: NormalGamma, schema: Schema) -> dict[Any, Any]:
        at = self.position
        slopes = posterior.loc * self._is_input * self.scale[at] / self.scale
        level = self.origin[at] + self.scale[at] * posterior.loc[:, at]
        return {
            "coefficients": slopes[:, self._is_input > 0],
            "intercepts": level - slopes @ self.origin,
            "noise_variances": self.scale[at] ** 2 / posterior.noise.expected_exp,
        }

    @property
    def _is_target(self) -> Tensor:
        places = torch.arange(len(self.scale), device=self.scale.device)
        return (places == self.position % len(places)).double()

    @property
    def _is_input(self) -> Tensor:
        return 1 - self._is_target

    @property
    def _rounding(self) -> Tensor:
        return self.roundings[int(self.is_coarse)]

    def _prior_precision(self) -> Tensor:
        return self.input_covariance * self.shrinkage[self._is_input.long()]

    def _input_law(self) -> tuple[Tensor, Tensor]:
        """``C⁻¹``, with zeros at the target, and the log-density's constant for a whole row."""
        whitener = invert_tril(cholesky(self.input_covariance, check=False))
        precision = whitener.T @ whitener - self._is_target.diag()
        return precision, whitener.diagonal().log().sum() - self.log_volume()

    def _student(self, posterior: NormalGamma, z: Tensor, which: Any = slice(None)) -> StudentT:
        """The standardised target given ``N x D`` inputs, in the components ``which``."""
        design, noise = z * self._is_input + self._is_target, posterior.noise[which]
        leverage = (posterior.root[which] @ design.T).square().sum(-2).t()
        scale = ((1 + leverage) / noise.expected_exp).sqrt()
        return StudentT(2 * noise.concentration, design @ posterior.loc[which].t(), scale, False)

    def _log_student(self, posterior: NormalGamma, x: Tensor) -> Tensor:
        precision, log_constant = self._input_law()
        z, at = self.units.standardize(x), self.position
        has_target, z = z[:, at, None].isfinite(), z.nan_to_num()
        log_scale = self.scale[at].log()
        inputs = log_constant + log_scale + math.log(2 * math.pi) / 2
        inputs = inputs - (z @ precision * z).sum(-1, keepdim=True) / 2
        parts = z.split(rows_per_chunk(4 * posterior.loc.numel(), z.device))
        half = posterior.noise.concentration  # of the degrees of freedom
        constants = (half + 0.5).lgamma() - half.lgamma() - (2 * math.pi * half).log() / 2
        targets = []
        for part in parts:  # StudentT.log_prob would take the gamma functions for every row
            law = self._student(posterior, part)
            squares = ((part[:, at, None] - law.loc) / law.scale).square() / law.df
            targets.append(constants - law.scale.log() - (half + 0.5) * squares.log1p())
        return inputs + (torch.cat(targets) - log_scale).where(has_target, 0)

    def _joint(self, coefficients: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and covariance of a standardised row."""
        inputs, target = self._is_input, self._is_target
        last = coefficients * inputs + variances.sqrt()[..., None] * target
        mixing = inputs.diag() + target[:, None] * last[..., None, :]
        return coefficients * target, mixing @ self.input_covariance @ mixing.mT

    def _joint_normal(self, posterior: NormalGamma) -> Quadratic:
        leverage = (posterior.root @ self.input_covariance * posterior.root).sum((-2, -1))
        variances = (1 + leverage) * posterior.noise.rate / (posterior.noise.concentration - 1)
        means, covariances = self._joint(posterior.loc, variances)
        whiteners = invert_tril(cholesky(covariances))
        constants = whiteners.diagonal(0, -2, -1).log().sum(-1) - self.log_volume()
        return Quadratic(means, whiteners / math.sqrt(2), constants)

    def extra_repr(self) -> str:
        return f"target={self.target!r}"


def _whitener(precision: Tensor) -> Tensor:
    """The lower-triangular ``W`` with ``WᵀW = precision``."""
    return cholesky(precision.flip(-2, -1), check=False).flip(-2, -1).mT
