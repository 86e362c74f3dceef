"""Float64 sites in a program of another precision."""

from typing import Any

import torch
from pyro.distributions import TorchDistribution
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import constraints, kl_divergence, register_kl


class ScoredIn(Messenger):
    """Sites keep their float64 draws, and give their log-densities in ``dtype``.

    ``TraceEnum_ELBO`` cannot combine terms of two precisions.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def _pyro_sample(self, msg: Any) -> None:
        if self.dtype != torch.float64:
            msg["fn"] = _Scored(msg["fn"], self.dtype)


class _Scored(TorchDistribution):
    arg_constraints: dict[str, constraints.Constraint] = {}
    has_rsample = True

    def __init__(self, law: TorchDistribution, dtype: torch.dtype) -> None:
        self.law, self.dtype = law, dtype
        super().__init__(law.batch_shape, law.event_shape, validate_args=False)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint | None:
        return self.law.support

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_Scored":
        return _Scored(self.law.expand(batch_shape), self.dtype)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.law.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.law.log_prob(value).to(self.dtype)


@register_kl(_Scored, _Scored)
def _kl_scored(q: _Scored, p: _Scored) -> Tensor:
    return kl_divergence(q.law, p.law).to(q.dtype)
