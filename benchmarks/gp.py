"""Exact GP regression beside GPyTorch, BoTorch and scikit-learn.

Timings: evidence, fit, predict, update. Memory: memory. Scores, which do not depend on the
machine's load: accuracy, quality, co2, deep, and the slow quality-peers and co2-peers.
"""

import argparse
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import gpytorch
import numpy as np
import psutil
import scipy.linalg
import torch
from gpytorch import kernels
from torch import nn
from torch.distributions import Normal

from benchmarks.harness import best_time, main, peak_memory, print_table, timed
from torchbnp import GPRegression
from torchbnp.gp import DeepKernel, ExactMarginalLogLikelihood

SETS = ("yacht", "energy", "concrete", "airfoil")
SPLITS = 5
YEAR = 365.25 * 86400
WIDTH = 8

Predictor = Callable[[np.ndarray], Normal]
Fitter = Callable[[np.ndarray, np.ndarray], Predictor]


class Split(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray

    @staticmethod
    def of(table: np.ndarray, share: float) -> "Split":
        cut = int(share * len(table))
        return Split(table[:cut, :-1], table[:cut, -1], table[cut:, :-1], table[cut:, -1])


def read(options: argparse.Namespace, name: str) -> np.ndarray:
    return np.loadtxt(options.data / "regression" / f"{name}.csv", delimiter=",", skiprows=1)


def random_split(options: argparse.Namespace, name: str, seed: int = 0) -> Split:
    table = read(options, name)
    return Split.of(table[np.random.default_rng(seed).permutation(len(table))], 0.9)


def synthetic(rows: int, width: int = WIDTH, noise: float = 0.1) -> tuple[torch.Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(rows, width, dtype=torch.float64, generator=generator)
    errors = torch.randn(rows, dtype=torch.float64, generator=generator)
    return x, (6 * x[:, 0]).sin() + x.square().sum(1) / width + noise * errors


def score(predict: Predictor, split: Split) -> np.ndarray:
    """RMSE, mean negative log-likelihood, and the share of targets in their 95% intervals."""
    normal, y = predict(split.x_test), torch.from_numpy(split.y_test)
    error = normal.mean - y
    covered = (error.abs() < 1.96 * normal.stddev).double().mean()
    return np.array([error.square().mean().sqrt(), -normal.log_prob(y).mean(), covered])


def ours(kernel: object = None, seed: int = 0) -> Fitter:
    return lambda x, y: GPRegression(kernel).fit(x, y, seed=seed, verbose=False).predict


def botorch_default(x: np.ndarray, y: np.ndarray) -> Predictor:
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.models.transforms import Normalize

    torch.manual_seed(0)
    inputs, targets = torch.from_numpy(x), torch.from_numpy(y)[:, None]
    model = SingleTaskGP(inputs, targets, input_transform=Normalize(x.shape[1]))
    fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model))

    @torch.no_grad()
    def predict(x_new: np.ndarray) -> Normal:
        posterior = model.posterior(torch.from_numpy(x_new), observation_noise=True)
        return Normal(posterior.mean[:, 0], posterior.variance[:, 0].sqrt())

    return predict


def sklearn_fit(kernel: object, x: np.ndarray, y: np.ndarray, scale: object) -> Predictor:
    from sklearn.gaussian_process import GaussianProcessRegressor

    centre = x.mean(0)
    with warnings.catch_warnings(action="ignore"):  # irrelevant columns reach their bounds
        model = GaussianProcessRegressor(kernel, normalize_y=True).fit((x - centre) / scale, y)
    return lambda new: Normal(*map(torch.from_numpy, model.predict((new - centre) / scale, True)))


def sklearn_matern(x: np.ndarray, y: np.ndarray) -> Predictor:
    from sklearn.gaussian_process.kernels import Matern, WhiteKernel

    kernel = 1.0 * Matern(np.ones(x.shape[1]), nu=2.5) + WhiteKernel(0.1)
    return sklearn_fit(kernel, x, y, x.std(0))


