"""The bijection between logit sticks and weights, in log space."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints, transform_to
from torch.nn.functional import logsigmoid, pad

from torchbnp.distributions.eager import worth_a_branch
from torchbnp.distributions.rounding import exact_log, weights_from_logs
from torchbnp.distributions.special import later_sums


def log_stick_weights(logits: Tensor) -> Tensor:
    """Log-weights ``... x T`` from logit sticks ``... x (T − 1)``.

    ``log w_k = log v_k + Σ_{j<k} log(1 − v_j)`` with ``v = sigmoid(logits)``. The last weight is
    the stick that remains, so the weights sum to one.
    """
    return break_sticks(logsigmoid(logits), logsigmoid(-logits))


def stick_logits(log_weights: Tensor) -> Tensor:
    """The inverse of :func:`log_stick_weights`: ``logit v_k = log w_k − log Σ_{j>k} w_j``."""
    logs = log_weights.double()
    return (logs[..., :-1] - log_tails(logs)[..., 1:]).to(log_weights.dtype)


def break_sticks(log_taken: Tensor, log_left: Tensor) -> Tensor:
    """Log-weights ``... x T`` from ``log v`` and ``log(1 − v)``, each ``... x (T − 1)``."""
    return pad(log_taken, (0, 1)) + pad(log_left.cumsum(-1), (1, 0))


def log_tails(log_weights: Tensor) -> Tensor:
    """``log Σ_{j≥k} w_j`` from float64 logs: the stick left before each weight is broken off."""
    # A plain sum is several times faster, and exact unless the last weight underflows.
    if worth_a_branch(log_weights, log_weights.numel()) and log_weights[..., -1].min() > -600:
        return later_sums(log_weights.exp()).log()
    return log_weights.flip(-1).logcumsumexp(-1).flip(-1)


class _PositiveSimplex(constraints._Simplex):
    """Weights that are strictly positive and sum to one."""

    def check(self, value: Tensor) -> Tensor:
        return (value.amin(-1) > 0) & (value.sum(-1).log().abs() < 1e-6)


positive_simplex = _PositiveSimplex()


class LogitStickTransform(Transform):
    """Logit sticks ``... x (T − 1)`` to weights ``... x T``, by :func:`log_stick_weights`.

    Pyro's autoguides and NUTS pick this map for stick-breaking sites. Torch's
    ``StickBreakingTransform`` is another map, whose logits are offset.
    """

    domain = constraints.real_vector
    codomain = positive_simplex
    bijective = True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LogitStickTransform)

    def _call(self, x: Tensor) -> Tensor:
        return weights_from_logs(log_stick_weights(x.double()), x.dtype)

    def _inverse(self, y: Tensor) -> Tensor:
        return stick_logits(exact_log(y)).to(y.dtype)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """``Σ_k log w_k``, over all ``T`` weights."""
        return log_stick_weights(x.double()).sum(-1).to(x.dtype)

    def forward_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.Size([*shape[:-1], shape[-1] + 1])

    def inverse_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.Size([*shape[:-1], shape[-1] - 1])


biject_to.register(positive_simplex, lambda _: LogitStickTransform())
transform_to.register(positive_simplex, lambda _: LogitStickTransform())
