"""Awkward data gives every model a finite, correct result, or an error that names the cause."""

import copy
import os
import re
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchbnp import DPMixture, GPRegression, HDPMixture, HDPTopicModel, families
from torchbnp.nn import DPMixturePrior

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# PROPERTY_CASES=500 searches harder.
CASES = int(os.environ.get("PROPERTY_CASES", 15))
searched = settings(max_examples=CASES, derandomize=True, deadline=None, database=None)
KINDS = st.sampled_from(["full", "tied", "diag", "spherical"])
USUAL = 1e12  # data within this factor of one is never refused


class Table(NamedTuple):
    rows: int
    columns: int
    dtype: str
    scale: float
    offset: float
    flaw: str
    seed: int

    def make(self):
        rng = np.random.default_rng(self.seed)
        x = rng.normal(size=(self.rows, self.columns)) + 8 * rng.integers(2, size=(self.rows, 1))
        match self.flaw:
            case "constant column":
                x[:, 0] = 3
            case "copied column":
                x[:, -1] = 1e6 * x[:, 0]
            case "equal rows":
                x[:] = x[0]
            case "two values":
                x = x[np.arange(self.rows) % 2]
            case "whole numbers":
                x = x.round()
            case "outlier":
                x[0] *= 1e9
            case "zeros":
                x[:] = 0
            case "mixed scales":
                x *= 10.0 ** rng.integers(-9, 9, self.columns)
        x = (x + self.offset) * self.scale
        limits = (np.finfo if "float" in self.dtype else np.iinfo)(self.dtype)
        return x.clip(float(limits.min) / 2, float(limits.max) / 2).astype(self.dtype)

    @property
    def is_usual(self):
        return 1 / USUAL <= self.scale <= USUAL


FLAWS = ["none", "constant column", "copied column", "equal rows", "two values"]
FLAWS += ["whole numbers", "outlier", "zeros", "mixed scales"]
tables = st.builds(
    Table,
    rows=st.sampled_from([40, 1, 2, 3, 7, 120]),
    columns=st.sampled_from([2, 1, 5, 25]),
    dtype=st.sampled_from(["float64", "float32", "float16", "int64"]),
    scale=st.sampled_from([1.0, 1e-4, 1e6, 1e-12, 1e12, 1e-30, 1e30, 1e-200, 1e200]),
    offset=st.sampled_from([0.0, 1e4, 1e9]),
    flaw=st.sampled_from(FLAWS),
    seed=st.integers(0, 99),
)


@contextmanager
def refusing_only_extremes(*inputs):
    try:
        yield
    except (ValueError, FloatingPointError) as error:
        if all(table.is_usual for table in inputs) or not re.search("rescale", str(error)):
            raise


def finite(*tensors):
    return all(tensor.isfinite().all() for tensor in tensors)


def check_mixture(model, x, *groups):
    shares, density = model.predict_proba(x, *groups), model.log_prob(x, *groups)
    assert finite(shares, density, model.elbo(x, *groups), model.means, model.weights)
    assert shares.shape == (len(x), model.num_components)
    torch.testing.assert_close(shares.sum(1), torch.ones_like(density))
    best = shares.gather(1, model.predict(x, *groups)[:, None])[:, 0]
    torch.testing.assert_close(best, shares.amax(1))
    torch.testing.assert_close(model.log_prob(x[-1:], *(g[-1:] for g in groups)), density[-1:])
    low, high = torch.as_tensor(x).double().aminmax(dim=0)
    slack = 1e-5 * torch.maximum(low.abs(), high.abs()).max()
    assert ((low - slack <= model.means) & (model.means <= high + slack)).all()
    assert not model.sample(20, seed=0).isnan().any()


@searched
@given(tables, KINDS)
def test_a_mixture(table, kind):
    x = table.make()
    with refusing_only_extremes(table):
        model = DPMixture(kind).fit(x, seed=0)
        check_mixture(model, x)
        objectives = np.array([record.objective for record in model.history])
        assert (np.diff(objectives) > -1e-3 * (len(x) + np.abs(objectives[1:]))).all()