def sklearn_textbook(x: np.ndarray, y: np.ndarray) -> Predictor:
    """The kernel made by hand for co2 in Rasmussen and Williams (2006), section 5.4.3."""
    from sklearn.gaussian_process import kernels as k

    unit = 1 / y.var()
    kernel = (
        50.0**2 * unit * k.RBF(50.0)
        + 2.0**2 * unit * k.RBF(100.0) * k.ExpSineSquared(1.0, 1.0, periodicity_bounds="fixed")
        + 0.5**2 * unit * k.RationalQuadratic(1.0, 1.0)
        + 0.1**2 * unit * k.RBF(0.1)
        + k.WhiteKernel(0.1**2 * unit)
    )
    return sklearn_fit(kernel, x, y, YEAR)


PEERS = {"BoTorch": botorch_default, "scikit-learn": sklearn_matern}


def matern(width: int = WIDTH) -> kernels.Kernel:
    return kernels.ScaleKernel(kernels.MaternKernel(ard_num_dims=width)).double()


class StockGP(gpytorch.models.ExactGP):
    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), matern(x.shape[1])
        self.double()

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


@contextmanager
def cholesky_forced() -> Iterator[None]:
    with gpytorch.settings.max_cholesky_size(10**9):
        yield


def against(seconds: float, ours: float) -> str:
    return f"{1e3 * seconds:,.2f} ({seconds / ours:.1f}×)"


def evidence(options: argparse.Namespace) -> None:
    """The marginal likelihood and its gradient, with ARD Matérn-5/2 on 8 columns."""

    def row(rows: int) -> list[object]:
        x, y = synthetic(rows)
        model, stock = GPRegression(matern()).condition(x, y), StockGP(x, y)
        drop_in = ExactMarginalLogLikelihood(stock.likelihood, stock)
        original = gpytorch.mlls.ExactMarginalLogLikelihood(stock.likelihood, stock)
        seconds = best_time(lambda: model.log_marginal_likelihood().backward(), 2)
        with_drop_in = best_time(lambda: drop_in(stock(x), y).backward(), 2)
        with cholesky_forced():
            peer = best_time(lambda: original(stock(x), y).backward(), 2)
        return [rows, f"{1e3 * seconds:,.2f}", f"{1e3 * with_drop_in:,.2f}", against(peer, seconds)]

    GPRegression().fit(*synthetic(200))  # loads Numba
    header = ["N", "torchbnp, ms", "drop-in module, ms", "GPyTorch, Cholesky forced, ms"]
    print_table(header, map(row, (500, 1000, 2000, 4000, 8000)))


def fit(options: argparse.Namespace) -> None:
    """A whole fit with default settings."""
    problems = {name: random_split(options, name)[:2] for name in SETS}
    problems["co2"] = Split.of(read(options, "co2"), 0.8)[:2]
    for width in (1, 3):
        problems[f"synthetic, {width}-d"] = tuple(t.numpy() for t in synthetic(600, width))

    def row(name: str) -> list[object]:
        x, y = problems[name]
        own, *peers = (best_time(lambda f=f: f(x, y)) for f in (ours(), *PEERS.values()))
        return [name, len(y), *(f"{t:.2f}" for t in (own, *peers)), f"{min(peers) / own:.1f}×"]

    for fitter in (ours(), *PEERS.values()):
        fitter(*problems["yacht"])  # imports
    header = ["set", "rows", *(f"{name}, s" for name in ("torchbnp", *PEERS)), "against the faster"]
    print_table(header, map(row, problems))


