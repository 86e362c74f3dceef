"""HDPMixture as users call it: recovery, labels, new groups, Pyro and state."""

import datetime
import io
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyro
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from tests.planted import planted_groups
from torchbnp import DPMixture, HDPMixture, NaturalELBO


@pytest.fixture(scope="module")
def small():
    x, groups, labels, _ = planted_groups([40, 60, 20, 80], 3, 2)
    return x, groups, labels, HDPMixture().fit(x, groups, seed=0)


@pytest.fixture(scope="module")
def nested():
    """Two patients, whose three samples each lean to the patient's own cluster."""
    rng = np.random.default_rng(0)
    patients, samples = np.repeat([0, 1], 150), np.tile(np.repeat([1, 2, 3], 50), 2)
    x = rng.normal(size=(300, 1)) + 10 * (patients ^ (rng.random(300) < 0.05))[:, None]
    frame = pd.DataFrame({"patient": np.array(["ann", "bo"])[patients], "sample": samples})
    return x, frame, HDPMixture().fit(x, frame, seed=0)


def test_planted_components_and_weights_are_found(device):
    x, groups, labels, _ = planted_groups([1, 3, 30, 300, 3000, 200, 100], 5, 2, concentration=3)
    model = HDPMixture().fit(torch.tensor(x, device=device), groups, seed=0)
    found = model.predict(x, groups).cpu().numpy()
    assert model.num_components == 5
    assert adjusted_rand_score(labels, found) > 0.99
    shares = pd.crosstab(groups, found, normalize="index").to_numpy()
    np.testing.assert_allclose(model.group_weights.cpu()[3:], shares[3:], atol=0.02)
    np.testing.assert_allclose(model.group_counts.sum(1).cpu(), np.bincount(groups), rtol=1e-3)


def test_it_beats_a_pooled_mixture_and_one_for_each_group():
    x, groups, _, _ = planted_groups([80] * 8, 5, 2, separation=4)
    train, test = np.arange(640) < 320, np.arange(640) >= 320
    shared = HDPMixture().fit(x[train], groups[train], seed=0).log_prob(x[test], groups[test])
    pooled = DPMixture().fit(x[train], seed=0).log_prob(x[test])
    apart = [
        DPMixture().fit(x[train & (groups == g)], seed=0).log_prob(x[test & (groups == g)])
        for g in range(8)
    ]
    assert shared.mean() > max(pooled.mean(), torch.cat(apart).mean()) + 0.1


def test_groups_split_what_looks_like_one_cluster():
    rng, groups = np.random.default_rng(0), np.arange(1200) % 6
    x = rng.normal(size=(1200, 2)) + [1.2, 0] * (groups[:, None] % 2)
    assert DPMixture().fit(x, seed=0).num_components == 1
    model = HDPMixture(truncation=1).fit(x, groups, seed=0)
    model.allocation.top.truncation = None
    model.fit(x, groups, warm_start=True, seed=0)
    assert model.num_components == 2
    assert adjusted_rand_score(groups % 2, model.predict(x, groups)) > 0.95


def test_many_small_groups_give_their_concentration():
    x, groups, _, _ = planted_groups([6] * 800, 4, 2, concentration=1.5)
    model = HDPMixture("spherical").fit(x, groups, seed=0)
    assert model.num_components == 4
    assert model.group_concentration == pytest.approx(1.5, rel=0.15)


NAMES = np.array(["a", "b", "c", "d"])


