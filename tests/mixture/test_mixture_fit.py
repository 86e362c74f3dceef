"""What ``fit`` finds, on planted, real and degenerate data."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.metrics import adjusted_rand_score

from tests.planted import planted
from torchbnp import DPMixture


def assert_recovers(model, x, labels):
    assert model.num_components == len(set(labels))
    assert adjusted_rand_score(labels, model.predict(x).cpu()) > 0.99


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_clusters_are_found_and_described_in_the_users_units(covariance, dtype, device):
    x, labels = planted([1500, 900, 600], dim=3)
    x = 7 * x + 100
    model = DPMixture(covariance).fit(torch.tensor(x, dtype=dtype, device=device), seed=0)
    assert_recovers(model, x, labels)
    assert model.converged
    assert "no move" in model.stop_reason
    assert (model.means.dtype, model.means.device.type) == (dtype, device.type)
    np.testing.assert_allclose(model.weights.cpu(), [0.5, 0.3, 0.2], atol=1e-3)
    np.testing.assert_allclose(
        model.means.cpu(), [x[labels == k].mean(0) for k in range(3)], atol=0.05
    )
    np.testing.assert_allclose(model.covariances.cpu(), [49 * np.eye(3)] * 3, atol=8)
    assert torch.equal(model.variances, model.covariances.diagonal(0, 1, 2))
    probabilities = model.predict_proba(x)
    torch.testing.assert_close(probabilities.sum(1), torch.ones_like(probabilities[:, 0]))
    assert torch.equal(probabilities.argmax(1), model.predict(x))


@pytest.mark.parametrize(
    ("sizes", "dim", "correlation"),
    [
        ([400], 10, 0),
        ([200], 128, 0),
        ([20_000], 1, 0),
        ([50] * 20, 1, 0),
        ([50] * 100, 2, 0),
        ([100] * 20, 20, 0),
        ([50] * 20, 10, 0.99),
        ([150] * 2, 30, 0.99),
        ([50] * 5, 2, 0.999999),
        ([49_950, 50], 4, 0),
        ([320] * 2, 64, 0),
        ([640] * 3, 128, 0),
    ],
)
def test_planted_components_are_counted_exactly(sizes, dim, correlation):
    x, labels = planted(sizes, dim, correlation=correlation)
    assert_recovers(DPMixture().fit(x, seed=0), x, labels)


@pytest.mark.parametrize("rows", [300, 3000])
def test_tight_clusters_far_apart_are_resolved_in_float32(rows):
    x, labels = planted([rows] * 4, dim=3)
    x[labels >= 2] += 1e5
    x = x.astype(np.float32)
    model = DPMixture().fit(x, seed=0)
    assert_recovers(model, x, labels)
    places = model.predict(x).numpy()
    expected = [np.cov(x[places == k].T.astype(float)) for k in range(4)]
    np.testing.assert_allclose(model.covariances, expected, atol=0.05)


@pytest.mark.parametrize("sentinel", [-999, 999_999, 1e12])
def test_a_sentinel_row_leaves_the_others_alone(blobs, sentinel, covariance):
    if covariance == "tied":
        sentinel = min(sentinel, 1e7)  # its one covariance shares the sentinel's rounding error
    x, labels = blobs
    model = DPMixture(covariance).fit(torch.cat([x, x.new_full((1, 2), sentinel)]), seed=0)
    assert model.num_components == 4
    assert adjusted_rand_score(labels, model.predict(x)) == 1


@pytest.mark.parametrize("sentinel", [1e9, 1e11, 1e13])
def test_a_sentinel_row_in_many_columns_has_a_finite_fit(sentinel):
    x, _ = planted([100, 100], dim=40, separation=20)
    x[0] = sentinel
    assert DPMixture().fit(x, seed=0).log_prob(x).isfinite().all()


def test_a_row_of_weight_zero_may_hold_any_fill_value():
    x, labels = planted([1500, 1500], dim=2)
    padded = np.vstack([x, [[9.97e36, 9.97e36]]]).astype(np.float32)
    weights = np.append(np.ones(len(x)), 0)
    model = DPMixture().fit(padded, sample_weight=weights, seed=0)
    assert_recovers(model, x, labels)
    assert float(model.elbo(padded, weights)) == pytest.approx(float(model.elbo(padded[:-1])))
    assert model.elbo(padded) < -1e30


def test_weights_that_sum_to_one_are_pointed_out(blobs):
    with pytest.warns(UserWarning, match="counts copies"):
        DPMixture().fit(blobs[0], sample_weight=np.full(180, 1 / 180), seed=0)


@pytest.mark.parametrize(("rows", "width"), [(75, 600), (1500, 30), (5000, 300)])
def test_a_broad_component_does_not_blur_the_narrow_ones(rows, width):
    rng, labels = np.random.default_rng(0), np.repeat(range(5), 300)
    x = rng.normal(size=(1500, 3)) + labels[:, None] * [10, 0, 0]
    model = DPMixture().fit(np.vstack([x, width * rng.normal(size=(rows, 3)) + 600]), seed=0)
    assert adjusted_rand_score(labels, model.predict(x)) > 0.99


def test_a_narrow_cluster_keeps_its_own_covariance():
    x, labels = planted([500, 500], dim=2, separation=20)
    x[labels == 1] = x[labels == 1].mean(0) + 1e-3 * np.random.default_rng(1).normal(size=(500, 2))
    variances = DPMixture().fit(x, seed=0).covariances.diagonal(0, 1, 2).mean(1).sort().values
    np.testing.assert_allclose(variances, [1e-6, 1], rtol=0.15)


def test_a_shared_covariance_does_not_keep_the_start(overlapping):
    models = [DPMixture("tied").fit(overlapping, seed=seed) for seed in range(5)]
    assert [model.num_components for model in models] == [3] * 5
    assert any(record.action == "thin" for model in models for record in model.history)


def test_minibatches_find_the_same_components():
    x, labels = planted([2000, 1000, 500, 50], dim=4)
    assert_recovers(DPMixture().fit(x, seed=0, batch_size=256), x, labels)


@pytest.mark.filterwarnings("ignore:the fit has not converged")
def test_an_epoch_of_minibatches_gains_more_than_a_step():
    x, _ = planted([4000, 4000], dim=2, separation=3)
    fits = [
        DPMixture(truncation=6).fit(x, seed=0, batch_size=size, moves=False, max_steps=1)
        for size in (None, 100)
    ]
    assert fits[1].elbo(x) > fits[0].elbo(x) + 50


def test_clusters_are_found_with_fewer_rows_than_columns():
    x, labels = planted([20] * 3, dim=100, separation=30)
    assert_recovers(DPMixture().fit(x, seed=0), x, labels)


def test_real_data_agrees_with_its_labels():
    for load in (load_iris, load_wine):
        x, labels = load(return_X_y=True)
        assert adjusted_rand_score(labels, DPMixture().fit(x, seed=0).predict(x)) > 0.8


def test_a_large_truncation_changes_nothing():
    x = load_wine().data
    fits = [DPMixture(truncation=limit).fit(x, seed=0) for limit in (30, 50, None)]
    assert 2 <= fits[0].num_components <= 5
    for other in fits[1:]:
        torch.testing.assert_close(other.log_prob(x), fits[0].log_prob(x))


def test_a_fit_says_what_held_it_back(blobs):
    with pytest.warns(UserWarning, match="all 2 components that the truncation allows"):
        assert DPMixture(truncation=2).fit(blobs[0], seed=0).num_components == 2
    with pytest.warns(UserWarning, match="max_steps=2"):
        model = DPMixture().fit(blobs[0], seed=0, max_steps=2)
    assert not model.converged


@pytest.mark.parametrize(
    ("scale", "shift", "dtype"),
    [(1e-4, 0, float), (1, 1e4, np.float32), (np.array([1e-9, 1, 1e9, -3]), 5, float)],
)
def test_units_and_offsets_change_nothing(scale, shift, dtype, covariance):
    if covariance == "spherical":
        scale = np.max(scale)
    x = load_iris().data
    moved = ((x + shift) * scale).astype(dtype)
    first, second = DPMixture(covariance).fit(x, seed=0), DPMixture(covariance).fit(moved, seed=0)
    assert adjusted_rand_score(first.predict(x), second.predict(moved)) == 1
    jacobian = np.log(np.abs(np.broadcast_to(scale, 4))).sum()
    np.testing.assert_allclose(second.log_prob(moved) + jacobian, first.log_prob(x), atol=0.05)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [100, 2000])
def test_copied_constant_and_binary_columns_leave_the_clusters_alone(rows, dtype):
    x, labels = planted([rows] * 3, dim=3)
    coin = np.random.default_rng(1).integers(2, size=(len(x), 1))
    for extra in (1e6 * x[:, :1], x.sum(1, keepdims=True), np.full((len(x), 8), 0.1), coin):
        wide = np.hstack([x, extra]).astype(dtype)
        model = DPMixture().fit(wide, seed=0)
        assert_recovers(model, wide, labels)
        assert model.log_prob(wide).isfinite().all()


def test_whole_numbers_do_not_become_spikes():
    x, labels = planted([2000, 1000], dim=1)
    x = np.round(2 * x).astype(int).ravel()
    assert_recovers(DPMixture().fit(x, seed=0), x, labels)


@pytest.mark.parametrize(
    ("x", "components"),
    [
        (np.array([[1.0, 2.0]]), 1),
        (np.full((30, 3), 4.2), 1),
        (np.repeat([0.0, 10.0], 30), 2),
        (planted([20], 3)[0], 1),
        (planted([25], 40)[0], 1),
    ],
    ids=["one row", "equal rows", "two points", "twenty rows", "more columns than rows"],
)
def test_degenerate_data_has_a_sensible_fit(x, components, covariance):
    model = DPMixture(covariance, truncation=30).fit(x, seed=0)
    assert model.num_components == components
    for result in (model.log_prob(x), model.log_prob(x + 1), model.elbo(x), model.sample(5)):
        assert result.isfinite().all()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    arrays(
        float,
        st.tuples(st.integers(1, 25), st.integers(1, 4)),
        elements=st.floats(-1e12, 1e12) | st.sampled_from([0.0, 1.0]),
    ),
    st.sampled_from(["full", "tied", "diag", "spherical"]),
)
def test_any_finite_data_has_a_finite_fit(x, covariance):
    model = DPMixture(covariance).fit(x, seed=0)
    assert model.log_prob(x).isfinite().all()
    assert float(model.weights.sum()) == pytest.approx(1)


def test_far_rows_belong_to_a_new_component(blobs):
    model = DPMixture().fit(blobs[0], seed=0)
    assert model.new_component_proba(model.means).max() < 0.01
    far = torch.tensor([[1e3, 1e3], [1e30, 0]])
    assert model.new_component_proba(far).min() > 0.99
    assert model.predict_proba(far).isfinite().all()


def test_joining_follows_the_shapes():
    rng = np.random.default_rng(0)
    angle, ring = rng.uniform(0, 2 * np.pi, 1500), (rng.random(1500) < 0.3).astype(int)
    x = (3 - 2 * ring)[:, None] * np.c_[np.cos(angle), np.sin(angle)] + 0.1 * rng.normal(
        size=(1500, 2)
    )
    model = DPMixture().fit(x, seed=0)
    count = model.num_components
    assert count > 6
    assert model.hierarchy().shape == (count - 1, 4)
    assert np.array_equal(model.predict(x, num_clusters=2), ring)
    assert torch.equal(model.join(2)[model.predict(x)], model.predict(x, 2))
    assert torch.equal(model.join(count), torch.arange(count))
    with pytest.raises(ValueError, match="cannot join"):
        model.join(count + 1)


def test_a_seed_repeats_and_leaves_the_global_generators_alone():
    x, before = load_wine().data, torch.get_rng_state()
    model = DPMixture().fit(x, seed=3)
    history, draws = model.history, model.sample(3, seed=1)
    assert model.fit(x, seed=3).history == history
    assert torch.equal(model.sample(3, seed=1), draws)
    model.hierarchy()
    assert torch.equal(torch.get_rng_state(), before)


def test_restarts_keep_the_best():
    x = load_breast_cancer().data[:200, :10]
    gains = [
        DPMixture().fit(x, seed=seed, restarts=3).history[-1].objective
        - DPMixture().fit(x, seed=seed).history[-1].objective
        for seed in range(3)
    ]
    assert min(gains) >= 0
    assert max(gains) > 1


def test_ids_stay_with_their_components_through_moves():
    x, labels = planted([60, 100, 200], dim=2)
    model = DPMixture().fit(x[labels < 2], seed=0)
    known = x[labels == 0].mean(0, keepdims=True), x[labels == 1].mean(0, keepdims=True)
    before = {int(model.component_ids[model.predict(row)]) for row in known}
    model.fit(x, warm_start=True, seed=0)
    assert_recovers(model, x, labels)
    assert before < set(model.component_ids.tolist())


def test_a_long_fit_shows_progress(blobs, capsys, monkeypatch):
    DPMixture().fit(blobs[0], seed=0, progress=False)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("torchbnp.inference.fit._QUIET_SECONDS", 0)
    DPMixture().fit(blobs[0], seed=0)
    assert "3 components" in capsys.readouterr().err


@pytest.mark.parametrize("count", [1, 2, 4, 5])
def test_a_known_number_of_components_is_kept(count):
    x, labels = planted([200, 150, 100, 50], dim=2)
    saved, model = DPMixture(num_components=count).fit(x, seed=0), DPMixture()
    model.load_state_dict(saved.state_dict())
    found = model.fit(x, seed=0).predict(x)
    assert model.num_components == count
    coarse, fine = (found, labels) if count <= 4 else (labels, found)
    assert all(len(set(coarse[fine == k].tolist())) == 1 for k in set(fine.tolist()))


def test_a_rare_cluster_in_much_data_is_found():
    x, _ = planted([100_000] * 3 + [100], dim=8, separation=6)
    assert DPMixture().fit(x.astype(np.float32), seed=0).num_components == 4


def test_a_rare_cluster_outranks_a_halving_that_gains_by_chance():
    x, _ = planted([100_000] * 4 + [80] * 3, dim=16, seed=2)
    assert DPMixture().fit(x.astype(np.float32), seed=2).num_components == 7
