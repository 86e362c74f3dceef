"""Draws that keep their exact logs.

A draw of ``Beta(1, 0.01)`` usually rounds to 1, and most of 1,000 stick weights underflow. Pyro
hands only that rounded tensor from guide to model, so a density computed from it would be wrong.
Each draw's float64 source is therefore kept for as long as the draw's memory lives, and densities
read it for those entries, and only those, that rounding has spoilt. Views of a draw share its
source; a copy, or a draw that was changed in place, is a plain tensor.
"""

import math
import weakref

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torchbnp.distributions.eager import is_eager

Sources = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Tensor, int]]  # and a version

_logs: Sources = weakref.WeakKeyDictionary()
_logits: Sources = weakref.WeakKeyDictionary()


def weights_from_logs(logs: Tensor, dtype: torch.dtype) -> Tensor:
    """Strictly positive ``exp(logs)`` in ``dtype``, from which :func:`exact_log` gets ``logs``."""
    logs = logs.contiguous()
    floor = math.ceil(math.log(torch.finfo(dtype).tiny))
    return _remember(_logs, logs, logs.clamp(min=floor).exp().to(dtype))


def fractions_from_logits(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """``sigmoid(logits)`` in ``dtype``, strictly inside (0, 1), for :func:`exact_log_pair`."""
    logits, limits = logits.contiguous(), torch.finfo(dtype)
    fractions = logits.sigmoid().to(dtype).clamp(limits.tiny, 1 - limits.eps / 2)
    return _remember(_logits, logits, fractions)


def exact_log(weights: Tensor) -> Tensor:
    """``log(weights)`` in float64; for weights drawn here, exact even where they underflowed."""
    logs, source = weights.double().log(), _recall(_logs, weights)
    return logs if source is None else source.where(_is_small(weights), logs)


def exact_log_pair(fractions: Tensor) -> tuple[Tensor, Tensor]:
    """``log v`` and ``log(1 − v)`` in float64; exact for a Beta draw that rounded to 0 or 1."""
    precise, source = fractions.double(), _recall(_logits, fractions)
    taken, left = precise.log(), (-precise).log1p()
    if source is None:
        return taken, left
    spoilt = _is_small(fractions) | (fractions > 1 - torch.finfo(fractions.dtype).eps ** 0.5)
    return logsigmoid(source).where(spoilt, taken), logsigmoid(-source).where(spoilt, left)


def _is_small(value: Tensor) -> Tensor:
    """Well above underflow, since gradients with respect to ``value`` grow as ``1/value²``."""
    return value < torch.finfo(value.dtype).tiny ** 0.25


def _remember(sources: Sources, source: Tensor, value: Tensor) -> Tensor:
    if is_eager():
        if value.is_inference():  # such a tensor would not count its changes
            with torch.inference_mode(False):
                value = value.clone()
        sources[value.untyped_storage()] = source, value._version
    return value


def _recall(sources: Sources, value: Tensor) -> Tensor | None:
    """The view of a source that matches ``value``, unless that is changed or has become a leaf."""
    if not is_eager() or value.is_inference() or value.untyped_storage() not in sources:
        return None
    source, version = sources[value.untyped_storage()]
    if value._version != version or (value.requires_grad and value.is_leaf):
        return None
    source = source if value.requires_grad else source.detach()
    offset = source.storage_offset() + value.storage_offset()
    return source.as_strided(value.shape, value.stride(), offset)
