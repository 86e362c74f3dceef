"""The latest batches of a training loop, and how many different rows they hold."""

from collections import deque
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

BATCHES = 16  # that a window holds, unless its limits say otherwise
FAR = 1e4  # times the usual distance from the centre
_PROBES = 512
_CHANCE_NEIGHBOURS = 0.5


class Recent(NamedTuple):
    """``2 x N x D`` means and draws of the offsets from them, with each row's group and batch."""

    pairs: Tensor
    groups: Tensor | None
    batches: Tensor

    @staticmethod
    def join(parts: list["Recent"]) -> "Recent":
        """The rows of several processes. Batches that they saw at once make one batch."""
        pairs, groups, batches = zip(*parts, strict=True)
        return Recent(torch.cat(pairs, 1), _joined(groups), torch.cat(batches))

    def to(self, device: torch.device) -> "Recent":
        groups = None if self.groups is None else self.groups.to(device)
        return Recent(self.pairs.to(device), groups, self.batches.to(device))

    def where(self, kept: Tensor) -> "Recent":
        groups = None if self.groups is None else self.groups[kept]
        return Recent(self.pairs[:, kept], groups, self.batches[kept])

    def usable(self) -> "Recent":
        """Without the rows that a diverging step leaves: not finite, or absurdly far."""
        finite = self.where(self.pairs.isfinite().all(-1).all(0))
        if not len(finite.batches):
            return finite
        draws = finite.pairs.sum(0)
        distances = (draws - draws.median(0).values).abs().amax(-1)
        usual = distances.where(distances > 0, torch.nan).nanmedian()
        return finite.where(~(distances > FAR * usual))

    def copies(self) -> float:
        """About how many times each item is here, from epochs of a data set smaller than this.

        A mixture would give each cloud of copies a component. They are counted by mark and
        recapture: rows of one batch are different items, which shows how often two rows are close
        by chance, and any excess of close pairs between batches is copies.
        """
        means, size = self.pairs[0], len(self.batches)
        probes = slice(None, None, -(-size // _PROBES))
        distances = torch.cdist(means[probes], means)
        same = self.batches[probes, None] == self.batches
        distances[:, probes].fill_diagonal_(torch.inf)
        within = distances[same]
        others = len(within) - len(distances)
        if others == 0:
            return 1.0
        radius = within.kthvalue(max(1, round(others * _CHANCE_NEIGHBOURS / size))).values
        slack = 1e-6 * means.std(0).norm()  # equal distances differ by cdist's rounding
        close = int((within <= radius + slack).sum())
        across = int(((distances <= radius + slack) & ~same).sum())
        # A standard error is added to chance, so that a large data set is seldom taken for small.
        chance = (close + close**0.5) / others * (distances.numel() - len(within))
        return 1 + max(0.0, across - chance) / len(distances)


class Window:
    """The last ``BATCHES`` batches, or more or fewer to hold from ``least`` to ``most`` rows."""

    def __init__(self, least: int, most: int) -> None:
        self.least, self.most = least, most
        self.batches: deque[tuple[Tensor, Tensor | None]] = deque()
        self.rows = 0

    def add(self, pairs: Tensor, groups: Tensor | None, ranks: int = 1) -> None:
        """Each of ``ranks`` processes holds its share of the rows."""
        self.batches.append((pairs, groups))
        self.rows += pairs.shape[1]
        while True:
            left = self.rows - self.batches[0][0].shape[1]
            if ranks * left < (self.least if len(self.batches) > BATCHES else self.most):
                return
            self.batches.popleft()
            self.rows = left

    def latest(self, count: int | None = None) -> tuple[Tensor, Tensor | None]:
        """The float64 pairs and the groups of so many batches, or of all."""
        pairs, groups = zip(*islice(reversed(self.batches), count), strict=True)
        return torch.cat(pairs, 1).double(), _joined(groups)

    def everything(self) -> Recent:
        pairs, groups = self.latest()
        sizes = torch.tensor([pairs.shape[1] for pairs, _ in reversed(self.batches)])
        return Recent(pairs, groups, torch.repeat_interleave(sizes).to(pairs.device))

    def state(self) -> dict[str, Any]:
        return {"least": self.least, "most": self.most, "batches": list(self.batches)}

    def load(self, state: dict[str, Any]) -> None:
        self.least, self.most, self.batches = state["least"], state["most"], deque(state["batches"])
        self.rows = sum(pairs.shape[1] for pairs, _ in self.batches)


def _joined(groups: tuple[Tensor, ...]) -> Tensor | None:
    return None if groups[0] is None else torch.cat(groups)
