"""Fits of data that is never held whole: memory maps and loaders."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import adjusted_rand_score
from torch.utils.data import DataLoader, TensorDataset

from tests.planted import planted, planted_groups
from torchbnp import DPMixture, HDPMixture


@pytest.fixture(autouse=True)
def _little_memory(monkeypatch):
    for module in ("inference.stream", "models.sources"):
        monkeypatch.setattr(f"torchbnp.{module}.most_held", lambda dim, device: 600)
    for module in ("inference.stream", "models.parts"):
        monkeypatch.setattr(f"torchbnp.{module}.block_cells", lambda device: 2000)


def mapped(array, folder):
    np.save(folder / "x.npy", array)
    return np.load(folder / "x.npy", mmap_mode="r")


def assert_same_fit(model, whole, *data):
    assert model.num_components == whole.num_components
    torch.testing.assert_close(model.log_prob(*data), whole.log_prob(*data), atol=0.1, rtol=0)


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_a_sorted_memory_map_gives_the_fit_in_memory(tmp_path, dtype, device):
    x, labels = planted([1500, 1000, 500, 30], dim=3)
    x = (100 * x[np.argsort(labels)]).astype(dtype)
    model = DPMixture().to(device).fit(mapped(x, tmp_path), seed=0)
    assert model.num_components == 4
    assert model.device.type == device.type
    assert_same_fit(model.cpu(), DPMixture().fit(x, seed=0), x)


def test_a_memory_map_takes_groups_and_weights(tmp_path):
    x, groups, _, _ = planted_groups([600] * 5, 3, 2)
    names, weights = (
        pd.Series(np.array(list("edcba"))[groups], index=groups),
        np.arange(3000) // 1000,
    )
    model = HDPMixture().fit(mapped(x, tmp_path), names, sample_weight=weights, seed=0)
    whole = HDPMixture().fit(x, names, sample_weight=weights, seed=0)
    assert model.group_labels == list("abcde")
    torch.testing.assert_close(model.group_counts, whole.group_counts, atol=0.1, rtol=0)


def test_a_shuffled_loader_is_repeatable_and_leaves_the_generator_alone(device):
    x, labels = map(torch.tensor, planted([1200, 800, 400], dim=2))
    loader = DataLoader(TensorDataset(x, labels), 300, shuffle=True)
    before = torch.get_rng_state()
    first, second = (DPMixture().to(device).fit(loader, seed=1).cpu() for _ in range(2))
    assert torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close(first.means, second.means)
    assert_same_fit(first, DPMixture().fit(x, seed=0), x)


def test_batches_carry_nested_groups_in_any_order():
    x, groups, _, _ = planted_groups([300] * 6, 3, 2)
    order = np.argsort(-groups, kind="stable")
    x, nested = x[order], np.stack([groups // 2, groups % 2], 1)[order]
    pairs = list(zip(np.split(x, 9), np.split(nested, 9), strict=True))
    whole = HDPMixture().fit(x, nested, seed=0)
    for batches in (pairs, [{"x": rows, "groups": labels} for rows, labels in pairs]):
        model = HDPMixture().fit(batches, seed=0)
        assert model.group_labels == whole.group_labels
        assert_same_fit(model, whole, x, nested)


def test_later_batches_may_bring_gaps_and_categories():
    x, labels = planted([700, 700], dim=2)
    frame = pd.DataFrame(x, columns=["u", "v"]).assign(kind=np.array(["a", "b"])[labels])
    frame = frame.sort_values("kind", ignore_index=True)
    frame.loc[1390:, "u"] = np.nan
    model = DPMixture().fit([frame[n : n + 200] for n in range(0, 1400, 200)], seed=0)
    assert_same_fit(model, DPMixture().fit(frame, seed=0), frame)


def test_a_loader_that_reuses_its_buffer_and_never_repeats_itself():
    x, labels = planted([900, 600, 300], dim=2)

    class Augmenting:
        rng, buffer = np.random.default_rng(0), np.empty((100, 2))

        def __iter__(self):
            for rows in np.split(x, 18):
                yield np.add(rows, self.rng.normal(size=rows.shape) / 2, out=self.buffer)

    model = DPMixture().fit(Augmenting(), seed=0)
    assert (model.converged, model.num_components) == (True, 3)
    assert adjusted_rand_score(labels, model.predict(x)) == 1


class Once:
    def __init__(self):
        self.batches = iter([np.random.default_rng(0).normal(size=(400, 2))] * 4)

    def __iter__(self):
        return self.batches


ROWS = np.arange(12.0).reshape(6, 2)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (iter([ROWS]), {}, "gives them once"),
        (Once(), {}, "read only once"),
        ([ROWS, ROWS[:, :1]], {}, "starts at row 6: x must have 2 column"),
        ([ROWS, ROWS + np.inf], {}, "starts at row 6: x has an infinite value in row 0"),
        ([ROWS], {"sample_weight": np.ones(6)}, "carries its own"),
        ([ROWS], {"batch_size": 2}, "batch_size is for one table"),
        ([{"rows": ROWS}], {}, 'needs the key "x"'),
        (DataLoader([(1.0, 2.0)] * 4, 2), {}, "stack it"),
    ],
)
def test_bad_batches_name_their_cause_and_change_nothing(x, options, message):
    model = DPMixture().fit(ROWS, seed=0)
    means = model.means
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit(x, **options)
    assert torch.equal(model.means, means)


@pytest.mark.parametrize("site", [int, str])
def test_a_loader_collates_nested_labels_in_batches_of_any_size(site):
    x, groups, _, _ = planted_groups([13] * 4, 2, 2)
    rows = [(row, (site(5 + g // 2), g)) for row, g in zip(x, groups.tolist(), strict=True)]
    model = HDPMixture().fit(DataLoader(rows, 10), seed=0)  # the last has as many rows as levels
    assert model.group_labels == sorted({path for _, path in rows})


def test_a_memory_map_takes_a_tuple_of_columns(tmp_path):
    x, groups, _, _ = planted_groups([501, 501], 2, 2)
    model = HDPMixture().fit(mapped(x, tmp_path), (groups + 5, pd.Series(groups)), seed=0)
    assert model.group_labels == [(5, 0), (6, 1)]


def test_a_warm_start_on_batches_adds_their_categories():
    x, labels = planted([400] * 3, dim=2)
    frame = pd.DataFrame(x, columns=["u", "v"]).assign(kind=np.array(["c", "b", "a"])[labels])
    model = DPMixture().fit(frame[labels < 2], seed=0)
    model.fit([frame[n : n + 200] for n in range(0, 1200, 200)], warm_start=True, seed=0)
    assert model.categories["kind"] == ("b", "c", "a")
    assert (
        model.log_prob(frame).mean() > DPMixture().fit(frame, seed=0).log_prob(frame).mean() - 0.1
    )
