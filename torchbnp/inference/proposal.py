"""Proposing the parts of a split, from a sample of the parent's rows."""

import torch
from torch import Tensor

from torchbnp.inference.kmeans import kmeans
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.pursuit import bisect
from torchbnp.inference.reservoir import Members
from torchbnp.inference.sweep import State
from torchbnp.ops.softmax import Assignment, assign

MANY = (3, 4, 6, 9)  # the numbers of parts that a wide split chooses among
_METRICS = [0, 1, 1, 0]  # whitened, or not
_LEAST_ROWS = 0.5  # below which a part is no part
_LLOYD_STEPS = 4
_EM_STEPS = 2


def propose(
    mixture: Mixture,
    state: State,
    parents: Tensor,
    members: Members,
    wide: bool,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """For ``P`` parents, the ``P x parts`` table of the best of several starts, and its gain.

    A split is in two unless it is ``wide``. The gain is an estimate for all of the parent's rows.
    """
    x, weights = members.x[:, None], (members.weights * members.inflation)[:, None]
    # Seeds are drawn as the sample was, in favour of rows that fit badly.
    points, plain = mixture.family.embed(x, whiten=True), members.weights[:, None]
    size, dim = points.shape[-2:]
    if wide:  # the prior may have learned the parent's own shape, so some runs ignore it
        points = torch.cat([points, mixture.family.embed(x, whiten=False)], 1)[:, _METRICS]
    can_pursue = not wide and 2 * dim <= size  # whitening fewer rows leaves only noise
    counts = MANY if wide else (2,) if can_pursue else (2, 2)
    shares = kmeans(points, plain.expand(-1, len(counts), -1), counts, _LLOYD_STEPS, generator)
    if can_pursue:
        pursued = bisect(mixture.family.embed(members.x, whiten=False), weights[:, 0], generator)
        shares = torch.cat([shares, pursued[:, None]], 1)
    parts = mixture.statistics(x, shares * weights[..., None])
    for _ in range(_EM_STEPS):
        responsibilities, entropy, _ = divide(mixture, parts, x, weights)
        parts = mixture.statistics(x, responsibilities)

    table = state.table.index_copy(0, parents, parts[:, 0].sum(1))
    removed = parents.repeat_interleave(parts.shape[1])[:, None]
    gains = mixture.move_gain(table, removed, parts.flatten(0, 1)).view_as(entropy) + entropy
    sizes = mixture.sizes(parts)
    gains = gains - _optimism(responsibilities, members.inflation, sizes, state.table.shape[1])
    gains, best = gains.where((sizes > _LEAST_ROWS).sum(-1) > 1, -torch.inf).max(1)
    return parts[torch.arange(len(parts), device=best.device), best], gains


def divide(mixture: Mixture, parts: Tensor, x: Tensor, weights: Tensor) -> Assignment:
    """Share each row's weight among the parts, as if no other component existed."""
    posterior = mixture.family.posterior(mixture.parts(parts)[1])
    log_likelihood = mixture.family.expected_log_likelihood(posterior, x)
    sizes = mixture.sizes(parts)
    return assign(log_likelihood, sizes.log().where(sizes > 0, -1e30), weights)


def _optimism(responsibilities: Tensor, inflation: Tensor, sizes: Tensor, width: int) -> Tensor:
    """What fitting a sample overstates.

    Each added parameter gains half a nat from noise, and the weights multiply that. A component
    has at least half as many parameters as statistics.
    """
    excess = ((inflation[:, None, None] - 1) @ responsibilities)[..., 0, :] / (sizes + 1e-30)
    return width / 4 * (excess.sum(-1) - excess.amax(-1))
