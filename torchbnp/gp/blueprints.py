"""GPyTorch's stock modules as plain values, so that a file can hold them without holding code.

A blueprint names a class from a fixed list and gives its constructor's arguments. The values of
parameters and buffers are left to the ``state_dict``.
"""

import numbers
from typing import Any

import torch
from gpytorch import constraints, kernels, likelihoods, means, priors
from torch import Tensor, nn

from torchbnp.gp.kernels import CompositeKernel, WienerKernel
from torchbnp.gp.model import GPState
from torchbnp.gp.priors import WeakPrior

Blueprint = dict[str, Any]

_LENGTHS = ("ard_num_dims", "active_dims")
# The attributes that are also arguments. Priors, constraints and parts are found as children.
_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    kernels.AdditiveKernel: (),
    kernels.ConstantKernel: ("active_dims",),
    kernels.CosineKernel: _LENGTHS,
    kernels.IndexKernel: ("active_dims",),
    kernels.LinearKernel: _LENGTHS,
    kernels.MaternKernel: ("nu", *_LENGTHS),
    kernels.PeriodicKernel: _LENGTHS,
    kernels.PiecewisePolynomialKernel: ("q", *_LENGTHS),
    kernels.PolynomialKernel: ("power", *_LENGTHS),
    kernels.ProductKernel: (),
    kernels.RBFKernel: _LENGTHS,
    kernels.RQKernel: _LENGTHS,
    kernels.ScaleKernel: _LENGTHS,
    kernels.SpectralMixtureKernel: ("num_mixtures", *_LENGTHS),
    WienerKernel: ("active_dims",),
    means.ConstantMean: (),
    means.LinearMean: (),
    means.ZeroMean: (),
    likelihoods.GaussianLikelihood: (),
    constraints.GreaterThan: ("lower_bound",),
    constraints.Interval: ("lower_bound", "upper_bound"),
    constraints.LessThan: ("upper_bound",),
    constraints.Positive: (),
    priors.GammaPrior: ("concentration", "rate"),
    priors.HalfCauchyPrior: ("scale",),
    priors.HalfNormalPrior: ("scale",),
    priors.LogNormalPrior: ("loc", "scale"),
    priors.NormalPrior: ("loc", "scale"),
    priors.SmoothedBoxPrior: ("a", "b", "sigma"),
    priors.UniformPrior: (),
}
_CLASSES: dict[str, Any] = {kind.__name__: kind for kind in _ATTRIBUTES}
_CLASSES["CompositeKernel"] = CompositeKernel.from_structure
_RENAMED = {"mean_prior": "constant_prior", "IndexKernelPrior": "prior"}
_LEAVES = (constraints.Interval, priors.Prior)
_INCIDENTAL = {"training", "covar_dist", "_initial_value", "_validate_args"}


def given_blueprints(model: GPState) -> dict[str, Blueprint | None]:
    """Of each module that the user gave. Raises if those would not rebuild the whole model."""
    plans = {role: blueprint(module) for role, module in model._given.items()}
    for place, gp in enumerate(model.outputs):
        if repr({role: blueprint(module) for role, module in gp._given.items()}) != repr(plans):
            raise ValueError(
                f"output {place} was given modules or settings of its own, which one file cannot "
                "hold; save each of model.outputs by itself"
            )
    for gp in model._each:
        given = {part for module in gp._given.values() for part in module.modules()}
        for name, owner, prior, *_ in gp.named_priors():
            if owner not in given and not isinstance(prior, WeakPrior):
                raise ValueError(
                    f"the prior {name} was added to a built-in module, which a file cannot hold; "
                    "pass GPRegression a kernel, mean or likelihood that has the prior"
                )
    return plans


def blueprint(module: nn.Module) -> Blueprint | None:
    """What rebuilds ``module``; None if it, or a part, is not stock or was altered."""
    try:
        plan = _describe(module)
        twin = build(plan).double()
        twin.load_state_dict(module.state_dict())
    except (LookupError, RuntimeError, TypeError, ValueError):
        return None
    return plan if _traits(twin) == _traits(module) else None


def build(plan: Blueprint) -> Any:
    """A module of the structure in ``plan``."""
    arguments = {
        name: build(value) if isinstance(value, dict) else value
        for name, value in plan["arguments"].items()
    }
    return _CLASSES[plan["class"]](*map(build, plan["parts"]), **arguments)


def _describe(module: Any) -> Blueprint:
    if type(module) is CompositeKernel:  # one model's fitted kernel, passed to another
        layout = {"structure": module.structure, "width": len(module.scale)}
        return {"class": "CompositeKernel", "parts": [], "arguments": layout}
    found = ((name, getattr(module, name)) for name in _ATTRIBUTES[type(module)])
    arguments = {name: value for name, value in found if value is not None}
    if isinstance(module, kernels.IndexKernel):
        arguments["num_tasks"], arguments["rank"] = module.covar_factor.shape
    elif isinstance(module, means.LinearMean):
        arguments |= {"input_size": len(module.weights), "bias": module.bias is not None}
    elif isinstance(module, priors.UniformPrior):
        arguments |= {"a": module.low, "b": module.high}
    elif isinstance(module, constraints.Interval) and not module.enforced:
        arguments["transform"] = None
    arguments = {name: _plain(value) for name, value in arguments.items()}

    # A likelihood hands its prior and constraint on to its noise model.
    owner = getattr(module, "noise_covar", module)
    children = {} if isinstance(module, _LEAVES) else dict(owner._modules)
    parts = [_describe(part) for part in children.pop("kernels", ())]
    for name, child in children.items():
        arguments[_RENAMED.get(name, name.removeprefix("raw_"))] = _describe(child)
    return {"class": type(module).__name__, "parts": parts, "arguments": arguments}


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    return value.item() if hasattr(value, "item") else value


@torch.no_grad()
def _traits(root: Any) -> dict[Any, Any]:
    """What a ``state_dict`` leaves out: settings, hooks, tied tensors, and what priors are on."""
    traits: dict[Any, Any] = {"parameters": {name for name, _ in root.named_parameters()}}
    for path, part in root.named_modules():
        traits[path] = type(part), len(part._forward_hooks), len(part._forward_pre_hooks)
        for name, value in vars(part).items():
            is_setting = callable(value) or isinstance(value, numbers.Number | str)
            if is_setting and name not in _INCIDENTAL:
                traits[path, name] = value
    for name, owner, _, closure, _ in root.named_priors():
        traits["prior", name] = [f"{value:.10g}" for value in closure(owner).flatten().tolist()]
    return traits
