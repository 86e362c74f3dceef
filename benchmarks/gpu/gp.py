"""GPRegression beside GPyTorch."""

import gpytorch
import numpy as np
import torch

from benchmarks.gp import Split, StockGP, against, cholesky_forced, matern, synthetic
from benchmarks.gpu.floor import rates
from benchmarks.harness import best_time, print_table, timed
from torchbnp import GPRegression

MOST_PEER_ROWS = 20_000  # it holds some twenty N x N arrays


def evidence(options):
    """The marginal likelihood and its gradient. The floor is N³ flops: a factor and an inverse."""

    def row(size):
        rows, device = int(options.scale * size), options.device
        x, y = (tensor.to(device) for tensor in synthetic(rows))
        model = GPRegression(matern().to(device)).condition(x, y)
        torch.cuda.empty_cache()
        if x.is_cuda:
            torch.cuda.reset_peak_memory_stats(device)
        seconds = best_time(lambda: model.log_marginal_likelihood().backward())
        peak = torch.cuda.max_memory_allocated(device) if x.is_cuda else 0
        floor, peer = rates(device).floor(torch.float64, rows**3, 8 * rows**2), ""
        if size <= MOST_PEER_ROWS:
            stock = StockGP(x, y).to(device)
            mll = gpytorch.mlls.ExactMarginalLogLikelihood(stock.likelihood, stock)
            with cholesky_forced():
                mll(stock(x), y).backward()
                peer = against(best_time(lambda: mll(stock(x), y).backward()), seconds)
        return (
            f"{rows:,}",
            f"{1e3 * seconds:,.1f}",
            f"{1e3 * floor:,.1f}",
            f"{peak / 1e9:.1f}",
            peer,
        )

    GPRegression().fit(*(tensor.to(options.device) for tensor in synthetic(200)))  # compiles
    header = ["N", "torchbnp, ms", "floor, ms", "peak, GB", "GPyTorch, Cholesky forced, ms"]
    print_table(header, map(row, (1000, 4000, 8000, 20_000, 60_000)))


def kin40k(options):
    """A default fit to nine tenths of the rows. The error is in standard deviations."""
    path = options.data / "regression" / "kin40k.csv.gz"
    if not path.exists():
        print(f"{path} is missing; see --data")
        return
    table = np.loadtxt(path, delimiter=",", skiprows=1)
    order = np.random.default_rng(0).permutation(len(table))[: int(options.scale * len(table))]
    x, y, x_test, y_test = Split.of(torch.tensor(table[order], device=options.device), 0.9)
    seconds, model = timed(lambda: GPRegression().fit(x, y))
    predicting, normal = timed(lambda: model.predict(x_test))
    error = (normal.mean - y_test).square().mean().sqrt() / y.std()
    cells = f"{seconds:.1f}", f"{error:.4f}", f"{-normal.log_prob(y_test).mean():.3f}"
    header = ["rows", "fit, s", "RMSE", "NLL", "predicting the rest, s"]
    print_table(header, [[f"{len(y):,}", *cells, f"{predicting:.2f}"]])
