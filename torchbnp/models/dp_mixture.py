"""The Dirichlet process mixture."""

from typing import Any

from torch import Tensor

from torchbnp.allocations import Sticks
from torchbnp.families import Family
from torchbnp.inputs import as_count
from torchbnp.models.training import MixtureModel


class DPMixture(MixtureModel):
    """A Dirichlet process mixture, which finds its own number of components.

    The generative story::

        π   ~ GEM(concentration, truncation, discount)
        θ_k ~ the family's prior
        z_n ~ Categorical(π)
        x_n ~ the family's likelihood, given θ_{z_n}

    Train it with :meth:`fit`, or give :meth:`model` and :meth:`guide` to Pyro's ``SVI``.

    Args:
        family: A :class:`~torchbnp.families.Family`; the name of one, such as ``"poisson"``; a kind
            of Gaussian covariance, ``"full"``, ``"tied"``, ``"diag"`` or ``"spherical"``; or
            ``"auto"``, which chooses by the data's columns.
        num_components: If it is known. The weights are then ``Dirichlet(concentration, …)``.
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
        family: Family | str = "auto",
        *,
        num_components: int | None = None,
        truncation: int | None = None,
        concentration: float | None = None,
        discount: float = 0.0,
        name: str = "dp",
    ) -> None:
        if num_components is not None:
            if truncation is not None or discount:
                raise ValueError("with num_components, leave out truncation and discount")
            truncation = as_count(num_components, "num_components")
        sticks = Sticks(truncation, concentration, discount, is_finite=num_components is not None)
        super().__init__(sticks, family, name)

    def predict(self, x: Any, num_clusters: int | None = None) -> Tensor:
        """Each row's most probable component, or its cluster after :meth:`join`; ``N``."""
        return super().predict(x, num_clusters=num_clusters)

    def predict_proba(self, x: Any, num_clusters: int | None = None) -> Tensor:
        """``N x K`` probabilities, given that each row is from a known component or cluster."""
        return super().predict_proba(x, num_clusters=num_clusters)

    def elbo(self, x: Any, sample_weight: Any = None) -> Tensor:
        """The lower bound on ``log p(x)`` at the current posterior and prior: a float64 total."""
        rows, mixture, table = self._read(x, sample_weight), self._mixture, self._components().table
        return mixture.elbo(mixture.posterior(table), table, rows)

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
        return self._program(x, None, sample_weight, **options).model()

    def guide(self, x: Any = None, sample_weight: Any = None, **options: Any) -> None:
        """The variational posterior, for Pyro. It takes the arguments of :meth:`model`."""
        self._guide(x, None, sample_weight, **options)