@pytest.mark.parametrize(
    "convert",
    [
        lambda g: NAMES[g],
        lambda g: list(NAMES[g]),
        lambda g: torch.tensor(g)[:, None],
        lambda g: 10**12 * g - 7,
        lambda g: 3 * g + 1,
        lambda g: g / 2,
        lambda g: g.astype(np.uint8),
        lambda g: pd.Series(NAMES[g], index=-np.arange(len(g)), dtype="category"),
        lambda g: pd.Categorical(NAMES[g], categories=["z", *NAMES[::-1]]),
        lambda g: pd.Series(g, dtype="Int64"),
        lambda g: pd.Index(NAMES[g]),
        lambda g: pl.Series(NAMES[g], dtype=pl.Categorical),
        lambda g: pl.DataFrame({"site": NAMES[g]}),
        lambda g: pd.Series(pd.date_range("2020-01-01", periods=4)[g]),
        lambda g: [datetime.date(2020, 1, 1 + n) for n in g],
    ],
)
def test_labels_of_any_kind_give_the_same_model(small, convert):
    x, groups, _, plain = small
    saved, model, file = HDPMixture().fit(x, convert(groups), seed=0), HDPMixture(), io.BytesIO()
    torch.save(saved.state_dict(), file)
    file.seek(0)
    model.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(model.group_weights, plain.group_weights)
    assert torch.equal(model.log_prob(x, convert(groups)), plain.log_prob(x, groups))
    assert torch.equal(model.log_prob(x, model.group_labels[2]), plain.log_prob(x, 2))


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (None, "groups is missing"),
        ([0, 1], "2 entries for 3 rows"),
        (["a", None, "b"], "missing label in row 1"),
        ([0, 1, np.nan], "missing label in row 2"),
        (pd.Series([0, pd.NA, 1], dtype="Int64"), "missing label in row 1"),
        (pl.Series(["a", "b", None]), "missing label in row 2"),
        (np.ma.masked_equal([0, 1, 2], 1), "missing label in row 1"),
        ([("a", 1), ("a",), ("b", 1)], "differ in length"),
        (np.zeros((3, 1, 1)), "must have shape"),
        ([object()] * 3, "text, numbers or dates"),
    ],
)
def test_bad_labels_name_their_cause_and_change_nothing(small, groups, message):
    model = small[-1]
    weights = model.group_weights
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit([1.0, 2.0, 3.0], groups)
    assert torch.equal(model.group_weights, weights)


def test_labels_of_another_kind_do_not_pass_for_new_groups(small):
    x, groups, _, model = small
    with pytest.raises(TypeError, match="the label '0', which was fitted as 0"):
        model.predict(x, groups.astype(str))
    assert torch.equal(model.log_prob(x, "new"), model.log_prob(x, groups + 4))
    with pytest.raises(ValueError, match=r"2 level\(s\), but 1 were fitted"):
        model.predict(x, np.stack([groups, groups], 1))


def test_a_columns_name_is_not_taken_for_one_label(nested):
    x, frame, _ = nested
    with pytest.raises(TypeError, match="not a column's name"):
        HDPMixture().fit(frame.assign(x=x), "patient")


def test_format_1_still_opens():
    saved = torch.load(Path(__file__).with_name("hdp-format-1.pt"), weights_only=True)
    model = HDPMixture()
    model.load_state_dict(saved["state"])
    torch.testing.assert_close(model.log_prob(saved["x"], saved["groups"]), saved["log_prob"])
    assert model.partial_fit(saved["x"], saved["groups"]).num_components == 3
    assert model.stop_reason == "partial_fit has seen 120 rows"


