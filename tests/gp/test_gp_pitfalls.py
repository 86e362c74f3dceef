"""Inputs on which GP libraries are known to go wrong."""

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels
from gpytorch.means import LinearMean
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.gp.gp_reference import close, fixed_model, matern52, rmse, same_predictions, wave
from torchbnp import GPRegression
from torchbnp.gp import JitterWarning, NotPositiveDefiniteError
from torchbnp.inputs import NotFittedError


def test_the_cache_follows_the_state():
    x, y = wave(40)
    model = fixed_model(x, y, 1.0, 0.1).eval()
    model.predict(x)
    model.covar_module.base_kernel.lengthscale = torch.tensor(3.0).double()
    same_predictions(model, fixed_model(x, y, 3.0, 0.1), x)
    model.likelihood.noise = 0.5
    model.train_targets.mul_(2)
    same_predictions(model, fixed_model(x, 2 * y, 3.0, 0.5), x)
    model.set_train_data(torch.tensor(x[:9]), torch.tensor(y[:9]), strict=False)
    reference = fixed_model(x[:9], y[:9], 3.0, 0.5)
    same_predictions(model.float().double(), reference, x)
    model.covar_module.base_kernel.nu = 0.5
    assert not torch.allclose(model.predict(x).mean, reference.predict(x).mean)


def test_the_users_arrays_are_not_kept():
    x, y = wave(20)
    model = GPRegression().fit(x, y)
    before = model.predict([1.0]).mean
    x[:], y[:] = 0, 0
    close(model.predict([1.0]).mean, before)


def test_a_cache_made_in_inference_mode_serves_gradients():
    model, x = GPRegression().condition(*wave(20)), torch.ones(1, requires_grad=True)
    with torch.inference_mode():
        model.predict([1.0])
    model.predict(x).mean.backward()
    assert x.grad.isfinite()


def bursts():
    seconds = np.arange(0, 120, 2.0)
    x = 1.7e9 + np.concatenate([seconds, seconds + 31_557_600])
    return x[:, None], np.sin((x - 1.7e9) / 10)


@pytest.mark.parametrize("kind", [kernels.MaternKernel, kernels.RQKernel])
def test_distances_are_accurate_in_unix_seconds(kind):
    x, y = bursts()
    model = GPRegression(kind(), standardize=False).condition(x, y)
    model.covar_module.lengthscale = 10.0
    expected = matern52(x, x, model.covar_module.lengthscale.item())
    if kind is kernels.RQKernel:
        alpha = model.covar_module.alpha.item()
        expected = (1 + (x - x.T) ** 2 / (2 * alpha * 100)) ** -alpha
    close(model.prior(x, joint=True).covariance_matrix, expected, 1e-7)


@pytest.mark.parametrize("kernel", [lambda: None, lambda: kernels.ScaleKernel(kernels.RBFKernel())])
def test_bursts_a_year_apart_are_fitted(kernel):
    x, y = bursts()
    model = GPRegression(kernel()).fit(x, y + 0.01 * np.random.default_rng(0).normal(size=120))
    assert rmse(model, x + 1, np.sin((x[:, 0] + 1 - 1.7e9) / 10)) < 0.02


def test_bursts_are_fitted_beside_another_column():
    (t, y), rng = bursts(), np.random.default_rng(0)
    x = np.column_stack([t, rng.uniform(size=120)])
    model = GPRegression().fit(x, y + x[:, 1] + 0.02 * rng.normal(size=120))
    assert rmse(model, x + [1, 0], np.sin((x[:, 0] + 1 - 1.7e9) / 10) + x[:, 1]) < 0.05


@pytest.mark.parametrize("kernel", [lambda: None, kernels.RBFKernel])
def test_a_linear_mean_is_fitted_in_unix_seconds(kernel):
    (x, y), (new, truth) = wave(450), wave(50, noise=0, seed=1)
    model = GPRegression(kernel(), LinearMean(1)).fit(1.7e9 + 1e3 * x, y)
    assert rmse(model, 1.7e9 + 1e3 * new, truth) < 0.03


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_noise_free_targets_are_interpolated(scale):
    x, y = wave(60, noise=0)
    model = GPRegression().fit(x, scale * y)
    assert model.converged
    close(model.predict(x).mean, scale * y, 1e-4)
    assert model.predict(x).stddev.max() < 1e-4 * scale


class Brittle(kernels.RBFKernel):
    """Not a valid kernel for a stretch of lengthscales."""

    def __init__(self, invalid=(0, 0)):
        super().__init__()
        self.invalid, self.tried, self.lengthscale = invalid, [], 8.0

    def forward(self, x1, x2, diag=False, **params):
        self.tried.append(self.lengthscale.item())
        is_valid = diag or not self.invalid[0] < self.tried[-1] < self.invalid[1]
        return super().forward(x1, x2, diag=diag, **params) * (1 if is_valid else -1)


