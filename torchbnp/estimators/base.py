"""What the estimators share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state, get_tags
from sklearn.utils.validation import validate_data
from torch import Tensor

from torchbnp.inputs import as_count
from torchbnp.inputs.tables import as_frame

Array = NDArray[Any]
FLOATS = (np.float64, np.float32)


class Adapter(BaseEstimator):
    """An estimator whose fitted state is one torchbnp model, ``model_``."""

    model_: Any
    n_features_in_: int

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    @property
    def _fitted(self) -> Any:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet; call fit first")
        return self.model_

    def _checked(self, X: Any) -> Any:
        """New rows by scikit-learn's rules. The model's own checks suffice for a plain array."""
        suits = self._is_plain(X) and X.shape[1:] == (self.n_features_in_,)
        if suits and not hasattr(self, "feature_names_in_"):
            return X
        return self._validated(X, reset=False)

    def _is_plain(self, X: Any) -> bool:
        return type(X) is np.ndarray and X.dtype in FLOATS

    def _validated(self, X: Any, reset: bool) -> Any:
        takes = get_tags(self).input_tags
        return validate_data(
            self,
            X,
            reset=reset,
            dtype=FLOATS,
            accept_sparse=takes.sparse and "csr",
            ensure_all_finite="allow-nan" if takes.allow_nan else True,
            ensure_non_negative=takes.positive_only,
        )

    @contextmanager
    def _training(self, X: Any, goes_on: bool) -> Iterator[tuple[Any, Any]]:
        """A new model, or the fitted one if training ``goes_on``, and the checked rows."""
        goes_on = goes_on and self.__sklearn_is_fitted__()
        with self._undone_on_failure():
            self.model_ = self.model_ if goes_on else self._new_model()
            yield self.model_, self._validated(X, reset=not goes_on)

    @property
    def _names(self) -> list[str] | None:
        names = list(getattr(self, "feature_names_in_", ()))
        return names if 0 < len(names) == len(set(names)) else None

    def _named(self, rows: Array, X: Any) -> Any:
        """The checked ``rows`` of a frame ``X`` as a frame again, so the model keeps its names."""
        frame = as_frame(X)
        if frame is None or self._names is None:
            return rows
        return nw.from_numpy(rows, self._names, backend=frame.implementation).to_native()

    def _new_model(self) -> Any:
        raise NotImplementedError

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """scikit-learn notes the new columns before the fit, which may then fail."""
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise


def seed_of(random_state: Any) -> int:
    """An integer is the seed itself, so that an estimator repeats the model's own fit."""
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


def as_limit(n_components: Any) -> int | None:
    return None if n_components is None else as_count(n_components, "n_components")


def to_numpy(tensor: Tensor) -> Array:
    return tensor.numpy(force=True)
