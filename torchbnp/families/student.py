"""The predictive of Gaussian components."""

import math
from functools import cached_property

import torch
from torch import Tensor

from torchbnp.distributions.normal_wishart import NormalWishart
from torchbnp.families.base import Cells, mix_cells
from torchbnp.families.covariance import Layout
from torchbnp.families.quadratic import Quadratic
from torchbnp.ops.dispatch import rows_per_chunk
from torchbnp.ops.gaps import conditionals, fused_mixture, marginal_forms
from torchbnp.ops.gaussian import Units, log1p_squares, log_kernels
from torchbnp.ops.student import draw_students

_LEAST_DOF = 0.01  # above 2, so that a prior with no variance does not make every cell's infinite


class Student:
    """``K`` of Student's t, ``∝ (1 + |W (z − mean)|²)^−(dof + D)/2`` with ``dof = ν − d + 1``.

    For ``"diag"`` there is one to a column. Marginals keep ``dof``, and conditionals add to it.
    """

    def __init__(self, posterior: NormalWishart, layout: Layout, units: Units) -> None:
        self.layout, self.units = layout, units
        mean_precision = layout.counts(posterior.mean_precision)
        self.means = layout.means(posterior.loc)
        self.dof = (posterior.df[:, 0] - posterior.dim + 1).expand_as(mean_precision)
        shrinkage = (mean_precision / (mean_precision + 1)).sqrt()
        shrinkage = shrinkage.view(-1, 1) if layout.is_diagonal else shrinkage.view(-1, 1, 1)
        self.factors = layout.matrices(posterior.scatter_tril, self.means) / shrinkage
        whiteners = layout.matrices(posterior.whitener, self.means) * shrinkage
        self.form = Quadratic(self.means, whiteners, torch.zeros_like(self.dof))
        self.log_gains = (layout.diagonal(whiteners) / units.scale).log()
        self.by_column = layout.kind == "diag"
        size = 1 if self.by_column else layout.dim
        self.powers = -(self.dof + size) / 2
        self.constants = layout.dim / size * self._log_constant(size) + self.log_gains.sum(-1)

    @cached_property
    def precisions(self) -> Tensor:
        return self.form.precisions

    def log_density(self, x: Tensor) -> Tensor:
        """Of complete rows; ``N x K``."""
        if self.by_column:
            decay = log1p_squares(x, self.units, self.means, self.form.whiteners)
        else:
            kernels = log_kernels(x, self.units, *self.form)
            decay = kernels.neg_().clamp_(0, torch.finfo(kernels.dtype).max).log1p_()
        return decay.mul_(self.powers.to(decay)).add_(self.constants.to(decay))

    def log_marginal(self, x: Tensor) -> Tensor:
        """Of each row's observed cells; ``N x K``."""
        z = self.units.standardize(x)
        missing = z.isnan().to(z)
        if self.by_column:
            decay = [
                (((part[:, None].nan_to_num() - self.means) * self.form.whiteners).square().log1p()
                 @ part.isfinite().to(z)[..., None])[..., 0]
                for part in z.split(rows_per_chunk(self.means.numel(), z.device))
            ]  # fmt: skip
            constants = (1 - missing) @ (self.log_gains + self._log_constant(1)[:, None]).T
            return constants + self.powers * torch.cat(decay)
        distances, log_dets = marginal_forms(z, self.means, self.precisions)
        sizes, which = (1 - missing).sum(-1).unique(return_inverse=True)
        constants = self._log_constant(sizes[:, None])[which] + self.log_gains.sum(-1)
        constants = constants + (missing @ self.units.scale.log())[:, None] - log_dets / 2
        return constants - (self.dof + sizes[which, None]) / 2 * distances.log1p()

    def impute(self, x: Tensor, shares: Tensor) -> Cells:
        z = self.units.standardize(x)
        dof, widening = self.dof, z.new_ones(())
        if not self.by_column:
            dof = dof + z.isfinite().sum(-1, keepdim=True)
            widening = 1 + marginal_forms(z, self.means, self.precisions)[0]
        widening = (2 * widening / (dof - 2).clamp(min=_LEAST_DOF)).expand_as(shares)
        if fused := fused_mixture(z, self.means, self.precisions, shares, widening):
            return in_units(Cells(*fused, {}), self.units)
        means, variances = conditionals(z, self.means, self.precisions)
        return in_units(mix_cells(means, variances * widening.T[..., None], shares), self.units)

    def sample(self, labels: Tensor, generator: torch.Generator) -> Tensor:
        origin, scale = self.units
        centres = torch.addcmul(origin, scale, self.means)
        factors = self.factors * (scale if self.layout.is_diagonal else scale[:, None])
        return draw_students(centres, factors, self.dof, self.by_column, labels, generator)

    def _log_constant(self, size: Tensor | int) -> Tensor:
        gammas = ((self.dof + size) / 2).lgamma() - (self.dof / 2).lgamma()
        return gammas - size / 2 * math.log(math.pi)


def in_units(cells: Cells, units: Units) -> Cells:
    """From standard units to the user's."""
    return Cells(units.origin + units.scale * cells.values, units.scale**2 * cells.variances, {})
