"""Batched look-ups in sets of atoms, which have shape ``K x batch x event``."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbnp.distributions.urn import look_up


def as_query(value: Any, batch_shape: torch.Size, event_dim: int, device: torch.device) -> Tensor:
    """``value`` as a tensor that broadcasts with the batch. Plain numbers become float64."""
    dtype = None if isinstance(value, Tensor) else torch.float64
    value = torch.as_tensor(value, dtype=dtype, device=device)
    try:
        torch.broadcast_shapes(value.shape[: value.ndim - event_dim], batch_shape)
    except RuntimeError as error:
        raise ValueError(
            f"values of shape {tuple(value.shape)} do not broadcast with the batch shape "
            f"{tuple(batch_shape)}; give them a dimension of size one for each of the batch's"
        ) from error
    return value


def as_draws(data: Tensor, draws: Tensor) -> Tensor:
    """Data, which is read as floats, in the dtype of a base's draws if those are integers."""
    return data if draws.is_floating_point() else data.to(draws.dtype)


def pick(atoms: Tensor, index: Tensor, event_dim: int) -> Tensor:
    """The atoms at ``index``, which broadcasts with their batch."""
    batch_shape = atoms.shape[1 : atoms.ndim - event_dim]
    rows = torch.arange(batch_shape.numel(), device=atoms.device).view(batch_shape)
    return atoms.reshape(len(atoms), rows.numel(), *atoms.shape[atoms.ndim - event_dim :])[
        index, rows
    ]


def count_up_to(ordered: Tensor, value: Tensor) -> Tensor:
    """How many of the sorted ``batch x K`` are at most ``value``, which broadcasts with batch."""
    shape = torch.broadcast_shapes(ordered.shape[:-1], value.shape)
    batch_shape = shape[len(shape) - ordered.ndim + 1 :]
    queries = value.expand(shape).reshape(-1, *batch_shape).movedim(0, -1).contiguous()
    counts = torch.searchsorted(ordered.expand(*batch_shape, -1).contiguous(), queries, right=True)
    return counts.movedim(-1, 0).reshape(shape)


def mass_up_to(atoms: Tensor, weights: Tensor, value: Tensor) -> Tensor:
    """The sum of the ``batch x K`` weights whose scalar atoms are at most ``value``."""
    atoms, value = _comparable(atoms, value)
    ordered, order = atoms.movedim(0, -1).sort()
    weights, order = torch.broadcast_tensors(weights, order)
    sums = pad(weights.gather(-1, order).cumsum(-1), (1, 0))
    return look_up(sums, count_up_to(ordered, value))


def log_mass_at(atoms: Tensor, log_weights: Tensor, value: Tensor, event_dim: int) -> Tensor:
    """The log of the sum of the ``batch x K`` weights whose atoms equal ``value``."""
    labels, queries = _comparable(atoms, value)
    if event_dim:  # number the distinct events, so that they too can be sorted
        rows = [x.flatten(-event_dim) for x in (labels, queries)]
        flat = torch.cat([x.reshape(-1, x.shape[-1]) for x in rows])
        numbers = flat.unique(dim=0, return_inverse=True)[1].split(
            [x[..., 0].numel() for x in rows]
        )
        labels, queries = (n.view(x.shape[:-1]) for n, x in zip(numbers, rows, strict=True))
    labels = labels.movedim(0, -1).contiguous()
    ordered = labels.sort().values
    # Equal atoms pool their weights at the place of the last of them.
    logs, places = torch.broadcast_tensors(
        log_weights, torch.searchsorted(ordered, labels, right=True) - 1
    )
    peaks = torch.zeros_like(logs).scatter_reduce(
        -1, places, logs.detach(), "amax", include_self=False
    )
    sums = torch.zeros_like(logs).scatter_add(-1, places, (logs - peaks.gather(-1, places)).exp())
    place = (count_up_to(ordered, queries) - 1).clamp(min=0)
    found = look_up(ordered, place) == queries
    return look_up(peaks + sums.where(sums > 0, 1).log(), place).where(found, -torch.inf)


def _comparable(atoms: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Both at the coarser precision, so that 0.1 in float32 is the same point as in float64."""
    dtypes = {atoms.dtype, value.dtype}
    single = torch.float32 in dtypes and all(dtype.is_floating_point for dtype in dtypes)
    dtype = torch.float32 if single else torch.float64
    return atoms.detach().to(dtype), value.detach().to(dtype)
