"""The Dirichlet process mixture."""

import math
import warnings
from typing import Any, Self

import torch
from torch import Tensor

from torchbnp.allocations import Sticks
from torchbnp.families import Family, Gaussian
from torchbnp.inference.fit import fit
from torchbnp.inference.rows import Rows, make_generator
from torchbnp.inference.search import Settings
from torchbnp.inference.start import start
from torchbnp.inputs import as_count
from torchbnp.memory import require_memory
from torchbnp.models.base import MixtureModule, Schema
from torchbnp.models.hierarchy import cut
from torchbnp.models.program import Program
from torchbnp.ops.softmax import log_sum_exp


class DPMixture(MixtureModule):
    """A Dirichlet process mixture, which finds its own number of components.

    The generative story::

        π   ~ GEM(concentration, truncation, discount)
        θ_k ~ the family's prior
        z_n ~ Categorical(π)
        x_n ~ the family's likelihood, given θ_{z_n}

    Train it with :meth:`fit`, or give :meth:`model` and :meth:`guide` to Pyro's ``SVI``.

    Args:
        family: A :class:`~torchbnp.families.Family`, or a kind of Gaussian covariance:
            ``"full"``, ``"tied"``, ``"diag"`` or ``"spherical"``.
        truncation: An upper limit on the number of components; none if left out.
        concentration: Larger values favour more components; learned if left out.
        discount: In [0, 1). A positive one makes this a Pitman–Yor mixture.
        name: The prefix of the Pyro sites, which two models in one program must not share.

    Attributes:
        history: A record of each step and accepted move of the last ``fit``.
        converged: Whether that fit stopped by itself.
        stop_reason: Why it stopped.
    """

    _saved_as = "DPMixture"
    allocation: Sticks

    def __init__(
        self,
        family: Family | str = "full",
        *,
        truncation: int | None = None,
        concentration: float | None = None,
        discount: float = 0.0,
        name: str = "dp",
    ) -> None:
        super().__init__(Sticks(truncation, concentration, discount), family)
        self.name = name

    def fit(
        self,
        x: Any,
        *,
        sample_weight: Any = None,
        seed: int | None = None,
        restarts: int = 1,
        batch_size: int | None = None,
        moves: bool = True,
        warm_start: bool = False,
        max_steps: int = Settings.max_steps,
        tolerance: float = Settings.tolerance,
        progress: bool = True,
    ) -> Self:
        """Train by natural-gradient steps with split, merge and delete moves.

        Args:
            x: ``N x D`` rows, or ``N`` numbers.
            sample_weight: How many times each row counts.
            seed: Makes the fit repeatable, and leaves the global generators alone.
            restarts: The number of searches, of which the best is kept.
            batch_size: Rows to a minibatch step; full batches if left out.
            moves: Whether to search for the number of components.
            warm_start: Whether to go on from the current posterior, if there is one.
            max_steps: The most full-batch steps, or epochs, in a search.
            tolerance: The gain in nats a row below which steps have converged.
            progress: Whether a fit that takes more than a few seconds shows its progress.
        """
        if not 0 <= tolerance < math.inf:
            raise ValueError(f"tolerance must be finite and non-negative, not {tolerance}")
        batch_size = None if batch_size is None else as_count(batch_size, "batch_size")
        settings = Settings(batch_size, moves, as_count(max_steps, "max_steps"), tolerance)
        restarts = as_count(restarts, "restarts")
        if warm_start and self._schema is not None:
            rows, schema, warm = self._read(x, sample_weight), self._schema, self._components()
        else:
            (rows, schema), warm = self._read_new(x, sample_weight), None
        if len(rows) > 2 > rows.mass:
            message = f"sample_weight counts copies, and sums to only {rows.mass:.3g} rows"
            warnings.warn(f"{message}; scale it to a mean of 1", stacklevel=2)
        mixture, generator = self._blank(rows.x.device), make_generator(seed, rows.x.device)
        with torch.inference_mode():
            search = fit(
                mixture, rows.detach().counted(), warm, settings, restarts, generator, progress
            )

        self._adopt(search.mixture, search.components, rows, schema)
        self.history, self.converged = search.history, search.converged
        if not search.converged:
            self.stop_reason = f"max_steps={max_steps} was reached"
            warnings.warn(f"the fit has not converged: {self.stop_reason}", stacklevel=2)
        else:
            self.stop_reason = f"a step gained less than {tolerance:g} nats a row"
            self.stop_reason += ", and no move gained" if moves else ""
        if moves and 1 < len(search.state) == self.allocation.truncation:
            pressing = f"all {len(search.state)} components that the truncation allows are in use"
            self.stop_reason += f"; {pressing}"
            warnings.warn(f"{pressing}; raise it or leave it out to allow more", stacklevel=2)
        return self

    @property
    def num_components(self) -> int:
        """The number of components with an expected count of at least one."""
        return len(self._predictive().shown)

    @property
    def component_ids(self) -> Tensor:
        """``K`` names that stay with their components through further training."""
        return self.table.ids[self._predictive().shown]

    @property
    def weights(self) -> Tensor:
        """The ``K`` expected weights, heaviest first, scaled to sum to one."""
        predictive = self._predictive()
        weights = predictive.weights[predictive.shown]
        return (weights / weights.sum()).to(self.dtype)

    @property
    def means(self) -> Tensor:
        """``K x D``, in the user's units."""
        predictive = self._predictive()
        return self._gaussian().means(predictive.components)[predictive.shown].to(self.dtype)

    @property
    def covariances(self) -> Tensor:
        """``K x D x D`` for every kind of covariance: the inverses of the expected precisions."""
        found = self._covariances()
        if found.ndim == 3:
            return found
        size = found.numel() * found.shape[1] * found.itemsize
        require_memory(size, self.device, "a matrix for each component", "Use variances.")
        return found.diag_embed()

    @property
    def variances(self) -> Tensor:
        """The ``K x D`` diagonals of :attr:`covariances`."""
        return self._gaussian().layout.diagonal(self._covariances())

    @property
    def concentration(self) -> float:
        return float(self.allocation.concentration)

    def predict(self, x: Any, num_clusters: int | None = None) -> Tensor:
        """Each row's most probable component, or its cluster after :meth:`join`; ``N``."""
        predictive, clusters = self._predictive(), self._clusters(num_clusters)
        x = self._read(x).x.detach()
        if clusters is None:
            return predictive.map(x, lambda joint: predictive.only_shown(joint).mT.max(0).indices)
        return predictive.map(x, lambda joint: predictive.shares(joint, clusters).argmax(-1))

    def predict_proba(self, x: Any, num_clusters: int | None = None) -> Tensor:
        """``N x K`` probabilities, given that each row is from a known component or cluster."""
        predictive, clusters = self._predictive(), self._clusters(num_clusters)
        x, size = self._read(x).x, num_clusters or len(predictive.shown)
        work = f"a table of {len(x):,} x {size:,} probabilities"
        require_memory(2 * len(x) * size * x.itemsize, x.device, work, "Pass fewer rows at a time.")
        return predictive.map(x, lambda joint: predictive.shares(joint, clusters).to(x.dtype))

    def new_component_proba(self, x: Any) -> Tensor:
        """The probability that each row is from none of the known components; ``N``."""
        predictive, x = self._predictive(), self._read(x).x
        return predictive.map(
            x, lambda joint: joint.softmax(-1).index_fill(-1, predictive.shown, 0).sum(-1)
        ).to(x.dtype)

    def log_prob(self, x: Any) -> Tensor:
        """The log posterior predictive density of each row, in the user's units; ``N``."""
        predictive, x = self._predictive(), self._read(x).x
        return predictive.map(x, log_sum_exp).to(x.dtype)

    forward = log_prob

    def elbo(self, x: Any, sample_weight: Any = None) -> Tensor:
        """The lower bound on ``log p(x)`` at the current posterior and prior: a float64 total."""
        rows, mixture, table = self._read(x, sample_weight), self._mixture, self._components().table
        posterior = mixture.posterior(table)
        return mixture.log_normalizer(posterior, rows.counted(), len(table)) - mixture.kl(
            posterior, table
        )

    def sample(self, n: int = 1, *, seed: int | None = None, labels: bool = False) -> Any:
        """``n x D`` independent draws from the predictive.

        With ``labels``, also the component of each, which is -1 for a new one.
        """
        n, predictive = as_count(n, "n"), self._predictive()
        size = 32 * n * self._require_fitted().width
        require_memory(size, self.device, f"drawing {n:,} rows", "Draw fewer at a time.")
        x, components = predictive.sample(n, make_generator(seed, self.device))
        return (x.to(self.dtype), components) if labels else x.to(self.dtype)

    def hierarchy(self) -> Tensor:
        """How the components join by overlap, as SciPy's ``(K − 1) x 4`` linkage matrix."""
        return self._predictive().linkage.clone()

    def join(self, num_clusters: int) -> Tensor:
        """Each component's cluster when the hierarchy is cut; ``K``. Cluster 0 is the heaviest."""
        weights = self.weights
        if as_count(num_clusters, "num_clusters") > len(weights):
            raise ValueError(f"cannot join {len(weights)} components into {num_clusters} clusters")
        clusters = cut(self.hierarchy(), num_clusters)
        totals = weights.new_zeros(num_clusters).index_add_(0, clusters, weights)
        return totals.argsort(descending=True, stable=True).argsort()[clusters]

    def model(self, x: Any = None, sample_weight: Any = None, **options: Any) -> Tensor | None:
        """The generative story, for Pyro.

        Its sites, after ``name`` and a dot, are ``sticks`` (logits), ``weights`` (deterministic),
        ``components``, and ``assignments`` and ``x`` in the plate ``rows``. The first rows that an
        untrained model sees set its units and its first components.

        Args:
            x: The rows. Without them, the model draws ``total`` rows.
            sample_weight: How many times each row counts.
            **options: ``batch_size``, to subsample the rows; ``total``, the number of rows in all
                if ``x`` is a minibatch; ``marginalize=True``, to sum the assignments out.
        """
        return self._program(x, sample_weight, **options).model()

    def guide(self, x: Any = None, sample_weight: Any = None, **options: Any) -> None:
        """The variational posterior, for Pyro. It takes the arguments of :meth:`model`."""
        self._program(x, sample_weight, **options).guide()

    def _program(
        self,
        x: Any,
        sample_weight: Any,
        *,
        batch_size: int | None = None,
        total: int | None = None,
        marginalize: bool = False,
    ) -> Program:
        batch_size = None if batch_size is None else as_count(batch_size, "batch_size")
        if x is None:
            self._require_fitted()
            rows, total = None, as_count(1 if total is None else total, "total")
        else:
            if self._schema is None:
                self._start(*self._read_new(x, sample_weight), total)
            rows = self._read(x, sample_weight)
            total = _total(total, rows)
        return Program(self.name, self._mixture, self.table, rows, batch_size, total, marginalize)

    def _start(self, rows: Rows, schema: Schema, total: int | None) -> None:
        mixture, factor = self._blank(rows.x.device), _total(total, rows) / len(rows)
        first = start(mixture, rows.detach().counted(), make_generator(None, rows.x.device))
        self._adopt(mixture, first.scaled(factor), rows, schema)

    def _covariances(self) -> Tensor:
        predictive = self._predictive()
        return self._gaussian().covariances(predictive.components)[predictive.shown].to(self.dtype)

    def _clusters(self, num_clusters: int | None) -> Tensor | None:
        return None if num_clusters is None else self.join(num_clusters)

    def _gaussian(self) -> Gaussian:
        if not isinstance(self.family, Gaussian):
            raise TypeError(f"{type(self.family).__name__} components have no means or covariances")
        return self.family


def _total(total: int | None, rows: Rows) -> int:
    return len(rows) if total is None else as_count(total, "total", minimum=len(rows))