def test_failed_trial_steps_back_off():
    x, y = wave(60)
    free = GPRegression(Brittle()).fit(x, y)
    first_trial = next(tried for tried in free.covar_module.tried if abs(tried - 8) > 0.1)
    model = GPRegression(Brittle((0.99 * first_trial, 1.01 * first_trial))).fit(x, y)
    assert first_trial in model.covar_module.tried
    assert model.converged
    assert model.log_marginal_likelihood() > free.log_marginal_likelihood() - 0.2


def test_a_failed_fit_or_update_changes_nothing():
    x, y = wave(30)
    kernel = Brittle()
    model = GPRegression(kernel).fit(x, y)
    before = model.predict(x)
    kernel.invalid = (0, np.inf)
    with pytest.raises(NotPositiveDefiniteError, match="not positive definite"):
        model.fit(np.hstack([x, x]), np.column_stack([y, y]), noise_variance=1e-6)
    kernel.invalid = (0, 0)
    with pytest.raises(ValueError, match="learned its noise"):
        model.update(x, y, noise_variance=0.1)
    close(model.predict(x).mean, before.mean, 0)
    close(model.predict(x).variance, before.variance, 0)


def test_a_column_of_targets_is_one_output():
    x, y = wave(20)
    same_predictions(GPRegression().fit(x, y[:, None]), GPRegression().fit(x, y), x, 0)


@pytest.mark.parametrize("kernel", [None, "auto", "spectral"])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([1.0], [3.0]),
        (np.arange(20.0), np.full(20, 3.0)),
        (np.ones((20, 2)), 3 + np.tile([-0.01, 0.01], 10)),
        (np.random.default_rng(0).normal(size=(3, 12)), [3.0, 3.01, 2.99]),
    ],
    ids=["one row", "constant y", "one input", "wide"],
)
def test_degenerate_data_gets_a_sensible_fit(x, y, kernel):
    normal = GPRegression(kernel).fit(x, y, verbose=False).predict(x)
    close(normal.mean, np.full(len(y), 3.0), 0.01)
    assert ((normal.stddev > 0) & (normal.stddev < 3)).all()


def test_repeated_inputs_measure_the_noise_and_copied_rows_do_not():
    x = np.repeat(np.arange(6.0), 20)
    y = np.sin(x) + 0.3 * np.random.default_rng(0).normal(size=120)
    assert GPRegression().fit(x, y).likelihood.noise.item() == pytest.approx(0.09, rel=0.3)
    x, y = wave(60, noise=0.3)
    twice = GPRegression().fit(np.vstack([x, x]), np.hstack([y, y]))
    assert twice.likelihood.noise.item() == pytest.approx(0.09, rel=0.4)


def test_copies_that_were_rounded_differently_do_not_collapse_the_noise():
    x, y = wave(100, 4, noise=0.3)
    copies = x[:30].round(2), y[:30].round(3)
    model = GPRegression().fit(np.vstack([x, copies[0]]), np.hstack([y, copies[1]]))
    assert model.likelihood.noise.item() == pytest.approx(0.09, rel=0.4)
    assert len(model.train_targets) == 130


def test_a_network_learns_from_near_copies():
    x, y = wave(100, 4, noise=0.3)
    sizes, network = [], torch.nn.Linear(4, 2)
    network.register_forward_hook(lambda net, _, out: sizes.append(len(out) * net.training))
    GPRegression(network).fit(np.vstack([x, x, x.round(2)]), np.hstack([y, y, y]))
    assert max(sizes) == 200 - 50  # less the exact copies and the validation rows


def test_copies_that_differ_in_their_last_digits_do_not_collapse_the_noise():
    x, y = wave(60, noise=0.3)
    model = GPRegression().fit(np.vstack([x, x]), np.hstack([y, y.astype(np.float32)]))
    assert model.likelihood.noise.item() == pytest.approx(0.09, rel=0.4)


@pytest.mark.parametrize("levels", [np.round, lambda y: np.log1p(np.round(y + 4))])
def test_repeats_that_tie_by_rounding_all_count(levels):
    x = np.repeat(np.linspace(0, 6, 80), 2)
    y = levels(2 * np.sin(x) + 0.3 * np.random.default_rng(0).normal(size=160))
    pooled = y.reshape(80, 2).var(1, ddof=1).mean()
    assert GPRegression().fit(x, y).likelihood.noise.item() == pytest.approx(pooled, rel=0.2)


def test_missing_targets_are_absent_rows():
    x, y = wave(50)
    gap = (x[:, 0] > 2) & (x[:, 0] < 4)
    holed = GPRegression().fit(x, np.where(gap, np.nan, y))
    same_predictions(holed, GPRegression().fit(x[~gap], y[~gap]), x, 0)


