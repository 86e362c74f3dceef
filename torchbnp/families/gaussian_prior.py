"""The Normal–Wishart prior of Gaussian components, and how it is learned."""

from typing import Any

import torch
from torch import Tensor, nn

from torchbnp.distributions.eager import is_eager
from torchbnp.distributions.normal_wishart import NormalWishart, invert_tril
from torchbnp.families.covariance import Layout
from torchbnp.ops.gaussian import Units

_ROWS_PER_COLUMN = 4  # with fewer, a full Ψ would fit noise
# From here, a covariance of its own costs a component more than a clear gap gains it.
_MANY_COLUMNS = 21
_MOST_DF_A_ROW = 10
_JITTER = 1e-13  # outweighs rounding, where an outlier has drawn m far from the components
_BROADEST = 2  # times the narrowest component's variance: the most that one adds to the pool
_FLOOR_SHARE = 0.9  # of the components' pooled covariance


class GaussianPrior(nn.Module):
    """``Λ ~ Wishart(ν, Ψ⁻¹)`` and ``μ ~ N(m, (κ Λ)⁻¹)``, in standard units and in blocks.

    ``Ψ`` and ``κ`` are learned unless ``given``. So is ``ν`` for large matrices, where it lets
    components that are alike share a covariance. The hyperpriors of ``κ`` and ``ν`` are flat on
    (0, 1] and above ``d + 2``. That of ``S = Ψ/ν`` is the density of one more component that has
    the data's own covariance ``C``: ``(d + 2)/2 (log|C⁻¹S| − tr C⁻¹S)``.

    A *coarse* prior also has ``Ψ/ν ⪰ floor``, where the floor follows the components' pooled
    covariance. Left free, ``Ψ`` follows the thinnest component, and a curved cluster is cut into
    ever thinner slices. The floor only ever falls, so keeping to it never lowers the objective.
    """

    loc: Tensor
    mean_precision: Tensor
    df: Tensor
    scatter_tril: Tensor
    data_whitener: Tensor
    floor_tril: Tensor

    def __init__(self, **given: Any) -> None:
        super().__init__()
        self.given = {
            name: torch.as_tensor(value, dtype=torch.float64).detach().cpu().clone()
            for name, value in given.items()
            if value is not None
        }
        for name, value in self.given.items():
            if not value.isfinite().all():
                raise ValueError(f"{name} must be finite")
        self.learns_df = False
        for name in GaussianPrior.__annotations__:
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))

    @property
    def learns_scatter(self) -> bool:
        return "covariance_prior" not in self.given

    def prepare(self, layout: Layout, units: Units, statistics: Tensor) -> None:
        """Start from all rows' ``1 x S`` statistics, and standardise the user's values."""
        rows = statistics[0, 0]
        _, mean, second = layout.blocks(statistics / rows)
        covariance = (second - mean.mT @ mean)[0] / mean.shape[-2]
        loc = layout.means(mean)[0]
        if "mean_prior" in self.given:
            loc = units.standardize(self._read("mean_prior", loc, (layout.dim,)))
        self.loc = layout.block_means(loc[None])[0]
        self.mean_precision = self._read("mean_precision_prior", loc.new_ones(()), ())
        if self.mean_precision <= 0:
            raise ValueError(f"mean_precision_prior must be positive, not {self.mean_precision:g}")
        self.df = self._read("degrees_of_freedom_prior", loc.new_tensor(layout.size + 2), ())
        if self.df <= layout.size - 1:
            raise ValueError(
                f"degrees_of_freedom_prior must exceed {layout.size - 1}, not {self.df:g}"
            )

        is_wide = layout.kind == "full" and self.learns_scatter and layout.dim >= _MANY_COLUMNS
        self.learns_df = is_wide and "degrees_of_freedom_prior" not in self.given

        covariance = _learnable(covariance, rows)
        self.data_whitener = invert_tril(cholesky(covariance))
        self.floor_tril = cholesky(covariance)
        scatter = (
            self.df * covariance if self.learns_scatter else self._given_scatter(layout, units)
        )
        self.scatter_tril = cholesky(scatter)

    def distribution(self, groups: int) -> NormalWishart:
        """The prior of one row of blocks, each with ``groups`` means."""
        loc = self.loc.expand(-1, groups, -1)
        mean_precision = self.mean_precision.expand(loc.shape[:-1])
        df = self.df.expand(len(loc))
        return NormalWishart(loc, mean_precision, df, self.scatter_tril, validate_args=False)

    def update(self, counts: Tensor, first: Tensor, second: Tensor) -> NormalWishart:
        """The posterior given each block's statistics."""
        prior_loc = self.loc.expand(first.shape[-3:])
        pull = self.mean_precision * prior_loc
        mean_precision, first = counts + self.mean_precision, first + pull
        loc = first / mean_precision[..., None]
        prior_second = _square(self.scatter_tril) + pull.mT @ prior_loc
        prior_second.diagonal(0, -2, -1).mul_(1 + _JITTER)
        scatter_tril = cholesky(second + prior_second - first.mT @ loc, check=False)
        df = self.df + counts.sum(-1)
        return NormalWishart(loc, mean_precision, df, scatter_tril, validate_args=False)

    def learn(self, posterior: NormalWishart, coarse: bool) -> None:
        """Maximise the objective over ``Ψ/ν``, ``ν`` and ``κ``, at a posterior from this prior."""
        if self.learns_scatter:
            rows = (posterior.df[:, 0] - self.df).sum()
            precisions, share = posterior.expected_precision, (posterior.dim + 2) / self.df
            total = _learnable(precisions.sum(0) + share * _square(self.data_whitener.mT), rows)
            covariance = (len(precisions) + share) * _square(invert_tril(cholesky(total)).mT)
            if coarse:
                floor = _FLOOR_SHARE * _learnable(self._pooled_covariance(posterior), rows)
                self.floor_tril = cholesky(_clip(floor, self.floor_tril, max=1))
                covariance = _clip(covariance, self.floor_tril, min=1)
            if self.learns_df:
                self.df = self._best_df(posterior, precisions.mean(0), covariance, rows)
            self.scatter_tril = cholesky(self.df * covariance)
        if "mean_precision_prior" not in self.given:
            distances = posterior.expected_squared_distance(self.loc)
            self.mean_precision = (posterior.loc.numel() / distances.sum()).clamp(max=1)

    def coarsen(self) -> None:
        """Raise ``Ψ/ν`` to the floor."""
        if self.learns_scatter:
            floor = self.df.sqrt() * self.floor_tril
            self.scatter_tril = cholesky(_clip(_square(self.scatter_tril), floor, min=1))

    def loosen(self) -> bool:
        """Take a learned ``ν`` that has grown back to its least, at the same ``Ψ/ν``."""
        least = self.loc.shape[-1] + 2
        if not self.learns_df or self.df < 2 * least:
            return False
        self.scatter_tril = self.scatter_tril * (least / self.df).sqrt()
        self.df = torch.full_like(self.df, least)
        return True

    def log_hyperprior(self) -> Tensor | float:
        if not self.learns_scatter:
            return 0.0
        relative = self.data_whitener @ self.scatter_tril / self.df.sqrt()
        log_det = relative.diagonal(0, -2, -1).log().sum()
        return (relative.shape[-1] + 2) * (log_det - relative.square().sum() / 2)

    def _best_df(
        self, posterior: NormalWishart, precision: Tensor, covariance: Tensor, rows: Tensor
    ) -> Tensor:
        """Solves ``d log(ν/2) − Σ_i ψ((ν − i)/2) = spread`` for the components' mean ``precision``.

        ``spread`` is how far their precisions lie from the prior's mean. The left side is nearly
        proportional to ``1/(ν − d/2)``, which gives the iteration.
        """
        dim, df = posterior.dim, self.df
        log_det = posterior.expected_log_det_precision.mean() + covariance[0].logdet()
        spread = ((precision * covariance).sum() - dim - log_det).clamp(min=1e-12)
        steps, least = torch.arange(dim).to(df), df.new_tensor(dim + 2)
        for _ in range(4):
            gap = dim * (df / 2).log() - ((df - steps) / 2).digamma().sum()
            df = (dim / 2 + (df - dim / 2) * gap / spread).clamp(
                least, least + _MOST_DF_A_ROW * rows
            )
        return df

    def _pooled_covariance(self, posterior: NormalWishart) -> Tensor:
        """The components' average covariance, in which neither outliers nor a broad one swamp it.

        It leaves out what comes from their distance to ``m``, which is all of a lone outlier's.
        Broad components are scaled down, to near the narrowest that has rows enough to tell.
        """
        counts = (posterior.mean_precision - self.mean_precision).clamp(min=1e-9)
        offsets = posterior.loc - self.loc
        pulls = (self.mean_precision * posterior.mean_precision / counts)[..., None] * offsets
        scatter = _square(posterior.scatter_tril) - pulls.mT @ offsets
        df = posterior.df[:, 0]
        log_variances = posterior.log_det_scatter.mean(1) / posterior.dim - df.log()
        is_telling = df >= (self.df + 2 * (posterior.dim + 2)).minimum(df.max())
        narrowest = log_variances.where(is_telling, torch.inf).min()
        shares = (_BROADEST * (narrowest - log_variances).exp()).clamp(max=1)
        return (scatter * shares[:, None, None, None]).sum(0) / df.sum()

    def _read(self, name: str, default: Tensor, shape: tuple[int, ...]) -> Tensor:
        value = self.given.get(name, default).to(default.device)
        if value.shape not in (shape, ()):
            raise ValueError(f"{name} must have shape {shape}, not {tuple(value.shape)}")
        return value.expand(shape).clone()

    def _given_scatter(self, layout: Layout, units: Units) -> Tensor:
        scale, dim = units.scale, layout.dim
        if layout.is_diagonal:
            shape = (dim,) if layout.kind == "diag" else ()
            scatter = self._read("covariance_prior", scale, shape) / scale.square()
            scatter = scatter[: len(self.loc), None, None]
        elif self.given["covariance_prior"].ndim < 2:
            scatter = (self._read("covariance_prior", scale, (dim,)) / scale.square()).diag()[None]
        else:
            scatter = (self._read("covariance_prior", scale, (dim, dim)) / scale.outer(scale))[None]
        if not torch.allclose(scatter, scatter.mT) or torch.linalg.cholesky_ex(scatter).info.any():
            raise ValueError("covariance_prior must be symmetric and positive definite")
        return scatter

    def get_extra_state(self) -> dict[str, Any]:
        return {"given": dict(self.given), "learns_df": self.learns_df}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.given, self.learns_df = dict(state["given"]), state["learns_df"]


