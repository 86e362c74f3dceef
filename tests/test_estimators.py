"""The scikit-learn adapters."""

import pickle

import numpy as np
import pandas as pd
import pytest
from gpytorch import kernels, means
from matplotlib.figure import Figure
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as their_kernels
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import BayesianGaussianMixture
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    check_set_output_transform_pandas,
    check_transformer_get_feature_names_out,
    parametrize_with_checks,
)

from tests.gp.gp_reference import wave
from tests.planted import planted
from torchbnp import DPMixture, plot
from torchbnp.estimators import DPGaussianMixture, GPRegressor, HDPTopics

ESTIMATORS = [DPGaussianMixture(), GPRegressor(), HDPTopics()]
X, LABELS = planted([90, 60], 3)


def expected_failures(estimator):
    """KMeans fails this too: a random start treats a weighted row unlike its copies."""
    return {"check_sample_weight_equivalence_on_dense_data": "the search has a random start"}


@parametrize_with_checks(ESTIMATORS, expected_failed_checks=expected_failures)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_column_names_follow_scikit_learns_rules(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
def test_the_mixtures_attributes_are_scikit_learns_at_the_same_prior(kind):
    scatter = {"diag": np.ones(3), "spherical": 1.0}.get(kind, np.eye(3))
    given = {
        "covariance_type": kind,
        "mean_precision_prior": 0.01,
        "degrees_of_freedom_prior": 4,
        "covariance_prior": scatter,
        "weight_concentration_prior": 1.0,
        "random_state": 0,
    }
    ours = DPGaussianMixture(**given).fit(X)
    theirs = BayesianGaussianMixture(n_components=2, **given).fit(X)
    order = np.argsort(-theirs.weights_)
    assert (ours.n_components_, ours.converged_) == (2, True)
    assert ours.lower_bound_ == pytest.approx(float(ours.model_.elbo(X)), rel=1e-3)
    for name in ("weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_"):
        expected = getattr(theirs, name)
        is_shared = kind == "tied" and name not in ("weights_", "means_")
        expected = expected if is_shared else expected[order]
        np.testing.assert_allclose(getattr(ours, name), expected, rtol=0.05, atol=0.02, strict=True)


def test_a_finite_mixture_has_scikit_learns_weights():
    given = {
        "n_components": 2,
        "weight_concentration_prior_type": "dirichlet_distribution",
        "weight_concentration_prior": 50.0,
    }
    ours, theirs = DPGaussianMixture(**given).fit(X), BayesianGaussianMixture(**given).fit(X)
    np.testing.assert_allclose(np.sort(ours.weights_), np.sort(theirs.weights_), atol=1e-3)
    assert ours.weight_concentration_prior_ == 50


@pytest.mark.filterwarnings("ignore:X .* feature names")  # the checks mix frames and arrays
def test_topics_name_their_columns():
    check_set_output_transform_pandas("HDPTopics", HDPTopics())
    check_transformer_get_feature_names_out("HDPTopics", HDPTopics())
    texts = ["goal match team coach goal team", "vote party law senate vote law"] * 30
    pipeline = make_pipeline(
        CountVectorizer(), HDPTopics(random_state=0).set_output(transform="pandas")
    )
    search = GridSearchCV(pipeline, {"hdptopics__n_components": [1, None]}, cv=2).fit(texts)
    shares = search.transform(texts)
    assert list(shares.columns) == ["hdptopics0", "hdptopics1"]
    assert adjusted_rand_score([0, 1] * 30, shares.idxmax(axis=1)) == 1


def test_the_mixture_repeats_the_models_fit(device):
    estimator = DPGaussianMixture(random_state=3, device=device)
    assert adjusted_rand_score(LABELS, estimator.fit_predict(X)) == 1
    expected = DPMixture().to(device).fit(X, seed=3).log_prob(X).cpu()
    np.testing.assert_allclose(estimator.score_samples(X), expected)
    rows, labels = estimator.sample(200)
    assert (estimator.predict(rows) == labels).mean() > 0.95


@pytest.mark.parametrize("outputs", [1, 2])
def test_the_regressor_is_scikit_learns_at_the_same_kernel(outputs):
    x, y = wave(30, 2)
    y, alpha = np.column_stack([y, y**2])[:, :outputs].squeeze(), np.linspace(0.01, 0.1, 30)
    kernel = kernels.MaternKernel(1.5).double().initialize(lengthscale=0.75)
    ours = GPRegressor(
        kernel, alpha=alpha, mean=means.ZeroMean(), optimizer=None, normalize_y=False
    )
    theirs = GaussianProcessRegressor(their_kernels.Matern(0.75), alpha=alpha, optimizer=None)
    ours, theirs, new = ours.fit(x, y), theirs.fit(x, y), x[:7] + 0.3
    np.testing.assert_allclose(ours.predict(new), theirs.predict(new), strict=True)
    for option in ({"return_std": True}, {"return_cov": True}):
        for a, b in zip(ours.predict(new, **option), theirs.predict(new, **option), strict=True):
            np.testing.assert_allclose(a, b, atol=1e-9, strict=True)
    assert ours.sample_y(new, 3).shape == theirs.sample_y(new, 3).shape
    assert ours.log_marginal_likelihood_value_ == pytest.approx(theirs.log_marginal_likelihood())


def test_a_grid_search_over_a_pipeline_leaves_the_users_kernel_alone():
    x, y = wave(40, 2)
    frame, kernel = pd.DataFrame(x, columns=["a", "b"]), kernels.LinearKernel()
    pipeline = make_pipeline(StandardScaler(), GPRegressor(kernel)).set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"gpregressor__kernel": [kernel, "smooth"]}, cv=2).fit(frame, y)
    assert search.best_params_ == {"gpregressor__kernel": "smooth"}
    assert list(search.best_estimator_[-1].feature_names_in_) == ["a", "b"]
    copy = pickle.loads(pickle.dumps(pipeline.fit(frame, y)))
    np.testing.assert_allclose(copy.predict(frame), pipeline.predict(frame))
    assert kernel.raw_variance == 0