def test_given_concentrations_are_kept_and_checked(nested):
    x, frame, _ = nested
    assert HDPMixture(concentration=2, group_concentration=3).fit(x, frame).concentrations == (
        2,
        3,
        3,
    )
    top, middle, inner = HDPMixture(concentrations=[None, 7, None]).fit(x, frame).concentrations
    assert middle == 7
    assert 1 not in (top, inner)
    for options, message in [
        ({"concentrations": [1, 2]}, "takes 3 concentrations, but 2"),
        ({"concentrations": [1, 2, 3], "concentration": 1}, "not both"),
        ({"group_concentration": 0}, "finite and positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            HDPMixture(**options).fit(x, frame)


def test_a_new_group_follows_the_innermost_known_one_that_it_lies_in(nested):
    x, frame, model = nested
    assert model.group_labels == [(p, s) for p in ("ann", "bo") for s in (1, 2, 3)]
    assert model.level_labels(0) == ["ann", "bo"]
    own = int(model.predict([0.0]))
    assert model.level_weights(0)[0, own] > 0.85 > 0.15 > model.level_weights(0)[1, own]
    assert torch.equal(model.log_prob(x, ("ann", 9)), model.log_prob(x, "ann"))
    assert model.log_prob([0.0], ("ann", 9)) > model.log_prob([0.0]) + 0.4
    torch.testing.assert_close(model.log_prob(x, ("cy", 1)), model.log_prob(x))
    assert torch.equal(model.log_prob(x, frame[["sample", "patient"]]), model.log_prob(x, frame))
    assert torch.equal(
        model.log_prob(x, (frame["patient"], frame["sample"])), model.log_prob(x, frame)
    )
    _, drawn = model.sample(4000, ("bo", 2), seed=0, labels=True)
    assert abs((drawn == own).double().mean() - model.group_weights[4, own]) < 0.02


def test_adapting_learns_a_new_groups_weights_and_nothing_else(small):
    x, _, labels, model = small
    rows = x[labels == labels[0]]
    adapted = model.adapt(rows[:20], 99)
    assert (model.group_labels, adapted.group_labels) == ([0, 1, 2, 3], [0, 1, 2, 3, 99])
    assert adapted.group_weights[-1].max() > 0.85
    assert adapted.log_prob(rows[20:], 99).mean() > model.log_prob(rows[20:], 99).mean() + 0.3
    means = [m.means[m.component_ids.argsort()] for m in (model, adapted)]
    torch.testing.assert_close(*means)


@pytest.mark.parametrize("family", ["tied", "diag", "poisson"])
def test_other_families_work(small, family):
    x, groups, labels, _ = small
    if family == "poisson":
        x = np.random.default_rng(0).poisson(np.array([[2, 40], [40, 2], [90, 90]])[labels])
    model = HDPMixture(family).fit(x, groups, seed=0)
    assert adjusted_rand_score(labels, model.predict(x, groups)) == 1


@pytest.mark.parametrize("route", ["whole", "subsampled", "minibatches"])
def test_natural_gradients_reach_the_fit(small, route, device):
    x, groups, labels, fitted = small
    order = np.argsort(groups, kind="stable")  # so that later minibatches bring new groups
    x, groups, model = torch.tensor(x[order], device=device), groups[order], HDPMixture()
    svi = pyro.infer.SVI(model.model, model.guide, pyro.optim.Adam({}), NaturalELBO())
    for step in range(40):
        if route == "minibatches":
            rows = slice(step % 4 * 50, step % 4 * 50 + 50)
            svi.step(x[rows], groups[rows], total=200)
        else:
            svi.step(x, groups, batch_size=100 if route == "subsampled" else None)
    assert adjusted_rand_score(labels[order], model.predict(x, groups).cpu()) == 1
    assert model.group_labels == fitted.group_labels
    gap = float(model.elbo(x, groups)) - fitted.history[-1].elbo
    assert abs(gap) < (0.5 if route == "whole" else 15)


def test_black_box_gradients_train_the_same_state(nested):
    x, frame, _ = nested
    model, moved = HDPMixture(truncation=30).fit(x, frame, seed=0), x + 1
    before = model.elbo(moved, frame)
    elbo = pyro.infer.TraceEnum_ELBO(max_plate_nesting=1)
    svi = pyro.infer.SVI(model.model, model.guide, pyro.optim.Adam({"lr": 0.02}), elbo)
    losses = [svi.step(moved, frame, batch_size=150) for _ in range(30)]
    assert np.isfinite(losses).all()
    assert model.elbo(moved, frame) > before + 80


@pytest.mark.parametrize("parallel", [False, True])
def test_pyro_draws_rows_for_given_groups(nested, parallel):
    _, frame, model = nested
    sites = ["hdp.x", "hdp.group_weights"]
    predictive = pyro.infer.Predictive(
        model.model, guide=model.guide, num_samples=20, return_sites=sites, parallel=parallel
    )
    draws = predictive(groups=frame)
    assert draws["hdp.group_weights"].shape[-2:] == (8, 3)
    assert draws["hdp.x"][:, :150].mean() < 2 < 8 < draws["hdp.x"][:, 150:].mean()
