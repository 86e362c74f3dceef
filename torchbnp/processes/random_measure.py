"""Draws from a Dirichlet process: discrete measures that break more sticks as they need them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import logsigmoid, pad

from torchbnp.distributions.log_sampling import (
    least_concentration,
    log_uniform,
    rsample_gem_fractions,
    rsample_logit_beta,
)
from torchbnp.memory import require_memory
from torchbnp.processes.atoms import as_draws, count_up_to, log_mass_at, mass_up_to, pick
from torchbnp.processes.base_measure import AtomicDistribution, draw_atoms

TOLERANCE = 1e-6


class RandomMeasure(AtomicDistribution):
    """One draw ``G = Σ_k w_k δ(atom_k)`` for each entry of the batch. Processes make these.

    Sticks are broken until less than ``tolerance`` of the mass is left. Integrals use those sticks,
    renormalised. Sampling is exact: a draw that lands in what is left breaks more of them.
    """

    def __init__(self, concentration: Tensor, base: Distribution, batch_shape: torch.Size) -> None:
        super().__init__(concentration, base, batch_shape)
        self._differentiable = torch.is_grad_enabled()
        self._log_weights = concentration.new_empty(*batch_shape, 0, dtype=torch.float64)
        self._log_remainders = pad(self._log_weights, (1, 0))  # before each stick, and after all

    def __repr__(self) -> str:
        return f"RandomMeasure(batch_shape={tuple(self.batch_shape)}, atoms={self._count()})"

    @property
    def log_weights(self) -> Tensor:
        """The logs of the ``batch x K`` weights that are broken off so far."""
        return self._cast(self._current()[0])

    @property
    def weights(self) -> Tensor:
        """The ``batch x K`` weights that are broken off so far. They are not sorted."""
        return self._cast(self._current()[0].exp())

    @property
    def remainder(self) -> Tensor:
        """The mass that is not broken off yet."""
        return self._cast(self._current()[1][..., -1].exp())

    @property
    def atoms(self) -> Tensor:
        """Where the weights sit: ``batch x K x event``."""
        atoms = self._atoms().expand(-1, *self.batch_shape, *self.event_shape)
        return atoms.movedim(0, len(self.batch_shape))

    def refine(self, tolerance: float) -> "RandomMeasure":
        """Break sticks until the remainder is below ``tolerance``. The measure stays the same."""
        if not 0 < tolerance < 1:
            raise ValueError(f"tolerance must be between 0 and 1, not {tolerance}")
        self._break_past(-math.log(tolerance))
        return self

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = torch.Size(sample_shape) + self.batch_shape
        depth = -log_uniform(shape, self.concentration.device)
        self._break_past(depth.max().item() if depth.numel() else 0.0)
        index = count_up_to(-self._current()[1][..., 1:].detach(), depth)
        return pick(self._atoms().detach(), index, len(self.event_shape))

    def integrate(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """``∫ f dG``. ``f`` maps atoms ``K x batch x event`` to values ``K x batch x ...``."""
        atoms = self._atoms()
        values, leading = function(atoms), atoms.shape[: 1 + len(self.batch_shape)]
        if values.ndim < len(leading) or values.shape[0] != len(atoms):
            raise ValueError(
                f"the function must keep the leading dimensions {tuple(leading)} of its argument, "
                f"but returned shape {tuple(values.shape)}"
            )
        columns = values.reshape(*values.shape[: len(leading)], -1).double()
        total = torch.einsum("...k,k...j->...j", self._normalized(), columns)
        total = total.reshape(total.shape[:-1] + values.shape[len(leading) :])
        return total.to(torch.promote_types(self.concentration.dtype, values.dtype))

    def mass(self, contains: Callable[[Tensor], Tensor]) -> Tensor:
        """``G(A)``, where ``contains`` says of each atom whether it is in ``A``."""
        return self.integrate(lambda atoms: contains(atoms).bool()).clamp(max=1)

    def log_prob(self, value: Any) -> Tensor:
        """The log of the mass at ``value``, which is ``−∞`` except at the atoms."""
        atoms, logs = self._atoms(), self._current()[0]
        return self._cast(log_mass_at(atoms, logs, self._query(value), len(self.event_shape)))

    @property
    def mean(self) -> Tensor:
        return self.integrate(lambda atoms: atoms)

    @property
    def variance(self) -> Tensor:
        mean = self.mean
        return self.integrate(lambda atoms: (atoms - mean).square())

    def _count(self) -> int:
        """How many atoms this measure and its relatives share so far."""
        return len(self._atoms())

    def _atoms(self) -> Tensor:
        """``K x batch x event``, with size one along batch dimensions that share their atoms."""
        raise NotImplementedError

    def _draw_fractions(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """``log v`` and ``log(1 − v)`` for these sticks, each ``batch x (stop − start)``."""
        raise NotImplementedError

    def _likely_count(self, depth: float) -> float:
        """About how many sticks bring the remainder down to ``exp(−depth)``."""
        raise NotImplementedError

    def _break_past(self, depth: float) -> None:
        while (self._log_remainders[..., -1] >= -depth).any():
            broken = self._log_weights.shape[-1]
            self._break_to(max(math.ceil(self._likely_count(depth)), broken + broken // 8 + 8))

    def _break_to(self, count: int) -> None:
        broken = self._log_weights.shape[-1]
        if count <= broken:
            return
        size = (80 + 8 * self.event_shape.numel()) * count * self.batch_shape.numel()
        work = f"Breaking {count:,} sticks for {self.batch_shape.numel():,} random measure(s)"
        way_out = "Raise the tolerance, or use the partition law or the urn, which need no sticks."
        require_memory(size, self.concentration.device, work, way_out)
        with torch.set_grad_enabled(self._differentiable):
            taken, left = self._draw_fractions(broken, count)
            after = self._log_remainders[..., -1:] + left.cumsum(-1)
            self._log_remainders = torch.cat([self._log_remainders, after], -1)
            weights = taken + self._log_remainders[..., broken:-1]
            self._log_weights = torch.cat([self._log_weights, weights], -1)

    def _current(self) -> tuple[Tensor, Tensor]:
        """The log-weights and log-remainders, caught up with atoms that a relative has added."""
        self._break_to(self._count())
        return self._log_weights, self._log_remainders

    def _normalized(self) -> Tensor:
        return self._current()[0].softmax(-1)

    def _precise_cdf(self, value: Tensor) -> Tensor:
        atoms = self._atoms()
        below = mass_up_to(atoms, self._normalized(), value).clamp(max=1)
        return below.masked_fill(value >= atoms.amax(0), 1)  # the sum may fall short by rounding


class _TopMeasure(RandomMeasure):
    """``GEM(α)`` weights on independent draws from the base, after any ``n`` observed atoms.

    A posterior draw splits its mass as ``Dirichlet(1, …, 1, α)`` between the observations and a
    draw of the prior. So the ``k``-th stick is ``Beta(1, α + max(n − k, 0))``.
    """

    def __init__(
        self,
        concentration: Tensor,
        base: Distribution,
        batch_shape: torch.Size,
        observed: Tensor | None,
    ) -> None:
        super().__init__(concentration, base, batch_shape)
        self._drawn = draw_atoms(base, 1, batch_shape, concentration.device)
        self._num_observed = 0 if observed is None else len(observed)
        if observed is not None:
            observed = observed[:, *(None,) * (self._drawn.ndim - observed.ndim)]
            observed = as_draws(observed, self._drawn).expand(-1, *self._drawn.shape[1:])
            self._drawn = torch.cat([observed, self._drawn])

    def _atoms(self) -> Tensor:
        return self._drawn

    def _draw_fractions(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        device = self._drawn.device
        more = draw_atoms(self.base, stop - len(self._drawn), self.batch_shape, device)
        self._drawn = torch.cat([self._drawn, more])
        waiting = (self._num_observed - torch.arange(start + 1, stop + 1, device=device)).relu()
        alpha = self.concentration.double()[..., None] + waiting
        return rsample_gem_fractions(alpha, self.batch_shape + (stop - start,))

    def _likely_count(self, depth: float) -> float:
        mean = self.concentration.max().item() * depth  # the count is Poisson
        return self._num_observed + 2 + mean + 4 * math.sqrt(mean)


class _GroupMeasure(RandomMeasure):
    """Sticks ``Beta(β V_k, β Σ_{j>k} V_j)`` on the atoms of a parent whose weights are ``V``.

    The batch has the parent's dimensions, then ``trailing`` more; any others come first.
    """

    base: RandomMeasure

    def __init__(
        self, concentration: Tensor, parent: RandomMeasure, batch_shape: torch.Size, trailing: int
    ) -> None:
        super().__init__(concentration, parent, batch_shape)
        leading = len(batch_shape) - len(parent.batch_shape) - trailing
        kept = (slice(None),) * len(parent.batch_shape)
        self._align = (None,) * leading + kept + (None,) * trailing

    def _atoms(self) -> Tensor:
        return self.base._atoms()[:, *self._align]

    def _draw_fractions(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        self.base._break_to(stop)
        logs = self.base._log_weights, self.base._log_remainders[..., 1:]
        beta, least = self.concentration.double()[..., None], least_concentration(torch.float64)
        a, b = ((beta * x[*self._align, start:stop].exp()).clamp(min=least) for x in logs)
        logits = rsample_logit_beta(a, b, self.batch_shape + (stop - start,))
        return logsigmoid(logits), logsigmoid(-logits)

    def _likely_count(self, depth: float) -> float:
        return self.base._likely_count(depth)


def draw_measure(
    concentration: Tensor,
    base: Distribution,
    batch_shape: torch.Size,
    tolerance: float,
    *,
    trailing: int = 0,
    observed: Tensor | None = None,
) -> RandomMeasure:
    """A draw of ``DP(concentration, base)``, given any ``observed`` draws from it.

    A draw of a prior whose base is itself a draw shares its atoms.
    """
    if isinstance(base, RandomMeasure) and observed is None:
        return _GroupMeasure(concentration, base, batch_shape, trailing).refine(tolerance)
    return _TopMeasure(concentration, base, batch_shape, observed).refine(tolerance)
