"""Parameters that Pyro trains and their module owns."""

from itertools import chain, count
from typing import TypeVar

import pyro
from torch import Tensor, nn

from torchbnp.models.program import owned_param

M = TypeVar("M", bound=nn.Module)


def module(name: str, network: M) -> M:
    """Have ``SVI`` train ``network``, as ``pyro.module`` does, and return it.

    The parameter store never supplies the values. So a second network under one name trains too,
    and copies, ``load_state_dict`` and ``.to()`` work as they do outside Pyro.
    """
    for key, parameter in network.named_parameters():
        param(f"{name}.{key}", parameter)
    return network


def param(name: str, parameter: Tensor) -> Tensor:
    """List ``parameter`` under ``name``, or under ``name#2`` and on if another has that."""
    store = pyro.get_param_store()
    names = chain([name], (f"{name}#{n}" for n in count(2)))
    listed = store.param_name(parameter) or next(n for n in names if n not in store)
    return owned_param(listed, parameter)
