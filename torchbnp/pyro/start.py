"""A first clustering, without which gradient steps on a mixture seldom find the clusters."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from torchbnp.families.columns import column_units
from torchbnp.inference.kmeans import kmeans
from torchbnp.inference.rows import make_generator
from torchbnp.inputs import as_count, as_table
from torchbnp.memory import require_memory
from torchbnp.models.dp_mixture import DPMixture
from torchbnp.models.hdp_mixture import HDPMixture

_KMEANS_RUNS, _LLOYD_STEPS = 8, 20
_SLIVER = 1e-6  # rows' worth of the whole data in each component, which is all that a spare has


class Start:
    """Some rows' assignments to ``T`` components: a clustering's, heaviest first, and spares.

    Args:
        assignments: ``N`` integer labels, or ``N x K`` probabilities such as ``predict_proba``'s.
        groups: Each row's group, for an :class:`HDP`.
        truncation: ``T``; one more than the clusters if left out.

    Attributes:
        responsibilities: ``N x T``.
        dtype: That of the blocks built on this start, until they are cast.
    """

    def __init__(
        self, assignments: Any, groups: Any = None, *, truncation: int | None = None
    ) -> None:
        shares = as_table(assignments, "assignments").values.detach().double()
        if shares.shape[1] == 1:
            if shares.frac().any():
                raise ValueError("assignments must be integer labels, or a row of probabilities")
            labels, codes = shares[:, 0].unique(return_inverse=True)
            work = f"a start with {len(labels):,} clusters"
            require_memory(32 * len(codes) * len(labels), codes.device, work, "Use fewer.")
            shares = one_hot(codes).double()
        if shares.min() < 0 or (shares.sum(1) - 1).abs().max() > 1e-3:
            raise ValueError("each row of assignments must be probabilities that sum to one")
        sizes, order = shares.sum(0).sort(descending=True, stable=True)
        order = order[sizes > 0]
        self.truncation = as_count(
            len(order) + 1 if truncation is None else truncation, "truncation", max(2, len(order))
        )
        self.responsibilities = pad(shares[:, order], (0, self.truncation - len(order)))
        self.groups, self.dtype = groups, torch.get_default_dtype()

    def mean(self, values: Any) -> Tensor:
        """Each component's mean of ``N`` or ``N x D`` values. A spare has that of all rows.

        The result's attribute ``spread`` is a typical cluster's standard deviations, which a
        :class:`MixtureGuide` takes as the units of the site that it starts.
        """
        rows, like = self._read(values)
        means: Any = self._shaped(self._average(rows), like)
        shares = self.responsibilities.mean(0).to(means.dtype)
        means.spread = (shares @ self.std(values).log()).exp()
        return means

    def std(self, values: Any) -> Tensor:
        """Each component's standard deviations, which are positive however few its rows are.

        Each counts one more row with the components' pooled variance. A spare has all rows'.
        """
        rows, like = self._read(values)
        rows, sizes = rows - rows.mean(0), self.responsibilities.sum(0)[:, None]
        within = (self._average(rows.square()) - self._average(rows).square()).clamp(min=0)
        pooled = (sizes * within).sum(0) / len(rows)
        variances = ((sizes * within + pooled) / (sizes + 1)).where(sizes > 0, within)
        return self._shaped(variances.where(variances > 0, 1).sqrt(), like)

    def _read(self, values: Any) -> tuple[Tensor, Tensor]:
        """Float64 rows, and a row with the shape and the dtype that a component's result has."""
        rows = as_table(values, "values").values.detach().to(self.responsibilities.device)
        if len(rows) != len(self.responsibilities):
            raise ValueError(f"values has {len(rows)} rows, not {len(self.responsibilities)}")
        is_flat = len(values.shape) == 1 if hasattr(values, "shape") else rows.shape[1] == 1
        return rows.double(), rows[0, 0] if is_flat else rows[0]

    def _average(self, rows: Tensor) -> Tensor:
        weights = self.responsibilities + _SLIVER / len(rows)
        return weights.T @ rows / weights.sum(0)[:, None]

    def _shaped(self, results: Tensor, like: Tensor) -> Tensor:
        return results.view(self.truncation, *like.shape).to(like.dtype)


def warm_start(
    x: Any,
    groups: Any = None,
    *,
    clusters: int | None = None,
    truncation: int | None = None,
    seed: int | None = None,
) -> Start:
    """Cluster ``x`` by a conjugate Gaussian mixture, which finds its own number of components.

    Args:
        x: ``N x D`` rows, or features of them in which clusters are roughly Gaussian. Gaps, and a
            DataFrame's other kinds of column, are taken as :class:`DPMixture` takes them.
        groups: Each row's group, for an :class:`HDP`.
        clusters: Use k-means with so many centres instead, on standardised columns.
        truncation: The number of components, spares included; one spare if left out.
        seed: Makes the start repeatable, and leaves the global generators alone.
    """
    rows = x.detach() if isinstance(x, Tensor) else x
    if clusters is None:
        kind = DPMixture if groups is None else HDPMixture
        labels = kind(truncation=truncation).fit(rows, groups, seed=seed).predict(rows, groups)
    else:
        labels = _kmeans(as_table(rows).values, as_count(clusters, "clusters"), seed)
    start = Start(labels, groups, truncation=truncation)
    if isinstance(x, Tensor) and x.is_floating_point():
        start.dtype = torch.promote_types(x.dtype, torch.float32)
    return start


def _kmeans(rows: Tensor, clusters: int, seed: int | None) -> Tensor:
    """The labels of the best of a few runs."""
    work = f"k-means with {clusters:,} centres on {len(rows):,} rows"
    require_memory(32 * len(rows) * clusters, rows.device, work, "Use fewer of either.")
    origin, scale = column_units(rows, None)
    points, generator = (
        (rows - origin) / scale.where(scale > 0, 1),
        make_generator(seed, rows.device),
    )
    weights, runs = points.new_ones(1, len(points)), []
    for _ in range(_KMEANS_RUNS):
        members = kmeans(points[None], weights, (clusters,), _LLOYD_STEPS, generator)[0]
        explained = (members.T @ points).square().sum(1) / members.sum(0).clamp(min=1)
        runs.append((float(explained.sum()), members.argmax(1)))
    return max(runs, key=lambda run: run[0])[1]
