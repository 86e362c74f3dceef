"""A mixture that follows the latent space of a network in training."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from torchbnp.families import Gaussian
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.ranks import Ranks
from torchbnp.inference.rows import Rows, make_generator
from torchbnp.inference.search import Components
from torchbnp.nn.encodings import Encoding
from torchbnp.nn.latent_mixture import Slots
from torchbnp.nn.schedule import Schedule
from torchbnp.nn.searching import search
from torchbnp.nn.window import FAR, Recent, Window
from torchbnp.state import fit_buffers_to_state

_NOVELTY_ROWS = 256


class Tracker:
    """The state of a :class:`DPMixturePrior`, and its training.

    Most calls only put their batch in the window. Some also take a natural-gradient step, which
    reads nothing back from the device, and a few search for components.

    Among several processes each keeps a window of its own rows. A step adds up their statistics,
    and the first process searches all their rows and hands out the result.
    """

    def __init__(self, mixture: Mixture, window: Window, schedule: Schedule, seed: int) -> None:
        self.mixture, self.window, self.schedule, self.seed = mixture, window, schedule, seed
        self.components: Components | None = None

    @property
    def family(self) -> Gaussian:
        assert isinstance(self.mixture.family, Gaussian)
        return self.mixture.family

    def observe(
        self,
        encoding: Encoding,
        groups: Tensor | None,
        slots: Slots,
        moves: bool | None,
        ranks: Ranks,
    ) -> bool:
        """Take in a batch, and say whether the posterior has changed."""
        seed = (self.seed + self.schedule.calls) % 2**63
        self.window.add(encoding, groups, ranks.size, seed)
        pending = self.schedule.count()
        is_routine = moves is None and self.schedule.is_routine
        if self.schedule.begins_search(moves, self.components is not None):
            self._search(make_generator(seed, ranks.device), is_routine, ranks)
        elif self.schedule.begins_step() and self.components is not None:
            latest = self.window.latest(pending, make_generator(seed, ranks.device))
            self._step(self.components, *latest, slots, ranks)
        else:
            return False
        return True

    def slots(self, table: Tensor) -> Slots:
        """The posterior predictive, with a Gaussian in place of each Student's t."""
        family, layout, allocation = self.family, self.family.layout, self.mixture.allocation
        counts, statistics = self.mixture.parts(table)
        weights = allocation.mean_weights(allocation.posterior(counts))
        weights = pad(weights, (0, len(table) + 1 - weights.shape[-1])).roll(1, -1)
        posterior = family.posterior(pad(statistics, (0, 0, 1, 0)))
        means, sureness = family.means(posterior), layout.counts(posterior.mean_precision)
        whiteners = posterior.whitener * posterior.df.sqrt()[..., None, None]
        whiteners = layout.matrices(whiteners, means) / family.scale
        shrinkage = (sureness / (sureness + 1)).sqrt().view(-1, *[1] * (whiteners.ndim - 1))
        return Slots.of(weights.log(), means, whiteners * shrinkage, allocation.truncation)

    def _step(
        self,
        components: Components,
        pairs: Tensor,
        groups: Tensor | None,
        slots: Slots,
        ranks: Ranks,
    ) -> None:
        """Give the new rows the share of the table that they have of the window."""
        mixture, table, units = self.mixture, components.table, self.family.units
        if not pairs.numel():  # other processes may have rows, so step with a void one
            pairs = pad(pairs, (0, 0, 0, 1), value=math.nan)
            groups = None if groups is None else pad(groups, (0, 1))
        points = torch.stack([pairs[0], pairs.sum(0)])
        is_usable = units.standardize(points).abs().amax((0, 2)) < FAR
        means, draws = points.where(is_usable[:, None], units.origin)
        # As in the bound that the network trains on, a row's component does not depend on its draw.
        rows = Rows(means, is_usable.double(), groups)
        responsibilities = mixture.assign(mixture.posterior(table), rows).responsibilities
        target = mixture.statistics(draws, responsibilities, groups)

        probes = Encoding(points[1, :: math.ceil(len(draws) / _NOVELTY_ROWS)])
        novelty = (slots.log_joint(probes).argmax(-1) == 0).double().mean()
        held = novelty.new_full((), self.window.rows)
        target, novelty, held = ranks.sum(target, novelty / ranks.size, held)

        seen, mass = mixture.sizes(target).sum(), mixture.sizes(table).sum()
        table = table.lerp(target * (mass / seen.clamp(min=1e-9)), seen / held.clamp(min=1))
        self.components = components._replace(table=table)
        self.schedule.report(novelty, mixture.sizes(table))

    def _search(self, generator: torch.Generator, is_routine: bool, ranks: Ranks) -> None:
        recent = Recent.join(ranks.gather(self.window.everything(generator))).usable()
        if len(recent.batches):
            before = self._names()
            self.mixture, self.components = ranks.from_first(
                lambda: search(self.mixture, self.components, recent, is_routine, generator)
            )
            self.schedule.searched(
                self.mixture.sizes(self.components.table), self._names() != before
            )

    def _names(self) -> set[int]:
        return set() if self.components is None else set(self.components.ids.tolist())

    def follow_first_rank(self, ranks: Ranks) -> None:
        """Take the first process's state, all but its window, as its parameters are taken."""
        batches = self.window.batches
        state, newest = ranks.from_first(
            lambda: (self.state(), batches[-1][0] if batches else None)
        )
        self.load(state, ranks.device)
        if ranks.rank:
            self.window.forget_if_shared(newest)

    def state(self) -> dict[str, Any]:
        """All but the window."""
        return {
            "allocation": dict(self.mixture.allocation.state_dict()),
            "family": dict(self.family.state_dict()),
            "components": self.components and tuple(self.components),
            "schedule": self.schedule.state(),
            "seed": self.seed,
        }

    def load(self, state: dict[str, Any], device: torch.device) -> None:
        for name in ("allocation", "family"):
            module = getattr(self.mixture, name).to(device)
            fit_buffers_to_state(module, state[name], "")
            module.load_state_dict(state[name])
        components = on_device(state["components"], device)
        self.components, self.seed = components and Components(*components), state["seed"]
        self.schedule.load(on_device(state["schedule"], torch.device("cpu")))


def on_device(state: Any, device: torch.device) -> Any:
    """Nested plain containers, with their tensors moved."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), state)
