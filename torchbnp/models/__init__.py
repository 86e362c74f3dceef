"""An allocation and a family, with the calls that users make."""

from torchbnp.models.dp_mixture import DPMixture

__all__ = ["DPMixture"]
