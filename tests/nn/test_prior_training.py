"""The prior in a training loop."""

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score
from torch.distributions import MultivariateNormal, Normal

from tests.planted import planted
from torchbnp.nn import DPMixturePrior

CENTRES = 10 * torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 1]])


def stream(prior, steps, centres=CENTRES[:3], size=64, scale=1.0):
    for _ in range(steps):
        labels = torch.randint(len(centres), (size,))
        z = scale * (centres[labels] + torch.randn(size, 3))
        prior.update(z.to(prior.device))
    return z.to(prior.device), labels


def test_components_are_found_and_follow_a_drifting_space(device):
    prior = DPMixturePrior(3).to(device)
    stream(prior, 20)
    ids = set(prior.component_ids.tolist())
    assert len(ids) == 3
    for step in range(400):
        centres = CENTRES[:3].lerp(CENTRES[:3].roll(1, 1) + 20, step / 400)
        z, labels = stream(prior, 1, centres, scale=1 + step / 400)
    z, labels = stream(prior, 100, centres, scale=2.0)
    assert adjusted_rand_score(labels, prior.predict(z).cpu()) > 0.95
    assert torch.cdist(2 * centres, prior.means.cpu()).amin(1).max() < 0.5


def test_new_clusters_get_components_long_before_the_next_search_is_due(device):
    prior = DPMixturePrior(3).to(device)
    stream(prior, 400)
    old = set(prior.component_ids.tolist())
    z, labels = stream(prior, 130, CENTRES)
    assert (len(old), prior.num_components) == (3, 5)
    assert old < set(prior.component_ids.tolist())
    assert adjusted_rand_score(labels, prior.predict(z).cpu()) == 1


def test_clusters_that_leave_are_forgotten():
    prior = DPMixturePrior(3, moves_every=50)
    stream(prior, 20)
    stream(prior, 110, CENTRES[:2])
    assert prior.num_components == 2


def test_without_moves_the_number_of_components_stays():
    prior = DPMixturePrior(3, moves_every=None)
    stream(prior, 20)
    stream(prior, 200, CENTRES)
    assert prior.num_components == 3


@pytest.mark.parametrize("batch_size", [16, 90])
def test_epochs_of_a_small_data_set_count_once(batch_size):
    x, labels = planted([40, 30, 20], 4)
    x, prior = torch.tensor(x), DPMixturePrior(4, moves_every=100)
    for _ in range(200 * batch_size // len(x)):
        for index in torch.randperm(len(x)).split(batch_size):
            prior.update(x[index] + 0.01 * torch.randn(len(index), 4))
    assert adjusted_rand_score(labels, prior.predict(x)) == 1
    assert 45 < prior._tracker.components.table[:, 0].sum() < 135


def test_a_stream_of_different_rows_counts_in_full():
    prior = DPMixturePrior(3)
    stream(prior, 80)
    assert prior._tracker.components.table[:, 0].sum() > 0.8 * 2048


@pytest.mark.parametrize("is_diagonal", [True, False])
def test_an_encoders_noise_is_part_of_the_components(is_diagonal):
    noise = 0.64 * (torch.eye(3) if is_diagonal else (1 + torch.eye(3)) / 2)
    prior = DPMixturePrior(3)
    for _ in range(60):
        means = CENTRES[torch.randint(2, (128,))] + 0.6 * torch.randn(128, 3)
        prior.update(Normal(means, 0.8) if is_diagonal else MultivariateNormal(means, noise))
    expected = (noise + 0.36 * torch.eye(3)).expand(2, 3, 3)
    np.testing.assert_allclose(prior.covariances, expected, atol=0.15)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_a_diverged_batch_is_left_out(bad, device):
    prior = DPMixturePrior(3).to(device)
    for _ in range(10):  # so that both steps and searches meet one
        prior.update(torch.full((64, 3), bad, device=device))
        z, _ = stream(prior, 11)
        assert prior.log_prob(z).isfinite().all()
    assert prior.num_components == 3
    assert prior.log_prob(z).mean() > -6


def test_nothing_but_nan_changes_nothing():
    prior = DPMixturePrior(3)
    for _ in range(40):
        prior.update(torch.full((64, 3), torch.nan))
    z, _ = stream(prior, 60)
    for _ in range(70):
        prior.update(torch.full((64, 3), torch.nan))
    before = prior.log_prob(z)
    for _ in range(300):
        prior.update(torch.full((64, 3), torch.nan))
    assert prior.num_components == 3
    assert torch.equal(before, prior.log_prob(z))


@pytest.mark.parametrize("shape", [(3,), (1, 3), (0, 3), (4, 5, 3)])
def test_batches_of_any_shape_and_constant_rows_are_taken(shape):
    prior = DPMixturePrior(3)
    for _ in range(50):
        prior.update(torch.ones(shape))
    assert prior.num_components == 1
    assert prior.log_prob(torch.ones(shape)).shape == shape[:-1]
    assert prior.log_prob(torch.ones(3)).isfinite()


def test_the_truncation_is_kept():
    prior = DPMixturePrior(3, truncation=2)
    z, _ = stream(prior, 50)
    assert prior.num_components == 2
    assert prior.log_prob(z).isfinite().all()


def test_a_seed_repeats_training_and_updates_leave_the_global_generator_alone():
    q, results = Normal(stream(DPMixturePrior(3), 1, size=200)[0], 0.5), []
    for _ in range(2):
        before, prior = torch.get_rng_state(), DPMixturePrior(3, seed=3)
        for _ in range(50):
            prior.update(q)
        assert torch.equal(before, torch.get_rng_state())
        results.append(prior.kl(q))
    assert torch.equal(*results)


def test_a_wide_space_is_clustered_by_its_used_columns_and_keeps_its_scale():
    prior, centres = DPMixturePrior(24), torch.nn.functional.pad(CENTRES[:3], (0, 21))
    labels = torch.randint(3, (900,))
    means = centres[labels] + torch.randn(900, 24) * (torch.arange(24) < 3)
    for _ in range(2):
        prior.update(Normal(means, 1.0), moves=True)
    assert adjusted_rand_score(labels, prior.predict(means)) == 1
    np.testing.assert_allclose(prior.covariances.diagonal(0, 1, 2)[:, 3:], 1, atol=0.25)


def test_copies_are_counted_though_the_first_epochs_codes_were_elsewhere():
    x, _ = planted([40, 30, 20], 4)
    x, prior = torch.tensor(x), DPMixturePrior(4)
    for epoch in range(12):
        for index in torch.randperm(len(x)).split(15):
            scale = 1.0 if epoch >= 6 else 10.0 ** (epoch - 9)
            prior.update(scale * (x[index] + 0.01 * torch.randn(15, 4)), moves=False)
    prior.update(x[:15], moves=True)
    assert prior.num_components == 3
    assert prior._tracker.components.table[:, 0].sum() < 135


@pytest.mark.parametrize("family", ["diag", "spherical"])
def test_diagonal_components_do_not_tile_slanted_clusters(family, device):
    labels, along = torch.randint(3, (900,)), torch.randn(900, 1) * torch.randn(24) / 2
    means = (6 * torch.randn(3, 24)[labels] + along).to(device)
    prior = DPMixturePrior(24, family).to(device)
    for _ in range(2):
        prior.update(Normal(means, 0.3), moves=True)
    assert prior.num_components == 3
    assert adjusted_rand_score(labels, prior.predict(means).cpu()) == 1
    assert prior.covariances[0].tril(-1).eq(0).all()
