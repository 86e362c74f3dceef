"""The map from stick fractions to weights, in log space."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad


def log_stick_weights(logits: Tensor) -> Tensor:
    """Log-weights ``... x T`` from logit sticks ``... x (T − 1)``.

    ``log w_k = log v_k + Σ_{j<k} log(1 − v_j)`` with ``v = sigmoid(logits)``. The last weight is
    the stick that remains, so the weights sum to one.
    """
    return break_sticks(logsigmoid(logits), logsigmoid(-logits))


def break_sticks(log_taken: Tensor, log_left: Tensor) -> Tensor:
    """Log-weights ``... x T`` from ``log v`` and ``log(1 − v)``, each ``... x (T − 1)``."""
    return pad(log_taken, (0, 1)) + pad(log_left.cumsum(-1), (1, 0))


def log_tails(log_weights: Tensor) -> Tensor:
    """``log Σ_{j≥k} w_j``: the stick that is left before each weight is broken off."""
    return torch.logcumsumexp(log_weights.flip(-1), -1).flip(-1)
