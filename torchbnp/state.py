"""What every model's state shares: a versioned header, sizes that load, and float64."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

FORMAT = 1


def stamp(model: str, **fields: Any) -> dict[str, Any]:
    """A model's extra state. ``fields`` must be loadable with ``weights_only=True``."""
    return {"format": FORMAT, "model": model, **fields}


def check_stamp(state: Any, model: str) -> dict[str, Any]:
    """Return ``state`` if this version can load it into ``model``, and raise otherwise."""
    if not isinstance(state, dict) or "format" not in state:
        raise ValueError(f"this is not the state of a torchbnp {model}: it has no format header")
    if state["format"] > FORMAT:
        raise ValueError(
            f"this state has format {state['format']}, but this torchbnp reads formats up to "
            f"{FORMAT}; upgrade torchbnp"
        )
    if state.get("model") != model:
        raise ValueError(f"this is the state of a {state.get('model')}, not of a {model}")
    return state


def require_keys(state: Mapping[str, Any], keys: Iterable[str], model: str) -> None:
    """Refuse a partial state before any of it is loaded."""
    if missing := set(keys) - state.keys():
        raise ValueError(f"this {model} state lacks {sorted(missing)}")


@torch.inference_mode(False)
def fit_buffers_to_state(module: nn.Module, state: Mapping[str, Any], prefix: str) -> None:
    """Give the buffers of ``module`` and its children the shapes that they have in ``state``."""
    for path, child in module.named_modules(prefix=prefix.removesuffix(".")):
        for name, buffer in child.named_buffers(recurse=False):
            saved = state.get(f"{path}.{name}".removeprefix("."))
            if saved is not None:
                setattr(child, name, buffer.new_empty(saved.shape))


def keeping_dtype(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """What ``Module.to`` does to a tensor, less any change of dtype."""

    def move(tensor: Tensor) -> Tensor:
        moved = convert(tensor)
        return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

    return move