def cholesky(matrices: Tensor, check: bool = True) -> Tensor:
    """Without the ``check``, which waits for a GPU, a failure there gives NaN."""
    if matrices.shape[-1] == 1:
        return matrices.sqrt()
    if check or (matrices.is_cpu and is_eager()):
        return torch.linalg.cholesky(matrices)
    factors, failures = torch.linalg.cholesky_ex(matrices)
    return factors.where(failures[..., None, None] == 0, torch.nan)


def _learnable(matrices: Tensor, rows: Tensor) -> Tensor:
    """Only the diagonal, when the rows are too few to learn the prior's correlations from."""
    enough = rows > _ROWS_PER_COLUMN * matrices.shape[-1] - 0.5
    return matrices.where(enough, matrices.diagonal(0, -2, -1).diag_embed())


def _square(factors: Tensor) -> Tensor:
    return factors @ factors.mT


def _clip(matrices: Tensor, bound_tril: Tensor, **limit: float) -> Tensor:
    """Clamp the eigenvalues of ``matrices``, in the coordinates where the bound is the identity.

    None falls below 1e-4 in one call, so that rounding cannot make one negative.
    """
    whitener = invert_tril(bound_tril)
    values, vectors = torch.linalg.eigh(whitener @ matrices @ whitener.mT)
    return _square(
        bound_tril @ vectors * values.clamp(min=1e-4).clamp(**limit).sqrt()[..., None, :]
    )
