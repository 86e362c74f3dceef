"""Layers and priors for other people's networks."""

from torchbnp.nn.density_head import DensityHead
from torchbnp.nn.latent_mixture import LatentMixture
from torchbnp.nn.prior import DPMixturePrior
from torchbnp.nn.stick_breaking import StickBreaking

__all__ = ["DPMixturePrior", "DensityHead", "LatentMixture", "StickBreaking"]
