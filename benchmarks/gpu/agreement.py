"""The device's results beside the CPU's in float64, from the same state."""

import copy

import torch
from pyro.infer import SVI
from pyro.optim import Adam

from benchmarks.gp import matern, synthetic
from benchmarks.harness import print_table
from tests.planted import planted
from torchbnp import DPMixture, GPRegression, HDPMixture, HDPTopicModel, NaturalELBO


def _mixture(device, covariance, dim, separation, dtype):
    x = torch.from_numpy(planted([1500] * 4, dim, separation=separation)[0]).to(dtype)
    fitted = DPMixture(covariance).fit(x.double(), seed=0, progress=False)

    def results(x):
        model = _after_step(fitted, x)
        return model.log_prob(x), model.elbo(x), model.means, model.covariances

    return results(x.to(device)), results(x.double())


def _hierarchical(device):
    x, labels = map(torch.from_numpy, planted([1500] * 4, 8))
    groups = (labels + torch.arange(len(x)) % 3) % 5
    fitted = HDPMixture().fit(x, groups, seed=0, progress=False)

    def results(x):
        model = _after_step(fitted, x, groups)
        return model.log_prob(x, groups), model.group_weights, model.means

    return results(x.float().to(device)), results(x)


def _after_step(fitted, x, *others):
    model = copy.deepcopy(fitted).to(x.device)
    SVI(model.model, model.guide, Adam({}), NaturalELBO(moves_every=None)).step(x, *others)
    return model


def _topics(device):
    generator = torch.Generator().manual_seed(0)
    shares, topics = (torch.rand(n, generator=generator) ** 8 for n in [(400, 5), (5, 300)])
    counts = torch.poisson(10 * shares @ topics, generator)
    model = HDPTopicModel().fit(counts, seed=0, progress=False)
    expected = model.transform(counts)
    return [model.to(device).transform(counts)], [expected]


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
    yield "HDP mixture, float32", 1e-4, _hierarchical(device)
    yield "topic proportions, float32", 1e-3, _topics(device)
    yield "GP: evidence, gradient, means and variances", 1e-9, _gp(device)


def report(options):
    def row(name, limit, results):
        pairs = zip(*results, strict=True)
        error = max(float(((a.cpu() - b).abs().max() / b.abs().max()).detach()) for a, b in pairs)
        if not error < limit:
            raise SystemExit(f"{name}: a relative error of {error:.1e} is above {limit:.0e}")
        return name, f"{error:.0e}"

    print_table(["case", "worst relative error"], (row(*c) for c in _cases(options.device)))
