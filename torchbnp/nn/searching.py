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
    rows = replace(sharp, x=_informative(mixture, sharp.x, means, noise))
    if before is None or len(before.table) == 1:
        first = rehearse(mixture, rows, _SETTINGS, generator)
        used = 0 if before is None else before.next_id
        first = Components(first.table, first.ids + used, first.next_id + used)
    else:
        shares = mixture.assign(mixture.posterior(before.table), sharp).responsibilities
        first = before._replace(table=_refit(mixture, rows, shares))

    moves = (_RoutineMoves if is_routine else _ThriftyMoves)(generator)
    found = Search(mixture, rows, first, _SETTINGS, moves).run(refine=False)
    shares = mixture.assign(found.state.posterior, rows).responsibilities
    # A prior learned without the noise would narrow the components, and the encoder would follow.
    table = _refit(mixture, replace(rows, x=means + noise), shares)
    return mixture, found.components._replace(table=table)


def _informative(mixture: Mixture, x: Tensor, means: Tensor, noise: Tensor) -> Tensor:
    """``x`` in the directions where the means vary more than its share of the noise does.

    A VAE uses few directions of a wide space. The others would make a search slow, and charge each
    new component for covariances that tell no cluster from another.
    """
    family, deviations = mixture.family, noise.square().mean(0).sqrt()
    assert isinstance(family, Gaussian)
    may_rotate = family.covariance in ("full", "tied") and not family.prior.given
    if not (may_rotate and x.shape[1] > _NARROW and len(x) > 1 and deviations.all()):
        return x
    signals, directions = torch.linalg.eigh(torch.atleast_2d((means / deviations).T.cov()))
    count = max(1, int((signals > _NOISE_SHARE**2).sum()))
    return x if count == len(signals) else x / deviations @ directions[:, -count:]


def _refit(mixture: Mixture, rows: Rows, responsibilities: Tensor) -> Tensor:
    """The table of ``rows``, with the units and the learned prior taken afresh from them."""
    mixture.family.prepare(rows.x, rows.weights)
    table = mixture.statistics(rows.x, responsibilities, rows.groups)
    settle_prior(mixture, table)
    return table
