"""Proposing the parts of a split, from a sample of the parent's rows."""

import torch
from torch import Tensor

from torchbnp.inference.company import Company
from torchbnp.inference.kmeans import kmeans
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.pursuit import bisect, peel, whitened
from torchbnp.inference.reservoir import Members
from torchbnp.inference.sweep import State
from torchbnp.ops.softmax import Assignment, assign

MANY = (3, 4, 6, 9)  # the numbers of parts that a wide split chooses among
_METRICS = [0, 1, 1, 0]  # whitened, or not
_LEAST_ROWS = 0.5  # below which a part is no part
_LLOYD_STEPS = 4
_EM_STEPS = 2
_SPARSE = 16  # rows for each sampled one, beyond which a cluster may be too rare for other starts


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
    flat, table = mixture.pooled, mixture.pool(state.table)
    company = None if members.groups is None else Company(members.groups, members.weights)
    # Seeds are drawn as the sample was, in favour of rows that fit badly.
    points, plain = mixture.family.embed(x, whiten=True), members.weights[:, None]
    size, dim = points.shape[-2:]
    if wide:  # the prior may have learned the parent's own shape, so some runs ignore it
        points = torch.cat([points, mixture.family.embed(x, whiten=False)], 1)[:, _METRICS]
    can_pursue = not wide and 2 * dim <= size  # whitening fewer rows leaves only noise
    counts = MANY if wide else (2,) if can_pursue else (2, 2)
    shares = kmeans(points, plain.expand(-1, len(counts), -1), counts, _LLOYD_STEPS, generator)
    peeled = None  # the place of that start
    if can_pursue:
        white = whitened(mixture.family.embed(members.x, whiten=False), weights[:, 0])
        shares = torch.cat([shares, bisect(*white, generator)[:, None]], 1)
        if members.inflation.max() > _SPARSE:
            peeled, shares = shares.shape[1], torch.cat([shares, peel(*white)[:, None]], 1)
    if company is not None and not wide:  # parts that overlap may still belong to different groups
        by_group = kmeans(company.means(points), plain, (2,), _LLOYD_STEPS, generator)
        shares = torch.cat([shares, by_group], 1)
    responsibilities, leaning = shares * weights[..., None], None
    parts = flat.statistics(x, responsibilities)
    for _ in range(_EM_STEPS):
        leaning = None if company is None else company.leaning(responsibilities)
        (responsibilities, entropy, _), statistics = divide(flat, parts, x, weights, None, leaning)
        parts = torch.cat([flat.allocation.statistics(responsibilities), statistics], -1)

    table = table.index_copy(0, parents, parts[:, 0].sum(1))
    removed = parents.repeat_interleave(parts.shape[1])[:, None]
    gains = flat.move_gain(table, removed, parts.flatten(0, 1)).view_as(entropy) + entropy
    sizes = flat.sizes(parts)
    optimism = _optimism(responsibilities, members.inflation, sizes, table.shape[1])
    gains = gains - optimism
    if leaning is not None:
        gains = gains + (responsibilities * leaning).sum((-2, -1)).clamp(min=0)
    gains = gains.where((sizes > _LEAST_ROWS).sum(-1) > 1, -torch.inf)
    chosen = torch.arange(len(parts), device=gains.device), _best_starts(gains, optimism, peeled)
    gains = gains[chosen]
    if company is None:
        return parts[chosen], gains
    shared_out = company.share_out(mixture.parts(state.table[parents])[0], responsibilities[chosen])
    return torch.cat([shared_out, flat.parts(parts[chosen])[1]], -1), gains


def divide(
    mixture: Mixture,
    parts: Tensor,
    x: Tensor,
    weights: Tensor,
    groups: Tensor | None = None,
    leaning: Tensor | None = None,
) -> tuple[Assignment, Tensor]:
    """Share each row's weight among the parts, as if no other component existed.

    The parts' weights are their counts in the rows' ``groups``, or else their sizes, with any
    ``leaning`` added to the logits. The family's statistics of the shares are returned too.
    """
    counts, statistics = mixture.parts(parts)
    posterior = mixture.family.posterior(statistics)
    logits = mixture.family.expected_log_likelihood(posterior, x)
    sizes = counts.sum(-1)
    if groups is not None:
        leaning = counts.index_select(-1, groups).clamp_(min=1e-30).log_().mT
    logits = logits if leaning is None else logits + leaning.to(logits.dtype)
    log_weights = sizes.log() if groups is None else torch.zeros_like(sizes)
    shares = assign(logits, log_weights.where(sizes > 0, -1e30), weights)
    return shares, mixture.family.expected_statistics(posterior, x, shares.responsibilities)


def _best_starts(gains: Tensor, optimism: Tensor, peeled: int | None) -> Tensor:
    """Each parent's. A ``peeled`` tail that gains gives way only to a gain beyond the noise."""
    if peeled is None:
        return gains.argmax(1)
    has_tail = gains[:, peeled] > 0
    merits = gains - has_tail[:, None] * optimism / 2
    merits[:, peeled] = gains[:, peeled].where(has_tail, -torch.inf)
    return merits.argmax(1)


def _optimism(responsibilities: Tensor, inflation: Tensor, sizes: Tensor, width: int) -> Tensor:
    """What fitting a sample overstates.

    Each added parameter gains half a nat from noise, and the weights multiply that. A component
    has at least half as many parameters as statistics.
    """
    excess = ((inflation[:, None, None] - 1) @ responsibilities)[..., 0, :] / (sizes + 1e-30)
    return width / 4 * (excess.sum(-1) - excess.amax(-1))
