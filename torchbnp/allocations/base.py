"""What inference asks of an allocation."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from torchbnp.allocations.sticks import Sticks


class Allocation(nn.Module, ABC):
    """A prior over assignments whose posterior depends on the rows through expected counts.

    ``counts`` are ``K x width`` in float64, add up over rows, and sum along the last dimension to
    each component's expected size. ``groups`` give each row's column of them, or are ``None`` for
    an allocation with one column. Components of size zero at the end change nothing.
    Hyperparameters are buffers, which are replaced and never changed in place.
    """

    truncation: int | None

    @property
    def least(self) -> int:
        """The number of components that a fit must reach, whatever they gain."""
        return 1

    @property
    def width(self) -> int:
        return 1

    @property
    @abstractmethod
    def pooled(self) -> "Sticks":
        """The flat allocation at the top, which stands in for this one where groups are ignored."""

    @abstractmethod
    def reset(self) -> None:
        """Forget the learned hyperparameters."""

    def locate(self, labels: Any, rows: int, device: torch.device) -> Tensor | None:
        """The rows' places in :meth:`mean_weights`, from the user's group labels."""
        if labels is not None:
            raise TypeError("this mixture has no groups; HDPMixture is the model that has")
        return None

    def admit(self, labels: Any, rows: int, device: torch.device, afresh: bool) -> Tensor | None:
        """The rows' ``groups``. New labels get columns after the known ones, unless ``afresh``."""
        return self.locate(labels, rows, device)

    @abstractmethod
    def statistics(
        self, responsibilities: Tensor, groups: Tensor | None = None, total: Tensor | None = None
    ) -> Tensor:
        """The counts of ``... x N x K`` weighted responsibilities, added in place to ``total``."""

    def extrapolate(self, counts: Tensor, factor: float) -> Tensor:
        """The counts to expect of ``factor`` times as many rows."""
        return counts * factor

    @abstractmethod
    def posterior(self, counts: Tensor) -> Any:
        """The global step."""

    @abstractmethod
    def local_terms(
        self, posterior: Any, log_likelihood: Tensor, groups: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """``N x K`` and ``K`` terms that sum to the logits. It may overwrite ``log_likelihood``."""

    @abstractmethod
    def mean_weights(self, posterior: Any) -> Tensor:
        """``E π`` of the ``K`` components, then of any that is not yet seen, in each row.

        There is a row for each place that :meth:`locate` gives, and the last is the population's.
        """

    @abstractmethod
    def log_evidence(self, posterior: Any) -> Tensor:
        """The allocation's part of the ELBO after the global step."""

    @abstractmethod
    def kl(self, posterior: Any) -> Tensor:
        """What the ELBO subtracts from the rows' terms: the divergence from the prior."""

    @abstractmethod
    def evidence_gain(self, counts: Tensor, removed: Tensor, added: Tensor) -> Tensor:
        """The change in evidence as ``P x A`` indices give way to ``P x B x width`` counts."""

    @abstractmethod
    def learn_prior(self, posterior: Any) -> None:
        """Move the learned hyperparameters so that the objective does not fall."""

    @abstractmethod
    def log_hyperprior(self) -> Tensor | float:
        """The log-density of the learned hyperparameters, up to a constant."""

    @abstractmethod
    def sample_log_weights(self, name: str, counts: Tensor) -> Tensor:
        """Run the Pyro sites of the weights given ``T x width`` counts, which are 0 for the prior.

        Returns:
            ``... x places x T`` log-weights, with the places of :meth:`mean_weights`.
        """
