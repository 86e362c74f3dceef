"""The models as scikit-learn estimators, which take its inputs and return NumPy arrays.

They need the ``sklearn`` extra. A fitted estimator keeps the model itself in ``model_``.
"""

from torchbnp.estimators.mixture import DPGaussianMixture
from torchbnp.estimators.regression import GPRegressor
from torchbnp.estimators.topics import HDPTopics

__all__ = ["DPGaussianMixture", "GPRegressor", "HDPTopics"]
