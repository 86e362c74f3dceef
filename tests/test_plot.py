"""What the figures hold."""

import math

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.text import Text
from scipy import stats
from torch.distributions import Normal

from tests.planted import planted
from torchbnp import DPMixture, GPRegression, HDPMixture, HDPTopicModel, plot
from torchbnp.distributions import GEM, Dirichlet
from torchbnp.inputs import NotFittedError
from torchbnp.nn import DPMixturePrior
from torchbnp.processes import DirichletProcess

matplotlib.use("Agg")

X, LABELS = planted([120, 80], 2)
FRAME = pd.DataFrame(
    {"noise": np.random.default_rng(1).normal(size=200), r"$\bad$": X[:, 0], "$5 to $9": X[:, 1]}
)
GROUPS = np.where(np.arange(200) % 4, r"$\frac$", "_b")


@pytest.fixture
def ax():
    yield plt.subplots()[1]
    plt.close("all")


@pytest.fixture(scope="module")
def mixture():
    return DPMixture().fit(FRAME, seed=0)


@pytest.fixture(scope="module")
def grouped():
    return HDPMixture().fit(FRAME, GROUPS, seed=0)


@pytest.fixture(scope="module")
def regression():
    return GPRegression().fit(FRAME[[r"$\bad$"]][:30], np.sin(X[:30, 0]) + FRAME["noise"][:30] / 9)


def test_each_returns_its_axes_keeps_text_as_text_and_draws_no_global_number(
    mixture, grouped, regression, ax
):
    counts, words = np.kron(np.eye(2), np.tile([9, 3], (20, 1))), ["$a", "b$", "$^$", "d"]
    topics = HDPTopicModel().fit(counts[:-5], vocabulary=words, seed=0)
    drawings = [
        (lambda ax: plot.topic_words(topics, num_words=2, ax=ax), "0: $a b$"),
        (lambda ax: plot.topic_words(topics, 1, ax=ax), "$^$"),
        (lambda ax: plot.history(topics, ax=ax), "sweeps"),
        (lambda ax: plot.clusters(mixture, FRAME, ax=ax), "$5 to $9"),
        (lambda ax: plot.clusters(grouped, FRAME, GROUPS, num_clusters=1, ax=ax), r"$\bad$"),
        (lambda ax: plot.density(grouped, FRAME, column=1, group="_b", ax=ax), r"$\bad$"),
        (lambda ax: plot.group_weights(grouped, ax=ax), r"$\frac$"),
        (lambda ax: plot.history(mixture, ax=ax), "ELBO"),
        (lambda ax: plot.sticks(GEM(2.0, 9), ax=ax), "weight"),
        (lambda ax: plot.cdf(DirichletProcess(3.0, Normal(0.0, 1.0)), [-1, 0, 2], ax=ax), "x"),
        (lambda ax: plot.simplex(Dirichlet([1, 2, 3]), labels=["$_$", 1, 2], ax=ax), "$_$"),
        (lambda ax: plot.gp(regression, ax=ax), r"$\bad$"),
    ]
    before, settings = torch.get_rng_state(), dict(matplotlib.rcParams)
    for draw, text in drawings:
        ax = plt.subplots(figsize=(2, 2), dpi=30)[1]
        assert draw(ax) is ax
        ax.figure.draw_without_rendering()
        found = [label for label in ax.findobj(Text) if label.get_text() == text]
        assert {label.get_parse_math() for label in found} == {"$" not in text}
    assert torch.equal(torch.get_rng_state(), before)
    assert dict(matplotlib.rcParams) == settings