@torch.no_grad()
def predict(options: argparse.Namespace) -> None:
    """Means and variances of a few points, again and again."""

    def row(rows: int, points: int) -> list[object]:
        (x, y), new = synthetic(rows), torch.rand(points, WIDTH, dtype=torch.float64)
        model = GPRegression(matern()).condition(x, y).eval()
        model.predict(new)
        seconds, cells = best_time(lambda: model.predict(new).variance, 0.5), []
        for cached in (False, True):
            stock = StockGP(x, y).eval()
            with cholesky_forced(), gpytorch.settings.fast_pred_var(cached):
                stock(new)
                peer = best_time(lambda s=stock: s.likelihood(s(new)).variance, 0.5)
            cells.append(against(peer, seconds))
        return [rows, points, f"{1e3 * seconds:.2f}", *cells]

    header = ["N", "points", "torchbnp, ms", "GPyTorch, Cholesky forced, ms", "and fast_pred_var"]
    print_table(header, (row(rows, points) for rows in (500, 2000, 4000) for points in (1, 10)))


def update(options: argparse.Namespace) -> None:
    """Adding one row, beside factorising afresh."""

    def row(rows: int) -> list[object]:
        x, y = synthetic(rows)
        model = GPRegression(matern()).condition(x, y)
        afresh = timed(lambda: model.predict(x[:1]))[0]
        seconds = min(timed(lambda: model.update(x[:1], y[:1]))[0] for _ in range(5))
        return [rows, f"{1e3 * seconds:.2f}", against(afresh, seconds)]

    GPRegression().fit(*synthetic(200))  # loads Numba
    print_table(["N", "update, ms", "afresh, ms"], map(row, (1000, 2000, 4000)))


def _fit_and_use(kernel: str, rows: int, points: int) -> int:
    """Returns the resident bytes before the large work."""

    def work(x: torch.Tensor, y: torch.Tensor, new: torch.Tensor) -> None:
        own = {"rq": kernels.RQKernel() * kernels.PeriodicKernel() + kernels.LinearKernel()}
        with warnings.catch_warnings(action="ignore"):  # the fit is cut short
            model = GPRegression(own.get(kernel)).fit(x, y, max_steps=2)
        model.log_marginal_likelihood().backward()
        model.leave_one_out()
        model.update(x[:10], y[:10]).predict(new)

    (x, y), new = synthetic(rows), synthetic(points)[0]
    work(x[:700], y[:700], new[:10])
    before = psutil.Process().memory_info().rss
    work(x, y, new)
    return before


def memory(options: argparse.Namespace) -> None:
    """The peak over a fit, a gradient, leave-one-out, an update and predictions."""

    def row(label: str, kernel: str, rows: int, points: int) -> list[object]:
        peak, before = peak_memory(_fit_and_use, kernel, rows, points)
        arrays = f"{(peak - before) / (8 * rows**2):.2f}" if points < rows else ""
        return [label, rows, f"{points:,}", f"{(peak - before) / 1e6:.0f}", arrays]

    cases = [
        ("default", "default", 5000, 1000),
        ("RQ × periodic + linear", "rq", 5000, 1000),
        ("default", "default", 500, 1_000_000),
    ]
    header = ["kernel", "N", "test points", "peak, MB", "N×N arrays"]
    print_table(header, (row(*case) for case in cases))


def accuracy(options: argparse.Namespace) -> None:
    """Relative errors against SciPy's Cholesky, at 3,000 rows with a noise deviation of 0.02."""
    x, y = (t.float() for t in synthetic(3200, 2, noise=0.02))
    x, y, new = x[:3000], y[:3000], x[3000:]
    stock = StockGP(x.double(), y.double())
    stock.likelihood.noise = 0.02**2
    noise = stock.likelihood.noise.item()
    gram = stock.covar_module(torch.cat([x, new]).double()).to_dense().detach().numpy()
    factor = scipy.linalg.cholesky(gram[:3000, :3000] + noise * np.eye(3000), lower=True)
    columns = np.column_stack([y, gram[:3000, 3000:]])
    whitened, explained = np.split(
        scipy.linalg.solve_triangular(factor, columns, lower=True), [1], 1
    )
    total = -(whitened**2).sum() / 2 - np.log(factor.diagonal() * math.sqrt(2 * math.pi)).sum()
    exact = total, (explained.T @ whitened)[:, 0], gram.diagonal()[3000:] - (explained**2).sum(0)

    def row(name: str, total: torch.Tensor, function: Normal) -> list[object]:
        pairs = zip((total, function.mean, function.variance), exact, strict=True)
        errors = (np.abs(a.detach().numpy() - b).max() / np.abs(b).max() for a, b in pairs)
        return [name, *(f"{error:.1e}" for error in errors)]

    model = GPRegression(matern(2), gpytorch.means.ZeroMean(), standardize=False).condition(x, y)
    model.likelihood.noise = noise
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(stock.likelihood, stock)
    rows = [row("torchbnp", model.log_marginal_likelihood(), model.predict(new, noise=False))]
    # GPyTorch's own defaults, which importing BoTorch overrides.
    with gpytorch.settings.max_cholesky_size(800), gpytorch.settings.fast_computations():
        found = 3000 * mll(stock(x.double()), y.double())
        rows.append(row("GPyTorch", found, stock.eval()(new.double())))
    print_table(["defaults of", "marginal likelihood", "means", "variances"], rows)


