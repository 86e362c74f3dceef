"""What a ``GPRegression`` keeps in its ``state_dict`` beside the hyperparameters."""

from typing import Any

from gpytorch.kernels import Kernel
from torch import nn

from torchbnp.gp.kernels.composite import CompositeKernel
from torchbnp.gp.kernels.deep import DeepKernel, perceptron


def kernel_layout(name: str | None, kernel: Kernel | None) -> dict[str, Any] | None:
    """What rebuilds a kernel that we chose, in plain values."""
    if name is None or kernel is None:
        return None
    if isinstance(kernel, DeepKernel):
        layers = [layer for layer in kernel.network.children() if isinstance(layer, nn.Linear)]
        return {"widths": [layers[0].in_features, *(layer.out_features for layer in layers)]}
    return {"summands": kernel.structure, "width": len(kernel.scale)}


def kernel_from_layout(layout: dict[str, Any]) -> Kernel:
    if "widths" in layout:
        return DeepKernel(perceptron(layout["widths"]))
    return CompositeKernel.from_structure(layout["summands"], layout["width"])


def require_same_own_modules(saved: dict[str, str], present: dict[str, str]) -> None:
    """A user's own modules are code, which a state cannot hold: they must be passed back in."""
    for role in ("kernel", "mean", "likelihood"):
        was, now = saved.get(role), present.get(role)
        if was is not None and now is None:
            raise ValueError(
                f"this state was saved with the user's own {role}, a {was}; "
                f"load it into GPRegression({role}=...) with one of the same structure"
            )
        if was is None and now is not None:
            raise ValueError(
                f"this state was saved with a built-in {role}, but this model was given a {now}; "
                "load it into GPRegression()"
            )