@searched
@given(tables, KINDS, st.sampled_from([1, 3, 1000]))
def test_a_grouped_mixture(table, kind, count):
    x, groups = table.make(), np.arange(table.rows) % count
    with refusing_only_extremes(table):
        model = HDPMixture(kind).fit(x, groups, seed=0)
        check_mixture(model, x, groups)
        assert np.allclose(model.group_weights.sum(1), 1, atol=1e-5)


@searched
@given(tables, KINDS, st.sampled_from([0.1, 0.5, 0.9]))
def test_gaps(table, kind, share):
    x = table._replace(dtype=table.dtype.replace("int", "float")).make()
    missing = np.random.default_rng(table.seed).random(x.shape) < share
    missing[-1] = False
    x[missing] = np.nan
    with refusing_only_extremes(table):
        model = DPMixture(kind).fit(x, seed=0, max_steps=50)
        filled = model.impute(x)
        assert finite(model.log_prob(x), model.predict_proba(x), filled.values)
        assert not filled.stddev.isnan().any()
        np.testing.assert_array_equal(filled.values.numpy()[~missing], x[~missing])


@searched
@given(tables, KINDS, st.sampled_from([1, 2, 5]))
def test_a_stream(table, kind, batches):
    x, model = table.make(), DPMixture(kind)
    with refusing_only_extremes(table):
        for batch in np.array_split(x, min(batches, len(x))):
            model.partial_fit(batch, seed=0)
        check_mixture(model, x)


@searched
@given(
    tables.filter(lambda table: table.scale > 1e-38),  # counts are kept in float32
    st.sampled_from([0.05, 0.5, 1.0]),
    st.sampled_from([None, 1, 3]),
)
def test_a_topic_model(table, density, truncation):
    counts = np.abs(table.make())
    counts *= np.random.default_rng(table.seed).random(counts.shape) < density
    counts[0, 0] = max(counts[0, 0], 1)
    if float(counts.max()) > 1e15:
        with pytest.raises(ValueError, match="rescale"):
            HDPTopicModel().fit(counts)
        return
    model = HDPTopicModel(truncation=truncation).fit(counts, seed=0, max_sweeps=50)
    shares = model.partial_fit(counts, seed=0).transform(counts)
    for rows in (shares, model.topics, model.weights[None]):
        assert (rows >= 0).all()
        assert np.allclose(rows.sum(1), 1, atol=1e-4)
    assert np.allclose(model.transform(counts[-1:]), shares[-1:], atol=1e-4)
    assert -1e3 < model.score(counts, counts) < 1e-4


def codes(x, size):
    return np.unique(x, return_inverse=True)[1].reshape(x.shape) % size


def directions(x):
    x = np.column_stack([x / max(np.abs(x).max(), 1e-300), np.full(len(x), 0.1)])
    return x / np.linalg.norm(x, axis=1, keepdims=True)


FAMILIES = {
    "auto": (lambda: "auto", lambda x: x),
    "Bernoulli": (families.Bernoulli, lambda x: codes(x, 2)),
    "Categorical": (families.Categorical, lambda x: codes(x, 7)),
    "Multinomial": (families.Multinomial, lambda x: np.abs(x).clip(max=1e9).round()),
    "Poisson": (families.Poisson, lambda x: np.abs(x).clip(max=1e9).round()),
    "VonMisesFisher": (families.VonMisesFisher, directions),
    "LinearRegression": (families.LinearRegression, lambda x: np.hstack([x, x[::-1, :1]])),
}


@searched
@given(tables, st.sampled_from(list(FAMILIES)))
def test_a_family(table, name):
    family, suit = FAMILIES[name]
    x = suit(table.make().astype(float))
    with refusing_only_extremes(table):
        model = DPMixture(family()).fit(x, seed=0, max_steps=50)
        shares, density = model.predict_proba(x), model.log_prob(x)
        assert finite(shares, density, model.elbo(x), model.sample(5, seed=0))
        torch.testing.assert_close(shares.sum(1), torch.ones_like(density))
        if name in ("Bernoulli", "Categorical", "Multinomial", "Poisson"):
            assert density.max() < 1e-3


