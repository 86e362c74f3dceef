"""The weights of a Dirichlet or Pitman–Yor process."""

from typing import Any

import torch

from torchbnp.distributions.beta_sticks import BetaSticks
from torchbnp.distributions.parameters import as_parameters


class GEM(BetaSticks):
    """Sticks ``v_k ~ Beta(1 − d, α + k·d)``, truncated at ``T`` weights."""

    def __init__(
        self,
        concentration: Any,
        truncation: int,
        discount: Any = 0.0,
        validate_args: bool | None = None,
    ) -> None:
        alpha, d = torch.broadcast_tensors(*as_parameters(concentration, discount))
        k = torch.arange(1, truncation, dtype=d.dtype, device=d.device)
        super().__init__(1 - d[..., None], alpha[..., None] + k * d[..., None], validate_args)
