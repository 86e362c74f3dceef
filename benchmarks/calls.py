"""Every public call on one row, on a usual number and on ten times that, beside a peer."""

import argparse
import copy
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.impute import IterativeImputer
from sklearn.mixture import BayesianGaussianMixture
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal, Normal

import torchbnp
from benchmarks.harness import best_time, main, print_table
from tests.planted import planted
from torchbnp import DPMixture, GPRegression, HDPMixture, families
from torchbnp.estimators import DPGaussianMixture, GPRegressor, HDPTopics
from torchbnp.nn import DensityHead, DPMixturePrior, StickBreaking

BUDGET = 0.1  # seconds of repeats for each figure
COMPONENTS, COLUMNS = 10, 8

Work = Callable[[], Any]


class Call(NamedTuple):
    """``ours`` and ``peer`` take a size, and return the work to time."""

    name: str
    ours: Callable[[int], Work]
    peer: Callable[[int], Work] | None = None


def on_rows(method: Callable[..., Any], *tables: Any, **options: Any) -> Callable[[int], Work]:
    return lambda size: partial(method, *(table[:size] for table in tables), **options)


def on_count(method: Callable[..., Any], **options: Any) -> Callable[[int], Work]:
    return lambda size: partial(method, size, **options)


def streaming(model: Any, *tables: Any) -> Callable[[int], Work]:
    """Each size has a copy of the model, and each call a batch that the copy has not seen."""

    def of_size(size: int) -> Work:
        own, starts = copy.deepcopy(model), range(0, tables[0].shape[0], size)[:300]
        batches = cycle([[table[start : start + size] for table in tables] for start in starts])
        return lambda: own.partial_fit(*next(batches))

    return of_size


def report(calls: Iterable[Call], sizes: tuple[int, ...], unit: str = "rows") -> None:
    """Each cell is our milliseconds, then the peer's. Growth is over the last tenfold."""

    def measure(call: Call) -> list[str]:
        ours = [seconds(call.ours(size)) for size in sizes]
        cells = [milliseconds(time) for time in ours]
        if call.peer is not None:
            peers = (milliseconds(seconds(call.peer(size))) for size in sizes)
            cells = [f"{cell} / {peer}" for cell, peer in zip(cells, peers, strict=True)]
        return [call.name, *cells, f"{ours[-1] / ours[-2]:.1f}×"]

    print_table([unit, *(f"{size:,}" for size in sizes), "growth"], map(measure, calls))
    print()


def seconds(work: Work) -> float:
    work()
    return best_time(work, BUDGET)


def milliseconds(time: float) -> str:
    return f"{1000 * time:,.0f}" if time >= 0.1 else f"{1000 * time:.3g}"


