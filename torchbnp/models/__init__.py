"""An allocation and a family, with the calls that users make."""

from torchbnp.models.dp_mixture import DPMixture
from torchbnp.models.hdp_mixture import HDPMixture

__all__ = ["DPMixture", "HDPMixture"]
