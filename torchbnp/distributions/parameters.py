"""Reading, checking and expanding the parameters of a distribution."""

import functools
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, ExpTransform, biject_to, constraints, transform_to

D = TypeVar("D", bound=Distribution)


class _FinitePositive(constraints.Constraint):
    lower_bound = 0.0

    def check(self, value: Tensor) -> Tensor:
        return (value > 0) & value.isfinite()


finite_positive = _FinitePositive()
biject_to.register(finite_positive, lambda _: ExpTransform())
transform_to.register(finite_positive, lambda _: ExpTransform())

pitman_yor_constraints = {
    "concentration": constraints.dependent(is_discrete=False, event_dim=0),
    "discount": constraints.half_open_interval(0.0, 1.0),
}


def placement(values: Iterable[Any], default: torch.dtype | None = None) -> dict[str, Any]:
    """The ``dtype`` and ``device`` that the tensors among ``values`` imply.

    Without a floating tensor the dtype is ``default``, or else torch's default.
    """
    tensors = [value for value in values if isinstance(value, Tensor)]
    dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    dtype = functools.reduce(torch.promote_types, dtypes) if dtypes else default
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    device = device or (tensors[0].device if tensors else None)
    return {"dtype": dtype or torch.get_default_dtype(), "device": device}


def as_parameters(*values: Any) -> list[Tensor]:
    """Numbers, lists, arrays or tensors as floats of one dtype on one device.

    Floating tensors decide the dtype. Without any, an array of doubles keeps its precision.
    """
    doubles = any(isinstance(value, np.ndarray) and value.dtype == np.float64 for value in values)
    default = torch.float64 if doubles else None
    tensors = [stacked(value, default) for value in values]
    place = placement(tensors, default)
    return [torch.as_tensor(value, **place) for value in tensors]


def stacked(data: Any, default: torch.dtype | None = None) -> Any:
    """A list that holds tensors as one tensor, which keeps their gradients; else ``data``."""
    if not isinstance(data, list | tuple):
        return data
    parts = [stacked(part, default) for part in data]
    if not any(isinstance(part, Tensor) for part in parts):
        return data
    place = placement(parts, default)
    return torch.stack(torch.broadcast_tensors(*(torch.as_tensor(x, **place) for x in parts)))


def pitman_yor_parameters(
    concentration: Any, discount: Any, validate_args: bool | None
) -> tuple[Tensor, Tensor]:
    """``α`` and ``d``, broadcast together, with ``0 ≤ d < 1`` and ``−d < α < ∞``."""
    alpha, d = torch.broadcast_tensors(*as_parameters(concentration, discount))
    numbers = isinstance(concentration, int | float) and isinstance(discount, int | float)
    surely_valid = numbers and 0 <= discount < 0.99 and 1e-30 < concentration < 1e30
    if validating(validate_args) and not surely_valid:
        require((d >= 0) & (d < 1), d, "discount must be at least 0 and less than 1")
        valid = finite_positive.check(alpha + d)
        require(valid, alpha, "concentration must be finite and greater than -discount")
    return alpha, d


def as_counts(counts: Any, like: Tensor, size: int, validate: bool) -> Tensor:
    """Counts ``... x size`` as float64 on the device of ``like``. They need not be whole."""
    counts = torch.as_tensor(counts, dtype=torch.float64, device=like.device)
    if counts.shape[-1:] != (size,):
        raise ValueError(f"counts must have shape (..., {size}), but has {tuple(counts.shape)}")
    if validate:
        require((counts >= 0) & counts.isfinite(), counts, "counts must be finite and at least 0")
    return counts


def as_indices(indices: Any, size: int, name: str = "indices") -> list[int]:
    """Distinct positions below ``size``, from an index, a slice, a mask or a sequence."""
    if isinstance(indices, Tensor):
        indices = indices.tolist()
    elif isinstance(indices, tuple | range | set):
        indices = list(indices)
    try:
        positions = np.arange(size)[indices].ravel().tolist()
    except IndexError as error:
        raise ValueError(f"{name} must pick among {size} coordinates: {error}") from error
    if not positions or len(set(positions)) < len(positions):
        raise ValueError(f"{name} must name at least one coordinate, and none twice: {indices}")
    return positions


def validating(validate_args: bool | None) -> bool:
    """Whether a distribution built with this argument checks its input."""
    return Distribution._validate_args if validate_args is None else validate_args


def require(valid: Tensor, values: Tensor, rule: str) -> None:
    """Raise ``ValueError`` with the rule and the first of ``values`` that breaks it."""
    if not torch._is_all_true(valid):
        raise ValueError(f"{rule}, but found {values.expand(valid.shape)[~valid][0].item():.8g}")


def expanded(distribution: D, batch_shape: Any, **event_dims: int) -> D:
    """A shallow copy with another batch shape; keywords give each parameter's event dimensions."""
    new = object.__new__(type(distribution))
    new.__dict__.update(distribution.__dict__)
    new._batch_shape = torch.Size(batch_shape)
    for name, event_dim in event_dims.items():
        value = getattr(distribution, name)
        setattr(new, name, value.expand(new._batch_shape + value.shape[value.ndim - event_dim :]))
    return new
