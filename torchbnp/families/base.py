"""What inference asks of a family."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn


class Family(nn.Module, ABC):
    """A likelihood with a conjugate prior.

    Rows ``x`` are ``... x N x D`` in the user's units. Statistics are ``... x K x S`` in float64
    and add up over rows. A posterior is a distribution over the parameters of ``K`` components;
    that of zero statistics is the prior. Leading dimensions batch the proposals of a move.
    Hyperparameters are buffers, which are replaced and never changed in place.
    """

    is_coarse = False

    @abstractmethod
    def prepare(self, x: Tensor, weights: Tensor | None) -> None:
        """Take the units and the starting hyperparameters from rows of positive weight."""

    @abstractmethod
    def width(self, dim: int) -> int:
        """``S``, for rows of ``dim`` columns."""

    @abstractmethod
    def embed(self, x: Tensor, whiten: bool) -> Tensor:
        """Coordinates in which k-means proposes plausible components.

        With ``whiten``, a component that is typical of the current prior is round in them.
        """

    @abstractmethod
    def statistics(self, x: Tensor, responsibilities: Tensor) -> Tensor:
        """The expected sufficient statistics, from ``... x N x K`` weighted responsibilities."""

    def expected_statistics(self, posterior: Any, x: Tensor, responsibilities: Tensor) -> Tensor:
        """:meth:`statistics`, where ``posterior`` gave the responsibilities.

        A family overrides this if it treats missing cells as latent variables.
        """
        return self.statistics(x, responsibilities)

    def log_base(self, statistics: Tensor) -> Tensor | float:
        """The terms of the ELBO that no parameter enters, such as ``−Σ log x!``; ``...``."""
        return 0.0

    @abstractmethod
    def posterior(self, statistics: Tensor) -> Any:
        """The conjugate update."""

    @abstractmethod
    def expected_log_likelihood(self, posterior: Any, x: Tensor) -> Tensor:
        """``E log p(x_n | θ_k)`` as a new ``... x N x K`` tensor."""

    @abstractmethod
    def log_evidence(self, posterior: Any) -> Tensor:
        """The family's part of the ELBO after the conjugate update; ``...``."""

    def evidence_gain(self, statistics: Tensor, removed: Tensor, added: Tensor) -> Tensor:
        """The change in evidence when some components of ``statistics`` are replaced.

        ``removed`` holds ``P x A`` indices and ``added`` is ``P x B x S``. A family whose
        components share parameters overrides this.
        """
        each = self.log_evidence(self.posterior(statistics[:, None]))
        return self.log_evidence(self.posterior(added)) - each[removed].sum(-1)

    @abstractmethod
    def learn_prior(self, posterior: Any) -> None:
        """Move the learned hyperparameters so that the objective does not fall."""

    def coarsen(self) -> None:
        """Move to a prior that ignores fine detail, if the family has such a notion.

        Components are searched for under coarse priors: :meth:`learn_prior` keeps to them while
        ``is_coarse`` is set.
        """
        self.is_coarse = True

    def loosen(self) -> bool:
        """Weaken a learned prior that holds a split's parts to their parent's shape, if it does."""
        return False

    @abstractmethod
    def log_hyperprior(self) -> Tensor | float:
        """The log-density of the learned hyperparameters, up to a constant."""

    @abstractmethod
    def log_predictive(self, posterior: Any, x: Tensor) -> Tensor:
        """``log E p(x_n | θ_k)`` as a new ``N x K`` tensor."""

    @abstractmethod
    def sample_predictive(
        self, posterior: Any, labels: Tensor, generator: torch.Generator
    ) -> Tensor:
        """One independent new row from each component in ``labels``."""

    @abstractmethod
    def likelihood(self, posterior: Any, draw: Tensor, labels: Tensor | None) -> TorchDistribution:
        """For Pyro, the law of a row given a ``draw`` shaped like one from ``posterior``.

        With no ``labels``, the last batch dimension runs over the components.
        """

    @abstractmethod
    def unconstrain(self, statistics: Tensor) -> Tensor:
        """``K x P`` real numbers; :meth:`constrain` maps any such to valid statistics."""

    @abstractmethod
    def constrain(self, free: Tensor) -> Tensor:
        """The differentiable inverse of :meth:`unconstrain`."""
