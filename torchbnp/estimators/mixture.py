"""``DPMixture`` in the place of ``BayesianGaussianMixture``."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import DensityMixin
from sklearn.utils import Tags
from sklearn.utils.validation import _check_sample_weight

from torchbnp.estimators.base import Adapter, Array, as_limit, seed_of, to_numpy
from torchbnp.families import Gaussian
from torchbnp.inference.search import Settings
from torchbnp.inputs import as_count
from torchbnp.models.dp_mixture import DPMixture


class DPGaussianMixture(DensityMixin, Adapter):
    """A Gaussian mixture that finds its own number of components. Cells may be NaN.

    Args:
        n_components: An upper limit on the components; none if left out.
        covariance_type: ``"full"``, ``"tied"``, ``"diag"`` or ``"spherical"``.
        tol: The gain in nats a row below which steps have converged.
        max_iter: The most steps in a search.
        n_init: The number of searches, of which the best is kept.
        weight_concentration_prior_type: ``"dirichlet_process"``, or ``"dirichlet_distribution"``
            for a finite mixture of ``n_components``.
        weight_concentration_prior: The process's concentration, or each weight's in the finite
            mixture; learned if left out.
        discount: In [0, 1). A positive one gives Pitman–Yor weights.
        mean_precision_prior: Learned if left out.
        mean_prior: The data's mean if left out.
        degrees_of_freedom_prior: Set by the number of columns if left out.
        covariance_prior: Learned if left out.
        batch_size: Rows to a minibatch step; full batches if left out.
        random_state: An integer, a ``RandomState`` or None. It also seeds ``sample``.
        warm_start: Whether ``fit`` goes on from the last fit, with that fit's prior.
        verbose: Whether a fit that takes more than a few seconds shows its progress.
        device: Where the model works. Results are NumPy arrays wherever that is.

    Attributes:
        model_ (DPMixture): The fitted model.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        covariance_type: Any = "full",
        tol: float = Settings.tolerance,
        max_iter: int = Settings.max_steps,
        n_init: int = 1,
        weight_concentration_prior_type: str = "dirichlet_process",
        weight_concentration_prior: float | None = None,
        discount: float = 0.0,
        mean_precision_prior: float | None = None,
        mean_prior: Any = None,
        degrees_of_freedom_prior: float | None = None,
        covariance_prior: Any = None,
        batch_size: int | None = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.max_iter = max_iter
        self.n_init = n_init
        self.weight_concentration_prior_type = weight_concentration_prior_type
        self.weight_concentration_prior = weight_concentration_prior
        self.discount = discount
        self.mean_precision_prior = mean_precision_prior
        self.mean_prior = mean_prior
        self.degrees_of_freedom_prior = degrees_of_freedom_prior
        self.covariance_prior = covariance_prior
        self.batch_size = batch_size
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.device = device

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the components of ``N x D`` rows. A row of weight ``w`` counts as ``w`` copies."""
        with self._training(X, self.warm_start) as (model, rows):
            model.fit(
                self._named(rows, X),
                sample_weight=_weights(sample_weight, rows),
                seed=seed_of(self.random_state),
                restarts=as_count(self.n_init, "n_init"),
                batch_size=self.batch_size,
                warm_start=self.warm_start,
                max_steps=as_count(self.max_iter, "max_iter"),
                tolerance=self.tol,
                progress=bool(self.verbose),
            )
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one more batch of a stream, adding components as new clusters appear."""
        with self._training(X, goes_on=True) as (model, rows):
            weights, seed = _weights(sample_weight, rows), seed_of(self.random_state)
            model.partial_fit(self._named(rows, X), sample_weight=weights, seed=seed)
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Fit, and return each row's component."""
        return self.fit(X, y, sample_weight).predict(X)

    def predict(self, X: Any) -> Array:
        """Each row's most probable component; ``N``."""
        return to_numpy(self._fitted.predict(self._checked(X)))

    def predict_proba(self, X: Any) -> Array:
        """The components' probabilities; ``N x K``."""
        return to_numpy(self._fitted.predict_proba(self._checked(X)))

    def score_samples(self, X: Any) -> Array:
        """The log posterior predictive density of each row; ``N``."""
        return to_numpy(self._fitted.log_prob(self._checked(X)))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean of ``score_samples``."""
        scores = self.score_samples(X).astype(np.float64)
        return float(np.average(scores, weights=_weights(sample_weight, scores)))

    def sample(self, n_samples: int = 1) -> tuple[Array, Array]:
        """New rows and their components, of which −1 is one that has not been seen."""
        count, seed = as_count(n_samples, "n_samples"), seed_of(self.random_state)
        rows, labels = self._fitted.sample(count, seed=seed, labels=True)
        return to_numpy(rows), to_numpy(labels)

    @property
    def n_components_(self) -> int:
        """``K``, the number of components that were found."""
        return self._fitted.num_components

    @property
    def weights_(self) -> Array:
        """``K``, heaviest first."""
        return to_numpy(self._fitted.weights)

    @property
    def means_(self) -> Array:
        """``K x D``."""
        return to_numpy(self._fitted.means)

    @property
    def covariances_(self) -> Array:
        """``K x D x D`` if full, ``D x D`` if tied, ``K x D`` if diagonal, ``K`` if spherical."""
        if self._is_diagonal:
            variances = to_numpy(self.model_.variances)
            return variances if self.model_.family.covariance == "diag" else variances[:, 0]
        matrices = to_numpy(self.model_.covariances)
        return matrices if self.model_.family.covariance == "full" else matrices[0]

    @property
    def precisions_(self) -> Array:
        """The inverses of ``covariances_``."""
        return 1 / self.covariances_ if self._is_diagonal else np.linalg.inv(self.covariances_)

    @property
    def precisions_cholesky_(self) -> Array:
        """Upper triangular ``U``, where ``U Uᵀ`` is a precision."""
        if self._is_diagonal:
            return self.covariances_**-0.5
        return np.triu(np.linalg.inv(np.linalg.cholesky(self.covariances_)).mT)

    @property
    def weight_concentration_prior_(self) -> float:
        """The learned or given concentration."""
        return self._fitted.concentration

    @property
    def converged_(self) -> bool:
        """Whether the last fit stopped by itself."""
        return self._fitted.converged

    @property
    def n_iter_(self) -> int:
        """The number of steps and accepted moves in the last fit."""
        return len(self._fitted.history)

    @property
    def lower_bounds_(self) -> list[float]:
        """The ELBO after each of them."""
        return [record.elbo for record in self._fitted.history]

    @property
    def lower_bound_(self) -> float:
        """The last of ``lower_bounds_``."""
        return next(reversed(self.lower_bounds_), -np.inf)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @property
    def _is_diagonal(self) -> bool:
        return self._fitted.family.layout.is_diagonal

    def _new_model(self) -> DPMixture:
        family = Gaussian(
            self.covariance_type,
            mean_prior=self.mean_prior,
            mean_precision_prior=self.mean_precision_prior,
            degrees_of_freedom_prior=self.degrees_of_freedom_prior,
            covariance_prior=self.covariance_prior,
        )
        kind, limit = self.weight_concentration_prior_type, as_limit(self.n_components)
        given = self.weight_concentration_prior
        if kind == "dirichlet_process":
            model = DPMixture(family, truncation=limit, concentration=given, discount=self.discount)
        elif kind == "dirichlet_distribution" and limit is not None:
            model = DPMixture(
                family, num_components=limit, concentration=given, discount=self.discount
            )
        else:
            raise ValueError(
                "weight_concentration_prior_type must be 'dirichlet_process', or "
                f"'dirichlet_distribution' with n_components, not {kind!r} with {limit}"
            )
        return model.to(self.device)


def _weights(sample_weight: Any, rows: Array) -> Array | None:
    if sample_weight is None:
        return None
    return _check_sample_weight(sample_weight, rows, dtype=np.float64, ensure_non_negative=True)
