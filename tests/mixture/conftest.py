import pytest
import torch

from tests.planted import planted


@pytest.fixture(params=["full", "tied", "diag", "spherical"])
def covariance(request):
    return request.param


@pytest.fixture
def blobs():
    """Three clear clusters in awkward units, and their labels."""
    x, labels = planted([90, 60, 30], dim=2)
    return torch.tensor(7 * x + 100), labels


@pytest.fixture
def overlapping():
    x, _ = planted([150, 100, 50], dim=2, separation=3.5)
    return torch.tensor(7 * x + 100).round()