def test_an_ellipse_holds_its_share_of_the_component(mixture, ax):
    plot.clusters(mixture, level=0.8, ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == tuple(FRAME.columns[1:])
    for patch, mean, covariance in zip(ax.patches, mixture.means, mixture.covariances, strict=True):
        offsets = patch.get_xy() - mean[1:].numpy()
        squares = np.sum(offsets @ covariance[1:, 1:].inverse().numpy() * offsets, 1)
        np.testing.assert_allclose(stats.chi2(2).cdf(squares), 0.8)


def test_a_mixed_table_with_gaps_is_drawn_by_its_numbers(ax):
    frame = FRAME.assign(kind=np.array(["a", "b"])[LABELS]).iloc[:, ::-1].mask(np.eye(200, 4) > 0)
    model = DPMixture().fit(frame, seed=0)
    assert len(plot.clusters(model, frame, ax=ax).patches) == 2
    assert ax.get_xlabel() == "$5 to $9"
    grid, curve = plot.density(model, frame, column="noise").lines[0].get_data()
    assert np.trapezoid(curve, grid) == pytest.approx(1, abs=0.01)
    with pytest.raises(ValueError, match="'kind' holds categories"):
        plot.clusters(model, columns=["kind", "noise"])


def test_a_latent_prior_is_drawn_like_a_mixture(ax, device):
    prior, z = DPMixturePrior(2, seed=0).to(device), torch.tensor(X, device=device)
    prior.update(z, moves=True)
    plot.clusters(prior, z, ax=ax)
    assert len(ax.patches) == len(np.unique(ax.collections[0].get_facecolors(), axis=0)) == 2


@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
def test_the_density_is_the_models_and_lies_in_its_band(kind, ax, device):
    model = DPMixture(kind).to(device).fit(X, seed=0)
    grid, other = np.linspace(X[:, 1].min(), X[:, 1].max(), 9), np.linspace(-60, 60, 1201)
    plot.density(model, column=1, points=grid, ax=ax)
    joint = model.log_prob(np.stack(np.meshgrid(other, grid), -1).reshape(-1, 2)).exp().cpu()
    curve = ax.lines[0].get_ydata()
    np.testing.assert_allclose(curve, joint.view(9, -1).sum(1) * 0.1, rtol=1e-3, atol=1e-5)
    outline, top = ax.collections[0].get_paths()[0].vertices, curve.argmax()
    limits = outline[outline[:, 0] == grid[top], 1] / curve[top]
    assert 0.7 < limits.min() < 0.95 < 1.05 < limits.max() < 1.3


@pytest.mark.parametrize("options", [{"num_components": 2}, {"truncation": 1}])
def test_a_finite_mixtures_density_integrates_to_one(options, ax):
    grid, curve = plot.density(DPMixture(**options).fit(X, seed=0), ax=ax).lines[0].get_data()
    assert np.trapezoid(curve, grid) == pytest.approx(1, abs=0.01)


def test_bars_are_the_weights(mixture, grouped, ax):
    heights = [bar.get_height() for bar in plot.sticks(mixture, ax=ax).patches]
    np.testing.assert_allclose(heights, mixture.weights)
    widths = [bar.get_width() for bar in plot.group_weights(grouped).patches]
    np.testing.assert_allclose(widths, grouped.group_weights.T.flatten())
    many = plot.group_weights(np.full((5000, 4), 0.25))
    assert (len(many.patches), len(many.get_yticks())) == (4, 10)


def test_a_gps_band_is_its_interval_at_dates_too(ax):
    days = pd.date_range("2024-01-01", periods=20, tz="Asia/Tokyo")
    model = GPRegression().fit(days, np.sin(np.arange(20) / 3), noise_variance=0.01)
    plot.gp(model, days, level=math.erf(2**-0.5), samples=0, ax=ax)
    normal = model.predict(days)
    assert ax.lines[0].get_xdata()[0] == np.datetime64("2023-12-31T15:00")
    np.testing.assert_allclose(ax.lines[0].get_ydata(), normal.mean)
    top = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx(float((normal.mean + normal.stddev).max()))


def test_wrong_arguments_are_named(mixture, regression, ax):
    for draw, error, message in [
        (lambda: plot.clusters(DPMixture()), NotFittedError, "call fit"),
        (lambda: plot.clusters(mixture, columns=["noise", "size"]), ValueError, "no column 'size'"),
        (lambda: plot.clusters(mixture, columns=[0]), ValueError, "two names"),
        (lambda: plot.density(mixture, level=95), ValueError, "between 0 and 1"),
        (lambda: plot.density(mixture, group="a"), ValueError, "no group 'a'"),
        (lambda: plot.history(DPMixture()), ValueError, "no history"),
        (lambda: plot.group_weights(mixture), TypeError, "no groups"),
        (lambda: plot.simplex([[0.5, 0.5]]), ValueError, "N x 3"),
        (lambda: plot.simplex([[1, 2, 3]]), ValueError, "sum to one"),
        (lambda: plot.gp(regression, output=1), ValueError, "below 1"),
    ]:
        with pytest.raises(error, match=message):
            draw()
    assert len(plt.get_fignums()) == 1
