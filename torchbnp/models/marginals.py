"""A fitted mixture, one or two columns at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Gamma, Normal, StudentT
from torch.nn.functional import pad

from torchbnp.families import Family, Gaussian, Product
from torchbnp.inference.rows import make_generator
from torchbnp.inputs import Schema, as_table
from torchbnp.models.base import MixtureModule
from torchbnp.seeding import seeded

_DRAWS = 400


def schema_of(model: Any) -> Schema:
    """The columns of a mixture, or of a ``DPMixturePrior``."""
    return model._require_fitted() if isinstance(model, MixtureModule) else Schema(model.dim)


def telling_columns(model: Any, count: int, categories: bool = False) -> list[int]:
    """The columns that vary most between components, for their variance within them."""
    schema, weights = schema_of(model), model.weights.double()

    def between(means: Tensor) -> Tensor:
        return weights @ (means.double() - weights @ means.double()).square()

    variances = (
        model.variances if isinstance(model, MixtureModule) else model.covariances.diagonal(0, 1, 2)
    )
    ratios = (between(model.means) / (weights @ variances.double())).nan_to_num(0.0)
    for key, shares in getattr(model, "category_probabilities", {}).items():
        within = weights @ (shares * (1 - shares)).double()
        ratios[schema.position(key)] = between(shares).sum() / within.sum() if categories else -1
    order = ratios.nan_to_num(0.0).argsort(descending=True, stable=True)[:count]
    return sorted(order[ratios[order] >= 0].tolist())


@torch.no_grad()
def pair_covariances(model: Any, pair: list[int]) -> Tensor:
    """``K x 2 x 2``. Outside Gaussian components, it is estimated from fixed draws."""
    if not hasattr(model, "family"):
        return model.covariances[:, pair][:, :, pair]
    (family, posterior, first), (other, _, second) = (_part(model, column) for column in pair)
    shown, own = model._predictive().shown, [first, second]
    if family is not other or (isinstance(family, Gaussian) and family.layout.is_diagonal):
        return model.variances[:, pair].diag_embed()
    if isinstance(family, Gaussian):
        return family.covariances(posterior)[:, own][:, :, own][shown]
    generator = make_generator(0, model.device)
    draws = (family.sample_predictive(posterior, k.repeat(10 * _DRAWS), generator) for k in shown)
    return torch.stack([rows[:, own].T.cov() for rows in draws])


def read_rows(model: Any, x: Any) -> Tensor:
    if isinstance(model, MixtureModule):
        return model._read(x).x
    return as_table(x, width=model.dim).values.to(model.device)


@torch.no_grad()
def column_density(model: Any, column: int, points: Tensor, group: Any) -> tuple[Tensor, Tensor]:
    """One column's predictive density at ``P`` points, and ``draws x P`` from the posterior.

    Under a Normal–Wishart, a column's precision ``τ`` is ``Gamma((ν − d + 1)/2, Ψ_jj/2)`` and its
    mean is ``N(m_j, 1/(κ τ))``. The draws are the same in every call.
    """
    family, posterior, column = _part(model, column)
    if not isinstance(family, Gaussian):
        raise TypeError(
            f"a density with bands needs a Gaussian column, not {type(family).__name__}"
        )
    centres, df = family.means(posterior)[:, column], posterior.df[:, 0]
    variances = family.layout.diagonal(family.covariances(posterior))[:, column]
    scatter = (df * variances)[: len(df)]  # tied components share one
    dof, mean_precision = df - posterior.dim + 1, family.layout.counts(posterior.mean_precision)

    student = StudentT(dof, centres, (scatter / dof * (1 + 1 / mean_precision)).sqrt())
    with seeded(0, points.device):
        deviations = Gamma(dof / 2, scatter / 2).sample((_DRAWS,)).rsqrt()
        means = Normal(centres, deviations / mean_precision.sqrt()).sample()
        expected, weights = _weights(model, group)
    curves = [
        Normal(mean, deviation).log_prob(points[:, None]).exp() @ weight
        for mean, deviation, weight in zip(means, deviations, weights, strict=True)
    ]
    return student.log_prob(points[:, None]).exp() @ expected, torch.stack(curves)


def _weights(model: Any, group: Any) -> tuple[Tensor, Tensor]:
    """The mean weights of all rows together or of one group, and draws of them."""
    predictive, table = model._predictive(), model._components().table
    if group is None:
        pooled = model.allocation.pooled.posterior(model._mixture.sizes(table)[:, None])
        return pooled.mean, pooled.sample((_DRAWS,))
    if group not in getattr(model, "group_labels", ()):
        raise ValueError(f"this {type(model).__name__} has no group {group!r}")
    place = model.group_labels.index(group)
    counts = model._mixture.parts(table)[0]
    counts = pad(counts, (0, 0, 0, len(predictive.weights) - len(counts)))
    logs = [model.allocation.sample_log_weights("", counts)[place] for _ in range(_DRAWS)]
    return predictive.place_weights[place], torch.stack(logs).exp()


def _part(model: MixtureModule, column: int) -> tuple[Family, Any, int]:
    """The family that emits a column, its posterior, and the column's position in it."""
    family, posterior = model.family, model._predictive().components
    while isinstance(family, Product):
        n = next(n for n, own in enumerate(family.positions) if column in own)
        column = family.positions[n].index(column)
        family, posterior = family.families[n], posterior.parts[n]
    return family, posterior, column