def clusters(rows: int = 100_000) -> tuple[np.ndarray, np.ndarray]:
    return planted([rows // COMPONENTS] * COMPONENTS, COLUMNS)


def their_mixture(x: np.ndarray, kind: str = "full") -> BayesianGaussianMixture:
    peer = BayesianGaussianMixture(n_components=COMPONENTS, covariance_type=kind, random_state=0)
    return peer.fit(x)


def mixtures(options: argparse.Namespace) -> None:
    x, labels = clusters()
    groups = (labels + np.arange(len(x)) % 3) % 20
    frame = pd.DataFrame(x).add_prefix("column ")
    model, peer = DPMixture().fit(x[:2000], seed=0), their_mixture(x[:2000])
    named, named_peer = DPMixture().fit(frame[:2000], seed=0), their_mixture(frame[:2000])
    estimator = DPGaussianMixture(random_state=0).fit(x[:2000])
    grouped = HDPMixture().fit(x[:2000], groups[:2000], seed=0)
    assert model.num_components == grouped.num_components == COMPONENTS

    def calls() -> Iterator[Call]:
        same = {"predict": "predict", "predict_proba": "predict_proba", "log_prob": "score_samples"}
        for ours, theirs in same.items():
            peers = on_rows(getattr(peer, theirs), x)
            yield Call(f"DPMixture.{ours}", on_rows(getattr(model, ours), x), peers)
            yield Call(f"DPGaussianMixture.{theirs}", on_rows(getattr(estimator, theirs), x), peers)
            yield Call(f"HDPMixture.{ours}", on_rows(getattr(grouped, ours), x, groups))
        yield Call(
            "DPMixture.predict, DataFrame",
            on_rows(named.predict, frame),
            on_rows(named_peer.predict, frame),
        )
        yield Call("DPMixture.sample", on_count(model.sample), on_count(peer.sample))
        yield Call("DPGaussianMixture.sample", on_count(estimator.sample), on_count(peer.sample))
        yield Call("HDPMixture.sample", lambda n: partial(grouped.sample, n, groups[:n]))
        yield Call("DPMixture.new_component_proba", on_rows(model.new_component_proba, x))
        yield Call("DPMixture.elbo", on_rows(model.elbo, x))
        yield Call("HDPMixture.elbo", on_rows(grouped.elbo, x, groups))
        yield Call("HDPMixture.adapt", on_rows(grouped.adapt, x, groups + 20))

    report(calls(), (1, 10_000, 100_000))
    streams = [
        Call("DPMixture.partial_fit", streaming(model, x[2000:])),
        Call("HDPMixture.partial_fit", streaming(grouped, x[2000:], groups[2000:])),
    ]
    report(streams, (1, 1000, 10_000))


def family_tables() -> dict[str, tuple[Any, Any]]:
    """For each family, 100,000 rows that suit it, from the same ten components."""
    (x, labels), rng = clusters(), np.random.default_rng(0)
    shares = rng.dirichlet(np.full(40, 0.2), COMPONENTS)[labels]
    counts, inputs = rng.poisson(100 * shares).astype(float), rng.normal(size=x.shape)
    targets = (inputs * rng.normal(size=(COMPONENTS, COLUMNS))[labels]).sum(1) + 0.1 * x[:, 0]
    mixed = (
        pd.DataFrame(x)
        .add_prefix("x")
        .assign(flag=x[:, 0] > 0, kind=np.array([*"abc"])[labels % 3])
    )
    return {
        "FixedGaussian": (families.FixedGaussian(), x),
        "ShapedGaussian": (families.ShapedGaussian(), x),
        "VonMisesFisher": (families.VonMisesFisher(), x / np.linalg.norm(x, axis=1, keepdims=True)),
        "LinearRegression": (families.LinearRegression(), np.column_stack([inputs, targets])),
        "Poisson": (families.Poisson(), counts),
        "Multinomial": (families.Multinomial(), counts),
        "Bernoulli": (families.Bernoulli(), counts.clip(max=1)),
        "Categorical": (families.Categorical(), counts.clip(max=3)),
        "Product, DataFrame": ("auto", mixed),
    }


def each_family(options: argparse.Namespace) -> None:
    x = clusters()[0]
    gappy = np.where(np.random.default_rng(0).random(x.shape) < 0.1, np.nan, x)
    gappy[0, 0] = np.nan

    def calls() -> Iterator[Call]:
        for kind in ("tied", "diag", "spherical"):
            model, peer = DPMixture(kind).fit(x[:2000], seed=0), their_mixture(x[:2000], kind)
            yield Call(
                f"log_prob, {kind}", on_rows(model.log_prob, x), on_rows(peer.score_samples, x)
            )
        for name, (family, rows) in family_tables().items():
            model = DPMixture(family).fit(rows[:2000], seed=0)
            yield Call(f"log_prob, {name}", on_rows(model.log_prob, rows))
            yield Call(f"sample, {name}", on_count(model.sample))
        model, imputer = DPMixture().fit(x[:2000], seed=0), IterativeImputer().fit(gappy[:2000])
        yield Call("log_prob, with gaps", on_rows(model.log_prob, gappy))
        yield Call("impute", on_rows(model.impute, gappy), on_rows(imputer.transform, gappy))
        yield Call("conditional", on_rows(model.conditional, x, target=0))

    report(calls(), (1, 10_000, 100_000))


def corpus(documents: int) -> sparse.csr_array:
    """Documents of 100 tokens, from 20 topics over 2,000 words."""
    rng = np.random.default_rng(0)
    words = rng.dirichlet(np.full(2000, 0.02), 20)
    shares = rng.dirichlet(np.full(20, 0.1), documents)
    return sparse.csr_array(rng.multinomial(100, shares @ words).astype(float))


def topic_pair(counts: sparse.csr_array) -> tuple[HDPTopics, LatentDirichletAllocation]:
    ours = HDPTopics(random_state=0).fit(counts)
    return ours, LatentDirichletAllocation(ours.n_components_, random_state=0).fit(counts)


def topics(options: argparse.Namespace) -> None:
    known, new = (counts := corpus(5500))[:500], counts[500:]
    estimator, peer = topic_pair(known)
    model, transforming = estimator.model_, on_rows(peer.transform, new)
    calls = [
        Call("HDPTopicModel.transform", on_rows(model.transform, new), transforming),
        Call("HDPTopics.transform", on_rows(estimator.transform, new), transforming),
        Call("HDPTopicModel.score", on_rows(model.score, new), on_rows(peer.score, new)),
        Call("HDPTopicModel.top_documents", on_rows(model.top_documents, new)),
    ]
    report(calls, (1, 500, 5000), "documents")
    learning = Call("HDPTopicModel.partial_fit", streaming(model, new), streaming(peer, new))
    report([learning], (1, 100, 1000), "documents")


def layers(options: argparse.Namespace) -> None:
    z = torch.tensor(clusters(10_000)[0], dtype=torch.float32)
    prior = DPMixturePrior(COLUMNS, moves_every=None, seed=0)
    prior.update(z[:2000], moves=True)
    sticks, head = StickBreaking(COLUMNS, 16), DensityHead(COLUMNS)
    peer = MixtureSameFamily(
        Categorical(prior.weights), MultivariateNormal(prior.means, prior.covariances)
    )
    calls = [
        Call("DPMixturePrior.log_prob", on_rows(prior.log_prob, z), on_rows(peer.log_prob, z)),
        Call("DPMixturePrior.sample", on_count(prior.sample), lambda n: partial(peer.sample, (n,))),
        Call("DPMixturePrior.kl", on_rows(lambda z: prior.kl(Normal(z, 0.1)), z)),
        Call("DPMixturePrior.update", on_rows(prior.update, z)),
        Call("StickBreaking, with a draw", on_rows(lambda z: sticks(z).rsample(), z)),
        Call("DensityHead, with log_prob", on_rows(lambda z: head(z).log_prob(z[:, :1]), z)),
    ]
    report(calls, (1, 1000, 10_000))


def surface(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 3, (rows, COLUMNS))
    return x, np.sin(x).sum(1) + rng.normal(0, 0.1, rows)


def their_gp(x: np.ndarray, y: np.ndarray) -> GaussianProcessRegressor:
    """The kernel that ``condition`` starts from, and no optimiser."""
    kernel = 1.0 * kernels.Matern(np.full(COLUMNS, 2.0), nu=2.5) + kernels.WhiteKernel(0.05)
    return GaussianProcessRegressor(kernel, optimizer=None, normalize_y=True).fit(x, y)


def regression(options: argparse.Namespace) -> None:
    (x, y), known = surface(11_000), 1000
    (x, new), (y, targets) = np.split(x, [known]), np.split(y, [known])
    model, peer = GPRegression().condition(x, y), their_gp(x, y)
    estimator = GPRegressor(optimizer=None).fit(x, y)
    with_deviation = on_rows(peer.predict, new, return_std=True)
    calls = [
        Call("GPRegression.predict", on_rows(model.predict, new), with_deviation),
        Call(
            "GPRegression.predict_mean",
            on_rows(model.predict_mean, new),
            on_rows(peer.predict, new),
        ),
        Call("GPRegressor.predict", on_rows(estimator.predict, new), on_rows(peer.predict, new)),
        Call(
            "GPRegressor.predict, return_std",
            on_rows(estimator.predict, new, return_std=True),
            with_deviation,
        ),
        Call(
            "GPRegressor.score",
            on_rows(estimator.score, new, targets),
            on_rows(peer.score, new, targets),
        ),
    ]
    report(calls, (1, 1000, 10_000))

    def updating(size: int) -> Work:
        return partial(model.get_fantasy_model, new[:size], targets[:size])

    def refitting(size: int) -> Work:
        return partial(their_gp, np.vstack([x, new[:size]]), np.append(y, targets[:size]))

    with_covariance = on_rows(peer.predict, new, return_cov=True)
    calls = [
        Call(
            "GPRegression.predict, joint", on_rows(model.predict, new, joint=True), with_covariance
        ),
        Call(
            "GPRegressor.predict, return_cov",
            on_rows(estimator.predict, new, return_cov=True),
            with_covariance,
        ),
        Call("GPRegression.sample", on_rows(model.sample, new), on_rows(peer.sample_y, new)),
        Call("GPRegressor.sample_y", on_rows(estimator.sample_y, new), on_rows(peer.sample_y, new)),
        Call("GPRegression.update, of a copy", updating, refitting),
    ]
    report(calls, (1, 100, 1000))

    def asking(method: str) -> Callable[[int], Work]:
        return lambda size: getattr(GPRegression().condition(new[:size], targets[:size]), method)

    def their_evidence(size: int) -> Work:
        fitted = their_gp(new[:size], targets[:size])
        return partial(fitted.log_marginal_likelihood, fitted.kernel_.theta)

    calls = [
        Call(
            "GPRegression.log_marginal_likelihood",
            asking("log_marginal_likelihood"),
            their_evidence,
        ),
        Call("GPRegression.leave_one_out", asking("leave_one_out")),
        Call("GPRegression.summary", asking("summary")),
    ]
    report(calls, (1, 200, 2000), "training rows")


def files(options: argparse.Namespace) -> None:
    """The peer is joblib on scikit-learn's model, which is neither atomic nor safe to open."""
    x, y = surface(2000)

    def gps(size: int) -> tuple[Any, Any]:
        return GPRegression().condition(x[:size], y[:size]), their_gp(x[:size], y[:size])

    def mixture_pair(columns: int) -> tuple[Any, Any]:
        rows = planted([200] * COMPONENTS, columns)[0]
        return DPMixture().fit(rows, seed=0), their_mixture(rows)

    def topic_models(documents: int) -> tuple[Any, Any]:
        ours, theirs = topic_pair(corpus(documents))
        return ours.model_, theirs

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model")

        def calls(name: str, pairs: dict[int, tuple[Any, Any]]) -> list[Call]:
            def saving(size: int) -> Work:
                return partial(torchbnp.save, pairs[size][0], path)

            def dumping(size: int) -> Work:
                return partial(joblib.dump, pairs[size][1], path)

            def after(write: Callable[[int], Work], read: Callable[[Path], Any], size: int) -> Work:
                write(size)()
                return partial(read, path)

            loading = partial(after, saving, torchbnp.load), partial(after, dumping, joblib.load)
            return [Call(f"save, {name}", saving, dumping), Call(f"load, {name}", *loading)]

        for name, make, sizes, unit in [
            ("DPMixture", mixture_pair, (1, 8, 80), "columns"),
            ("HDPTopicModel", topic_models, (1, 50, 500), "documents"),
            ("GPRegression", gps, (1, 200, 2000), "training rows"),
        ]:
            report(calls(name, {size: make(size) for size in sizes}), sizes, unit)


def imports(options: argparse.Namespace) -> None:
    """What each statement adds to ``import torch`` in a fresh process."""

    def added(statement: str) -> float:
        program = f"import time, torch; t = time.time(); {statement}; print(time.time() - t)"
        return float(subprocess.check_output([sys.executable, "-c", program]))

    models = ("DPMixture", "HDPTopicModel", "GPRegression")
    statements = ["import torchbnp", *(f"from torchbnp import {name}" for name in models)]
    print_table(["statement", "ms"], ([f"`{s}`", milliseconds(added(s))] for s in statements))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(
        __doc__,
        {
            "mixtures": mixtures,
            "families": each_family,
            "topics": topics,
            "layers": layers,
            "regression": regression,
            "files": files,
            "imports": imports,
        },
    )
