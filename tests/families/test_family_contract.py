"""Every built-in family, through the contract."""

import pytest
import torch
from torch.distributions import Multinomial as Counts
from torch.nn.functional import normalize

from torchbnp import DPMixture, families
from torchbnp.testing import FamilyContract

CENTRES = torch.tensor([[0.0, 0, 0], [9, 8, -7], [-8, 9, 8]])
MIXING = torch.tensor([[1.0, 0.6, 0.3], [0, 0.8, 0.4], [0, 0, 0.7]])


def pattern(labels, columns):
    """For each row, which third of the columns belongs to its component."""
    return (torch.arange(columns) % 3 == labels[:, None]).double()


class BuiltIn(FamilyContract):
    @pytest.fixture(autouse=True)
    def _on_each_device(self, device):
        self.device = device

    def blank(self):
        return DPMixture()


class TestFull(BuiltIn):
    covariance, mixing = "full", MIXING

    def family(self):
        return families.Gaussian(self.covariance)

    def rows(self, labels):
        return 100 + 7 * (CENTRES[labels] + torch.randn(len(labels), 3) @ self.mixing)


class TestTied(TestFull):
    covariance = "tied"


class TestDiagonal(TestFull):
    covariance, mixing = "diag", MIXING.diag().diag()


class TestSpherical(TestFull):
    covariance, mixing = "spherical", torch.eye(3)


class TestShaped(BuiltIn):
    def family(self):
        return families.ShapedGaussian()

    def rows(self, labels):
        noise = torch.randn(len(labels), 12) + 1.5 * torch.randn(len(labels), 1)
        return 100 + 7 * (9 * pattern(labels, 12) + noise)


class TestFixedMatrix(TestFull):
    def family(self):
        return families.FixedGaussian(49 * MIXING.T @ MIXING)


class TestFixedVariance(TestSpherical):
    def family(self):
        return families.FixedGaussian(49.0)


class TestCategorical(BuiltIn):
    outside = 0.5

    def family(self):
        return families.Categorical()

    def rows(self, labels):
        noise = torch.randint(4, (len(labels), 9))
        return ((labels[:, None] + torch.arange(9)) % 4).where(torch.rand(noise.shape) < 0.7, noise)


class TestBernoulli(BuiltIn):
    outside = 2

    def family(self):
        return families.Bernoulli()

    def rows(self, labels):
        return torch.bernoulli(0.1 + 0.75 * pattern(labels, 18))


class TestMultinomial(BuiltIn):
    outside = -1

    def family(self):
        return families.Multinomial()

    def rows(self, labels):
        return Counts(60, 1 + 4 * pattern(labels, 9)).sample()


class TestPoisson(BuiltIn):
    outside = 1.5

    def family(self):
        return families.Poisson()

    def rows(self, labels):
        return torch.poisson(1 + 9 * pattern(labels, 6))


class TestVonMisesFisher(BuiltIn):
    outside, slack = 3.0, 0.02

    def family(self):
        return families.VonMisesFisher()

    def rows(self, labels):
        noise = (0.15 + 0.1 * labels[:, None]) * torch.randn(len(labels), 9)
        return normalize(pattern(labels, 9) + noise)


class TestLinearRegression(BuiltIn):
    def family(self):
        return families.LinearRegression(target=0)

    def rows(self, labels):
        x = 5 + 2 * torch.randn(len(labels), 3) @ MIXING
        slopes = torch.tensor([[1.0, 0, 1], [-1, 1, 0], [0, -2, 0.5]])[labels]
        y = (slopes * x).sum(1) + 0.2 * torch.randn(len(labels))
        return torch.cat([y[:, None], x], 1)


class TestProduct(BuiltIn):
    outside = -2

    def family(self):
        return families.Product(
            {
                (0, 3): families.Poisson(),
                (1, 2): families.Gaussian("tied"),
                4: families.Categorical(),
            }
        )

    def rows(self, labels):
        counts = torch.poisson(1 + 9 * pattern(labels, 2))
        numbers = CENTRES[labels, :2] + torch.randn(len(labels), 2)
        kinds = (labels + (torch.rand(len(labels)) < 0.2)) % 3
        return torch.column_stack([counts[:, 0], numbers, counts[:, 1], kinds])
