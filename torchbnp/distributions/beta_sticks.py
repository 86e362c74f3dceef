"""Stick-breaking weights with independent Beta fractions."""

from typing import Any, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints, kl_divergence, register_kl
from torch.nn.functional import logsigmoid

from torchbnp.distributions.parameters import as_parameters, expanded, finite_positive
from torchbnp.distributions.special import beta_expected_logs, log_beta, rsample_log_gamma
from torchbnp.distributions.stick_breaking import break_sticks, log_stick_weights


class BetaSticks(TorchDistribution):
    """``T`` weights ``w_k = v_k Π_{j<k}(1 − v_j)``, with ``v_k ~ Beta(a_k, b_k)`` and ``v_T = 1``."""

    arg_constraints = {
        "concentration1": constraints.independent(finite_positive, 1),
        "concentration0": constraints.independent(finite_positive, 1),
    }
    support = constraints.simplex
    has_rsample = True

    def __init__(
        self, concentration1: Any, concentration0: Any, validate_args: bool | None = None
    ) -> None:
        a, b = torch.broadcast_tensors(*as_parameters(concentration1, concentration0))
        self.concentration1, self.concentration0 = a, b
        super().__init__(a.shape[:-1], torch.Size([a.shape[-1] + 1]), validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        return expanded(self, batch_shape, concentration1=1, concentration0=1)

    def logit_sticks(self) -> "LogitSticks":
        return LogitSticks(self)

    @property
    def mean(self) -> Tensor:
        a, b = self._concentrations()
        total = a + b
        return self._cast(break_sticks((a / total).log(), (b / total).log()).exp())

    @property
    def expected_log_weights(self) -> Tensor:
        return self._cast(break_sticks(*beta_expected_logs(*self._concentrations())))

    def rsample_log(self, sample_shape: Any = ()) -> Tensor:
        return self._cast(log_stick_weights(self._rsample_logits(sample_shape)))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.rsample_log(sample_shape).exp()

    def _concentrations(self) -> tuple[Tensor, Tensor]:
        return self.concentration1.double(), self.concentration0.double()

    def _cast(self, value: Tensor) -> Tensor:
        return value.to(self.concentration1.dtype)

    def _rsample_logits(self, sample_shape: Any) -> Tensor:
        a, b = self._concentrations()
        shape = torch.Size(sample_shape) + a.shape
        return rsample_log_gamma(a, shape) - rsample_log_gamma(b, shape)


class LogitSticks(TorchDistribution):
    """The law of the logits of a ``BetaSticks``' fractions."""

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, sticks: BetaSticks) -> None:
        self.sticks = sticks
        super().__init__(
            sticks.batch_shape, sticks.concentration1.shape[-1:], sticks._validate_args
        )

    def expand(self, batch_shape: Any, _instance: Any = None) -> "LogitSticks":
        return LogitSticks(self.sticks.expand(batch_shape))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.sticks._cast(self.sticks._rsample_logits(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        a, b = self.sticks._concentrations()
        value = value.double()
        terms = a * logsigmoid(value) + b * logsigmoid(-value) - log_beta(a, b)
        return self.sticks._cast(terms.sum(-1))


@register_kl(BetaSticks, BetaSticks)
def _kl_sticks(p: BetaSticks, q: BetaSticks) -> Tensor:
    (a, b), (c, d) = p._concentrations(), q._concentrations()
    taken, left = beta_expected_logs(a, b)
    return p._cast((log_beta(c, d) - log_beta(a, b) + (a - c) * taken + (b - d) * left).sum(-1))


@register_kl(LogitSticks, LogitSticks)
def _kl_logit_sticks(p: LogitSticks, q: LogitSticks) -> Tensor:
    return kl_divergence(p.sticks, q.sticks)
