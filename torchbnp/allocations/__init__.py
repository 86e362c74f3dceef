"""How items pick components. An allocation knows no family."""

from torchbnp.allocations.base import Allocation
from torchbnp.allocations.hierarchical import HierarchicalSticks
from torchbnp.allocations.sticks import Sticks

__all__ = ["Allocation", "HierarchicalSticks", "Sticks"]
