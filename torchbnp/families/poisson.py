"""Components that emit counts."""

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import embedding_bag, pad

from torchbnp.distributions.log_gamma import LogGamma
from torchbnp.families.base import Cells
from torchbnp.families.gamma_family import GammaFamily
from torchbnp.families.support import is_count, require_cells
from torchbnp.inputs import Schema
from torchbnp.ops.dispatch import rows_per_chunk


class Poisson(GammaFamily):
    """``x_d ~ Poisson(λ_kd)``, independently in each column, with a learned Gamma prior."""

    def admit(self, x: Tensor, schema: Schema, has_gaps: bool) -> None:
        require_cells(x, schema, is_count, "Poisson needs whole counts of at least 0")
        super().admit(x, schema, has_gaps)

    def events_and_exposure(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x, torch.ones_like(x)

    def log_base_measure(self, x: Tensor, observed: Tensor) -> Tensor:
        return -(x + 1).lgamma().sum(-1)

    def emission(self, rate: Tensor) -> Distribution:
        return torch.distributions.Poisson(rate, validate_args=False)

    def log_predictive(self, posterior: LogGamma, x: Tensor) -> Tensor:
        """Where the rows far outnumber the counts that occur, each count's terms are looked up."""
        size = int(x.detach().nan_to_num().max()) + 1
        fits = size <= min(len(x) // 4, rows_per_chunk(posterior.rate.numel(), x.device))
        if not fits or x.requires_grad:
            return super().log_predictive(posterior, x)
        counts = torch.arange(size).to(posterior.rate)[:, None, None]
        table = self.log_marginals(posterior, counts, counts.new_ones(())) - (counts + 1).lgamma()
        table = pad(table.mT, (0, 0, 0, 0, 0, 1)).flatten(0, 1).contiguous()  # a gap adds nothing
        columns = torch.arange(x.shape[1], device=x.device)
        return embedding_bag(x.nan_to_num(size).long() * len(columns) + columns, table, mode="sum")

    def impute(self, posterior: LogGamma, x: Tensor, shares: Tensor) -> Cells:
        """Adds the uncertainty of the rates to the variance."""
        cells = super().impute(posterior, x, shares)
        doubt = shares @ (posterior.expected_exp / posterior.rate)
        return cells._replace(variances=cells.variances + doubt)
