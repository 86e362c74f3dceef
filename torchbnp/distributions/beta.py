"""A Beta distribution that stays right at extreme concentrations."""

from typing import Any

import pyro.distributions
import torch
from torch import Tensor
from torch.distributions import register_kl
from torch.nn.functional import logsigmoid

from torchbnp.distributions.beta_sticks import BetaSticks
from torchbnp.distributions.log_sampling import rsample_logit_beta
from torchbnp.distributions.parameters import as_parameters, finite_positive
from torchbnp.distributions.rounding import exact_log_pair, fractions_from_logits
from torchbnp.distributions.special import log_beta, times_log


class Beta(pyro.distributions.Beta):
    """A drop-in for torch's and Pyro's ``Beta``, with density ``v^(a−1) (1 − v)^(b−1) / B(a, b)``.

    It samples in log space and does its arithmetic in float64, whatever the parameters' dtype.
    """

    arg_constraints = {"concentration1": finite_positive, "concentration0": finite_positive}

    def __init__(
        self, concentration1: Any, concentration0: Any, validate_args: bool | None = None
    ) -> None:
        a, b = as_parameters(concentration1, concentration0)
        super().__init__(a, b, validate_args)

    def __repr__(self) -> str:
        a, b = self.concentration1, self.concentration0
        return f"Beta({a.item():g}, {b.item():g})" if a.ndim == 0 else f"Beta({a.shape})"

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Beta":
        return super().expand(batch_shape, self._get_checked_instance(Beta, _instance))

    def rsample_logit(self, sample_shape: Any = ()) -> Tensor:
        """Reparameterised ``x = logit v``. Then ``log(1 − v)`` is ``logsigmoid(−x)``."""
        return self._rsample_logit(sample_shape).to(self.concentration1.dtype)

    def rsample_log(self, sample_shape: Any = ()) -> Tensor:
        """Reparameterised ``log v``, which never underflows."""
        return logsigmoid(self._rsample_logit(sample_shape)).to(self.concentration1.dtype)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return fractions_from_logits(self._rsample_logit(sample_shape), self.concentration1.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        a, b = self.concentration1.double(), self.concentration0.double()
        taken, left = exact_log_pair(value)
        density = times_log(a - 1, taken) + times_log(b - 1, left) - log_beta(a, b)
        return density.to(torch.promote_types(self.concentration1.dtype, value.dtype))

    @property
    def variance(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return a / (a + b) * (b / (a + b)) / (a + b + 1)

    def entropy(self) -> Tensor:
        return _one_stick(self).entropy().to(self.concentration1.dtype)

    def conjugate_update(self, other: torch.distributions.Beta) -> tuple["Beta", Tensor]:
        """Pyro's product of two densities: the normalised product, and the log of its constant."""
        p, q = (_in_float64(factor) for factor in (self, other))
        product, log_constant = p.conjugate_update(q)
        dtype = self.concentration1.dtype
        a, b = product.concentration1.to(dtype), product.concentration0.to(dtype)
        return Beta(a, b, self._validate_args), log_constant.to(dtype)

    def _rsample_logit(self, sample_shape: Any) -> Tensor:
        a, b = self.concentration1.double(), self.concentration0.double()
        return rsample_logit_beta(a, b, self._extended_shape(sample_shape))


def _in_float64(beta: torch.distributions.Beta) -> pyro.distributions.Beta:
    return pyro.distributions.Beta(beta.concentration1.double(), beta.concentration0.double())


def _one_stick(beta: torch.distributions.Beta) -> BetaSticks:
    a, b = beta.concentration1.double(), beta.concentration0.double()
    return BetaSticks(a[..., None], b[..., None], False)


@register_kl(Beta, Beta)
@register_kl(Beta, torch.distributions.Beta)
@register_kl(torch.distributions.Beta, Beta)
def _kl_beta(p: torch.distributions.Beta, q: torch.distributions.Beta) -> Tensor:
    dtype = torch.promote_types(p.concentration1.dtype, q.concentration1.dtype)
    return torch.distributions.kl_divergence(_one_stick(p), _one_stick(q)).to(dtype)
