"""Getting a family from a name, or from a saved state."""

from typing import Any, get_args

from torchbnp.families.base import Family
from torchbnp.families.bernoulli import Bernoulli
from torchbnp.families.categorical import Categorical
from torchbnp.families.covariance import Kind
from torchbnp.families.fixed_gaussian import FixedGaussian
from torchbnp.families.gaussian import Gaussian
from torchbnp.families.multinomial import Multinomial
from torchbnp.families.poisson import Poisson
from torchbnp.families.product import Product
from torchbnp.families.regression import LinearRegression
from torchbnp.families.shaped_gaussian import ShapedGaussian
from torchbnp.families.von_mises_fisher import VonMisesFisher

# Saved states hold these names.
_NAMED: dict[str, type[Family]] = {
    "gaussian": Gaussian,
    "shaped": ShapedGaussian,
    "categorical": Categorical,
    "bernoulli": Bernoulli,
    "multinomial": Multinomial,
    "poisson": Poisson,
    "von_mises_fisher": VonMisesFisher,
    "linear_regression": LinearRegression,
}
_SAVED: dict[str, type[Family]] = {**_NAMED, "fixed_gaussian": FixedGaussian}


def named_family(name: Any) -> Family:
    """A built-in family with its default settings."""
    if isinstance(name, type):
        raise TypeError(f"the family must be an instance: pass {name.__name__}(), not the class")
    if name in get_args(Kind):
        return Gaussian(name)
    if not isinstance(name, str) or name not in _NAMED:
        names = ("auto", *get_args(Kind), *_NAMED)
        raise ValueError(f"the family must be one of {names} or a Family instance, not {name!r}")
    return _NAMED[name]()


def kind_of(family: Family) -> Any:
    """What a saved state says of a family's class: a name, or for a product a list of kinds."""
    if type(family) is Product:
        return list(map(kind_of, family.families))
    built_in = (name for name, kind in _SAVED.items() if type(family) is kind)
    return next(built_in, f"class {type(family).__name__}")


def family_of_kind(kind: Any, given: Family | None) -> Family:
    """A family into which a state of that ``kind`` loads. Users' own classes must be ``given``."""
    if given is not None and kind_of(given) == kind:
        return given
    if isinstance(kind, list):
        parts = dict(enumerate(given.families)) if isinstance(given, Product) else {}
        return Product({n: family_of_kind(part, parts.get(n)) for n, part in enumerate(kind)})
    if kind not in _SAVED:
        raise ValueError(
            f"this state was saved with the family {kind}, which is not built in; "
            "pass an instance of it as the model's family"
        )
    return _SAVED[kind]()
