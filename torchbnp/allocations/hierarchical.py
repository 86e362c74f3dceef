"""Hierarchical stick-breaking: the hierarchical Dirichlet process, at any depth."""

import math
from collections.abc import Sequence
from typing import Any

import pyro
import torch
from torch import Tensor

from torchbnp.allocations.base import Allocation
from torchbnp.allocations.franchise import Franchise, Level
from torchbnp.allocations.seats import log_normalizer
from torchbnp.allocations.sticks import Sticks
from torchbnp.allocations.tree import Tree
from torchbnp.distributions import GroupSticks, log_stick_weights
from torchbnp.ops.groups import add_by_group, sum_by_group

_STRIDES = (1, 5, 25, 125)  # multiples of a safe step in log β
_LONGEST_STRIDE, _SETTLED = 2.0, 2e-5
_SLIGHT_COUNT = 0.1


class HierarchicalSticks(Allocation):
    """``π ~ GEM(α)`` at the top, and ``π_g ~ Dirichlet(β π_parent)`` in each group below it.

    There is a column of counts for each innermost group, so :meth:`admit` the labels first.
    A ``β`` left out is learned, as the mode of ``log β`` under ``β / (1 + β) ~ Uniform``.

    Args:
        truncation: An upper limit on the components.
        concentration: ``α``.
        group_concentration: ``β``: one for all levels, or one for each, outermost first.
    """

    concentrations: Tensor
    parents: Tensor

    def __init__(
        self,
        truncation: int | None = None,
        concentration: float | None = None,
        group_concentration: float | Sequence[float | None] | None = None,
    ) -> None:
        super().__init__()
        self.top, self.tree = Sticks(truncation, concentration), Tree()
        self.given: float | tuple[float | None, ...] | None = (
            tuple(map(_checked, group_concentration))
            if isinstance(group_concentration, Sequence)
            else _checked(group_concentration)
        )
        self.register_buffer("concentrations", torch.empty(0, dtype=torch.float64))
        self.register_buffer("parents", torch.empty(0, dtype=torch.long))

    @property
    def truncation(self) -> int | None:  # type: ignore[override]
        return self.top.truncation

    @property
    def width(self) -> int:
        return len(self.tree.levels[-1]) if self.tree.levels else 0

    @property
    def pooled(self) -> Sticks:
        return self.top

    def reset(self) -> None:
        self.top.reset()
        self.concentrations = self.concentrations.new_tensor([v or 1.0 for v in self._fixed()])

    def locate(self, labels: Any, rows: int, device: torch.device) -> Tensor:
        return self.tree.locate(labels, rows, device)

    def admit(self, labels: Any, rows: int, device: torch.device, afresh: bool) -> Tensor:
        if labels is None:
            raise TypeError("groups is missing: pass each row's label, or use DPMixture")
        tree, groups = (Tree() if afresh else self.tree).admit(labels, rows, device)
        if isinstance(self.given, tuple) and len(self.given) != len(tree.levels):
            raise ValueError(
                f"groups has {len(tree.levels)} level(s), which takes {len(tree.levels) + 1} "
                f"concentrations, but {len(self.given) + 1} were given"
            )
        if tree is not self.tree:
            self.plant(tree)
        return groups

    def plant(self, tree: Tree) -> None:
        """Take the groups of ``tree``."""
        self.tree = tree
        self.parents = self.parents.new_tensor([key[0] for level in tree.levels for key in level])
        if len(self.concentrations) != len(tree.levels):
            self.reset()

    def statistics(
        self, responsibilities: Tensor, groups: Tensor | None = None, total: Tensor | None = None
    ) -> Tensor:
        assert groups is not None
        if total is None:
            total = self.concentrations.new_zeros(*responsibilities.mT.shape[:-1], self.width)
        return sum_by_group(total, responsibilities, groups)

    def extrapolate(self, counts: Tensor, factor: float) -> Tensor:
        """Further rows follow the groups' mean weights: a few, multiplied, would look certain."""
        if factor <= 1:
            return counts * factor
        means = self.posterior(counts).mean_weights[: self.width, : len(counts)].T
        return counts + means * ((factor - 1) * counts.sum(0) / means.sum(0))

    def posterior(self, counts: Tensor) -> Franchise:
        parents = self.parents.split(list(map(len, self.tree.levels)))
        return Franchise(self.top, self.concentrations, parents, counts.detach())

    def local_terms(
        self, posterior: Franchise, log_likelihood: Tensor, groups: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        assert groups is not None
        logs = posterior.log_weights(log_likelihood.dtype)
        return add_by_group(log_likelihood, logs, groups), torch.zeros_like(posterior.tables)

    def mean_weights(self, posterior: Franchise) -> Tensor:
        return posterior.mean_weights

    def log_evidence(self, posterior: Franchise) -> Tensor:
        return posterior.log_evidence

    def kl(self, posterior: Franchise) -> Tensor:
        """The evidence is convex in the counts, so its tangent at them bounds it everywhere."""
        return posterior.tangent() - posterior.log_evidence

    def evidence_gain(self, counts: Tensor, removed: Tensor, added: Tensor) -> Tensor:
        return self.posterior(counts).gain(removed, added)

    def learn_prior(self, posterior: Franchise) -> None:
        self.top.learn_prior(posterior.top)
        levels = zip(posterior.concentrations, posterior.levels, self._fixed(), strict=True)
        self.concentrations = torch.stack([b if fixed else _climb(b, n) for b, n, fixed in levels])

    def log_hyperprior(self) -> Tensor | float:
        levels = zip(self.concentrations, self._fixed(), strict=True)
        return self.top.log_hyperprior() + sum(_log_prior(b) for b, fixed in levels if not fixed)

    def sample_log_weights(self, name: str, counts: Tensor) -> Tensor:
        """Each group's sticks are drawn given its parent's, in the guide as in the model."""
        posterior = self.posterior(counts)
        logs = [self.top.sample_log_weights(name, posterior.tables[:, None])]
        levels = [*(level.counts for level in posterior.levels[:-1]), counts]
        for depth, (parents, drawn) in enumerate(zip(posterior.parents, levels, strict=True)):
            prior = GroupSticks(
                self.concentrations[depth], log_top_weights=logs[0][..., parents, :]
            )
            # A sliver of a count would hold a weight far above one that its parent has drawn tiny.
            law = prior.posterior(drawn.where(drawn > _SLIGHT_COUNT, 0).T)
            sticks = pyro.sample(f"{name}.group_sticks.{depth}", law.logit_sticks().to_event(1))
            logs.insert(0, log_stick_weights(sticks))
        return torch.cat(logs, -2)

    def _fixed(self) -> tuple[float | None, ...]:
        return (
            self.given if isinstance(self.given, tuple) else (self.given,) * len(self.tree.levels)
        )

    def get_extra_state(self) -> dict[str, Any]:
        levels = [list(level) for level in self.tree.levels]
        return {"given": self.given, "levels": levels, "names": self.tree.names}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        levels = tuple({key: n for n, key in enumerate(level)} for level in state["levels"])
        self.given, self.tree = state["given"], Tree(levels, state["names"])

    def extra_repr(self) -> str:
        levels = zip(self.tree.levels, self.concentrations, self._fixed(), strict=False)
        return "; ".join(
            f"{len(level)} groups, concentration={beta:.3g} ({'fixed' if fixed else 'learned'})"
            for level, beta, fixed in levels
        )


def _checked(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"a group's concentration must be finite and positive, not {value}")
    return None if value is None else float(value)


def _log_prior(concentration: Tensor) -> Tensor:
    return concentration.log() - 2 * concentration.log1p()


def _climb(beta: Tensor, level: Level) -> Tensor:
    """A better ``β`` at the parents' present weights.

    The minorise–maximise step always gains, but is short where groups are alike, so the best of
    a few multiples of it is taken.
    """
    _, totals, seats, priors = level
    rate = ((beta + totals.clamp(min=1)).digamma() - (beta + 1).digamma()).sum() + 2 / (1 + beta)
    safe = ((1 + seats.tables(priors).sum()) / (beta * rate + totals.clamp(max=1).sum())).log()
    if safe.abs() < _SETTLED:
        return beta * safe.exp()
    factors = (safe * safe.new_tensor(_STRIDES)).clamp(-_LONGEST_STRIDE, _LONGEST_STRIDE).exp()
    rising = torch.stack([seats.log_rising(priors * factor).sum() for factor in factors])
    betas = beta * factors
    return betas[
        (rising - log_normalizer(betas[:, None], totals).sum(1) + _log_prior(betas)).argmax()
    ]
