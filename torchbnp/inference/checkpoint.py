"""A long fit's progress, in a file from which it resumes."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchbnp.files import PathLike, read, write_atomically
from torchbnp.inference.data import Data
from torchbnp.inference.ranks import ALONE, Ranks
from torchbnp.state import FORMAT

EVERY = 30.0  # seconds
_ROUNDING, _STANDARD_ERRORS = 1e-9, 5


class Checkpoint:
    """Only the first rank touches the file, so ranks need no shared disk.

    Args:
        path: The file, or ``None`` to keep nothing.
        identity: Plain values that name the model, the settings and the data. A file with others
            is refused, and left as it is. Floats need agree only to rounding. A tensor holds
            values, and then how far each may be off.
        every: The least seconds between writes.
        ranks: Those that share the fit.
    """

    def __init__(
        self,
        path: PathLike | None,
        identity: dict[str, Any],
        every: float = EVERY,
        ranks: Ranks = ALONE,
    ) -> None:
        if not every >= 0:
            raise ValueError(f"checkpoint_every must be a number of seconds, not {every}")
        self.path = None if path is None else Path(path)
        self.identity, self.every, self.ranks = {"format": FORMAT, **identity}, every, ranks
        self._written = -math.inf

    def load(self) -> Any:
        """On every rank, the progress last saved, or ``None`` if there is none."""
        return None if self.path is None else self.ranks.from_first(self._read)

    def save(self, progress: Callable[[], Any], now: bool = False) -> None:
        """Write the tensors and plain values of ``progress()``, if that is due or asked ``now``."""
        is_due = now or time.monotonic() - self._written >= self.every
        if self.path is not None and self.ranks.rank == 0 and is_due:
            write_atomically({"checkpoint": self.identity, "progress": progress()}, self.path)
            self._written = time.monotonic()

    def _read(self) -> Any:
        assert self.path is not None
        if not self.path.exists():
            if not self.path.resolve().parent.is_dir():
                raise FileNotFoundError(f"cannot write {self.path}: its folder does not exist")
            return None
        saved = read(self.path, self.ranks.device)
        if not isinstance(saved, dict) or "checkpoint" not in saved:
            raise ValueError(f"{self.path} exists, and is not a checkpoint; choose another path")
        for name, value in self.identity.items():
            found = saved["checkpoint"].get(name)
            if not _agree(found, value):
                how = (
                    "differ" if torch.is_tensor(value) else f"is {found!r:.200}, not {value!r:.200}"
                )
                raise ValueError(
                    f"{self.path} is the checkpoint of another fit: its {name} {how}. "
                    "Delete it, or choose another path"
                )
        return saved["progress"]


def identify(data: Data, may_vary: bool) -> dict[str, Any]:
    """What tells these rows from others, in any order and on any number of ranks.

    If they ``may_vary`` from run to run, as a loader's can, sampling error is allowed for.
    """
    sums = torch.zeros((), dtype=torch.float64, device=data.device)
    for chunk in data.chunks(4 * data.dim):
        x = chunk.x.double().nan_to_num()
        x = x if chunk.groups is None else torch.cat([x, chunk.groups[:, None]], 1)
        terms, weights = torch.cat([x, x.abs(), x * x.roll(1, 1)], 1), chunk.dense_weights()
        sums = sums + torch.stack([weights @ terms, weights @ terms.square_()])
    means, squares = data.ranks.sum(sums)[0] / data.mass
    slack = _ROUNDING * squares.sqrt()
    if may_vary:
        slack += _STANDARD_ERRORS * ((squares - means**2).clamp(min=0) / len(data)).sqrt()
    return {
        "number of rows": len(data),
        "number of columns": data.dim,
        "total weight": float(data.mass),
        "data's moments": torch.stack([means, slack]).nan_to_num(),
    }


def _agree(first: Any, second: Any) -> bool:
    if isinstance(second, Tensor):
        is_alike = isinstance(first, Tensor) and first.shape == second.shape
        return is_alike and bool(((first[0] - second[0]).abs() <= second[1]).all())
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=_ROUNDING)
    return bool(first == second)
