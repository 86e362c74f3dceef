"""``GPRegression`` in the place of ``GaussianProcessRegressor``."""

from copy import deepcopy
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import validate_data

from torchbnp.estimators.base import Adapter, Array, seed_of, to_numpy
from torchbnp.gp import GPRegression
from torchbnp.inputs import as_count


class GPRegressor(MultiOutputMixin, RegressorMixin, Adapter):
    """Exact Gaussian process regression that learns its kernel and its noise.

    Args:
        kernel: ``"smooth"``, ``"auto"``, ``"spectral"``, ``"deep"``, a GPyTorch kernel or a
            network, as for ``GPRegression``. A module is copied before it is trained.
        alpha: The known noise variance of the training targets, in their units: one number, or
            one for each row. The noise is learned if this is left out.
        mean: A GPyTorch mean; by default a learned constant.
        optimizer: ``"lbfgs"``, or None to keep the hyperparameters as they are.
        max_steps: Of each run of the optimiser.
        tol: The optimiser stops once fewer nats than this are left to gain.
        normalize_y: Whether a kernel that you pass describes ``y`` over its standard deviation.
        random_state: An integer, a ``RandomState`` or None.
        device: Where the model works. Results are NumPy arrays wherever that is.

    Attributes:
        model_ (GPRegression): The fitted model.
    """

    def __init__(
        self,
        kernel: Any = "smooth",
        *,
        alpha: Any = None,
        mean: Any = None,
        optimizer: str | None = "lbfgs",
        max_steps: int = 1000,
        tol: float = 0.1,
        normalize_y: bool = True,
        random_state: Any = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        self.kernel = kernel
        self.alpha = alpha
        self.mean = mean
        self.optimizer = optimizer
        self.max_steps = max_steps
        self.tol = tol
        self.normalize_y = normalize_y
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any) -> Self:
        """Learn from ``N x D`` inputs, and ``N`` or ``N x P`` targets."""
        if self.optimizer not in ("lbfgs", None):
            raise ValueError(f"optimizer must be 'lbfgs' or None, not {self.optimizer!r}")
        with self._undone_on_failure():
            rows, y = validate_data(self, X, y, dtype=np.float64, multi_output=True, y_numeric=True)
            model, X = self._new_model(), self._named(rows, X)
            if self.optimizer is None:
                self.model_ = model.condition(X, y, noise_variance=self.alpha).eval()
            else:
                self.model_ = model.fit(
                    X,
                    y,
                    noise_variance=self.alpha,
                    seed=seed_of(self.random_state),
                    max_steps=self.max_steps,
                    tolerance=self.tol,
                    verbose=False,
                )
        return self

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """The mean, ``M`` or ``M x P``; with its deviations, or ``M x M (x P)`` covariance.

        As in scikit-learn, the spread includes noise that was learned, and not ``alpha``.
        """
        if return_std and return_cov:
            raise RuntimeError("at most one of return_std and return_cov can be requested")
        model, rows = self._fitted, self._checked(X)
        if return_cov:
            mean, covariance, _ = model._predicted(model._inputs(rows), self._learned_noise, True)
            if model.outputs:
                mean, covariance = mean.mT, covariance.movedim(0, -1)
            return to_numpy(mean), to_numpy(covariance)
        if return_std:
            normal = model.predict(rows, noise=self._learned_noise)
            return to_numpy(normal.mean), to_numpy(normal.stddev)
        return to_numpy(model.predict_mean(rows))

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> Array:
        """Joint draws from the distribution that ``predict`` gives; ``M (x P) x n_samples``."""
        count, seed = as_count(n_samples, "n_samples"), seed_of(random_state)
        draws = self._fitted.sample(self._checked(X), count, noise=self._learned_noise, seed=seed)
        return to_numpy(draws.movedim(0, -1))

    def log_marginal_likelihood(self) -> float:
        """``log p(y | X)`` of the training data, in total and in the targets' units."""
        with torch.no_grad():
            return float(self._fitted.log_marginal_likelihood())

    @property
    def log_marginal_likelihood_value_(self) -> float:
        """The same as ``log_marginal_likelihood()``."""
        return self.log_marginal_likelihood()

    @property
    def kernel_(self) -> Any:
        """The fitted GPyTorch kernel, or a list with one for each of several outputs."""
        model = self._fitted
        return [gp.covar_module for gp in model.outputs] or model.covar_module

    def _new_model(self) -> GPRegression:
        kernel, mean = deepcopy((self.kernel, self.mean))
        return GPRegression(kernel, mean, standardize=self.normalize_y).to(self.device)

    @property
    def _learned_noise(self) -> bool:
        return self._fitted._each[0]._data.noise is None
