import math
from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import optimize, special

from torchbnp.distributions import ChineseRestaurant, Ewens, NumberOfTypes
from torchbnp.processes import Population

WORDS = list("abracadabra")
CODES = [ord(letter) for letter in WORDS]


@pytest.mark.parametrize(
    "sample",
    [
        WORDS,
        np.array(WORDS),
        pd.Series(WORDS, dtype="category"),
        pl.Series(WORDS),
        pd.DataFrame({"word": WORDS, "code": CODES}),
        torch.tensor(CODES),
        list(torch.tensor(CODES)),
        torch.tensor([CODES, CODES]).T / 2,
    ],
)
def test_summaries(sample):
    population = Population(sample)
    assert (population.num_draws, population.num_types) == (11, 5)
    assert population.frequencies.tolist() == [5 / 11, 2 / 11, 2 / 11, 1 / 11, 1 / 11]
    assert population.spectrum.tolist() == [2, 2, 0, 0, 1] + [0] * 6
    assert Ewens(1.0, 11).log_prob(population.spectrum).isfinite()


def test_types_and_counts():
    assert Population(iter(WORDS)).types == list("abrcd")
    assert Population.from_counts(Counter(WORDS)).types == list("abrcd")
    assert Population.from_counts(pd.Series(WORDS).value_counts()).counts.tolist() == [
        5,
        2,
        2,
        1,
        1,
    ]
    assert Population.from_counts([1, 0, 4]).types == [2, 0]


@pytest.mark.parametrize(("alpha", "d"), [(5.0, 0.0), (10.0, 0.5), (0.5, 0.8)])
def test_estimates_maximise_the_likelihood(alpha, d):
    population = Population(ChineseRestaurant(alpha, 20_000, d).sample())
    n, k, counts = 20_000, population.num_types, population.counts.numpy()

    def loss(x):
        openings = (
            np.log(x[0] + x[1] * np.arange(1, k)).sum() - np.log(x[0] + np.arange(1, n)).sum()
        )
        return -openings - (special.gammaln(counts - x[1]) - special.gammaln(1 - x[1])).sum()

    estimate = population.estimate()
    bounds = [(1e-3, None), (0, 0.99)]
    best = optimize.minimize(loss, [alpha, d + 0.01], method="Nelder-Mead", bounds=bounds)
    assert loss(estimate) <= best.fun + 1e-8
    assert abs(estimate.discount - d) < 0.15
    plain = torch.tensor(population.estimate(discount=0).concentration, dtype=torch.float64)
    assert NumberOfTypes(plain, n).mean.item() == pytest.approx(k, rel=1e-9)


def test_new_types_against_the_urn_itself():
    """Five standard errors: a false-alarm rate of 1e-6."""
    errors = []
    for labels in ChineseRestaurant(3.0, 600, 0.4).sample((150,)):
        law = Population(labels[:200]).new_types(400, 3.0, 0.4)
        errors.append((labels.max() - labels[:200].max() - law.mean) / law.stddev)
    assert abs(np.mean(errors)) < 5 / 150**0.5
    assert 0.7 < np.std(errors) < 1.35


def test_a_batch_of_parameters_gives_a_batch_of_forecasts():
    population = Population(WORDS)
    forecasts = population.new_types(20, torch.tensor([1.0, 4.0]), torch.tensor([0.0, 0.5]))
    assert forecasts.mean[0].item() == pytest.approx(sum(1 / (1 + n) for n in range(11, 31)))
    assert forecasts.mean[1].item() == pytest.approx(population.new_types(20, 4, 0.5).mean.item())


def test_samples_at_the_limits():
    distinct, same = Population(range(10)), Population("a" for _ in range(10))
    assert (distinct.estimate(), same.estimate()) == ((math.inf, 0), (0, 0))
    assert distinct.new_types(7).mean.item() == pytest.approx(7)
    assert distinct.new_types(7).log_prob(torch.tensor(7)).item() == pytest.approx(0, abs=1e-9)
    for discount in [None, 0.5]:
        assert same.new_types(7, discount=discount).mean < 1e-12
    assert 1e10 < Population([0, *range(200_000)]).estimate(0).concentration < 3e10


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: Population([]), ValueError, "empty"),
        (lambda: Population(["a", None]), ValueError, "missing"),
        (lambda: Population(np.array([1, np.nan])), ValueError, "missing"),
        (lambda: Population(pd.Series([1, None], dtype="Int64")), ValueError, "missing"),
        (lambda: Population("some text"), TypeError, "sequence of types"),
        (lambda: Population(Counter(WORDS)), TypeError, "from_counts"),
        (lambda: Population.from_counts([1, 0.5]), ValueError, "whole"),
        (lambda: Population(["a"]).estimate(), ValueError, "two draws"),
        (lambda: Population(WORDS).estimate(1), ValueError, "discount"),
    ],
)
def test_bad_input(call, error, cause):
    with pytest.raises(error, match=cause):
        call()
