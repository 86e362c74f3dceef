"""Partitions and numbers of types beyond the sizes that can be enumerated."""

import mpmath
import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from torchbnp.distributions import (
    GEM,
    ChineseRestaurant,
    Ewens,
    NewTypes,
    NumberOfTypes,
    canonical_labels,
    frequency_spectrum,
    seating,
)


def precise(value):
    return torch.tensor(value, dtype=torch.float64)


@pytest.mark.parametrize(("alpha", "d"), [(3.0, 0.0), (1.0, 0.5), (-0.8, 0.9), (1e6, 0.1)])
def test_number_of_types_against_its_markov_chain(alpha, d):
    n, k = 300, np.arange(1, 301)
    probs = (k == 1).astype(float)
    for seen in range(1, n):
        moved = probs * np.minimum((alpha + d * k) / (alpha + seen), 1)
        probs += np.roll(moved, 1) - moved
    law, k = NumberOfTypes(precise(alpha), n, d), torch.tensor(k)
    exact = stats.rv_discrete(values=(k.numpy(), probs))
    np.testing.assert_allclose(law.log_prob(k).exp(), probs, rtol=1e-8, atol=1e-250)
    np.testing.assert_allclose(law.cdf(k), probs.cumsum(), atol=1e-9)
    np.testing.assert_allclose([law.mean, law.variance], exact.stats(), rtol=1e-7)
    np.testing.assert_allclose(law.entropy(), exact.entropy(), rtol=1e-8)
    assert law.icdf(precise([0.05, 0.5, 0.95])).tolist() == exact.ppf([0.05, 0.5, 0.95]).tolist()


@pytest.mark.parametrize("alpha", [1e-4, 2.0, 1e12])
@pytest.mark.parametrize("d", [0.0, 1e-12, 1e-4, 0.5, 0.99])
@pytest.mark.parametrize("n", [1, 2, 50, 10**12])
def test_mean_number_of_types_against_mpmath(alpha, d, n):
    with mpmath.workdps(80):
        a, k = mpmath.mpf(alpha), mpmath.mpf(d or 1e-40)
        expected = float(a / k * (mpmath.rf(a + n, k) / mpmath.rf(a, k) - 1))
    assert NumberOfTypes(precise(alpha), n, d).mean.item() == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("d", [0.0, 0.5, 0.9])
def test_large_restaurants(d, device):
    """Means within five standard errors: a false-alarm rate of about 1e-5 in all."""
    law = ChineseRestaurant(precise(4.0).to(device), 2000, d)
    labels = law.sample((200,))
    assert law.support.check(labels).all()
    for draws, expected in [
        (labels.amax(-1) + 1, law.number_of_types().mean),
        (frequency_spectrum(labels)[:, 1], law.spectrum().mean[1]),
        ((labels == labels[:, -1:]).sum(-1) - 1, 1999 * (1 - d) / 5),
    ]:
        assert abs(draws.double().mean() - expected) < 5 * draws.double().std() / 200**0.5


@pytest.mark.parametrize("d", [0.0, 0.5])
def test_the_size_of_the_queues_blocks_changes_nothing(d, monkeypatch):
    arguments = torch.tensor([300, 0, 1, 45]), precise([2, 1, 1, 9]), precise([d] * 4)
    torch.manual_seed(0)
    whole = seating.seat(*arguments)
    monkeypatch.setattr(seating, "blocks", lambda n, _: [slice(i, i + 2) for i in range(0, n, 2)])
    torch.manual_seed(0)
    assert_close(seating.seat(*arguments), whole)


def test_limits_of_the_concentration():
    labels = ChineseRestaurant(torch.tensor([1e-12, 1e12]), 100).sample()
    assert labels.tolist() == [[0] * 100, list(range(100))]


def test_expected_spectrum_adds_up():
    law = Ewens(precise(2.0), 5000, 0.3)
    assert_close(law.mean.sum(), law.number_of_types().mean)
    assert_close(law.mean @ torch.arange(1.0, 5001).double(), precise(5000))


def test_one_draw_and_none():
    for law in [ChineseRestaurant(2.0, 1, 0.5), Ewens(2.0, 1), NumberOfTypes(2.0, 1, 0.5)]:
        assert law.log_prob(law.sample((3,))).tolist() == [0, 0, 0]
    none = NewTypes(2.0, 0, 0.5, seen_draws=5, seen_types=2)
    assert none.sample() == none.mean == none.variance == none.entropy() == 0


def test_canonical_labels():
    labels = torch.tensor([[7, 7, -2, 7, 40, -2], [1, 0, 0, 2, 1, 0]])
    assert canonical_labels(labels).tolist() == [[0, 0, 1, 0, 2, 1], [0, 1, 1, 2, 0, 1]]
    assert frequency_spectrum(labels).tolist() == [[1, 1, 1, 0, 0, 0]] * 2


def test_work_that_cannot_fit_is_refused():
    for work in [
        ChineseRestaurant(1.0, 10**13).sample,
        ChineseRestaurant(1.0, 30).enumerate_support,
        NumberOfTypes(1.0, 10**13).entropy,
        lambda: GEM(1.0, 10**13),
        lambda: GEM(1.0, 1000, 0.5).sample((10**10,)),
    ]:
        with pytest.raises(MemoryError, match="needs"):
            work()


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_labels_may_be_lists_or_arrays(convert):
    assert canonical_labels(convert([7, 7, 3, 9, 3])).tolist() == [0, 0, 1, 2, 1]
    assert frequency_spectrum(convert([True, False, True])).tolist() == [1, 1, 0]
    with pytest.raises(ValueError, match="missing"):
        canonical_labels(convert([1.0, float("nan")]))


def test_no_counts_have_no_probabilities():
    law = NumberOfTypes(2.0, 10)
    assert law.log_prob(law.sample((0,))).shape == law.cdf([]).shape == (0,)
