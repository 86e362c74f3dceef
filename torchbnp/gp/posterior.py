"""A process conditioned on data: one Cholesky factor, which serves every prediction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchbnp.gp.data import Data
from torchbnp.gp.evidence import representer_weights, whiten
from torchbnp.gp.expansion import origin_of
from torchbnp.gp.gram import EPSILON, cross_covariance, factorize, firm_cholesky_, require_matrices
from torchbnp.gp.pairwise import is_pairwise, sliceable
from torchbnp.gp.process import Moments, Process
from torchbnp.gp.rows import Rows
from torchbnp.memory import require_memory
from torchbnp.ops.cholesky import cholesky_inverse_, whiten_rows_
from torchbnp.ops.dispatch import rows_per_chunk

_STRIP = 128


@dataclass(frozen=True)
class Posterior:
    """With ``C = K + noise = L Lᵀ`` and ``V = L⁻¹ K(X, x)``, the function at ``x`` is

    ``N(m(x) + Vᵀ L⁻¹(y − m(X)),  K(x, x) − VᵀV)``

    (Rasmussen and Williams 2006, algorithm 2.1). Only ``x`` is differentiated.
    """

    process: Process
    data: Data
    origin: Tensor
    rows: Rows
    is_pairwise: bool
    factor: Tensor
    jitter: float
    whitened: Tensor

    @staticmethod
    @torch.no_grad()
    def of(process: Process, data: Data, rows: Rows | None = None) -> "Posterior":
        origin = origin_of(data.x)
        rows = process.rows(data.x, origin) if rows is None else rows
        factor, jitter = factorize(sliceable(rows), process.noise(data))
        whitened = whiten(factor, process.residual(data))
        return Posterior(process, data, origin, rows, is_pairwise(rows), factor, jitter, whitened)

    def moments(self, x: Tensor, joint: bool) -> Moments:
        """The function at ``M x D`` inputs. A joint one may have batch dimensions."""
        size, count = len(self.factor), x.shape[:-1].numel()
        if joint or (x.requires_grad and torch.is_grad_enabled()):
            work = f"Predicting {count:,} rows jointly or with gradients"
            require_memory(32 * size * count, x.device, work, "Pass fewer rows at once.")
        step = max(512, min(4096, rows_per_chunk(size, x.device)))
        return self._joint(x) if joint else Moments(*_in_chunks(self._marginals, x, step))

    def mean(self, x: Tensor) -> Tensor:
        """``m(x) + K(x, X) α`` alone, which takes ``O(N)`` for each input and not ``O(N²)``."""
        if not self.is_pairwise or (x.requires_grad and torch.is_grad_enabled()):
            return self.moments(x, joint=False).mean

        def of_chunk(x: Tensor) -> tuple[Tensor]:
            cross = cross_covariance(self.process.rows(x, self.origin), self.rows)
            return (self.process.mean(x).addmv(cross, self.alpha),)

        return _in_chunks(of_chunk, x, max(64, rows_per_chunk(8 * len(self.factor), x.device)))[0]

    @cached_property
    def alpha(self) -> Tensor:
        """``α = C⁻¹(y − m(X))``."""
        return representer_weights(self.factor, self.whitened)

    def leave_one_out(self) -> tuple[Tensor, Tensor]:
        """Each target's mean ``yᵢ − αᵢ/C⁻¹ᵢᵢ`` and variance ``1/C⁻¹ᵢᵢ``, given all the others."""
        require_matrices(1, len(self.factor), self.factor.device)
        variance = 1 / cholesky_inverse_(self.factor.clone()).diagonal()
        return self.data.y - self.alpha * variance, variance

    @torch.no_grad()
    def extended(self, more: Data) -> "Posterior":
        """Condition on ``M`` more rows in ``O(N²M)``: the factor gains ``[Vᵀ, chol(C' − VᵀV)]``."""
        data = self.data.extended(more)
        if not self.is_pairwise:
            return Posterior.of(self.process, data)
        old, new = len(self.factor), len(more.y)
        require_matrices(1 + 2 * new / (old + new), old + new, self.factor.device)
        mean, rows, explained = self._project(more.x)
        corner = rows.covariance(rows).contiguous()
        variances = corner.diagonal().add_(self.process.noise(data)[old:] + self.jitter).clone()
        if not firm_cholesky_(
            corner.addmm_(explained, explained.mT, alpha=-1), variances, old + new
        ):
            return Posterior.of(self.process, data)  # these rows need more jitter
        factor = self.factor.new_empty(old + new, old + new)
        factor[:old, :old], factor[:old, old:] = self.factor, 0
        factor[old:, :old], factor[old:, old:] = explained, corner
        whitened = torch.cat([self.whitened, whiten(corner, more.y - mean)])
        rows = self.rows.extended(rows)
        return replace(self, data=data, rows=rows, factor=factor, whitened=whitened)

    def _marginals(self, x: Tensor) -> Moments:
        mean, rows, explained = self._project(x)
        prior = rows.variance()
        variance = prior - torch.linalg.vector_norm(explained, dim=1).square()
        return Moments(mean, variance.maximum(EPSILON * prior), prior)

    def _joint(self, x: Tensor) -> Moments:
        *shape, width = x.shape
        mean, rows, explained = self._project(x.reshape(-1, width))
        rows = rows.map(lambda tensor: tensor.unflatten(0, shape))
        explained = explained.unflatten(0, shape)
        covariance = rows.covariance(rows) - _inner_products(explained)
        return Moments(mean.reshape(shape), covariance, rows.variance())

    def _project(self, x: Tensor) -> tuple[Tensor, Rows, Tensor]:
        """The mean at ``M x D`` inputs, their rows, and ``Vᵀ`` (``M x N``)."""
        if self.is_pairwise:
            given, rows = self, self.process.rows(x, self.origin)
        else:  # the kernel depends on which rows it sees, so it must see old and new together
            size = len(self.factor)
            together = sliceable(self.process.rows(torch.cat([self.data.x, x]), self.origin))
            given, rows = Posterior.of(self.process, self.data, together[:size]), together[size:]
        cross = cross_covariance(rows, given.rows)
        explained = whiten_rows_(given.factor, cross)
        return self.process.mean(x) + explained @ given.whitened, rows, explained


def _in_chunks(
    work: Callable[[Tensor], Sequence[Tensor]], x: Tensor, step: int
) -> Sequence[Tensor]:
    """The vectors that ``work`` gives for all of ``x``, from ``step`` rows at a time."""
    first = work(x[:step])
    if len(x) <= step:
        return first
    results = [x.new_empty(len(x)) for _ in first]
    for start in range(0, len(x), step):
        parts = work(x[start : start + step]) if start else first
        for result, part in zip(results, parts, strict=True):
            result[start : start + step] = part
    return results


def _inner_products(rows: Tensor) -> Tensor:
    """``V Vᵀ``. Torch has no symmetric product, so a large one is built from one triangle."""
    size = rows.shape[-2]
    if rows.ndim > 2 or rows.requires_grad or not rows.is_cpu or size <= 2 * _STRIP:
        return rows @ rows.mT
    products = rows.new_empty(size, size)
    for start in range(0, size, _STRIP):
        stop = start + _STRIP
        products[start:stop, :stop] = strip = rows[start:stop] @ rows[:stop].mT
        products[:start, start:stop] = strip[:, :start].mT
    return products
