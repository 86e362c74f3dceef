"""Keeping a module's state straight: undoing a failure, noticing a change, fixing its mode."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN = frozenset((float, int, str))  # not bool, which ``training`` is


@contextmanager
def undone_on_failure(root: nn.Module) -> Iterator[None]:
    """If the block raises or is interrupted, put back ``root`` and everything in it."""
    attributes = [
        (module, {k: copy(v) if isinstance(v, dict) else v for k, v in vars(module).items()})
        for module in root.modules()
    ]
    tensors = [t for t in (*root.parameters(), *root.buffers()) if not nn.parameter.is_lazy(t)]
    values = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    except BaseException:
        for module, saved in attributes:
            vars(module).clear()
            vars(module).update(saved)
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data = value
        raise


@contextmanager
def in_mode(roots: Iterable[nn.Module], training: bool) -> Iterator[None]:
    """Put modules in training or eval mode for the length of the block."""
    flipped = [module for module in _walk(roots) if module.training != training]
    for module in flipped:
        module.training = training
    try:
        yield
    finally:
        for module in flipped:
            module.training = not training


@contextmanager
def differentiating_only(x: Tensor, root: nn.Module) -> Iterator[None]:
    """Track gradients to ``x``, if it wants them, and none to the parameters of ``root``."""
    is_tracked = x.requires_grad and torch.is_grad_enabled()
    frozen = [p for p in root.parameters() if p.requires_grad] if is_tracked else []
    for parameter in frozen:
        parameter.requires_grad_(False)
    try:
        with torch.set_grad_enabled(is_tracked):
            yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_()


class Fingerprint:
    """The values in some modules and tensors, to tell later whether any has changed.

    Version counters would not do: GPyTorch's setters write through ``.data``, which skips them.
    """

    def __init__(self, roots: Iterable[nn.Module], tensors: Iterable[Tensor]) -> None:
        self._settings, found = _contents(roots)
        self._values = [tensor.detach().clone() for tensor in (*found, *tensors)]

    def matches(self, roots: Iterable[nn.Module], tensors: Iterable[Tensor]) -> bool:
        settings, found = _contents(roots)
        found += tensors
        return (
            settings == self._settings
            and len(found) == len(self._values)
            and all(map(_is_same, found, self._values))
        )


def _contents(roots: Iterable[nn.Module]) -> tuple[list[Any], list[Tensor]]:
    settings: list[Any] = []
    tensors: list[Tensor] = []
    for module in _walk(roots):
        settings += [id(module), *[v for v in vars(module).values() if type(v) in _PLAIN]]
        held = (*module._parameters.values(), *module._buffers.values())
        tensors += [tensor for tensor in held if tensor is not None]
    return settings, tensors


def _walk(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """Every module under ``roots``. This runs on each prediction, and ``modules()`` is slower."""
    found = list(roots)
    for module in found:
        found += [child for child in module._modules.values() if child is not None]
    return found


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.device == b.device and torch.equal(a, b)
