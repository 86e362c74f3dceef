"""Components that emit a row of counts together."""

from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.nn.functional import pad

from torchbnp.distributions.logit_dirichlets import LogitDirichlets
from torchbnp.families.base import Cells
from torchbnp.families.dirichlet_family import DirichletFamily
from torchbnp.families.row_law import RowLaw, drawing_from, select
from torchbnp.families.support import is_count, require_cells
from torchbnp.inputs import Schema


class Multinomial(DirichletFamily):
    """``x ~ Multinomial(Σ_d x_d, θ_k)``: rows are grouped by their proportions, not their totals.

    A row with gaps is multinomial over its observed columns, given their total. That is the same
    as drawing until so many draws have fallen in them, so the missing counts are latent and
    negative multinomial. New rows are drawn with the training rows' mean total.
    """

    settings = ("sizes", "total")

    def __init__(self) -> None:
        super().__init__()
        self.total = 1

    def admit(self, x: Tensor, schema: Schema, has_gaps: bool) -> None:
        require_cells(x, schema, is_count, "Multinomial needs whole counts of at least 0")
        super().admit(x, schema, has_gaps)

    def prepare(self, x: Tensor, weights: Tensor | None) -> None:
        self.prepare_levels((x.shape[1],), x, weights)
        totals = torch.cat([counts.sum(-1) for counts, _ in self.chunks(x)])
        mean = totals.mean() if weights is None else totals @ weights / weights.sum()
        self.total = max(1, round(float(mean)))

    def embed(self, x: Tensor, whiten: bool) -> Tensor:
        """The roots of the proportions, between which the distance is Hellinger's."""
        x, observed = self.cells(x)
        absent = (1 - observed) * self.frequencies
        shares = x / x.sum(-1, keepdim=True).clamp(min=1) * (1 - absent.sum(-1, keepdim=True))
        return (shares + absent).sqrt()

    def features(self, x: Tensor, observed: Tensor) -> Tensor:
        return x

    def log_base_measure(self, x: Tensor, observed: Tensor) -> Tensor:
        return (x.sum(-1) + 1).lgamma() - (x + 1).lgamma().sum(-1)

    def expected_log_likelihood(self, posterior: LogitDirichlets, x: Tensor) -> Tensor:
        found = super().expected_log_likelihood(posterior, x)
        if not self.has_gaps(x):
            return found
        totals, _, seen = self._gaps(posterior.expected_log_weights.exp(), x)
        return found - totals * seen.log()

    def expected_statistics(
        self, posterior: LogitDirichlets, x: Tensor, responsibilities: Tensor
    ) -> Tensor:
        """Adds the expected missing counts, and to the base what their entropy leaves."""
        found = self.statistics(x, responsibilities)
        if not self.has_gaps(x):
            return found
        logs = posterior.expected_log_weights
        totals, missing, seen = self._gaps(logs.exp(), x)
        counts = (responsibilities * totals / seen).mT @ missing * logs.exp()
        base = -(responsibilities * totals * seen.log()).sum(-2) - (counts * logs).sum(-1)
        return found + torch.cat([counts, base[..., None]], -1)

    def log_predictive(self, posterior: LogitDirichlets, x: Tensor) -> Tensor:
        """Dirichlet-multinomial. A column's distinct counts above zero each cost one term."""
        alpha, parts = posterior.concentration.T.contiguous(), []
        log_gammas = alpha.lgamma()
        for counts, observed in self.chunks(x, alpha.numel() // 8):
            rows, columns = counts.nonzero().T
            cells = counts[rows, columns].long() * len(alpha) + columns
            cells, which = cells.unique(return_inverse=True)
            values, columns = (cells // len(alpha))[:, None], cells % len(alpha)
            terms = ((alpha[columns] + values).lgamma() - log_gammas[columns])[which]
            sums, totals = (observed @ alpha).clamp(min=1e-300), counts.sum(-1, keepdim=True)
            found = (sums.lgamma() - (sums + totals).lgamma()).index_add(0, rows, terms)
            parts.append(found + self.log_base_measure(counts, observed)[:, None])
        return torch.cat(parts)

    def sample_predictive(
        self, posterior: LogitDirichlets, labels: Tensor, generator: torch.Generator
    ) -> Tensor:
        law = LogitDirichlets(posterior.concentration[labels], self.runs)
        with drawing_from(generator):
            return _draw_counts(self.total, law.log_weights(law.sample()).exp())

    def likelihood(
        self, posterior: LogitDirichlets, draw: Tensor, labels: Tensor | None
    ) -> TorchDistribution:
        logs = select(posterior.log_weights(draw), labels)

        def log_density(x: Tensor) -> Tensor:
            x, observed = self.cells(x)
            seen = torch.einsum("...l,...l", observed, logs.exp()).clamp(min=1e-300)
            kernel = torch.einsum("...l,...l", x, logs) - x.sum(-1) * seen.log()
            return kernel + self.log_base_measure(x, observed)

        def sample(shape: torch.Size) -> Tensor:
            return _draw_counts(self.total, logs.exp().expand(*shape, -1))

        return RowLaw(log_density, sample, logs.shape[:-1], logs.shape[-1])

    def moments(self, posterior: LogitDirichlets) -> tuple[Tensor, Tensor]:
        weights = posterior.expected_weights
        return self.total * weights, self.total * weights * (1 - weights)

    def estimates(self, posterior: LogitDirichlets, schema: Schema) -> dict[Any, Any]:
        return {"probabilities": posterior.expected_weights}

    def impute(self, posterior: LogitDirichlets, x: Tensor, shares: Tensor) -> Cells:
        """Negative binomial at the expected ``θ``. An empty row is taken to have the mean total."""
        weights = posterior.expected_weights
        totals, missing, seen = self._gaps(weights, x)
        draws = (totals / seen).where(missing.amin(-1, keepdim=True) == 0, self.total)
        mean = (shares * draws) @ weights
        second = mean + (shares * draws * (draws + draws / totals.clamp(min=1))) @ weights.square()
        return Cells(mean, (second - mean.square()).clamp(min=0), {})

    def _gaps(self, weights: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's observed total and gaps, and the ``... x N x K`` weight outside its gaps."""
        missing = x.isnan().double()
        seen = (1 - missing @ weights.mT).clamp(min=1e-15)
        return x.nansum(-1, keepdim=True, dtype=torch.float64), missing, seen


def _draw_counts(total: int, weights: Tensor) -> Tensor:
    """Multinomial draws by halving the columns, in time that does not grow with the total."""
    dim = weights.shape[-1]
    tree = [pad(weights, (0, 2 ** (dim - 1).bit_length() - dim))]
    while tree[-1].shape[-1] > 1:
        tree.append(tree[-1].unflatten(-1, (-1, 2)).sum(-1))
    counts = torch.full_like(tree[-1], total)
    for whole, halves in zip(tree[:0:-1], tree[-2::-1], strict=True):
        left = torch.binomial(counts, (halves[..., ::2] / whole).nan_to_num())
        counts = torch.stack([left, counts - left], -1).flatten(-2)
    return counts[..., :dim]
