"""Stick-breaking weights with independent Beta fractions, and the law of their logits."""

from typing import Any, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints, kl_divergence, register_kl
from torch.nn.functional import logsigmoid, pad

from torchbnp.distributions.log_sampling import rsample_logit_beta
from torchbnp.distributions.parameters import as_counts, as_parameters, expanded, finite_positive
from torchbnp.distributions.rounding import exact_log, weights_from_logs
from torchbnp.distributions.special import (
    beta_expected_logs,
    later_sums,
    log_beta,
    log_rising,
)
from torchbnp.distributions.stick_breaking import break_sticks, log_tails, positive_simplex


class BetaSticks(TorchDistribution):
    """``T`` weights ``w_k = v_k Π_{j<k}(1 − v_j)``, where ``v_k ~ Beta(a_k, b_k)`` and ``v_T = 1``.

    This is the generalised Dirichlet distribution. It is conjugate to counts, so it is both the
    posterior of a :class:`GEM` and its natural guide. All arithmetic is in float64, and results
    come back in the parameters' dtype.

    Args:
        concentration1: ``a``, of shape ``... x (T − 1)``.
        concentration0: ``b``, which broadcasts with ``a``.
    """

    arg_constraints = {
        "concentration1": constraints.independent(finite_positive, 1),
        "concentration0": constraints.independent(finite_positive, 1),
    }
    support = positive_simplex
    has_rsample = True

    def __init__(
        self, concentration1: Any, concentration0: Any, validate_args: bool | None = None
    ) -> None:
        a, b = as_parameters(concentration1, concentration0)
        self._store(a, b, validate_args)

    def _store(self, a: Tensor, b: Tensor, validate_args: bool | None) -> None:
        a, b = torch.broadcast_tensors(a, b)
        if a.ndim == 0:
            raise ValueError("the concentrations need a last dimension, with one entry per stick")
        self.concentration1, self.concentration0 = a, b
        super().__init__(a.shape[:-1], torch.Size([a.shape[-1] + 1]), validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        return expanded(self, batch_shape, concentration1=1, concentration0=1)

    @property
    def truncation(self) -> int:
        """``T``, the number of weights."""
        return self.event_shape[0]

    def logit_sticks(self) -> "LogitSticks":
        """The law of ``logit v``, which :func:`log_stick_weights` maps to log-weights."""
        return LogitSticks(self)

    def rsample_log(self, sample_shape: Any = ()) -> Tensor:
        """Reparameterised log-weights, which never underflow."""
        return self._cast(break_sticks(*self._rsample_fractions(sample_shape)))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        logs = break_sticks(*self._rsample_fractions(sample_shape))
        return weights_from_logs(logs, self.concentration1.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        """The density of the first ``T − 1`` weights, on the same scale as a Dirichlet's."""
        if self._validate_args:
            self._validate_sample(value)
        (a, b), logs = self._concentrations(), exact_log(value)
        tails = log_tails(logs)  # v_k = w_k/tail_k and 1 − v_k = tail_{k+1}/tail_k
        powers = torch.addcmul(
            logs * (pad(a, (0, 1)) - 1), tails, pad(b, (1, 0)) - pad(a + b, (0, 1))
        )
        return self._cast(powers.sum(-1) - self._log_normalizers().sum(-1))

    @property
    def mean(self) -> Tensor:
        return weights_from_logs(self._log_mean(), self.concentration1.dtype)

    @property
    def variance(self) -> Tensor:
        a, b = self._concentrations()
        # E v² = (E v)² (1 + b/(a(a + b + 1))), and likewise for 1 − v.
        excess = break_sticks((b / a / (a + b + 1)).log1p(), (a / b / (a + b + 1)).log1p())
        return self._cast((2 * self._log_mean() + excess).exp() * -(-excess).expm1())

    @property
    def expected_log_weights(self) -> Tensor:
        """``E log w_k = E log v_k + Σ_{j<k} E log(1 − v_j)``, of shape ``... x T``."""
        return self._cast(break_sticks(*beta_expected_logs(*self._concentrations())))

    def entropy(self) -> Tensor:
        taken, left = beta_expected_logs(*self._concentrations())
        return self._cast(break_sticks(taken, left).sum(-1) - self._logit_log_density(taken, left))

    def posterior(self, counts: Any) -> "BetaSticks":
        """The law given ``... x T`` counts of draws: ``Beta(a_k + n_k, b_k + Σ_{j>k} n_j)``."""
        (a, b), n = self._concentrations(), self._counts(counts)
        a, b = a + n[..., :-1], b + later_sums(n)[..., 1:]
        return BetaSticks(self._cast(a), self._cast(b), self._validate_args)

    def log_marginal(self, counts: Any) -> Tensor:
        """``log E Π w_k^{n_k}``: the log-probability of one sequence of draws with these counts."""
        (a, b), n = self._concentrations(), self._counts(counts)
        here, later = n[..., :-1], later_sums(n)[..., 1:]
        terms = log_rising(a, here) + log_rising(b, later) - log_rising(a + b, here + later)
        return self._cast(terms.sum(-1))

    def _concentrations(self) -> tuple[Tensor, Tensor]:
        return self.concentration1.double(), self.concentration0.double()

    def _log_normalizers(self) -> Tensor:
        """``log B(a_k, b_k)``."""
        return log_beta(*self._concentrations())

    def _log_mean(self) -> Tensor:
        a, b = self._concentrations()
        return break_sticks(-(b / a).log1p(), -(a / b).log1p())

    def _rsample_logits(self, sample_shape: Any) -> Tensor:
        a, b = self._concentrations()
        return rsample_logit_beta(a, b, torch.Size(sample_shape) + a.shape)

    def _rsample_fractions(self, sample_shape: Any) -> tuple[Tensor, Tensor]:
        """``log v`` and ``log(1 − v)``."""
        logits = self._rsample_logits(sample_shape)
        return logsigmoid(logits), logsigmoid(-logits)

    def _logit_log_density(self, log_taken: Tensor, log_left: Tensor) -> Tensor:
        """The log-density of the logit sticks, given ``log v`` and ``log(1 − v)``."""
        a, b = self._concentrations()
        return torch.addcmul(a * log_taken, b, log_left).sum(-1) - self._log_normalizers().sum(-1)

    def _counts(self, counts: Any) -> Tensor:
        return as_counts(counts, self.concentration1, self.truncation, self._validate_args)

    def _cast(self, value: Tensor) -> Tensor:
        return value.to(self.concentration1.dtype)


class LogitSticks(TorchDistribution):
    """The law of the ``T − 1`` logits of the fractions in ``sticks``.

    Its draws are plain real vectors that lose nothing to rounding, so they suit any guide or
    sampler at any truncation. :func:`log_stick_weights` turns them into log-weights.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, sticks: BetaSticks) -> None:
        self.sticks = sticks
        event_shape = torch.Size([sticks.truncation - 1])
        super().__init__(sticks.batch_shape, event_shape, sticks._validate_args)

    def __repr__(self) -> str:
        return f"LogitSticks({self.sticks})"

    def expand(self, batch_shape: Any, _instance: Any = None) -> "LogitSticks":
        return LogitSticks(self.sticks.expand(batch_shape))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.sticks._cast(self.sticks._rsample_logits(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        logits = value.double()
        density = self.sticks._logit_log_density(logsigmoid(logits), logsigmoid(-logits))
        return self.sticks._cast(density)

    @property
    def mean(self) -> Tensor:
        a, b = self.sticks._concentrations()
        return self.sticks._cast(a.digamma() - b.digamma())

    @property
    def mode(self) -> Tensor:
        a, b = self.sticks._concentrations()
        return self.sticks._cast((a / b).log())

    @property
    def variance(self) -> Tensor:
        a, b = self.sticks._concentrations()
        return self.sticks._cast(a.polygamma(1) + b.polygamma(1))

    def entropy(self) -> Tensor:
        expected_logs = beta_expected_logs(*self.sticks._concentrations())
        return self.sticks._cast(-self.sticks._logit_log_density(*expected_logs))


def require_same_truncation(p: BetaSticks, q: BetaSticks) -> None:
    """Refuse a KL between laws on simplices of different sizes."""
    if p.truncation != q.truncation:
        raise ValueError(f"a KL needs equal truncations, not {p.truncation} and {q.truncation}")


@register_kl(BetaSticks, BetaSticks)
def _kl_sticks(p: BetaSticks, q: BetaSticks) -> Tensor:
    require_same_truncation(p, q)
    (a, b), (c, d) = p._concentrations(), q._concentrations()
    taken, left = beta_expected_logs(a, b)
    terms = q._log_normalizers() - p._log_normalizers() + (a - c) * taken + (b - d) * left
    return p._cast(terms.sum(-1).clamp(min=0))


@register_kl(LogitSticks, LogitSticks)
def _kl_logit_sticks(p: LogitSticks, q: LogitSticks) -> Tensor:
    return kl_divergence(p.sticks, q.sticks)
