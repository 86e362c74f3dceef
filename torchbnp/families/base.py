"""What inference asks of a family."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from torchbnp.inputs import Schema


class Cells(NamedTuple):
    """The law of each cell of ``N x D`` rows, given the observed cells of its row.

    Only the entries of missing cells count. For a column of categories, ``values`` holds the most
    probable code and ``probabilities``, by position, the ``N x L`` probability of each.
    """

    values: Tensor
    variances: Tensor
    probabilities: dict[int, Tensor]


class Family(nn.Module, ABC):
    """A likelihood with a conjugate prior.

    Rows ``x`` are ``... x N x D`` in the user's units. Statistics are ``... x K x S`` in float64
    and add up over rows. A posterior is a distribution over the parameters of ``K`` components;
    that of zero statistics is the prior. Leading dimensions batch the proposals of a move.
    Hyperparameters are buffers, which are replaced and never changed in place. A missing cell is
    NaN, and is marginalised.

    Args:
        *buffers: The names of the float64 buffers that :meth:`prepare` will set.

    Attributes:
        settings: The names of the plain attributes that a saved state holds.
        expects_gaps: Whether rows with gaps have been admitted. Until then the family does not
            look for any, which on a GPU would mean a wait.
    """

    settings: ClassVar[tuple[str, ...]] = ()
    is_coarse = False
    expects_gaps = False

    def __init__(self, *buffers: str) -> None:
        super().__init__()
        for name in buffers:
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))

    def bind(self, schema: Schema) -> None:
        """Meet the columns of new training data, and refuse any that the family cannot model."""
        for position in schema.labels:
            raise TypeError(
                schema.doubts.get(position)
                or f"column {schema.key(position)!r} is categorical, but {type(self).__name__} "
                "models numbers; leave the family out, or give it a Categorical in a Product"
            )

    def admit(self, x: Tensor, schema: Schema, has_gaps: bool) -> None:
        """Raise ``ValueError`` if a value of ``N x D`` rows is outside the support."""
        if has_gaps:
            self.expects_gaps = True

    def has_gaps(self, x: Tensor) -> bool:
        return self.expects_gaps and x.numel() > 0 and bool(x.amax().isnan())

    def adjust(self, x: Tensor, members: Tensor) -> None:
        """Improve the units, given the ``N x C`` weights of a sample in the start's cells."""

    def grow(self, x: Tensor, schema: Schema, has_gaps: bool) -> None:
        """Make room for what more training rows hold and the first did not, such as a category."""

    def carry(self, statistics: Tensor, before: Self) -> Tensor:
        """The statistics of ``before``, a copy from before :meth:`grow`, as this family's."""
        return statistics

    def for_passes(self, x: Tensor) -> tuple["Family", Tensor]:
        """A family and rows that give the same statistics, and on which many passes cost less.

        That family shares this one's hyperparameters.
        """
        return self, x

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
        """The family's part of the ELBO after the update, less :meth:`log_base`; ``...``."""

    def evidence_gain(self, statistics: Tensor, removed: Tensor, added: Tensor) -> Tensor:
        """The change in evidence when some components of ``statistics`` are replaced.

        ``removed`` holds ``P x A`` indices and ``added`` is ``P x B x S``. A family whose
        components share parameters overrides this.
        """
        each = self.log_evidence(self.posterior(statistics[:, None]))
        gain = self.log_evidence(self.posterior(added)) - each[removed].sum(-1)
        return gain + self.log_base(added) - self.log_base(statistics[removed])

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

    @abstractmethod
    def moments(self, posterior: Any) -> tuple[Tensor, Tensor]:
        """Each component's ``K x D`` means and variances, which are NaN for categories."""

    def category_probabilities(self, posterior: Any) -> dict[int, Tensor]:
        """For each column of categories, by position, the ``K x L`` probabilities."""
        return {}

    def estimates(self, posterior: Any, schema: Schema) -> dict[Any, Any]:
        """The fitted parameters by name, in the user's units, each with ``K`` rows."""
        return dict(zip(("means", "variances"), self.moments(posterior), strict=True))

    def impute(self, posterior: Any, x: Tensor, shares: Tensor) -> Cells:
        """The missing cells, given each row's ``N x K`` probabilities of the components.

        This default is for columns that are independent within a component.
        """
        means, variances = self.moments(posterior)
        centre = means.mean(0)
        mean = shares @ (means - centre)
        spread = shares @ (variances + (means - centre).square()) - mean.square()
        return Cells(mean + centre, spread.clamp(min=0), {})

    def get_extra_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.settings}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        for name in self.settings:
            setattr(self, name, state[name])


def mix_cells(means: Tensor, variances: Tensor, shares: Tensor) -> Cells:
    """The cells of a mixture, from each component's ``K x N x D`` and the ``N x K`` shares."""
    shares = shares.T[..., None]
    mean = (shares * means).sum(0)
    spread = (shares * (variances + (means - mean).square())).where(shares > 0, 0).sum(0)
    return Cells(mean, spread, {})
