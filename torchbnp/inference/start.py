"""The first components of a fit."""

import math

import torch
from torch import Tensor

from torchbnp.inference.data import Data
from torchbnp.inference.kmeans import kmeans
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.rows import Rows
from torchbnp.inference.search import Components
from torchbnp.memory import require_memory

_MOST_COMPONENTS = 64
_SAMPLE_ROWS, _SAMPLE_CELLS = 2**13, 2**24
_SEEN_ROWS = 2**16  # of data that is not all in this process's memory
_LLOYD_STEPS = 5
_PRIOR_STEPS = 50
_PRIOR_SETTLED = 0.01  # nats of log-hyperprior for each statistic of a component
_TABLES_IN_USE = 24  # copies of the table that a step or a move holds at once


def start(mixture: Mixture, rows: Data, generator: torch.Generator) -> Components:
    """Prepare the family, and return the table of a k-means partition with the prior fitted to it.

    It has too many components on purpose: merging is cheaper and surer than splitting.
    """
    if isinstance(rows, Rows):
        return _start(mixture, rows, generator)
    seen = rows.gathered(min(_SEEN_ROWS, rows.largest_sample), generator)
    first, state = rows.ranks.from_first(
        lambda: (_start(mixture, seen, generator), mixture.state())
    )
    if rows.ranks.rank > 0:
        mixture.load_state(state)
    return first.extrapolated(mixture, rows.mass / seen.mass)


def settle_prior(mixture: Mixture, table: Tensor) -> None:
    """Fit the learned hyperparameters to a fixed table."""
    for _ in range(_PRIOR_STEPS):
        before = mixture.log_hyperprior()
        mixture.learn_prior(mixture.posterior(table))
        if abs(mixture.log_hyperprior() - before) < _PRIOR_SETTLED * mixture.width(table):
            break


def _start(mixture: Mixture, rows: Rows, generator: torch.Generator) -> Components:
    count = round(min(_MOST_COMPONENTS, math.sqrt(len(rows) / 2)))
    count = max(count, min(mixture.allocation.least, len(rows)))
    dim = rows.x.shape[1]
    count = max(1, min(count, mixture.allocation.truncation or count))
    in_groups = "" if rows.groups is None else f" in {mixture.allocation.width:,} groups"
    require_memory(
        8 * _TABLES_IN_USE * count * (mixture.family.width(dim) + mixture.allocation.width),
        rows.x.device,
        f"fitting {count} components to {dim:,} columns" + in_groups,
        'Use family="diag" or "spherical", fewer columns, or a smaller truncation.',
    )
    mixture.allocation.reset()
    mixture.family.prepare(rows.x, rows.weights)

    sample = rows.sample(min(_SAMPLE_ROWS, 16 * count + _SAMPLE_CELLS // dim), generator)
    points = mixture.family.embed(sample.x, whiten=False)
    weights = sample.dense_weights()
    members = (
        kmeans(points[None], weights[None], (count,), _LLOYD_STEPS, generator)[0] * weights[:, None]
    )
    mixture.family.adjust(sample.x, members)
    table = mixture.statistics(sample.x, members, sample.groups)
    sizes, order = mixture.sizes(table).sort(descending=True)
    table = mixture.extrapolate(table[order[sizes > 0]], rows.mass / sample.mass)
    settle_prior(mixture, table)
    return Components(table, torch.arange(len(table), device=table.device), len(table))
