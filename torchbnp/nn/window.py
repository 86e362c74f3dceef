"""The latest batches of a training loop, and how many different rows they hold."""

import math
from collections import deque
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbnp.inference.rows import make_generator
from torchbnp.nn.encodings import Encoding

BATCHES = 16  # that a window holds, unless its limits say otherwise
FAR = 1e4  # times the usual distance from the centre
_PROBES = 384
_CHANCE_NEIGHBOURS = 0.5
_SURE_COPIES = 1.5


class Recent(NamedTuple):
    """``2 x N x D`` means and draws of the offsets from them, with each row's group and age."""

    pairs: Tensor
    groups: Tensor | None
    batches: Tensor

    @staticmethod
    def join(parts: list["Recent"]) -> "Recent":
        """The rows of several processes. Batches that they saw at once make one batch."""
        pairs, groups, batches = zip(*parts, strict=True)
        return Recent(torch.cat(pairs, 1), _joined(groups), torch.cat(batches))

    def where(self, kept: Tensor) -> "Recent":
        groups = None if self.groups is None else self.groups[kept]
        return Recent(self.pairs[:, kept], groups, self.batches[kept])

    def usable(self) -> "Recent":
        """Without the rows that a diverging step leaves: not finite, or absurdly far."""
        finite = self.where(self.pairs.isfinite().all(-1).all(0))
        if not len(finite.batches):
            return finite
        draws = finite.pairs.sum(0)
        # On a GPU, median and kthvalue fail under torch.use_deterministic_algorithms.
        centre = draws[:: -(-len(draws) // _PROBES)].quantile(0.5, 0, interpolation="lower")
        distances = (draws - centre).abs().amax(-1)
        usual = distances.where(distances > 0, torch.nan).nanmedian()
        return finite.where(~(distances > FAR * usual))

    def thinned(self) -> tuple["Recent", float]:
        """The newest batches that hold each item about twice at most, and their :meth:`copies`."""
        copies, count = self.copies(), int(self.batches.max()) + 1
        if count > BATCHES:
            # Codes that moved far in the older batches hide their copies there.
            newer = self.where(self.batches < count // 2)
            if len(newer.batches) > 1 and newer.copies() > max(copies, _SURE_COPIES):
                return newer.thinned()
        kept = math.ceil(2 * count / copies)
        if kept > 0.75 * count or (newest := self.batches < kept).sum() < 2:
            return self, copies
        return self.where(newest).thinned()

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
        rank = max(1, round(others * _CHANCE_NEIGHBOURS / size))
        radius = within.topk(rank, largest=False).values[-1]
        slack = 1e-6 * means.std(0).norm()  # equal distances differ by cdist's rounding
        close = int((within <= radius + slack).count_nonzero())
        across = int((distances <= radius + slack).count_nonzero()) - close
        # A standard error is added to chance, so that a large data set is seldom taken for small.
        chance = (close + close**0.5) / others * (distances.numel() - len(within))
        return 1 + max(0.0, across - chance) / len(distances)


class Window:
    """The last ``BATCHES`` batches, or more or fewer to hold from ``least`` to ``most`` rows.

    A batch is its rows' means and scales, stacked; its groups; and whether the scales are already
    draws. Those of a diagonal Gaussian are drawn only when read, so that adding one is one copy.
    """

    def __init__(self, least: int, most: int) -> None:
        self.least, self.most = least, most
        self.batches: deque[tuple[Tensor, Tensor | None, bool]] = deque()
        self.rows = 0

    def add(self, encoding: Encoding, groups: Tensor | None, ranks: int, seed: int) -> None:
        """Each of ``ranks`` processes holds its share of the rows."""
        (loc, scale), is_drawn = encoding, not encoding.is_diagonal
        if scale is None:
            scale = torch.zeros_like(loc)
        elif is_drawn:
            white = torch.empty_like(loc).normal_(generator=make_generator(seed, loc.device))
            scale = (scale * white[..., None, :]).sum(-1)
        pairs = torch.stack([loc, scale])
        if pairs.ndim != 3:
            pairs = pairs.reshape(2, loc.shape[:-1].numel(), loc.shape[-1])
        self.batches.append((pairs, groups, is_drawn))
        self.rows += pairs.shape[1]
        while True:
            left = self.rows - self.batches[0][0].shape[1]
            if ranks * left < (self.least if len(self.batches) > BATCHES else self.most):
                return
            self.batches.popleft()
            self.rows = left

    def latest(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor | None]:
        """The float64 means and draws of the offsets in so many batches, and their groups."""
        parts, groups, are_drawn = zip(*islice(reversed(self.batches), count), strict=True)
        pairs = torch.cat(parts, 1).double()
        white = torch.empty_like(pairs[1], dtype=torch.float32).normal_(generator=generator)
        if any(are_drawn):
            for some, is_drawn in zip(white.split(self._sizes(count)), are_drawn, strict=True):
                if is_drawn:
                    some.fill_(1)
        pairs[1].mul_(white)
        return pairs, _joined(groups)

    def everything(self, generator: torch.Generator) -> Recent:
        pairs, groups = self.latest(len(self.batches), generator)
        sizes = torch.tensor(self._sizes(len(self.batches)), device=pairs.device)
        return Recent(pairs, groups, torch.repeat_interleave(sizes))

    def _sizes(self, count: int) -> list[int]:
        return [batch[0].shape[1] for batch in islice(reversed(self.batches), count)]

    def forget_if_shared(self, newest: Tensor | None) -> None:
        """Drop the rows if they end in another process's ``newest``, as after one checkpoint."""
        if newest is not None and self.batches and torch.equal(newest, self.batches[-1][0]):
            self.batches, self.rows = deque(), 0

    def state(self) -> dict[str, Any]:
        return {"least": self.least, "most": self.most, "batches": list(self.batches)}

    def load(self, state: dict[str, Any]) -> None:
        self.least, self.most, self.batches = state["least"], state["most"], deque(state["batches"])
        self.rows = sum(self._sizes(len(self.batches)))


def _joined(groups: tuple[Tensor, ...]) -> Tensor | None:
    return None if groups[0] is None else torch.cat(groups)
