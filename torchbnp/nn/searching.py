"""A search for the components of a latent space that has moved since the last one."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from torchbnp.families import Gaussian
from torchbnp.inference.data import Data
from torchbnp.inference.fit import rehearse
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.moves import Moves
from torchbnp.inference.rows import Rows
from torchbnp.inference.search import Components, Search, Settings
from torchbnp.inference.split import split
from torchbnp.inference.start import settle_prior
from torchbnp.inference.sweep import State
from torchbnp.nn.window import Recent

# An encoder's noise is as wide as the prior lets it be, so under one broad component it fills the
# gaps that a split would show. Without any, the means of unused columns lie on thin curved sheets,
# which get cut into slices.
_NOISE_SHARE = 1 / 3
_NARROW = 16  # columns, which cost a search little
_MOST_FULL, _MOST_ROTATED = 64, 1024  # columns, beyond which diagonal components get no such help
_SETTINGS = Settings(tolerance=1e-3, max_steps=100)  # the rows will have moved again soon


class _ThriftyMoves(Moves):
    """Without the dear attempts that seldom gain. Another search will follow this one."""

    _may_delete = True

    def delete(self, mixture: Mixture, rows: Data, state: State) -> tuple[State, bool]:
        if self._may_delete:
            state, self._may_delete = super().delete(mixture, rows, state)
        return state, self._may_delete

    def reassign(self, mixture: Mixture, rows: Data, state: State) -> tuple[State, bool]:
        return state, False


class _RoutineMoves(_ThriftyMoves):
    """Splits only in two, which is how a cluster parts when it does so slowly."""

    def split(self, mixture: Mixture, rows: Data, state: State) -> tuple[State, bool]:
        parents = torch.arange(len(state), device=state.ids.device)
        state, divided = split(mixture, rows, state, parents, False, self.generator)
        return state, bool(divided)


def search(
    mixture: Mixture,
    before: Components | None,
    recent: Recent,
    is_routine: bool,
    generator: torch.Generator,
) -> tuple[Mixture, Components]:
    """Split, merge and delete on ``recent`` rows. ``mixture`` itself is left as it was."""
    mixture, (recent, copies) = copy.deepcopy(mixture), recent.thinned()
    means, noise = recent.pairs
    weights = None if copies == 1 else means.new_full((len(means),), 1 / copies)
    sharp = Rows(means.add(noise, alpha=_NOISE_SHARE), weights, recent.groups)
    finder, x = _view(mixture, sharp.x, means, noise)
    rows = replace(sharp, x=x)
    if before is None or len(before.table) == 1:
        first = rehearse(finder, rows, _SETTINGS, generator)
        used = 0 if before is None else before.next_id
        first = Components(first.table, first.ids + used, first.next_id + used)
    else:
        shares = mixture.assign(mixture.posterior(before.table), sharp).responsibilities
        first = before._replace(table=_refit(finder, rows, shares))

    moves = (_RoutineMoves if is_routine else _ThriftyMoves)(generator)
    found = Search(finder, rows, first, _SETTINGS, moves).run(refine=False)
    shares = finder.assign(found.state.posterior, rows).responsibilities
    # A prior learned without the noise would narrow the components, and the encoder would follow.
    table = _refit(mixture, replace(rows, x=means + noise), shares)
    return mixture, found.components._replace(table=table)


def _view(mixture: Mixture, x: Tensor, means: Tensor, noise: Tensor) -> tuple[Mixture, Tensor]:
    """The mixture to search with, and ``x`` in the columns to search.

    Diagonal components would tile a slanted cluster, and the encoder would then keep the tiles.
    Given one for each cluster that full covariances find, it turns the cluster to fit instead.
    """
    family = mixture.family
    assert isinstance(family, Gaussian)
    is_diagonal = family.covariance in ("diag", "spherical")
    if family.prior.given or (is_diagonal and x.shape[1] > _MOST_ROTATED):
        return mixture, x
    used = _informative(x, means, noise)
    if not is_diagonal:
        return mixture, used
    if used.shape[1] > _MOST_FULL:
        return mixture, x
    return Mixture(mixture.allocation, Gaussian().to(x.device)), used


def _informative(x: Tensor, means: Tensor, noise: Tensor) -> Tensor:
    """``x`` in the directions where the means vary more than its share of the noise does.

    A VAE uses few directions of a wide space. The others would make a search slow, and charge each
    new component for covariances that tell no cluster from another.
    """
    deviations = noise.square().mean(0).sqrt()
    if not (x.shape[1] > _NARROW and len(x) > 1 and deviations.all()):
        return x
    signals, directions = torch.linalg.eigh((means / deviations).T.cov())
    count = max(1, int((signals > _NOISE_SHARE**2).sum()))
    return x if count == len(signals) else x / deviations @ directions[:, -count:]


def _refit(mixture: Mixture, rows: Rows, responsibilities: Tensor) -> Tensor:
    """The table of ``rows``, with the units and the learned prior taken afresh from them."""
    mixture.family.prepare(rows.x, rows.weights)
    table = mixture.statistics(rows.x, responsibilities, rows.groups)
    settle_prior(mixture, table)
    return table
