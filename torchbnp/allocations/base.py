"""What inference asks of an allocation."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn


class Allocation(nn.Module, ABC):
    """A prior over assignments that is conjugate to expected counts.

    ``counts`` are ``... x K x width`` in float64, add up over rows, and sum along the last
    dimension to each component's expected size. Components of size zero at the end change
    nothing. Hyperparameters are buffers, which are replaced and never changed in place.
    """

    width: int
    truncation: int | None

    @abstractmethod
    def reset(self) -> None:
        """Forget the learned hyperparameters."""

    @abstractmethod
    def statistics(self, responsibilities: Tensor) -> Tensor:
        """The counts of ``... x N x K`` weighted responsibilities."""

    @abstractmethod
    def posterior(self, counts: Tensor) -> Any:
        """The conjugate update, as a distribution."""

    @abstractmethod
    def expected_log_weights(self, posterior: Any) -> Tensor:
        """``E log π`` for the ``K`` components, then for any that is not yet seen."""

    @abstractmethod
    def log_evidence(self, counts: Tensor) -> Tensor:
        """The allocation's part of the ELBO after the conjugate update; ``...``."""

    @abstractmethod
    def learn_prior(self, posterior: Any) -> None:
        """Move the learned hyperparameters so that the objective does not fall."""

    @abstractmethod
    def log_hyperprior(self) -> Tensor | float:
        """The log-density of the learned hyperparameters, up to a constant."""
