"""Reading and expanding the parameters of a distribution."""

import functools
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

D = TypeVar("D", bound=Distribution)


class _FinitePositive(constraints.Constraint):
    lower_bound = 0.0

    def check(self, value: Tensor) -> Tensor:
        return (value > 0) & value.isfinite()


finite_positive = _FinitePositive()
for _registry in (torch.distributions.biject_to, torch.distributions.transform_to):
    _registry.register(finite_positive, lambda _: torch.distributions.ExpTransform())


def as_parameters(*values: Any, default: torch.dtype | None = None) -> list[Tensor]:
    """Numbers, lists, arrays or tensors as floats of one dtype on one device.

    The floating tensors among them decide the dtype; failing those, ``default``, then torch's.
    """
    tensors = [value for value in values if isinstance(value, Tensor)]
    dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    dtype = functools.reduce(torch.promote_types, dtypes) if dtypes else default
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    dtype = dtype or torch.get_default_dtype()
    return [torch.as_tensor(value, dtype=dtype, device=device) for value in values]


def expanded(distribution: D, batch_shape: Any, **event_dims: int) -> D:
    """A shallow copy with another batch shape; keywords give each parameter's event dimensions."""
    new = object.__new__(type(distribution))
    new.__dict__.update(distribution.__dict__)
    new._batch_shape = torch.Size(batch_shape)
    for name, event_dim in event_dims.items():
        value = getattr(distribution, name)
        setattr(new, name, value.expand(new._batch_shape + value.shape[value.ndim - event_dim :]))
    return new
