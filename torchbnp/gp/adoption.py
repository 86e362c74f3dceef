"""Checking the modules that a user passes, and making them compute accurately."""

from typing import Any, TypeVar

from gpytorch.kernels import Kernel
from torch import Tensor, nn

from torchbnp.gp.expansion import expand, origin_of
from torchbnp.ops.distance import root, squared_distances

M = TypeVar("M", bound=nn.Module)


def adopt(module: Any, kind: type[M], name: str) -> M:
    """Convert ``module`` to float64 in place, and give its kernels accurate distances."""
    if not isinstance(module, kind):
        raise TypeError(f"{name} must be a GPyTorch {kind.__name__}, not {module!r:.60}")
    for part in module.modules():
        if (batch_shape := getattr(part, "batch_shape", ())) and isinstance(part, kind):
            raise ValueError(
                f"{name} has batch shape {tuple(batch_shape)}; pass one without, and give y "
                "a column for each output"
            )
        if isinstance(part, Kernel) and type(part).covar_dist is Kernel.covar_dist:
            part.covar_dist = _covar_dist
    return module.double()


def require_suitable(kernel: Kernel, x: Tensor) -> None:
    """Raise unless ``kernel`` gives one covariance for each pair of these rows."""
    if kernel.num_outputs_per_input(x, x) != 1:
        raise ValueError(
            f"the {type(kernel).__name__} gives several outputs for each row; to relate outputs, "
            "stack their rows, number them in a column of x, and multiply by an IndexKernel"
        )
    expand(kernel, x[:2], origin_of(x))


def _covar_dist(
    x1: Tensor,
    x2: Tensor,
    diag: bool = False,
    last_dim_is_batch: bool = False,
    square_dist: bool = False,
    **params: Any,
) -> Tensor:
    """``Kernel.covar_dist``, from differences."""
    if last_dim_is_batch:
        x1, x2 = x1.mT.unsqueeze(-1), x2.mT.unsqueeze(-1)
    squares = (x1 - x2).square().sum(-1) if diag else squared_distances(x1, x2)
    return squares.clone() if square_dist else root(squares).clone()  # callers work in place