def _print_quality(options: argparse.Namespace, fitters: dict[str, Fitter]) -> None:
    def rows() -> Iterator[list[object]]:
        for name in SETS:
            splits = [random_split(options, name, seed) for seed in range(SPLITS)]
            for label, fitter in fitters.items():
                scores = np.array([score(fitter(s.x, s.y), s) for s in splits])
                rmse, nll, covered = scores.mean(0)
                each = " ".join(f"{value:.3f}" for value in scores[:, 1])
                yield [name, label, f"{rmse:.3f}", f"{nll:.3f}", f"{covered:.1%}", each]

    print_table(["set", "model", "RMSE", "NLL", "95% coverage", "NLL of each split"], rows())


def _print_scores(cases: Iterator[tuple[str, Fitter, Split]]) -> None:
    def row(label: str, fitter: Fitter, split: Split) -> list[object]:
        rmse, nll, covered = score(fitter(split.x, split.y), split)
        return [label, f"{rmse:.3f}", f"{nll:.3f}", f"{covered:.1%}"]

    print_table(["model", "RMSE", "NLL", "95% coverage"], (row(*case) for case in cases))


def co2(options: argparse.Namespace) -> None:
    """A forecast of the last fifth, from Unix seconds."""
    split = Split.of(read(options, "co2"), 0.8)
    model = GPRegression("auto").fit(split.x, split.y)
    print(
        "periods, years:", [round(period / YEAR, 4) for period in model.covar_module.periods], "\n"
    )
    fitters = {f"auto, seed {seed}": ours("auto", seed) for seed in range(3)}
    fitters |= {"spectral": ours("spectral"), "default": ours()}
    _print_scores((label, fitter, split) for label, fitter in fitters.items())


def co2_peers(options: argparse.Namespace) -> None:
    split = Split.of(read(options, "co2"), 0.8)
    fitters = PEERS | {"scikit-learn, textbook kernel": sklearn_textbook}
    _print_scores((label, fitter, split) for label, fitter in fitters.items())


def deep(options: argparse.Namespace) -> None:
    """Deep kernels on concrete."""

    def cases() -> Iterator[tuple[str, Fitter, Split]]:
        for seed in range(SPLITS):
            split = random_split(options, "concrete", seed)
            torch.manual_seed(seed)
            layers = nn.Linear(8, 100), nn.ReLU(), nn.Linear(100, 50), nn.ReLU(), nn.Linear(50, 2)
            yield f'"deep", split {seed}', ours("deep"), split
            yield f"ReLU 100-50-2, split {seed}", ours(DeepKernel(nn.Sequential(*layers))), split

    _print_scores(cases())


if __name__ == "__main__":
    main(
        __doc__,
        {
            "evidence": evidence,
            "fit": fit,
            "predict": predict,
            "update": update,
            "memory": memory,
            "accuracy": accuracy,
            "quality": lambda options: _print_quality(options, {"torchbnp": ours()}),
            "quality-peers": lambda options: _print_quality(options, PEERS),
            "co2": co2,
            "co2-peers": co2_peers,
            "deep": deep,
        },
    )
