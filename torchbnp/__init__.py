"""Bayesian nonparametrics for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchbnp.gp import GPRegression
    from torchbnp.inference import NaturalELBO
    from torchbnp.models.dp_mixture import DPMixture
    from torchbnp.models.hdp_mixture import HDPMixture
    from torchbnp.models.topic_model import HDPTopicModel
    from torchbnp.saving import load, save

__all__ = [
    "DPMixture",
    "GPRegression",
    "HDPMixture",
    "HDPTopicModel",
    "NaturalELBO",
    "load",
    "save",
]

# Pyro and GPyTorch are slow to import, so each loads with the first name that needs it.
_HOMES = {
    "DPMixture": "models.dp_mixture",
    "GPRegression": "gp",
    "HDPMixture": "models.hdp_mixture",
    "HDPTopicModel": "models.topic_model",
    "NaturalELBO": "inference",
    "load": "saving",
    "save": "saving",
}
_SUBPACKAGES = ("distributions", "estimators", "families", "gp", "nn", "plot", "processes", "pyro")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
