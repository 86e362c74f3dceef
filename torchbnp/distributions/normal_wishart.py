"""The conjugate prior of a Gaussian's mean and precision."""

import math
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Gamma, constraints, register_kl
from torch.distributions.utils import lazy_property

from torchbnp.distributions.parameters import as_parameters

_LOG_2, _LOG_2PI = math.log(2), math.log(2 * math.pi)


class NormalWishart(TorchDistribution):
    r"""One precision matrix, and the ``G`` means that share it.

    .. math::
        \Lambda \sim \mathrm{Wishart}(\nu, \Psi^{-1}), \qquad
        \mu_g \mid \Lambda \sim N(m_g, (\kappa_g \Lambda)^{-1})

    A draw is an unconstrained vector, so that autoguides and HMC need no transform: the means,
    then the log-diagonal and the strictly lower entries of the lower-triangular ``F`` with
    :math:`\Lambda = F^\top F`. :meth:`unpack` gives the means and ``F``.

    Args:
        loc: :math:`m`, ``... x G x D``.
        mean_precision: :math:`\kappa`, ``... x G``.
        df: :math:`\nu > D - 1`, ``...``.
        scatter_tril: The Cholesky factor of :math:`\Psi`, ``... x D x D``.
    """

    arg_constraints = {
        "loc": constraints.independent(constraints.real, 2),
        "mean_precision": constraints.independent(constraints.positive, 1),
        "df": constraints.positive,
        "scatter_tril": constraints.lower_cholesky,
    }
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        loc: Any,
        mean_precision: Any,
        df: Any,
        scatter_tril: Any,
        validate_args: bool | None = None,
    ) -> None:
        loc, mean_precision, df, scatter_tril = as_parameters(loc, mean_precision, df, scatter_tril)
        if loc.ndim < 2 or scatter_tril.shape[-2:] != loc.shape[-1:] * 2:
            raise ValueError(
                "loc must be ... x G x D and scatter_tril ... x D x D, "
                f"not {tuple(loc.shape)} and {tuple(scatter_tril.shape)}"
            )
        groups, self.dim = loc.shape[-2:]
        shapes = {loc.shape[:-2], mean_precision.shape[:-1], df.shape, scatter_tril.shape[:-2]}
        batch = shapes.pop() if len(shapes) == 1 else torch.broadcast_shapes(*shapes)
        self.loc = loc.expand(*batch, -1, -1)
        self.mean_precision = mean_precision.expand(*batch, groups)
        self.df = df.expand(batch)
        self.scatter_tril = scatter_tril.expand(*batch, -1, -1)
        size = groups * self.dim + self.dim * (self.dim + 1) // 2
        super().__init__(batch, torch.Size([size]), validate_args=validate_args)
        if self._validate_args and not (df > self.dim - 1).all():
            raise ValueError(f"df must exceed D - 1 = {self.dim - 1}, but is {df.min():g}")

    def expand(self, batch_shape: Any, _instance: Any = None) -> "NormalWishart":
        loc = self.loc.expand(*batch_shape, -1, -1)
        new = NormalWishart(loc, self.mean_precision, self.df, self.scatter_tril, False)
        new._validate_args = self._validate_args
        return new

    @lazy_property
    def whitener(self) -> Tensor:
        r"""The lower-triangular ``W`` with :math:`W^\top W = \Psi^{-1}`."""
        return invert_tril(self.scatter_tril)

    @lazy_property
    def log_det_scatter(self) -> Tensor:
        return 2 * self.scatter_tril.diagonal(0, -2, -1).log().sum(-1)

    @lazy_property
    def _half_dfs(self) -> Tensor:
        """Half the degrees of freedom of each diagonal entry in Bartlett's decomposition."""
        steps = torch.arange(1 - self.dim, 1, dtype=self.df.dtype, device=self.df.device)
        return (self.df[..., None] + steps) / 2

    @property
    def expected_precision(self) -> Tensor:
        r""":math:`E \Lambda = \nu \Psi^{-1}`."""
        return self.df[..., None, None] * (self.whitener.mT @ self.whitener)

    @property
    def expected_log_det_precision(self) -> Tensor:
        return self._half_dfs.digamma().sum(-1) - self.log_det_scatter + self.dim * _LOG_2

    @property
    def log_normalizer(self) -> Tensor:
        r"""The integral over :math:`\mu, \Lambda` of the density without its constants."""
        dim, groups = self.dim, self.loc.shape[-2]
        wishart = (
            self._half_dfs.lgamma().sum(-1) + self.df * (dim * _LOG_2 - self.log_det_scatter) / 2
        )
        constant = dim * (dim - 1) / 4 * math.log(math.pi) + groups * dim / 2 * _LOG_2PI
        return wishart - dim / 2 * self.mean_precision.log().sum(-1) + constant

    def expected_squared_distance(self, points: Tensor) -> Tensor:
        r""":math:`E (x_g - \mu_g)^\top \Lambda (x_g - \mu_g)` for ``... x G x D`` points."""
        whitened = (points - self.loc) @ self.whitener.mT
        return self.df[..., None] * whitened.square().sum(-1) + self.dim / self.mean_precision

    def unpack(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """A draw's means (``... x G x D``) and precision factor ``F`` (``... x D x D``)."""
        size = self.loc.shape[-2] * self.dim
        means = value[..., :size].unflatten(-1, self.loc.shape[-2:])
        return means, unpack_tril(value[..., size:], self.dim)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        shape = torch.Size(sample_shape) + self.batch_shape
        diagonal = Gamma(self._half_dfs, 0.5, validate_args=False).rsample(sample_shape).sqrt()
        below = self.loc.new_empty(*shape, self.dim, self.dim).normal_().tril(-1)
        factor = (below + diagonal.diag_embed()) @ self.whitener
        noise = self.loc.new_empty(shape + self.loc.shape[-2:]).normal_()
        offsets = torch.linalg.solve_triangular(factor, noise.mT, upper=False).mT
        means = self.loc + offsets * self.mean_precision.rsqrt()[..., None]
        return torch.cat([means.flatten(-2), pack_tril(factor)], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        if self.loc.dtype != torch.float64:
            return self._double().log_prob(value.double()).to(self.loc.dtype)
        means, factor = self.unpack(value)
        # The powers of F's diagonal gather both determinants and the Jacobian of the packing.
        powers = 2 * self._half_dfs + means.shape[-2]
        determinants = (powers * factor.diagonal(0, -2, -1).log()).sum(-1) + self.dim * _LOG_2
        trace = (factor @ self.scatter_tril).square().sum((-2, -1))
        distances = ((means - self.loc) @ factor.mT).square().sum(-1)
        quadratic = trace + (self.mean_precision * distances).sum(-1)
        return determinants - quadratic / 2 - self.log_normalizer

    def _double(self) -> "NormalWishart":
        if self.loc.dtype == torch.float64:
            return self
        loc, scatter_tril = self.loc.double(), self.scatter_tril.double()
        return NormalWishart(loc, self.mean_precision, self.df, scatter_tril, False)


@register_kl(NormalWishart, NormalWishart)
def _kl_normal_wishart(q: NormalWishart, p: NormalWishart) -> Tensor:
    dtype, q, p = q.loc.dtype, q._double(), p._double()
    trace = q.df * ((q.whitener @ p.scatter_tril).square().sum((-2, -1)) - q.dim)
    means = (p.mean_precision * q.expected_squared_distance(p.loc) - q.dim).sum(-1)
    determinant = (q.df - p.df) * q.expected_log_det_precision
    return ((trace + means + determinant) / 2 + p.log_normalizer - q.log_normalizer).to(dtype)


def invert_tril(tril: Tensor) -> Tensor:
    """The inverse of lower-triangular matrices."""
    if tril.shape[-1] == 1:
        return tril.reciprocal()
    identity = torch.eye(tril.shape[-1], dtype=tril.dtype, device=tril.device)
    return torch.linalg.solve_triangular(tril, identity, upper=False)


def pack_tril(tril: Tensor) -> Tensor:
    """A Cholesky factor as a real vector: its log-diagonal, then the entries below by rows."""
    dim = tril.shape[-1]
    rows, columns = torch.tril_indices(dim, dim, -1, device=tril.device)
    return torch.cat([tril.diagonal(0, -2, -1).log(), tril[..., rows, columns]], -1)


def unpack_tril(packed: Tensor, dim: int) -> Tensor:
    """The inverse of :func:`pack_tril`."""
    rows, columns = torch.tril_indices(dim, dim, -1, device=packed.device)
    tril = packed[..., :dim].exp().diag_embed()
    tril[..., rows, columns] = packed[..., dim:]
    return tril
