"""An amortised posterior over stick-breaking weights (Nalisnick and Smyth 2017)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from torchbnp.distributions import GEM, BetaSticks
from torchbnp.distributions.beta_sticks import _kl_sticks
from torchbnp.inputs import as_count
from torchbnp.nn.latent_mixture import result_dtype

_LEAST_CONCENTRATION = 1e-4  # the gradient of a draw grows as its inverse square


class StickBreaking(nn.Module):
    """From ``... x in_features`` to a posterior over ``truncation`` weights that sum to one.

    Each stick's fraction is a Beta whose two concentrations are linear in the features, under a
    softplus. Its draws are reparameterised and its KL to the prior,
    ``GEM(concentration, truncation, discount)``, is exact. So there is no Kumaraswamy stand-in, and
    no series that fails for small concentrations. An untrained layer is near the prior.

    Args:
        in_features: The size of the input.
        truncation: The number of weights.
        concentration: Larger values spread the prior over more weights.
        discount: In [0, 1). A positive one makes the prior's weights decay as a power.
    """

    def __init__(
        self, in_features: int, truncation: int, concentration: float = 1.0, discount: float = 0.0
    ) -> None:
        super().__init__()
        self.in_features = as_count(in_features, "in_features")
        self.truncation = as_count(truncation, "truncation", minimum=2)
        self.concentration, self.discount = float(concentration), float(discount)
        self.linear = nn.Linear(self.in_features, 2 * (self.truncation - 1))
        prior = GEM(self.concentration, self.truncation, self.discount, validate_args=True)
        start = torch.cat([prior.concentration1, prior.concentration0])
        with torch.no_grad():
            self.linear.bias.copy_(start + (-start).expm1().neg().log())  # softplus, inverted

    def forward(self, features: Tensor) -> BetaSticks:
        """The posterior. ``rsample()`` gives weights, and ``rsample_log()`` their logs."""
        free = self.linear(features)
        a, b = (softplus(free.to(result_dtype(free))) + _LEAST_CONCENTRATION).chunk(2, -1)
        return BetaSticks(a, b, validate_args=False)

    def prior(self) -> GEM:
        """``GEM(concentration, truncation, discount)``, on the layer's device."""
        bias = self.linear.bias
        concentration, discount = (
            bias.new_full((), value, dtype=result_dtype(bias))
            for value in (self.concentration, self.discount)
        )
        return GEM(concentration, self.truncation, discount, validate_args=False)

    def kl(self, q: BetaSticks) -> Tensor:
        """``KL(q ‖ prior)``, one value for each row."""
        return _kl_sticks(q, self.prior())  # kl_divergence's cache would make a graph recompile

    def extra_repr(self) -> str:
        return (
            f"truncation={self.truncation}, concentration={self.concentration:g}, "
            f"discount={self.discount:g}"
        )