@searched
@given(tables, tables, st.sampled_from(["smooth", "smooth", "auto", "spectral", "deep"]))
def test_a_regression(inputs, targets, kernel):
    inputs = inputs._replace(rows=min(inputs.rows, 40))
    x, y = inputs.make(), targets._replace(rows=inputs.rows, columns=1).make()[:, 0]
    if kernel == "deep" and len(np.unique(x, axis=0)) < 10:
        kernel = "smooth"
    with refusing_only_extremes(inputs, targets):
        model = GPRegression(kernel).fit(x, y, max_steps=20, verbose=False)
        normal, left_out = model.predict(x), model.leave_one_out()
        assert finite(normal.mean, normal.stddev, left_out.mean, left_out.stddev)
        assert finite(model.log_marginal_likelihood(), model.sample(x, 2, seed=0))

        prior = model.prior(x, noise=True, joint=True)
        noise = model.likelihood.noise.item() + model.jitter
        covariance = prior.covariance_matrix.numpy() + model.jitter * np.eye(len(x))
        weights = np.linalg.solve(covariance, y - prior.mean.numpy())
        tolerance = 1e-3 * float(model.target_scale) + 1e-13 * float(np.abs(y).max())
        np.testing.assert_allclose(normal.mean, y - noise * weights, rtol=0, atol=tolerance)
        assert finite(model.update(x[:2], y[:2]).predict(x).mean)


@searched
@given(tables.filter(lambda table: table.is_usual), KINDS)
def test_a_latent_prior(table, kind):
    z = torch.as_tensor(table._replace(dtype=table.dtype.replace("int", "float")).make())
    prior = DPMixturePrior(table.columns, kind, seed=0)
    prior.update(z, moves=True)
    prior.update(z)
    assert finite(prior.log_prob(z), prior.weights)


@contextmanager
def counting_sums(failure=None):
    """Count the calls of a method that all training needs, and run out of memory at one."""
    calls, original = [], torch.Tensor.sum

    def counted(*arguments, **options):
        calls.append(None)
        if len(calls) == failure:
            raise MemoryError
        return original(*arguments, **options)

    with mock.patch.object(torch.Tensor, "sum", counted):
        yield calls


X = Table(40, 2, "float64", 1.0, 0.0, "none", 0).make()
GROUPS = np.arange(40) % 3
TRAINING = {
    "DPMixture": (DPMixture, "fit", lambda x: (x,)),
    "HDPMixture": (HDPMixture, "fit", lambda x: (x, GROUPS[: len(x)])),
    "DPMixture.partial_fit": (DPMixture, "partial_fit", lambda x: (x,)),
    "HDPMixture.partial_fit": (HDPMixture, "partial_fit", lambda x: (x, GROUPS[: len(x)])),
    "HDPTopicModel": (HDPTopicModel, "fit", lambda x: (np.abs(x),)),
    "HDPTopicModel.partial_fit": (HDPTopicModel, "partial_fit", lambda x: (np.abs(x),)),
    "GPRegression": (GPRegression, "fit", lambda x: (x, X[: len(x), 0])),
    "GPRegression.update": (GPRegression, "update", lambda x: (x, X[: len(x), 0])),
}


def contents(state):
    if isinstance(state, dict):
        return {key: contents(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return list(map(contents, state))
    return state.tolist() if isinstance(state, torch.Tensor) else state


@pytest.mark.parametrize("name", TRAINING)
def test_failed_training_leaves_the_model_as_it_was(name):
    kind, method, arguments = TRAINING[name]
    model = kind().fit(*arguments(X), seed=0)
    before, train = contents(copy.deepcopy(model.state_dict())), getattr(model, method)
    for x, cause in [(X * [1, np.inf], "infinite"), (X[..., None], "shape")]:
        with pytest.raises(ValueError, match=cause):
            train(*arguments(x))
    with counting_sums() as calls:
        getattr(copy.deepcopy(model), method)(*arguments(X + 5))
    with counting_sums(failure=(len(calls) + 1) // 2), pytest.raises(MemoryError):
        train(*arguments(X + 5))
    assert contents(model.state_dict()) == before
