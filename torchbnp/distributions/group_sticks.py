"""The weights of one group of a hierarchical Dirichlet process, given the top weights."""

from typing import Any, Self

from torch import Tensor
from torch.distributions import constraints, register_kl

from torchbnp.distributions.beta_sticks import BetaSticks, require_same_truncation
from torchbnp.distributions.log_sampling import least_concentration
from torchbnp.distributions.parameters import (
    as_parameters,
    expanded,
    finite_positive,
    require,
    validating,
)
from torchbnp.distributions.rounding import exact_log
from torchbnp.distributions.special import (
    lgamma_from_log,
    log_beta,
    log_rising_from_log,
    log_shifted,
)
from torchbnp.distributions.stick_breaking import log_tails


class GroupSticks(BetaSticks):
    """Sticks ``v_k ~ Beta(β π_k, β Σ_{j>k} π_j)``, which make the weights ``Dirichlet(β π)``.

    Late top weights underflow any float, so they are held as logs. Densities, means and
    :meth:`log_marginal` use those logs exactly. A stick whose concentration is below 1e-30 (1e-100
    in float64) has a logit too large to store. It is drawn, and that draw is scored, as if it had
    that concentration.

    Args:
        concentration: The group's ``β``.
        top_weights: ``π``, of shape ``... x T``, such as a draw of :class:`GEM`.
        log_top_weights: ``log π``, in place of ``top_weights``.
    """

    arg_constraints = {"concentration": finite_positive, "log_top_weights": constraints.real_vector}

    def __init__(
        self,
        concentration: Any,
        top_weights: Any = None,
        *,
        log_top_weights: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        if (top_weights is None) == (log_top_weights is None):
            raise ValueError("pass exactly one of top_weights and log_top_weights")
        given = log_top_weights if top_weights is None else top_weights
        beta, top = as_parameters(concentration, given)
        if top.ndim == 0:
            raise ValueError("the top weights need a last dimension, with one entry per weight")
        if top_weights is None:
            logs = top.double()
        else:  # a converted copy of a draw would have lost its exact logs
            logs = exact_log(given if isinstance(given, Tensor) else top).to(top.device)
        tails = log_tails(logs)
        if validating(validate_args):
            rule = "top weights must be positive (pass log_top_weights if they underflow)"
            require(logs.isfinite(), top, rule)
            require(tails[..., 0].abs() < 1e-4, tails[..., 0].exp(), "top weights must sum to 1")

        shift = beta.double().log()[..., None] - tails[..., :1]
        self._log_shares, self._log_later = logs + shift, tails + shift  # βπ_k and β Σ_{j≥k} π_j
        self.concentration = beta.expand(shift.shape[:-1])
        self.log_top_weights = logs.to(beta.dtype).expand_as(self._log_shares)
        a, b = self._concentrations()
        super().__init__(a.to(beta.dtype), b.to(beta.dtype), validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        event_dims = {"concentration": 0, "log_top_weights": 1, "_log_shares": 1, "_log_later": 1}
        return expanded(super().expand(batch_shape), batch_shape, **event_dims)

    @property
    def variance(self) -> Tensor:
        """``π_k(1 − π_k)/(β + 1)``."""
        logs = self._log_mean()
        return self._cast(logs.exp() * -logs.expm1()) / (self.concentration[..., None] + 1)

    def posterior(self, counts: Any) -> "GroupSticks":
        """The law given ``... x T`` counts of the group's draws: ``Dirichlet(β π + n)``."""
        logs = log_shifted(self._log_shares, self._counts(counts))
        total = logs.logsumexp(-1)
        return GroupSticks(
            self._cast(total.exp()),
            log_top_weights=self._cast(logs - total[..., None]),
            validate_args=self._validate_args,
        )

    def log_marginal(self, counts: Any) -> Tensor:
        """``log Π_k (β π_k)_{n_k} / (β)_n``: a sequence of draws, with the group integrated out.

        Give it to ``pyro.factor`` in place of sampling the group's weights.
        """
        n = self._counts(counts)
        each = log_rising_from_log(self._log_shares, n).sum(-1)
        return self._cast(each - log_rising_from_log(self._log_later[..., 0], n.sum(-1)))

    def _concentrations(self) -> tuple[Tensor, Tensor]:
        least = least_concentration(self.concentration.dtype)
        a, b = self._log_shares[..., :-1].exp(), self._log_later[..., 1:].exp()
        return a.clamp(min=least), b.clamp(min=least)

    def _log_normalizers(self) -> Tensor:
        later = lgamma_from_log(self._log_later)
        return lgamma_from_log(self._log_shares[..., :-1]) + later.diff(dim=-1)

    def _logit_log_density(self, log_taken: Tensor, log_left: Tensor) -> Tensor:
        # Sticks drawn at the least concentration land beyond this, and must be scored by the law
        # that drew them, or an ELBO has no bound. Either law has under 1e-10 of its mass nearer.
        far = log_taken + log_left < -1e-10 / least_concentration(self.concentration.dtype)
        a, b = self._concentrations()
        normalizers = log_beta(a, b).where(far, self._log_normalizers())
        return (a * log_taken + b * log_left - normalizers).sum(-1)

    def _log_mean(self) -> Tensor:
        return self._log_shares - self._log_later[..., :1]


def _gamma_kl(log_a: Tensor, log_b: Tensor) -> Tensor:
    """``KL(Gamma(a, 1) ‖ Gamma(b, 1))``."""
    a, b = log_a.exp(), log_b.exp()
    normalizers = lgamma_from_log(log_b) - lgamma_from_log(log_a)
    return normalizers + (a - b) * (a + 1).digamma() + (log_b - log_a).expm1()


@register_kl(GroupSticks, GroupSticks)
def _kl_groups(p: GroupSticks, q: GroupSticks) -> Tensor:
    require_same_truncation(p, q)
    each = _gamma_kl(p._log_shares, q._log_shares).sum(-1)
    return p._cast((each - _gamma_kl(p._log_later[..., 0], q._log_later[..., 0])).clamp(min=0))
