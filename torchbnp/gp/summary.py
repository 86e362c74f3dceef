"""A fitted model's hyperparameters, in the user's units: as a formula, and as a table."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from torchbnp.gp.data import Data
from torchbnp.gp.kernels.composite import CompositeKernel
from torchbnp.gp.kernels.parts import Cycle, Part, Periodic, Smooth, Trend
from torchbnp.gp.mean import Level
from torchbnp.gp.model import GPState
from torchbnp.gp.process import Process
from torchbnp.inputs import Columns
from torchbnp.summary import Summary, counted

Entry = tuple[str, str, float | str]  # a term, one of its hyperparameters, and the value

_MOST_VALUES = 32  # a larger tensor of a user's module is only counted


@torch.no_grad()
def formula(process: Process, data: Data, columns: Columns | None) -> str:
    """The covariance of the targets as a sum, one term a line."""
    kernel, scale = process.kernel, float(process.scale)
    if isinstance(kernel, CompositeKernel):
        lines = kernel.describe(scale, _names(data, columns))
    else:
        lines = [f"{scale:.3g}² × {type(kernel).__name__}"]
    deviation = process.noise(data).mean().sqrt()
    noise = f"{deviation:.3g}² × noise" + (", on average" if data.has_row_noise else "")
    return f"GPRegression on {len(data.y):,} rows\n    " + "\n  + ".join([*lines, noise])


@torch.no_grad()
def summarize(model: GPState, log_likelihood: float) -> Summary:
    """A row for each hyperparameter of each output."""
    rows = [
        (place, *entry)
        for place, gp in enumerate(model._each)
        for entry in _entries(gp._process, gp._data, model.columns)
    ]
    headings = ("output", "term", "hyperparameter", "value")
    table = dict(zip(headings, map(list, zip(*rows, strict=True)), strict=True))
    if not model.outputs:
        del table["output"]
    data = max((gp._data for gp in model._each), key=lambda data: len(data.y))
    title = f"GPRegression on {counted(len(data.y), 'row')} of {counted(data.x.shape[1], 'column')}"
    outcome = {True: "converged", False: "did not converge", None: "has not run"}[model.converged]
    notes = [f"log marginal likelihood {log_likelihood:,.2f}", f"the fit {outcome}"]
    return Summary(title, table, notes)


def _names(data: Data, columns: Columns | None) -> Sequence[str]:
    return columns or [f"x{d}" for d in range(data.x.shape[1])]


def _entries(process: Process, data: Data, columns: Columns | None) -> Iterator[Entry]:
    kernel, names = process.kernel, _names(data, columns)
    if isinstance(process.mean, Level):
        yield "mean", "constant", float(process.mean.constant)
    else:
        yield from _of_module(process.mean)
    if isinstance(kernel, CompositeKernel):
        for summand in kernel.summands:
            kinds = [part.describe(kernel.scale, names).split("(")[0] for part in summand.parts]
            term = " × ".join(kinds)
            yield term, "deviation", float(process.scale * (summand.log_variance / 2).exp())
            for kind, part in zip(kinds, summand.parts, strict=True):
                for name, value in _of_part(part, kernel.scale, names):
                    yield term, f"{kind} {name}" if len(kinds) > 1 else name, value
    else:
        yield "kernel", "target_scale", float(process.scale)
        yield from _of_module(kernel)
    known = "" if data.noise is None else " (known, on average)" if data.noise.ndim else " (known)"
    yield "noise", f"deviation{known}", float(process.noise(data).mean().sqrt())


def _of_part(part: Part, scale: Tensor, names: Sequence[str]) -> Iterator[tuple[str, float]]:
    if isinstance(part, Cycle):
        yield f"period of {names[part.column]}", part.period(scale)
    if isinstance(part, Periodic):
        yield "width", float(part.log_lengthscale.exp())
    if isinstance(part, Smooth | Trend):
        logs = part.log_lengthscale if isinstance(part, Smooth) else -part.log_slope
        for name, length in zip(names, (scale * logs.exp()).tolist(), strict=True):
            yield f"lengthscale of {name}", length


def _of_module(module: Any) -> Iterator[Entry]:
    """GPyTorch keeps a constrained ``name`` as ``raw_name``, and our kernels as ``log_name``."""
    term = type(module).__name__
    for key, raw in module.named_parameters(recurse=False):
        name = key.removeprefix("raw_").removeprefix("log_")
        values = getattr(module, name, raw).flatten().tolist()
        if len(values) > _MOST_VALUES:
            yield term, name, counted(len(values), "value")
        else:
            for place, value in enumerate(values):
                yield term, f"{name}[{place}]" if len(values) > 1 else name, value
    for name, child in module.named_children():
        if isinstance(child, Kernel | nn.ModuleList):
            yield from _of_module(child)
        elif size := sum(parameter.numel() for parameter in child.parameters()):
            yield term, name, counted(size, "weight")