def test_a_grid_search_picks_the_covariance_by_held_out_density():
    x = planted([150, 150], 3, correlation=0.9)[0]
    grid = {"covariance_type": ["spherical", "full"]}
    search = GridSearchCV(DPGaussianMixture(random_state=0), grid, cv=2).fit(x)
    assert search.best_params_ == {"covariance_type": "full"}


@pytest.mark.parametrize(
    ("estimator", "wrong", "message"),
    [
        (DPGaussianMixture(), {"max_iter": 0}, "max_iter"),
        (GPRegressor(), {"kernel": their_kernels.RBF()}, "GPyTorch"),
    ],
)
def test_a_failed_fit_leaves_the_earlier_one(estimator, wrong, message):
    estimator = clone(estimator)
    with pytest.raises(NotFittedError):
        estimator.predict(X)
    before = estimator.fit(X[:30], LABELS[:30]).predict(X)
    with pytest.raises((TypeError, ValueError), match=message):
        estimator.set_params(**wrong).fit(X[:, :2], LABELS)
    np.testing.assert_array_equal(estimator.predict(X), before)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frames_names_reach_the_model_and_its_plots(library):
    rng = np.random.default_rng(0)
    x = rng.poisson(1 + 9 * np.eye(2)[np.arange(40) % 2])
    frame = pytest.importorskip(library).DataFrame({"owl": x[:, 0], "elk": x[:, 1]})
    mixture = DPGaussianMixture(random_state=0).fit(frame).partial_fit(frame)
    regressor = GPRegressor(optimizer=None).fit(frame, x[:, 0])
    topics = HDPTopics(random_state=0).fit(frame).partial_fit(frame)
    assert mixture.model_.columns == regressor.model_.columns == ("owl", "elk")
    assert topics.model_.vocabulary == ("owl", "elk")
    np.testing.assert_array_equal(
        mixture.model_.predict(frame[["elk", "owl"]]), mixture.predict(frame)
    )

    ax = Figure().subplots()
    assert plot.clusters(mixture, frame, ax=ax).get_ylabel() == "elk"
    assert plot.gp(regressor, column="elk", ax=ax).get_xlabel() == "elk"
    assert "owl" in plot.topic_words(topics, ax=ax).get_yticklabels()[0].get_text()
    with pytest.raises(TypeError, match="not a Pipeline"):
        plot.sticks(make_pipeline(mixture))
