"""Natural-gradient steps on minibatches (Hoffman, Blei, Wang and Paisley 2013).

The natural gradient of a conjugate model points from its table to the one that the batch would
give if it were all the data, so a step is a weighted average of the two.
"""

import torch
from torch import Tensor

from torchbnp.inference.mixture import Mixture
from torchbnp.inference.rows import Rows
from torchbnp.inference.sweep import local_pass

_TELLING_ROWS = 100  # of one group in a batch


def step_size(step: int, fraction: float) -> float:
    """The weight of a batch that holds ``fraction`` of the data, after ``step`` others.

    A full batch has weight 1, which is coordinate ascent. Otherwise the weight starts at
    ``√fraction``, so that one batch cannot undo a fit, and meets the Robbins–Monro conditions.
    """
    return 1.0 if fraction >= 1 else fraction**0.5 * (1 + step * fraction) ** -0.6


def default_step(
    mixture: Mixture, table: Tensor, target: Tensor, step: int, rows: int, fraction: float
) -> Tensor:
    """``table`` moved towards the ``target`` of a batch of ``rows``, by :func:`step_size`.

    A batch with few rows of each group says little of its counts, so those move more slowly: at
    the slowest, they average over an epoch.
    """
    size, width = step_size(step, fraction), mixture.allocation.width
    if size == 1:
        return target
    sizes = table.new_full(table.shape[1:], size)
    if width > 1:
        sizes[:width] *= min(1, max(fraction**0.5, rows / (_TELLING_ROWS * width)))
    return table.lerp(target, sizes)


def epoch(
    mixture: Mixture,
    rows: Rows,
    table: Tensor,
    batch_size: int,
    epochs_done: int,
    generator: torch.Generator,
) -> Tensor:
    """The table after one step on each batch of a random partition of the rows."""
    order = torch.randperm(len(rows), generator=generator, device=generator.device)
    batches = order.tensor_split(-(-len(rows) // batch_size))
    for step, index in enumerate(batches, epochs_done * len(batches)):
        target = local_pass(mixture, rows[index], mixture.posterior(table), len(table)).table
        table = default_step(
            mixture, table, target * len(batches), step, len(index), 1 / len(batches)
        )
    return table
