"""Batched look-ups in sets of atoms, which have shape ``K x batch x event``."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbnp.distributions.urn import look_up


def as_query(value: Any, atoms: Tensor) -> Tensor:
    """``value`` as a tensor beside the atoms. Plain numbers are rounded as the atoms were."""
    dtype = None if isinstance(value, Tensor) or not atoms.is_floating_point() else atoms.dtype
    return torch.as_tensor(value, dtype=dtype, device=atoms.device)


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
    ordered, order = atoms.detach().movedim(0, -1).double().sort()
    weights, order = torch.broadcast_tensors(weights, order)
    sums = pad(weights.gather(-1, order).cumsum(-1), (1, 0))
    return look_up(sums, count_up_to(ordered, value.detach().double()))


def mass_at(atoms: Tensor, weights: Tensor, value: Tensor, event_dim: int) -> Tensor:
    """The sum of the ``batch x K`` weights whose atoms equal ``value``."""
    if event_dim == 0:
        labels, queries = atoms.detach().double(), value.detach().double()
    else:  # number the distinct events, so that they too can be sorted
        rows = [x.detach().double().flatten(-event_dim) for x in (atoms, value)]
        flat = torch.cat([x.reshape(-1, x.shape[-1]) for x in rows])
        numbers = flat.unique(dim=0, return_inverse=True)[1].split(
            [x[..., 0].numel() for x in rows]
        )
        labels, queries = (
            n.view(x.shape[:-1]).double() for n, x in zip(numbers, rows, strict=True)
        )
    just_below = queries.nextafter(queries.new_tensor(-torch.inf))
    return mass_up_to(labels, weights, queries) - mass_up_to(labels, weights, just_below)
