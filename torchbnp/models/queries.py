"""What a trained mixture says of single cells, and of pairs of rows."""

from dataclasses import replace
from typing import Any

import narwhals.stable.v2 as nw
import torch
from torch import Tensor

from torchbnp.families import LinearRegression, Product
from torchbnp.inference.rows import Rows
from torchbnp.inputs import Schema, read_table
from torchbnp.inputs.numeric import as_array
from torchbnp.inputs.tables import as_frame
from torchbnp.memory import require_memory
from torchbnp.models.imputation import Conditional, Imputation
from torchbnp.models.results import MixtureResults
from torchbnp.ops.softmax import log_sum_exp


class MixtureQueries(MixtureResults):
    """Imputation, conditional laws and co-clustering, under the posterior predictive."""

    def impute(self, x: Any, groups: Any = None) -> Imputation:
        """Fill the missing cells, each given the rest of its row, and say how sure each is."""
        rows, schema = self._read_placed(x, groups).detach(), self._require_fitted()
        size = 4 * rows.x.numel() * rows.x.itemsize
        require_memory(size, self.device, f"imputing {len(rows):,} rows", "Pass fewer at a time.")
        values, variances, probabilities = self._predictive().impute(rows)
        by_name = {schema.key(position): found for position, found in probabilities.items()}
        return Imputation(values, variances.sqrt(), rows.x.isnan(), by_name, as_frame(x), schema)

    def conditional(
        self, x: Any, groups: Any = None, *, target: str | int | None = None
    ) -> Conditional:
        """The law of the column ``target`` given the others, which may have gaps.

        Args:
            x: The other columns. If it has the target too, that is ignored.
            groups: For an ``HDPMixture``.
            target: A name or position; by default, that of a ``LinearRegression``.
        """
        schema, predictive = self._require_fitted(), self._predictive()
        at = schema.position(self._regression_target() if target is None else target)
        if schema.width == 1:
            raise ValueError("the data has one column, so nothing is given; use log_prob")
        given = self._without(x, at, schema)
        rows = Rows(given, groups=self._places(groups, len(given)))
        values, variances, probabilities = predictive.impute(rows.detach())

        def log_prob(y: Any) -> Tensor:
            own = schema.subset([at])._replace(columns=None)
            is_one = isinstance(y, str) or getattr(y, "ndim", hasattr(y, "__len__")) == 0
            y = read_table([y] if is_one else y, "y", own).values
            if len(given) not in (1, len(y)):
                raise ValueError(f"x has {len(given)} rows, but y has {len(y)}")
            repeated = rows[torch.arange(len(y), device=self.device) % len(given)]
            cells = repeated.x[:, :at], y.to(self.device), repeated.x[:, at + 1 :]
            whole = self._read(torch.cat(cells, 1)).x
            joint = predictive.map(replace(repeated, x=whole.double()), log_sum_exp)
            return (joint - predictive.map(rows, log_sum_exp)).to(whole.dtype)

        return Conditional(values[:, at], variances[:, at].sqrt(), probabilities.get(at), log_prob)

    def coclustering(
        self, x: Any, groups: Any = None, *, num_clusters: int | None = None
    ) -> Tensor:
        """``N x N``: the probability that two rows share a component, or a cluster after ``join``.

        A row from a new component is taken to be alone in it.
        """
        predictive, clusters = self._predictive(), self._clusters(num_clusters)
        rows = self._read_placed(x, groups)
        size, work = len(rows) ** 2 * rows.x.itemsize, f"comparing all pairs of {len(rows):,} rows"
        require_memory(size, self.device, work, "Choose fewer rows, or use predict_proba.")

        def known_shares(joint: Tensor) -> Tensor:
            known = predictive.only_shown(joint.softmax(-1)).sum(-1, keepdim=True)
            return (predictive.shares(joint, clusters) * known).to(rows.x.dtype)

        shares = predictive.map(rows, known_shares)
        return (shares @ shares.T).fill_diagonal_(1)

    def _regression_target(self) -> int:
        family, schema = self.family, self._require_fitted()
        parts: Any = [(family, range(schema.width))]
        if isinstance(family, Product):
            parts = zip(family.families, family.positions, strict=True)
        targets = [own[f.position] for f, own in parts if isinstance(f, LinearRegression)]
        if len(targets) != 1:
            raise ValueError("pass target=, the name or position of the column to predict")
        return targets[0]

    def _without(self, x: Any, at: int, schema: Schema) -> Tensor:
        """Whole rows with a gap at the target, from rows that may lack its column."""
        others = [position for position in range(schema.width) if position != at]
        frame = as_frame(x)
        if isinstance(frame, nw.DataFrame) and schema.key(at) in frame.columns:
            is_whole = schema.columns is not None or frame.shape[1] == schema.width
            x = frame.drop([schema.key(at)]).to_native() if is_whole else x  # type: ignore[list-item]
        elif isinstance(frame, nw.DataFrame) and frame.shape[1] == schema.width:
            is_named = schema.columns and any(isinstance(name, str) for name in frame.columns)
            x = x if is_named else frame[:, others].to_native()
        elif frame is None and (x := as_array(x, "x")).shape[1:] == (schema.width,):
            x = x[:, others]
        own = schema.subset(others)
        own = own if schema.columns else own._replace(columns=None)
        values = read_table(x, "x", own).values.to(self.device)
        gap = values.new_full((len(values), 1), torch.nan)
        return self._read(torch.cat([values[:, :at], gap, values[:, at:]], 1)).x
