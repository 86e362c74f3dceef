"""``HDPTopicModel`` in the place of ``LatentDirichletAllocation``."""

import math
from typing import Any, Self

import torch
from scipy import sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from torchbnp.estimators.base import Adapter, Array, as_limit, seed_of, to_numpy
from torchbnp.inputs import as_count
from torchbnp.models.topic_model import HDPTopicModel


class HDPTopics(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Adapter):
    """From word counts to topic proportions, with the number of topics found from the data.

    Args:
        n_components: An upper limit on the topics; none if left out.
        concentration: The top level's; learned if left out.
        group_concentration: Each document's; learned if left out.
        topic_word_prior: The prior count of each word in each topic; learned if left out.
        max_iter: The most sweeps over the corpus.
        tol: The gain in nats a withheld word below which the fit stops.
        random_state: An integer, a ``RandomState`` or None.
        verbose: Whether a fit that takes more than a few seconds shows its progress.
        device: Where the model works. Results are NumPy arrays wherever that is.

    Attributes:
        model_ (HDPTopicModel): The fitted model.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        concentration: float | None = None,
        group_concentration: float | None = None,
        topic_word_prior: float | None = None,
        max_iter: int = 2000,
        tol: float = 1e-3,
        random_state: Any = None,
        verbose: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        self.n_components = n_components
        self.concentration = concentration
        self.group_concentration = group_concentration
        self.topic_word_prior = topic_word_prior
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.verbose = verbose
        self.device = device

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the topics of ``D x V`` counts, sparse or dense."""
        with self._training(X, goes_on=False) as (model, counts):
            model.fit(
                counts,
                vocabulary=self._names,
                seed=seed_of(self.random_state),
                max_sweeps=as_count(self.max_iter, "max_iter"),
                tolerance=self.tol,
                progress=bool(self.verbose),
            )
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Learn from more documents. The number of topics, and so of output columns, may change."""
        with self._training(X, goes_on=True) as (model, counts):
            model.partial_fit(counts, vocabulary=self._names, seed=seed_of(self.random_state))
        return self

    def transform(self, X: Any) -> Array:
        """Each document's topic proportions; ``D x K``."""
        model, counts = self._fitted, self._checked(X)
        dtype = "float32" if counts.dtype == "float32" else "float64"
        return to_numpy(model.transform(counts)).astype(dtype, copy=False)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-probability of a fifth of the words, given the rest of their documents."""
        return self._fitted.score(self._checked(X))

    def perplexity(self, X: Any) -> float:
        """``exp(−score)``."""
        return math.exp(-self.score(X))

    @property
    def n_components_(self) -> int:
        """``K``, the number of topics that were found."""
        return self._fitted.num_topics

    _n_features_out = n_components_

    @property
    def components_(self) -> Array:
        """``K x V`` word probabilities, the heaviest topic first."""
        return to_numpy(self._fitted.topics)

    @property
    def weights_(self) -> Array:
        """The ``K`` topics' weights in the corpus."""
        return to_numpy(self._fitted.weights)

    @property
    def topic_word_prior_(self) -> float:
        """The learned or given smoothing."""
        return self._fitted.smoothing

    @property
    def n_iter_(self) -> int:
        """The number of sweeps in the last fit."""
        return max((record.sweep for record in self._fitted.history), default=0)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.positive_only = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _is_plain(self, X: Any) -> bool:
        return super()._is_plain(X) or (sparse.issparse(X) and X.dtype.kind in "if")

    def _new_model(self) -> HDPTopicModel:
        return HDPTopicModel(
            truncation=as_limit(self.n_components),
            concentration=self.concentration,
            group_concentration=self.group_concentration,
            smoothing=self.topic_word_prior,
        ).to(self.device)
