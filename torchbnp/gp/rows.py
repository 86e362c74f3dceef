"""Data rows as a kernel sees them, from which any block of its matrix follows.

A kernel is a sum of terms, and a term is a product of factors. Whatever depends on all rows at
once, such as a feature network, has already run, so rows can be sliced freely.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add, mul
from typing import Any, NamedTuple

import torch
from linear_operator import to_dense
from torch import Tensor

from torchbnp.ops.radial import Radial, radial_covariance

_VARIANCE_ROWS = 256  # at a time, since a kernel may ignore ``diag`` and return its whole matrix


class Called(NamedTuple):
    """A factor known only by calling ``kernel.forward`` on its ``... x N x D`` inputs."""

    inputs: Tensor
    kernel: Any


class Table:
    """A finished matrix, as a kernel whose inputs are row numbers."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix

    def forward(self, a: Tensor, b: Tensor, diag: bool = False) -> Tensor:
        return self.matrix[a, b].squeeze(-1) if diag else self.matrix[a, b.mT]

    def parameters(self) -> Iterator[Tensor]:
        yield self.matrix


Factor = Radial | Called
Term = tuple[Factor, ...]


@dataclass(frozen=True)
class Rows:
    """``N`` rows under one kernel. Adding or multiplying them does so to their kernels."""

    terms: tuple[Term, ...]

    @staticmethod
    def of(factor: Factor) -> "Rows":
        return Rows(((factor,),))

    @staticmethod
    def linear(features: Tensor) -> "Rows":
        """The kernel ``⟨φ, φ'⟩`` of ``... x N x R`` features."""
        return Rows.of(Radial(features, features.new_empty(*features.shape[:-1], 0)))

    @staticmethod
    def stationary(positions: Tensor, smoothness: float = math.inf) -> "Rows":
        """The Matérn or RBF correlation of ``... x N x D`` positions, given in lengthscales."""
        return Rows.of(Radial(positions.new_ones(*positions.shape[:-1], 1), positions, smoothness))

    @staticmethod
    def tabulated(matrix: Tensor) -> "Rows":
        """The rows of a finished ``N x N`` covariance matrix."""
        numbers = torch.arange(len(matrix), device=matrix.device)
        return Rows.of(Called(numbers[:, None], Table(matrix)))

    def covariance(self, other: "Rows") -> Tensor:
        """The ``... x M x N`` block between these rows and others under the same kernel."""
        pairs = zip(self.terms, other.terms, strict=True)
        return reduce(add, (reduce(mul, map(_covariance, a, b)) for a, b in pairs))

    def variance(self) -> Tensor:
        """The diagonal, ``... x N``."""
        return reduce(add, (reduce(mul, map(_variance, term)) for term in self.terms))

    def scaled(self, deviation: Tensor) -> "Rows":
        """The kernel times ``deviation²``, a scalar."""
        return Rows(tuple(_scaled(term, deviation) for term in self.terms))

    def __add__(self, other: "Rows") -> "Rows":
        return Rows(self.terms + other.terms)

    def __mul__(self, other: "Rows") -> "Rows":
        return Rows(tuple(_product(a, b) for a in self.terms for b in other.terms))

    def __len__(self) -> int:
        return self.terms[0][0][0].shape[-2]

    def __getitem__(self, index: slice | Tensor) -> "Rows":
        return self.map(lambda tensor: tensor[index])

    @property
    def called(self) -> list[Called]:
        return [factor for term in self.terms for factor in term if isinstance(factor, Called)]

    @property
    def tensors(self) -> list[Tensor]:
        """Every tensor that has one row for each of ours, in the order that ``map`` takes."""
        fields = (field for term in self.terms for factor in term for field in factor)
        return [field for field in fields if isinstance(field, Tensor)]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        def changed(factor: Any) -> Factor:
            return factor._make(change(f) if isinstance(f, Tensor) else f for f in factor)

        return Rows(tuple(tuple(map(changed, term)) for term in self.terms))

    def extended(self, more: "Rows") -> "Rows":
        """These rows, then ``more``."""
        additions = iter(more.tensors)
        return self.map(lambda tensor: torch.cat([tensor, next(additions)]))


def _covariance(a: Any, b: Any) -> Tensor:
    if isinstance(a, Radial):
        return radial_covariance(a, b)
    return to_dense(a.kernel.forward(a.inputs, b.inputs))


def _variance(factor: Factor) -> Tensor:
    if isinstance(factor, Radial):
        return factor.amplitude.square().sum(-1)
    pieces = []
    for inputs in factor.inputs.split(_VARIANCE_ROWS, dim=-2):
        values = to_dense(factor.kernel.forward(inputs, inputs, diag=True))
        pieces.append(values.diagonal(dim1=-2, dim2=-1) if values.ndim == inputs.ndim else values)
    return torch.cat(pieces, dim=-1)


def _scaled(term: Term, deviation: Tensor) -> Term:
    first = term[0]
    if isinstance(first, Radial):
        return (first._replace(amplitude=first.amplitude * deviation), *term[1:])
    constant = deviation.expand(*first.inputs.shape[:-1], 1)
    return Rows.linear(constant).terms[0] + term


def _product(left: Term, right: Term) -> Term:
    """Join the leading factors where their product is radial too, since that form is fused."""
    a, b = left[0], right[0]
    if not (isinstance(a, Radial) and isinstance(b, Radial)):
        return left + right
    profiles = [factor.smoothness for factor in (a, b) if factor.position.shape[-1]]
    if len(profiles) == 2 and min(profiles) < math.inf:
        return left + right
    amplitude = (a.amplitude.unsqueeze(-1) * b.amplitude.unsqueeze(-2)).flatten(-2)
    position = torch.cat([a.position, b.position], dim=-1)
    return (Radial(amplitude, position, min(profiles, default=math.inf)), *left[1:], *right[1:])