def test_training_noise_is_not_reused():
    (x, y), noise = wave(30), np.linspace(0.01, 1, 30)
    model = GPRegression().fit(x, y, noise_variance=noise)
    function = model.predict(x, noise=False).variance
    close(model.predict(x).variance, function)
    close(model.likelihood(model(x)).variance, function)
    close(model.predict(x, noise_variance=noise[::-1]).variance - function, noise[::-1])
    with pytest.raises(ValueError, match="pass noise_variance too"):
        model.update(x, y)
    shared = GPRegression().fit(x, y, noise_variance=0.25).update(x[:2], y[:2])
    close(shared.predict(x).variance - shared.predict(x, noise=False).variance, np.full(30, 0.25))


def test_each_rows_noise_weighs_it():
    (x, y), noise = wave(30), np.full(30, 0.01)
    y[7], noise[7] = 5.0, 1e30
    model = fixed_model(x, y, 1.0, 1.0).condition(x[:20], y[:20], noise_variance=noise[:20])
    model.update(x[20:], y[20:], noise_variance=0.01)
    rest = fixed_model(np.delete(x, 7, 0), np.delete(y, 7), 1.0, 0.01)
    close(model.predict(x).mean, rest.predict(x).mean)


def test_jitter_is_reported():
    x, y = wave(80, noise=0)
    x[1], y[1] = x[0], y[0]
    with pytest.warns(JitterWarning, match="jitter"):
        model = GPRegression().fit(x, y, noise_variance=0)
    assert 0 < model.jitter < 1e-9
    close(model.predict(x).mean, y, 1e-5)


def test_work_too_large_is_refused(monkeypatch):
    model = GPRegression().fit(*wave(20))
    monkeypatch.setattr("torchbnp.memory.available_memory", lambda device: 10**9)
    x, y = wave(100_000)
    with pytest.raises(MemoryError, match=r"100,000 rows needs 1\d\d\.\d GB.*subset"):
        model.fit(x, y)
    with pytest.raises(MemoryError, match="100,020 rows"):
        model.update(x, y)
    with pytest.raises(MemoryError, match="joint=False"):
        model.sample(x)
    assert model.predict(x).mean.shape == (100_000,)


def test_columns_are_matched_by_name():
    x, y = wave(30, 2)
    frame = pd.DataFrame({"when": pd.to_datetime(1.7e9 + 1e5 * x[:, 0], unit="s"), "dose": x[:, 1]})
    model = GPRegression().fit(frame, pd.Series(y))
    close(model.predict(frame[["dose", "when"]]).mean, model.predict(frame).mean, 0)
    assert "dose: " in str(model)
    with pytest.raises(ValueError, match="missing"):
        model.update(frame.rename(columns={"dose": "mass"}), y)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, x, y: GPRegression().predict(x), NotFittedError, "fit"),
        (lambda m, x, y: GPRegression().update(x, y), NotFittedError, "fit"),
        (lambda m, x, y: GPRegression().log_marginal_likelihood(), NotFittedError, "fit"),
        (lambda m, x, y: GPRegression(mean=3.0), TypeError, "mean must be"),
        (lambda m, x, y: m.fit(x, y[1:]), ValueError, "20 rows, but y has 19"),
        (lambda m, x, y: m.fit(x, y * np.nan), ValueError, "every row"),
        (lambda m, x, y: m.fit(x * np.nan, y), ValueError, "x has a missing"),
        (lambda m, x, y: m.fit(x, y * 1e200), ValueError, "rescale"),
        (lambda m, x, y: m.fit(x, y, noise_variance=-1), ValueError, "negative"),
        (lambda m, x, y: m.fit(x, y, noise_variance=[1, 2]), ValueError, "each of the 20 rows"),
        (lambda m, x, y: m.predict(np.ones((2, 2))), ValueError, "1 column"),
        (lambda m, x, y: m.predict(x, noise=0.1), TypeError, "noise_variance"),
        (lambda m, x, y: m.sample(x, 0), ValueError, "n must be"),
    ],
)
def test_bad_input_is_named(call, error, message):
    x, y = wave(20)
    model = GPRegression().condition(x, y)
    with pytest.raises(error, match=message):
        call(model, x, y)
    same_predictions(model, GPRegression().condition(x, y), x, 0)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    arrays(float, st.tuples(st.integers(1, 25), st.integers(2, 4)), elements=st.integers(-9, 9)),
    st.sampled_from([1e-12, 1.0, 1e12]),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_any_small_table_gets_a_finite_fit(table, scale):
    x, y = scale * table[:, 1:], table[:, 0] / scale
    normal = GPRegression().fit(x, y).predict(x + scale)
    assert normal.log_prob(torch.tensor(y)).isfinite().all()
