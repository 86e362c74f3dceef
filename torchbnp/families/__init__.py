"""What a component emits. A family knows no allocation."""

from torchbnp.families.base import Family
from torchbnp.families.gaussian import Gaussian

__all__ = ["Family", "Gaussian"]
