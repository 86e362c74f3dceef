"""The tables that summary() returns."""

import copy

import numpy as np
import pandas as pd
import pytest
from gpytorch import kernels, means

from tests.gp.gp_reference import wave
from tests.planted import planted
from torchbnp import DPMixture, GPRegression, HDPMixture, HDPTopicModel
from torchbnp.families import LinearRegression
from torchbnp.inputs import NotFittedError
from torchbnp.summary import Estimate, Share, Summary


def test_a_summary_prints_aligned_and_rounded():
    table = {
        "name": ["<b>", "two\nlines"],
        "weight": [Share(0.98765), Share(0.00012)],
        "size": [Estimate(4201.23, 310.0), Estimate(-0.0001, 0.52)],
    }
    summary = copy.deepcopy(Summary("Title", table, ["a note"]))
    assert str(summary).splitlines() == [
        "Title",
        "",
        "name       weight         size",
        "---------  ------  -----------",
        "<b>         98.8%  4,201 ± 310",
        "two lines   0.01%  0.00 ± 0.52",
        "",
        "a note",
    ]
    assert "<b>" not in summary._repr_html_()
    assert str(Summary("", {"k": list(range(100))})).endswith("60 more rows, which .table holds")


@pytest.mark.parametrize("grouped", [False, True])
def test_a_mixtures_table_shows_the_columns_that_differ(grouped):
    x = np.random.default_rng(0).normal(size=(200, 8))
    x[:, 6:], labels = planted([150, 50], 2, separation=12)
    frame = pd.DataFrame(x, columns=[*"abcdefg", "weight"])
    model = HDPMixture().fit(frame, labels, seed=0) if grouped else DPMixture().fit(frame, seed=0)
    table = pd.DataFrame(model.summary().table)
    assert list(table["rows"]) == [150, 50]
    assert not grouped or list(table["groups"]) == [1, 1]
    np.testing.assert_allclose(table["weight"], model.weights)
    np.testing.assert_allclose(table[["g", "weight "]], model.means[:, 6:])


def test_categories_and_regressions_show_their_own_parameters():
    x, labels = planted([60, 40], 1)
    frame = pd.DataFrame({"size": x[:, 0], "kind": np.array(["a", "b"])[labels]})
    table = DPMixture().fit(frame, seed=0).summary().table
    assert [cell[0] for cell in table["kind"]] == ["a", "b"]

    inputs = np.linspace(1, 2, 100)
    y = np.where(labels, -3, 2) * inputs + 0.01 * np.random.default_rng(0).normal(size=100)
    model = DPMixture(LinearRegression()).fit(np.column_stack([inputs, y]), seed=0)
    np.testing.assert_allclose(model.summary().table["slope of x0"], [2, -3], atol=0.1)


def test_a_topics_row_leads_with_its_words():
    counts = np.kron(np.eye(2), np.tile([9, 3], (20, 1)))[:-5]
    table = HDPTopicModel().fit(counts, vocabulary=[*"abcd"], seed=0).summary().table
    assert [words[:4] for words in table["words"]] == ["a, b", "c, d"]


def test_a_gps_table_is_in_the_users_units():
    x, y = wave(30, 2)
    model = GPRegression().fit(pd.DataFrame(1000 * x, columns=["a", "b"]), y)
    summary = model.summary()
    values = dict(zip(summary.table["hyperparameter"], summary.table["value"], strict=True))
    assert values["lengthscale of b"] == pytest.approx(model.covar_module.lengthscale[1].item())
    assert values["deviation"] ** 2 == pytest.approx(model.likelihood.noise.item())
    assert f"{model.log_marginal_likelihood():.2f}" in str(summary)

    kernel = kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=2)) + kernels.LinearKernel()
    model = GPRegression(kernel, means.ConstantMean()).condition(x, np.column_stack([y, -y]))
    table = pd.DataFrame(model.summary().table).set_index(["output", "term", "hyperparameter"])
    assert table.loc[(1, "RBFKernel", "lengthscale[1]"), "value"] == pytest.approx(np.log(2))
    with pytest.raises(NotFittedError):
        GPRegression().summary()
