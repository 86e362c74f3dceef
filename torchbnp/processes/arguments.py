"""Reading the arrays, probabilities and concentrations that users pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbnp.distributions.parameters import finite_positive, placement, require, stacked
from torchbnp.inputs import as_table

SUM_TOLERANCE = 1e-4


def as_array(data: Any, name: str) -> Tensor:
    """Finite floats of any shape, by the rules of :func:`torchbnp.inputs.as_table`."""
    data = stacked(data, torch.float64)
    if not hasattr(data, "shape"):
        try:
            data = np.asarray(data)
        except ValueError as error:
            raise ValueError(f"the rows of {name} differ in length") from error
    shape = tuple(data.shape)
    rows = data if len(shape) in (1, 2) else data.reshape(-1, shape[-1] if shape else 1)
    return as_table(rows, name).values.reshape(shape)


def as_concentrations(concentrations: Any) -> Tensor:
    """Concentrations as ``... x L``, top first: from a number, an array, or a list of tensors."""
    values = torch.atleast_1d(as_array(concentrations, "concentrations"))
    if _tensor_parts(concentrations):
        values = values.movedim(0, -1)
    require(finite_positive.check(values), values, "concentrations must be positive")
    return values


def as_probabilities(data: Any, name: str) -> Tensor:
    """Numbers between 0 and 1, in float64."""
    values = as_array(data, name).double()
    require((values >= 0) & (values <= 1), values, f"{name} must lie between 0 and 1")
    return values


def as_measure(data: Any, name: str) -> Tensor:
    """Probability vectors ``... x K`` in float64, with the rounding error of their sum removed."""
    values = torch.atleast_1d(as_array(data, name)).double()
    require(values.amin(-1) >= 0, values.amin(-1), f"{name} must not be negative")
    total = values.sum(-1, keepdim=True)
    require((total - 1).abs() < SUM_TOLERANCE, total, f"{name} must sum to 1")
    return values / total


def category_masses(law: torch.distributions.Categorical) -> Tensor:
    """In float64, from the parameter that was given: torch's conversions floor or lose masses."""
    given = law._param.double()
    is_probs = law._param is vars(law).get("probs")
    return given / given.sum(-1, keepdim=True) if is_probs else given.softmax(-1)


def result_placement(*arguments: Any) -> dict[str, Any]:
    """The dtype and device of the tensors among the arguments; without any, float64."""
    return placement(tensors_among(*arguments), torch.float64)


def tensors_among(*arguments: Any) -> list[Tensor]:
    """The arguments that are tensors, and the tensors in those that are lists."""
    return _tensor_parts(arguments) + [x for argument in arguments for x in _tensor_parts(argument)]


def common_batch(**shapes: torch.Size) -> torch.Size:
    """The shape that the named batch shapes broadcast to."""
    try:
        return torch.broadcast_shapes(*shapes.values())
    except RuntimeError as error:
        listed = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(f"the batch shapes do not broadcast: {listed}") from error


def _tensor_parts(data: Any) -> list[Tensor]:
    return [x for x in data if isinstance(x, Tensor)] if isinstance(data, list | tuple) else []
