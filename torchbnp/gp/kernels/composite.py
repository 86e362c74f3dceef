"""The kernel that ``GPRegression`` builds for itself: a sum of products of parts."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import add, mul
from typing import Any

import gpytorch
import torch
from torch import Tensor, nn

from torchbnp.gp.expansion import RowKernel
from torchbnp.gp.kernels.parts import PARTS, Cycle, Part, Smooth
from torchbnp.gp.priors import WeakPrior, add_hyperparameter
from torchbnp.gp.rows import Rows

Structure = list[list[dict[str, Any]]]


class Summand(gpytorch.Module):
    """A variance times a product of parts."""

    log_variance: Tensor

    def __init__(self, *parts: Part, log_variance: float = 0.0) -> None:
        super().__init__()
        add_hyperparameter(self, "log_variance", WeakPrior(0.0, 3.0))
        self.log_variance.data.fill_(log_variance)
        self.parts: Any = nn.ModuleList(parts)

    def rows(self, z: Tensor) -> Rows:
        product = reduce(mul, (part.rows(z) for part in self.parts))
        return product.scaled((0.5 * self.log_variance).exp())


class CompositeKernel(RowKernel):
    """A sum of summands, which see the inputs less ``centre``, over ``scale`` (each ``D``)."""

    centre: Tensor
    scale: Tensor

    def __init__(self, centre: Tensor, scale: Tensor, summands: Iterable[Summand]) -> None:
        super().__init__()
        self.register_buffer("centre", centre)
        self.register_buffer("scale", scale)
        self.summands: Any = nn.ModuleList(summands).to(centre.device)

    @staticmethod
    def from_structure(structure: Structure, width: int) -> "CompositeKernel":
        """A kernel of the right shape to load saved hyperparameters into."""

        def build(part: str, **options: Any) -> Part:
            return PARTS[part](width, **options)

        summands = [Summand(*(build(**part) for part in parts)) for parts in structure]
        zeros = torch.zeros(width, dtype=torch.float64)
        return CompositeKernel(zeros, zeros + 1, summands)

    @property
    def structure(self) -> Structure:
        return [[{"part": p.name, **p.options()} for p in s.parts] for s in self.summands]

    @property
    def periods(self) -> list[float]:
        """Of every periodic part, in the units of its column."""
        return [part.period(self.scale) for part in self.modules() if isinstance(part, Cycle)]

    @property
    def smoothness(self) -> float:
        """Matérn's ``ν`` of the first smooth part; infinite for the RBF."""
        return self._smooth.smoothness

    @property
    def lengthscale(self) -> Tensor:
        """Of the first smooth part, one for each column, in that column's units."""
        return self.scale * self._smooth.log_lengthscale.exp()

    @lengthscale.setter
    def lengthscale(self, value: Any) -> None:
        lengthscale = torch.as_tensor(value, dtype=torch.float64, device=self.scale.device)
        if not (lengthscale > 0).all():
            raise ValueError(f"a lengthscale must be positive, not {value!r}")
        self._smooth.log_lengthscale.data.copy_((lengthscale.flatten() / self.scale).log())

    def standardize(self, x: Tensor) -> Tensor:
        return (x - self.centre) / self.scale

    def rows(self, x: Tensor, origin: Tensor) -> Rows:
        z = self.standardize(x)
        return reduce(add, (summand.rows(z) for summand in self.summands))

    @torch.no_grad()
    def describe(self, target_scale: float, columns: Sequence[str]) -> list[str]:
        """Each summand as ``deviation² × part × part``, in the user's units."""
        lines = []
        for summand in self.summands:
            deviation = target_scale * float((0.5 * summand.log_variance).exp())
            parts = (part.describe(self.scale, columns) for part in summand.parts)
            lines.append(" × ".join([f"{deviation:.3g}²", *parts]))
        return lines

    @property
    def _smooth(self) -> Smooth:
        for part in self.modules():
            if isinstance(part, Smooth):
                return part
        raise AttributeError("this kernel has no smooth part")
