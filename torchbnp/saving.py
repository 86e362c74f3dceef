"""A whole model in one file."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import nn

from torchbnp.files import PathLike, read, write_atomically
from torchbnp.seeding import seeded
from torchbnp.state import FORMAT, check_stamp

# Each model's package, and the constructor's arguments that its state_dict leaves out.
_MODELS: dict[str, tuple[str, tuple[str, ...]]] = {
    "DPMixture": ("torchbnp", ("name",)),
    "GPRegression": ("torchbnp", ()),
    "HDPMixture": ("torchbnp", ("name",)),
    "HDPTopicModel": ("torchbnp", ("name",)),
    "DPMixturePrior": ("torchbnp.nn", ("dim", "num_groups", "distributed")),
    "DensityHead": ("torchbnp.nn", ("in_features", "out_features", "truncation", "covariance")),
    "StickBreaking": ("torchbnp.nn", ("in_features", "truncation", "concentration", "discount")),
}
_SIGNATURE = "torchbnp"


def save(model: nn.Module, path: PathLike) -> None:
    """Write all that ``model`` needs to predict and to go on training.

    The file holds tensors and plain values, and no code. It replaces an earlier file in one step,
    so a failure leaves that as it was. Every later version of torchbnp opens it.

    Args:
        model: A mixture, a topic model, a ``GPRegression`` or a module of ``torchbnp.nn``.
        path: The file, in a folder that exists.
    """
    name = _name(model)
    with seeded(0):  # constructors draw starting values
        stock, own = _given_modules(model, name)
    contents = {
        "library": _SIGNATURE,
        "format": FORMAT,
        "model": name,
        "subclass": None if type(model) is _class(name) else type(model).__name__,
        "arguments": {key: getattr(model, key) for key in _MODELS[name][1]},
        "stock_modules": stock,
        "own_modules": own,
        "state": model.state_dict(),
        "frozen": [key for key, value in model.named_parameters() if not value.requires_grad],
        "training": model.training,
        "dtype": getattr(model, "dtype", None),
    }
    write_atomically(contents, path)


def load(
    path: PathLike,
    *,
    device: torch.device | str = "cpu",
    cls: Callable[..., nn.Module] | None = None,
    **modules: nn.Module,
) -> Any:
    """Open a model that :func:`save` wrote. No code in the file is run.

    Args:
        path: The file.
        device: Where the model goes, wherever it was saved.
        cls: Your subclass, if the model was one. It is called as its base would be.
        **modules: Modules of your own, such as ``kernel=`` or ``family=``. They need only the
            structure of those that were saved, and get their values from the file.
    """
    contents = _read_model(path)
    name, own = contents["model"], contents["own_modules"]
    if contents["subclass"] is not None and cls is None:
        subclass = contents["subclass"]
        raise ValueError(f"{path} holds a {subclass}, a subclass of {name}; pass cls={subclass}")
    for role in sorted(own.keys() - modules.keys()):
        raise ValueError(
            f"{path} was saved with a {role} of your own, of class {own[role]}, and a file holds "
            f"no code; pass one of the same structure: load(path, {role}=...)"
        )
    for role in sorted(modules.keys() - own.keys() - contents["stock_modules"].keys()):
        raise TypeError(f"the {name} in {path} was saved with no {role} of your own; pass none")

    with seeded(0):
        stock = {role: _build(plan) for role, plan in contents["stock_modules"].items()}
        model = (cls or _class(name))(**contents["arguments"], **(stock | modules))
        _take_dtypes(model, contents["state"])
        try:
            model.load_state_dict(contents["state"])
        except RuntimeError as error:
            given = f" with the {' and '.join(modules)} that you passed" if modules else ""
            raise ValueError(f"{path} does not fit a {name}{given}. {error}") from error
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(key not in contents["frozen"])
    if contents["dtype"] is not None:
        model.dtype = contents["dtype"]
    return model.train(contents["training"]).to(device)


def _take_dtypes(model: nn.Module, state: dict[str, Any]) -> None:
    """``load_state_dict`` would round a float64 layer to the float32 that it is built in."""
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        if key in state and tensor.is_floating_point() and not nn.parameter.is_lazy(tensor):
            tensor.data = tensor.data.to(state[key].dtype)


def _read_model(path: PathLike) -> dict[str, Any]:
    contents = read(path)
    if not isinstance(contents, dict) or contents.get("library") != _SIGNATURE:
        is_state = isinstance(contents, dict) and "_extra_state" in contents
        hint = "; it looks like a state_dict, so give it to load_state_dict" if is_state else ""
        raise ValueError(f"{path} was not written by torchbnp.save{hint}")
    check_stamp(contents, contents.get("model", ""))
    if contents["model"] not in _MODELS:
        raise ValueError(f"{path} holds a {contents['model']}, which needs a newer torchbnp")
    return contents


def _class(name: str) -> type[nn.Module]:
    return getattr(import_module(_MODELS[name][0]), name)


def _name(model: Any) -> str:
    """The nearest class of ``model`` that a file can name."""
    for kind in type(model).__mro__:
        if kind.__name__ in _MODELS and kind is _class(kind.__name__):
            return kind.__name__
    if hasattr(model, "get_params"):
        way_out = "pickle an estimator, or save its model_"
    elif isinstance(model, nn.Module):
        way_out = "save the model inside it, or the whole state_dict with torch.save"
    else:
        way_out = "the model comes first: save(model, path)"
    raise TypeError(f"a {type(model).__name__} is not a torchbnp model; {way_out}")


def _given_modules(model: Any, name: str) -> tuple[dict[str, Any], dict[str, str]]:
    """By argument: the blueprints of stock modules, and the class names of the user's own."""
    if name == "GPRegression":
        from torchbnp.gp.blueprints import given_blueprints  # GPyTorch is slow to import

        plans = given_blueprints(model)
        stock = {role: plan for role, plan in plans.items() if plan is not None}
        return stock, {role: kind for role, kind in model._own.items() if role not in stock}
    family = getattr(model._tracker if name == "DPMixturePrior" else model, "family", None)
    for part in family.modules() if isinstance(family, nn.Module) else ():
        if not type(part).__module__.startswith(("torchbnp.", "torch.")):
            return {}, {"family": type(family).__name__}
    return {}, {}


def _build(plan: dict[str, Any]) -> nn.Module:
    from torchbnp.gp.blueprints import build

    return build(plan)
