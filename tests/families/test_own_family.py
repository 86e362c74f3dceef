"""The family that the manual writes keeps the contract."""

import functools
import re
from pathlib import Path

from torchbnp.testing import FamilyContract

PAGE = Path(__file__).parents[2] / "docs" / "writing-a-family.md"


@functools.cache
def from_the_manual():
    names = {"__name__": "manual"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)), names)
    return names["TestExponential"]()


class TestTheManualsFamily(FamilyContract):
    outside = -1.0

    def family(self):
        return from_the_manual().family()

    def rows(self, labels):
        return from_the_manual().rows(labels)

    def data(self, missing=0.0):
        from_the_manual()  # it draws, so it must run before the seed is set
        return super().data(missing)
