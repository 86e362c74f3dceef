"""From log-likelihoods to responsibilities."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchbnp.ops.dispatch import fused_form

# A responsibility below e⁻²¹ of its row's largest is zero, which keeps the statistics sparse.
_CUTOFF = -21.0


class Assignment(NamedTuple):
    """``responsibilities`` (``... x N x K``) and two totals over rows (``...``), all weighted."""

    responsibilities: Tensor
    entropy: Tensor
    log_normalizer: Tensor


def assign(log_likelihood: Tensor, log_weights: Tensor, weights: Tensor | None) -> Assignment:
    """Normalise ``log_likelihood + log_weights`` over components, overwriting the first.

    Args:
        log_likelihood: ``... x N x K``.
        log_weights: ``... x K``.
        weights: ``... x N``; each row's responsibilities sum to its weight.
    """
    *batch, rows, count = log_likelihood.shape
    logits = log_likelihood.mT.contiguous().view(-1, count, rows)
    shares = logits.new_ones(1, rows) if weights is None else weights.expand(*batch, rows)
    arguments = (
        logits,
        log_weights.reshape(-1, count),
        shares.reshape(-1, rows).expand(len(logits), -1),
    )
    if fused := fused_form("softmax", logits[0].T, count):
        largest, total, moment = fused.normalize(*arguments, _CUTOFF)
    else:
        largest, total, moment = _normalize(*arguments)
    log_total = total.log()
    by_row = torch.stack([log_total - moment / total, log_total + largest]).view(2, *batch, rows)
    totals = (by_row if weights is None else by_row * weights).sum(-1, dtype=torch.float64)
    return Assignment(logits.view(*batch, count, rows).mT, *totals)


def log_sum_exp(logits: Tensor) -> Tensor:
    """Over the last dimension. ``torch.logsumexp`` is far slower where terms underflow."""
    largest = logits.detach().amax(-1).clamp(min=torch.finfo(logits.dtype).min)
    return (logits - largest[..., None]).clamp_(min=2 * _CUTOFF).exp_().sum(-1).log() + largest


def _normalize(logits: Tensor, log_weights: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    """Turn ``B x K x N`` logits into responsibilities, in place.

    Returns:
        Each row's largest logit; and with ``t`` the logits less that, ``Σ eᵗ`` and ``Σ t eᵗ``.
    """
    largest = logits.add_(log_weights[..., None]).amax(1)
    relative = (logits - largest[:, None]).clamp_(min=2 * _CUTOFF)  # denormals are slow
    odds = torch.threshold_(torch.exp(relative, out=logits), math.exp(_CUTOFF), 0.0)
    total, moment = odds.sum(1), relative.mul_(odds).sum(1)
    odds.mul_((weights / total)[:, None])
    return largest, total, moment
