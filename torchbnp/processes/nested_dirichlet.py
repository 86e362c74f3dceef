"""The law of a hierarchical Dirichlet process on a finite partition."""

from typing import Any

import torch
from torch import Tensor

from torchbnp.distributions.log_sampling import least_concentration, rsample_log_dirichlet
from torchbnp.distributions.rounding import weights_from_logs
from torchbnp.inputs import as_count


class NestedDirichlet:
    """Masses ``p_l ~ Dirichlet(α_l p_{l−1})`` down ``L`` levels, from the base's ``p_0``.

    Its moments and draws are those of the lowest level. It has no closed-form density.

    Args:
        concentrations: ``... x L``, top first.
        masses: ``p_0``, of shape ``... x R``.
    """

    def __init__(self, concentrations: Tensor, masses: Tensor) -> None:
        self.batch_shape = torch.broadcast_shapes(concentrations.shape[:-1], masses.shape[:-1])
        self.concentrations = concentrations
        self._masses = masses.to(concentrations.device, torch.float64).expand(*self.batch_shape, -1)

    @property
    def mean(self) -> Tensor:
        """``H(A)``."""
        return self._masses.to(self.concentrations.dtype)

    @property
    def variance(self) -> Tensor:
        """``H(A)(1 − H(A))(1 − Π_l α_l/(α_l + 1))``."""
        spread = _spread(self.concentrations)[..., None]
        return (self._masses * (1 - self._masses) * spread).to(self.concentrations.dtype)

    @property
    def covariance_matrix(self) -> Tensor:
        """The ``... x R x R`` covariances of one group's masses."""
        return self.cross_covariance(self.concentrations.shape[-1])

    def cross_covariance(self, shared_levels: int = 1) -> Tensor:
        """``Cov(G(A_i), G′(A_j))`` for two groups that have only the top levels in common.

        It is the covariance of the lowest measure that they share.
        """
        depth = self.concentrations.shape[-1]
        if as_count(shared_levels, "shared_levels") > depth:
            raise ValueError(f"shared_levels is {shared_levels}, but there are only {depth} levels")
        p, spread = self._masses, _spread(self.concentrations[..., :shared_levels])
        covariance = (p.diag_embed() - p[..., :, None] * p[..., None, :]) * spread[..., None, None]
        return covariance.to(self.concentrations.dtype)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Reparameterised masses ``... x R``, each from a hierarchy of its own."""
        shape, masses = torch.Size(sample_shape) + self._masses.shape, self._masses
        for concentration in self.concentrations.double().unbind(-1):
            shares = (concentration[..., None] * masses).clamp(
                min=least_concentration(torch.float64)
            )
            logs = rsample_log_dirichlet(shares, shape)
            masses = logs.exp()
        return weights_from_logs(logs, self.concentrations.dtype)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.rsample(sample_shape)


def _spread(concentrations: Tensor) -> Tensor:
    """``1 − Π_l α_l/(α_l + 1)``."""
    return -torch.expm1(-(1 / concentrations.double()).log1p().sum(-1))
