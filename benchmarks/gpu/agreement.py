"""The device's results beside the CPU's in float64, from the same state."""

import copy

import torch
from pyro.infer import SVI
from pyro.optim import Adam

from benchmarks.gp import matern, synthetic
from benchmarks.harness import print_table
from tests.planted import planted
from torchbnp import DPMixture, GPRegression, NaturalELBO


def _mixture(device, covariance, dim, separation, dtype):
    x = torch.from_numpy(planted([1500] * 4, dim, separation=separation)[0]).to(dtype)
    fitted = DPMixture(covariance).fit(x.double(), seed=0, progress=False)

    def results(x):
        model = copy.deepcopy(fitted).to(x.device)
        SVI(model.model, model.guide, Adam({}), NaturalELBO(moves_every=None)).step(x)
        return model.log_prob(x), model.elbo(x), model.means, model.covariances

    return results(x.to(device)), results(x.double())


def _gp(device):
    def results(x, y):
        model = GPRegression(matern().to(x.device)).condition(x[:3000], y[:3000])
        value = model.log_marginal_likelihood()
        grads = torch.autograd.grad(value, list(model.parameters()))
        predicted = model.predict(x[3000:])
        return value, torch.cat([g.flatten() for g in grads]), predicted.mean, predicted.variance

    x, y = synthetic(3200, noise=0.02)
    return results(x.to(device), y.to(device)), results(x, y)


def _cases(device):
    for dtype, limit in ((torch.float32, 1e-4), (torch.float64, 1e-5)):
        for case in ("full", 2, 8), ("full", 32, 8), ("full", 32, 1e4), ("diag", 128, 8):
            name = "mixture, {}, D = {}, {:,.0f} deviations apart, ".format(*case)
            yield name + str(dtype).removeprefix("torch."), limit, _mixture(device, *case, dtype)
    yield "GP: evidence, gradient, means and variances", 1e-9, _gp(device)


def report(options):
    def row(name, limit, results):
        pairs = zip(*results, strict=True)
        error = max(float(((a.cpu() - b).abs().max() / b.abs().max()).detach()) for a, b in pairs)
        if not error < limit:
            raise SystemExit(f"{name}: a relative error of {error:.1e} is above {limit:.0e}")
        return name, f"{error:.0e}"

    print_table(["case", "worst relative error"], (row(*c) for c in _cases(options.device)))
