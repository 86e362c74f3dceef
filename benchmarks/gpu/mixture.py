"""DPMixture beside torchgmm and a mixture written by hand in Pyro."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, TraceEnum_ELBO
from pyro.optim import Adam
from sklearn.metrics import adjusted_rand_score
from torch.distributions import constraints
from torch.nn.functional import pad

from benchmarks.gpu.floor import rates
from benchmarks.harness import best_time, print_table, timed
from benchmarks.mixture import our_pass, torchgmm_pass
from tests.planted import separated_centres
from torchbnp import DPMixture

COUNT = 64
ROWS = 10_000_000


def planted(options, dim, clusters=COUNT, dtype=torch.float32):
    """Rows on the device and their labels, with centres at least 8 deviations apart."""
    torch.manual_seed(0)
    centres = separated_centres(clusters, dim, 8, np.random.default_rng(0))
    labels = torch.randint(clusters, (int(options.scale * ROWS),), device=options.device)
    x = torch.tensor(centres, dtype=dtype, device=options.device)[labels]
    return x.add_(torch.randn_like(x)), labels


def pyro_pass(x):
    """A step on as many rows as suit it, scaled to all. Components are point estimates."""
    dim, ones = x.shape[1], x.new_ones(COUNT - 1)
    part, eye = x[: 2**23 // max(dim, 32)], torch.eye(dim, dtype=x.dtype, device=x.device)

    def model():
        sticks = pyro.sample("sticks", dist.Beta(ones, ones).to_event(1))
        logits = pad(sticks.log(), (0, 1)) + pad((-sticks).log1p().cumsum(0), (1, 0))
        means = pyro.param("means", lambda: x[:COUNT].clone())
        factors = pyro.param("factors", lambda: eye.repeat(COUNT, 1, 1), constraints.lower_cholesky)
        with pyro.plate("rows", len(part)):
            z = pyro.sample("z", dist.Categorical(logits=logits), infer={"enumerate": "parallel"})
            pyro.sample("x", dist.MultivariateNormal(means[z], scale_tril=factors[z]), obs=part)

    def guide():
        a, b = (pyro.param(name, ones.clone, constraints.positive) for name in "ab")
        pyro.sample("sticks", dist.Beta(a, b).to_event(1))

    with pyro.get_param_store().scope(), pyro.validation_enabled(False):
        svi = SVI(model, guide, Adam({}), TraceEnum_ELBO(max_plate_nesting=1))
        svi.step()
        return best_time(svi.step, 0.3) * len(x) / len(part)


def one_pass(options):
    """The floor whitens each row for each component, and adds it to one component's moments."""

    def row(dim, clusters, dtype):
        x = planted(options, dim, clusters, dtype)[0]
        seconds, model = our_pass(x, COUNT)
        floor = rates(x.device).floor(dtype, len(x) * (COUNT + 1) * dim * (dim + 1), x.nbytes)
        with x.device:
            torch.set_default_dtype(dtype)
            peer = torchgmm_pass(x[: 2**27 // dim], COUNT, model) * max(1, x.numel() / 2**27)
            torch.set_default_dtype(torch.float32)
        peers = [f"{1e3 * p:,.0f} ({p / seconds:.0f}×)" for p in (peer, pyro_pass(x))]
        name = str(dtype).removeprefix("torch.")
        return dim, clusters, name, f"{1e3 * seconds:.1f}", f"{1e3 * floor:.2f}", *peers

    cases = [(dim, COUNT, torch.float32) for dim in (2, 10, 32, 128)]
    cases += [(32, 1, torch.float32), (32, COUNT, torch.float64)]
    header = ["D", "clusters", "dtype", "torchbnp, ms", "floor, ms", "torchgmm", "Pyro SVI"]
    print_table(header, (row(*case) for case in cases))


def fit(options):
    def row(dim):
        x, labels = planted(options, dim)
        DPMixture().fit(x[:40_000], seed=0, progress=False)  # compiles
        seconds, model = timed(lambda: DPMixture().fit(x, seed=0, progress=False))
        ari = adjusted_rand_score(labels[:100_000].cpu(), model.predict(x[:100_000]).cpu())
        predicting = best_time(lambda: model.predict(x), 0.2)
        return dim, f"{seconds:.2f}", model.num_components, f"{ari:.3f}", f"{1e3 * predicting:.0f}"

    print_table(["D", "fit, s", "components", "ARI", "predict, ms"], map(row, (2, 32)))
