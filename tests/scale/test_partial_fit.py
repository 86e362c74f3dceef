"""Following a stream with ``partial_fit``."""

import io

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from tests.planted import planted, planted_groups
from torchbnp import DPMixture, HDPMixture


@pytest.fixture(autouse=True)
def _short_window(monkeypatch):
    """So that most rows are gone by the time the stream ends."""
    monkeypatch.setattr("torchbnp.inference.online._WINDOW_ROWS", (400, 400))


def one_after_another(count, size):
    x, labels = planted([size] * count, dim=2)
    return x[np.argsort(labels, kind="stable")], np.sort(labels)


def test_clusters_that_arrive_in_turn_are_added_and_keep_their_ids():
    x, labels = one_after_another(20, 200)
    model, names = DPMixture(), []
    for cluster in np.split(x, 20):
        for batch in np.split(cluster, 2):
            model.partial_fit(batch, seed=0)
        names.append(int(model.component_ids[model.predict(cluster).mode().values]))
    assert model.num_components == 20
    assert adjusted_rand_score(labels, model.predict(x)) >= 0.97
    assert (model.component_ids[model.predict(x)].numpy() == np.array(names)[labels]).mean() > 0.99
    torch.testing.assert_close(model.weights, torch.full((20,), 0.05).double(), atol=0.004, rtol=0)


def test_a_steady_stream_ends_at_the_fit_of_all_its_rows(device):
    x, _ = planted([2000, 1200, 800], dim=3, separation=5)
    model = DPMixture().to(device)
    for batch in np.split(x, [1, 2, 5, 20, *range(100, 3000, 100)]):
        model.partial_fit(batch, seed=0)
    whole = DPMixture().fit(x, seed=0)
    torch.testing.assert_close(model.weights.cpu(), whole.weights, atol=0.003, rtol=0)
    torch.testing.assert_close(model.means.cpu(), whole.means, atol=0.02, rtol=0)


def test_a_stream_goes_on_from_a_fit_and_brings_new_groups():
    x, groups, labels, _ = planted_groups([300] * 6, 4, 2, concentration=8)
    early = (groups < 3) & (labels < 3)
    model = HDPMixture().fit(x[early], groups[early], seed=0)
    names = set(model.component_ids.tolist())
    for batch in np.array_split(np.flatnonzero(~early), 5):
        model.partial_fit(x[batch], groups[batch], seed=0)
    assert model.num_components == 4
    assert names < set(model.component_ids.tolist())
    assert sorted(model.group_labels) == list(range(6))
    np.testing.assert_allclose(model.group_counts.sum(1), 300, atol=1)
    assert adjusted_rand_score(labels, model.predict(x, groups)) > 0.99


def test_a_half_life_halves_the_old_rows_and_at_last_drops_them():
    x, _ = one_after_another(2, 3000)
    model = DPMixture()
    for batch in np.split(x[:3200], 32):
        model.partial_fit(batch, half_life=200, seed=0)
    torch.testing.assert_close(model.weights, torch.tensor([0.5, 0.5]).double(), atol=0.01, rtol=0)
    for batch in np.split(x[3200:], 14):
        model.partial_fit(batch, half_life=200)
    assert len(model.table) == 1
    np.testing.assert_allclose(model.means[0], x[3000:].mean(0), atol=0.15)


def test_a_stream_resumes_from_its_state_as_if_it_had_not_stopped():
    x, _ = one_after_another(4, 300)
    batches = [
        (rows, np.full(len(rows), f"day {n // 5}")) for n, rows in enumerate(np.split(x, 24))
    ]
    model, opened, file = HDPMixture(), HDPMixture(), io.BytesIO()
    for batch in batches[:13]:
        model.partial_fit(*batch, seed=3)
    torch.save(model.state_dict(), file)
    file.seek(0)
    opened.load_state_dict(torch.load(file, weights_only=True))
    for batch in batches[13:]:
        model.partial_fit(*batch)
        opened.partial_fit(*batch)
    assert torch.equal(opened.component_ids, model.component_ids)
    assert torch.equal(opened.group_counts, model.group_counts)


def test_the_truncation_holds_and_buffers_may_be_reused():
    x, _ = one_after_another(4, 500)
    model, other, buffer = DPMixture(truncation=2), DPMixture(truncation=2), np.empty((250, 2))
    for batch in np.split(x, 8):
        buffer[:] = batch
        model.partial_fit(buffer, seed=0)
        other.partial_fit(batch, seed=0)
    assert model.num_components == 2
    assert torch.equal(model.means, other.means)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.ones((3, 5))}, "2 column"),
        ({"x": [[0, np.inf]]}, "infinite"),
        ({"x": [[0, 1]], "half_life": 0}, "half_life"),
        ({"x": [[0, 1]], "groups": ["a"]}, "no groups"),
        ({"x": [np.ones((3, 2))]}, "one batch"),
    ],
)
def test_a_bad_batch_names_its_cause_and_changes_nothing(arguments, message):
    model = DPMixture().partial_fit(planted([30, 30], dim=2)[0], seed=0)
    means = model.means
    with pytest.raises((TypeError, ValueError), match=message):
        model.partial_fit(**arguments)
    assert torch.equal(model.means, means)
    assert model.stop_reason == "partial_fit has seen 60 rows"
