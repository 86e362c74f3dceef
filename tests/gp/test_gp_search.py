"""The cycles that a structure search finds."""

import numpy as np
import pytest
from gpytorch import kernels

from tests.gp.gp_reference import rmse, wave
from torchbnp import GPRegression

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
YEAR = 365.25 * 86400


def seasonal(rows):
    rng = np.random.default_rng(0)
    years = np.sort(rng.uniform(0, 12, rows))
    season = np.exp(np.sin(2 * np.pi * years))
    return 1e9 + YEAR * years, 300 + 1.5 * years + season + 0.1 * rng.normal(size=rows)


@pytest.mark.parametrize("kernel", ["auto", "spectral"])
def test_periods_are_found_in_unix_seconds(kernel, capsys, device):
    x, y = seasonal(160)
    model = GPRegression(kernel).to(device).fit(x[:130], y[:130])
    assert max(model.covar_module.periods) == pytest.approx(YEAR, rel=0.005)
    assert rmse(model, x[130:], y[130:]) < 0.3
    assert "period 3.15" in str(model)
    assert capsys.readouterr().out == (f"{model}\n" if kernel == "auto" else "")


def test_a_cycle_that_a_smooth_part_can_imitate_is_found():
    sunspots = pytest.importorskip("statsmodels.datasets.sunspots").load_pandas().data[:247]
    model = GPRegression("auto").fit(sunspots.YEAR, sunspots.SUNACTIVITY, verbose=False)
    assert model.covar_module.periods == pytest.approx([11], abs=0.5)


@pytest.mark.parametrize(
    ("t", "period"),
    [(np.arange(48.0), 2.0), (np.random.default_rng(1).uniform(0, 60, 90), 0.6)],
    ids=["alternating", "uneven"],
)
def test_the_fastest_cycles_are_found(t, period):
    y = np.cos(2 * np.pi * t / period) + 0.3 * np.random.default_rng(0).normal(size=len(t))
    model = GPRegression("auto").fit(t, y, verbose=False)
    assert model.covar_module.periods == pytest.approx([period], rel=0.01)


def test_no_period_is_invented():
    x, y = wave(80, 2)
    model = GPRegression("auto").fit(x, x[:, 0] + y - np.sin(x[:, 0]), verbose=False)
    assert model.covar_module.periods == []
    assert model.predict([[20.0, 3.0]]).mean.item() == pytest.approx(20.6, abs=0.5)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: kernels.SpectralMixtureKernel(3),
        lambda: (
            kernels.ScaleKernel(kernels.PeriodicKernel()) + kernels.ScaleKernel(kernels.RBFKernel())
        ),
    ],
)
def test_gpytorchs_cyclic_kernels_start_from_the_data(kernel):
    x, y = seasonal(140)
    assert rmse(GPRegression(kernel()).fit(x[:120], y[:120]), x[120:], y[120:]) < 0.5
