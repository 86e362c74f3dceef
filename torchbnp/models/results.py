"""What a trained mixture says of its components and of new rows."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchbnp.families import FixedGaussian, Gaussian, ShapedGaussian
from torchbnp.inference.rows import Rows, make_generator
from torchbnp.inputs import Columns, as_count
from torchbnp.memory import require_memory
from torchbnp.models.base import MixtureModule
from torchbnp.models.hierarchy import cut
from torchbnp.models.summaries import summarize_mixture
from torchbnp.ops.softmax import log_sum_exp
from torchbnp.summary import Summary


class MixtureResults(MixtureModule):
    """The results that flat and hierarchical mixtures share.

    ``groups`` are for an :class:`~torchbnp.HDPMixture`: a label for each row, or one for all. A
    row with none, or with one that the model has not seen, is taken as from a new group.
    """

    @property
    def num_components(self) -> int:
        """The number of components with an expected count of at least one."""
        return len(self._predictive().shown)

    @property
    def component_ids(self) -> Tensor:
        """``K`` names that stay with their components through further training."""
        return self.table.ids[self._predictive().shown]

    @property
    def weights(self) -> Tensor:
        """The ``K`` expected weights, heaviest first, scaled to sum to one."""
        predictive = self._predictive()
        weights = predictive.weights[predictive.shown]
        return (weights / weights.sum()).to(self.dtype)

    @property
    def means(self) -> Tensor:
        """``K x D``, in the user's units; NaN in a column of categories."""
        return self._shown(self.family.moments(self._predictive().components)[0])

    @property
    def covariances(self) -> Tensor:
        """``K x D x D`` for every kind of covariance: the inverses of the expected precisions."""
        components = self._predictive().components
        if not isinstance(self.family, Gaussian | FixedGaussian | ShapedGaussian):
            kind = type(self.family).__name__
            raise TypeError(f"{kind} components have no covariances; use variances or estimates")
        found = self._shown(self.family.covariances(components))
        if found.ndim == 3:
            return found
        size = found.numel() * found.shape[1] * found.itemsize
        require_memory(size, self.device, "a matrix for each component", "Use variances.")
        return found.diag_embed()

    @property
    def variances(self) -> Tensor:
        """``K x D``: each column's variance within each component."""
        return self._shown(self.family.moments(self._predictive().components)[1])

    @property
    def estimates(self) -> dict[Any, Any]:
        """The family's own parameters by name, each with ``K`` rows."""
        components = self._predictive().components
        return self._shown(self.family.estimates(components, self._require_fitted()))

    @property
    def columns(self) -> Columns | None:
        """The names of the training data's columns, if it had any."""
        return self._require_fitted().columns

    @property
    def categories(self) -> dict[str | int, tuple[Any, ...]]:
        """For each categorical or boolean column, the label of each code."""
        schema = self._require_fitted()
        known = dict.fromkeys(schema.booleans, (False, True)) | dict(schema.labels)
        found = self.family.category_probabilities(self._predictive().components)
        return {schema.key(n): known.get(n, tuple(range(p.shape[1]))) for n, p in found.items()}

    @property
    def category_probabilities(self) -> dict[str | int, Tensor]:
        """For each column of :attr:`categories`, their ``K x L`` probabilities."""
        found = self.family.category_probabilities(self._predictive().components)
        return {self._require_fitted().key(n): self._shown(p) for n, p in found.items()}

    @property
    def concentration(self) -> float:
        return float(self.allocation.pooled.concentration)

    def predict(self, x: Any, groups: Any = None, *, num_clusters: int | None = None) -> Tensor:
        """Each row's most probable component, or its cluster after :meth:`join`; ``N``."""
        predictive, clusters = self._predictive(), self._clusters(num_clusters)
        rows = self._read_placed(x, groups).detach()
        if clusters is None:
            return predictive.map(
                rows, lambda joint: predictive.only_shown(joint).mT.max(0).indices
            )
        return predictive.map(rows, lambda joint: predictive.shares(joint, clusters).argmax(-1))

    def predict_proba(
        self, x: Any, groups: Any = None, *, num_clusters: int | None = None
    ) -> Tensor:
        """``N x K`` probabilities, given that each row is from a known component or cluster."""
        predictive, clusters = self._predictive(), self._clusters(num_clusters)
        rows, size = self._read_placed(x, groups), num_clusters or len(predictive.shown)
        work, dtype = f"a table of {len(rows):,} x {size:,} probabilities", rows.x.dtype
        require_memory(
            2 * len(rows) * size * dtype.itemsize, self.device, work, "Pass fewer rows at a time."
        )
        return predictive.map(rows, lambda joint: predictive.shares(joint, clusters).to(dtype))

    def new_component_proba(self, x: Any, groups: Any = None) -> Tensor:
        """The probability that each row is from none of the known components; ``N``."""
        predictive, rows = self._predictive(), self._read_placed(x, groups)
        return predictive.map(
            rows, lambda joint: joint.softmax(-1).index_fill(-1, predictive.shown, 0).sum(-1)
        ).to(rows.x.dtype)

    def log_prob(self, x: Any, groups: Any = None) -> Tensor:
        """The log posterior predictive density of each row, in the user's units; ``N``."""
        predictive, rows = self._predictive(), self._read_placed(x, groups)
        return predictive.map(rows, log_sum_exp).to(rows.x.dtype)

    forward = log_prob

    def sample(
        self, n: int = 1, groups: Any = None, *, seed: int | None = None, labels: bool = False
    ) -> Any:
        """``n x D`` independent draws from the predictive.

        With ``labels``, also the component of each, which is -1 for a new one.
        """
        n, predictive = as_count(n, "n"), self._predictive()
        size = 32 * n * self._require_fitted().width
        require_memory(size, self.device, f"drawing {n:,} rows", "Draw fewer at a time.")
        places = self._places(groups, n)
        x, components = predictive.sample(n, places, make_generator(seed, self.device))
        return (x.to(self.dtype), components) if labels else x.to(self.dtype)

    def hierarchy(self) -> Tensor:
        """How the components join by overlap, as SciPy's ``(K − 1) x 4`` linkage matrix."""
        return self._predictive().linkage.clone()

    def join(self, num_clusters: int) -> Tensor:
        """Each component's cluster when the hierarchy is cut; ``K``. Cluster 0 is the heaviest."""
        weights = self.weights
        if as_count(num_clusters, "num_clusters") > len(weights):
            raise ValueError(f"cannot join {len(weights)} components into {num_clusters} clusters")
        clusters = cut(self.hierarchy(), num_clusters)
        totals = weights.new_zeros(num_clusters).index_add_(0, clusters, weights)
        return totals.argsort(descending=True, stable=True).argsort()[clusters]

    def summary(self) -> Summary:
        """The components as a table, with the columns that best tell them apart."""
        return summarize_mixture(self)

    def _read_placed(self, x: Any, groups: Any) -> Rows:
        """Rows to predict, with their places in the predictive's weights as their groups."""
        rows = self._read(x)
        return Rows(rows.x, groups=self._places(groups, len(rows)))

    def _places(self, groups: Any, rows: int) -> Tensor | None:
        return None if groups is None else self.allocation.locate(groups, rows, self.device)

    def _shown(self, found: Any) -> Any:
        """Of each tensor in ``found``, the rows of the components that users see."""
        shown = self._predictive().shown
        return tree_map_only(Tensor, lambda values: values[shown].to(self.dtype), found)

    def _clusters(self, num_clusters: int | None) -> Tensor | None:
        return None if num_clusters is None else self.join(num_clusters)

    def _gaussian(self) -> Gaussian:
        if not isinstance(self.family, Gaussian):
            raise TypeError(f"this needs Gaussian components, not {type(self.family).__name__}")
        return self.family
