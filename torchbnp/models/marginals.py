"""A fitted mixture, one or two columns at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Gamma, Normal, StudentT
from torch.nn.functional import pad

from torchbnp.inputs import Columns, as_table
from torchbnp.models.base import MixtureModule
from torchbnp.seeding import seeded

_DRAWS = 400


class Spread(NamedTuple):
    """The components' ``K`` weights, and their ``K x D`` means and variances."""

    weights: Tensor
    means: Tensor
    variances: Tensor

    def telling_columns(self, count: int) -> list[int]:
        """The columns whose means differ most between components, for their spread within them."""
        weights, means, variances = (field.double() for field in self)
        between = weights @ (means - weights @ means).square()
        ratios = (between / (weights @ variances)).nan_to_num(-1.0)
        return sorted(ratios.argsort(descending=True, stable=True)[:count].tolist())


def spread(model: Any) -> Spread:
    if hasattr(type(model), "variances"):
        return Spread(model.weights, model.means, model.variances)
    return Spread(model.weights, model.means, model.covariances.diagonal(0, -2, -1))


def columns_of(model: Any) -> tuple[int, Columns | None]:
    """The number and names of the columns of a mixture, or of a ``DPMixturePrior``."""
    return model._require_fitted()[:2] if isinstance(model, MixtureModule) else (model.dim, None)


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
    family, posterior = model._gaussian(), model._predictive().components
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
    """The mean weights of the population or of one group, and draws of them."""
    predictive = model._predictive()
    if group is None:
        top = getattr(predictive.allocation, "top", predictive.allocation)
        return predictive.weights, top.sample((_DRAWS,))
    if group not in getattr(model, "group_labels", ()):
        raise ValueError(f"this {type(model).__name__} has no group {group!r}")
    place = model.group_labels.index(group)
    counts = model._mixture.parts(model._components().table)[0]
    counts = pad(counts, (0, 0, 0, len(predictive.weights) - len(counts)))
    logs = [model.allocation.sample_log_weights("", counts)[place] for _ in range(_DRAWS)]
    return predictive.place_weights[place], torch.stack(logs).exp()
