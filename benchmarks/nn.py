"""The layers and the Pyro blocks. The digits VAEs are the examples' own."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal, init_to_value
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix
from sklearn.mixture import BayesianGaussianMixture
from torch import nn
from torch.distributions import Normal

from benchmarks.harness import best_time, main, print_table, timed
from examples import density_head, digits_vae, digits_vae_pyro
from torchbnp import DPMixture
from torchbnp.nn import DPMixturePrior
from torchbnp.pyro import DP, Mixture, MixtureGuide, responsibilities, warm_start

SEEDS, EPOCHS, LATENT = (0, 1, 2), 200, 10
LIMITS = (10, 20, 30)  # of scikit-learn's components


class StandardNormal(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.dim = dim

    def kl(self, q):
        return ((q.loc.square() + q.scale.square() - 1) / 2 - q.scale.log()).sum(-1)

    def update(self, q):
        pass


def _digits():
    pixels, digits = load_digits(return_X_y=True)
    return torch.tensor(pixels / 16).float(), digits


def _plain(seed, make_prior=DPMixturePrior, columns=64):
    """A VAE, and a function that trains it on some rows for some epochs."""
    torch.manual_seed(seed)
    vae = digits_vae.VAE(StandardNormal(LATENT), columns)
    vae.prior = make_prior(LATENT)  # afterwards, so that the networks start alike
    optimizer = torch.optim.Adam(vae.parameters(), 2e-3)
    return vae, lambda x, epochs: digits_vae.train(vae, optimizer, x, epochs)


def _in_pyro(seed):
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    vae = digits_vae_pyro.VAE(LATENT)
    svi = digits_vae_pyro.trainer(vae)
    return vae, lambda x, epochs: digits_vae_pyro.train(svi, x, epochs)


def _clusterings(x, labels, epochs, seeds, with_pyro):
    found = {}

    def note(name, clusters):
        shares = np.bincount(clusters) / len(x)
        score = adjusted_rand_score(labels, clusters)
        found.setdefault(name, []).append((score, (shares > 0.01).sum()))

    for seed in seeds:
        routes = {"`DPMixturePrior`": lambda seed: _plain(seed, columns=x.shape[1])}
        if with_pyro:
            routes["`DPMixturePrior`, in Pyro"] = _in_pyro
        for name, route in routes.items():
            vae, train = route(seed)
            train(x, epochs)
            note(name, vae.prior.predict(vae.encode(x)).numpy())
        vae, train = _plain(seed, StandardNormal, x.shape[1])
        train(x, epochs)
        codes = vae.encode(x).mean.detach().double()
        for limit in LIMITS:
            peer = BayesianGaussianMixture(n_components=limit, max_iter=500, random_state=seed)
            with warnings.catch_warnings(action="ignore"):
                name = f"standard normal, then `BayesianGaussianMixture({limit})`"
                note(name, peer.fit_predict(codes.numpy()))
        mixture = DPMixture().fit(codes, seed=seed)
        note("standard normal, then `DPMixture`", mixture.predict(codes).numpy())
    for name, runs in found.items():
        scores, counts = zip(*runs, strict=True)
        each = ", ".join(f"{score:.2f}" for score in scores)
        yield name, f"{np.mean(scores):.2f}", each, ", ".join(map(str, counts))


def digits(options):
    rows = _clusterings(*_digits(), EPOCHS, SEEDS, with_pyro=True)
    print_table(["prior", "mean ARI", "each seed", "components above 1%"], rows)


def pendigits(options):
    arrays = np.load(options.data / "clustering" / "pendigits.npz")
    some = np.random.default_rng(0).permutation(len(arrays["y"]))[:3000]
    x = torch.tensor(arrays["X"][some] / arrays["X"].max()).float()
    rows = _clusterings(x, arrays["y"][some], 80, SEEDS, with_pyro=False)
    print_table(["prior", "mean ARI", "each seed", "components above 1%"], rows)


def late(options):
    x, labels = _digits()

    def row(name, route, seed):
        vae, train = route(seed)
        train(x[labels < 8], EPOCHS // 2)
        old = vae.prior.component_ids.numpy()
        train(x, EPOCHS // 2)
        ids = vae.prior.component_ids[vae.prior.predict(vae.encode(x))].numpy()
        table = contingency_matrix(labels, ids)
        owners, is_new = table.argmax(0), ~np.isin(np.unique(ids), old)
        shares = [table[digit, owners == digit].sum() / table[digit].sum() for digit in (8, 9)]
        return (
            name,
            seed,
            f"{len(old)} → {vae.prior.num_components}",
            f"{(owners >= 8).sum()} ({(is_new & (owners >= 8)).sum()})",
            ", ".join(f"{share:.0%}" for share in shares),
            f"{adjusted_rand_score(labels, ids):.2f}",
        )

    header = ["loop", "seed", "components", "of 8 or 9 (with new ids)", "8s, 9s in them", "ARI"]
    routes = {"plain": _plain, "Pyro": _in_pyro}
    print_table(header, (row(*route, seed) for route in routes.items() for seed in SEEDS))


def head(options):
    def score(truncation, seed):
        torch.manual_seed(seed)
        (x, y), (x_new, y_new) = density_head.fork(1000), density_head.fork(5000)
        return density_head.trained(x, y, truncation, 600)(x_new).log_prob(y_new).mean().item()

    heads = {"one Gaussian": 1, "`DensityHead`": 16}
    rows = ((name, f"{np.mean([score(t, s) for s in SEEDS]):.2f}") for name, t in heads.items())
    print_table(["head", "held-out nats a row"], rows)


def _student_mixture(seed, size, clusters=5, dim=4):
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    labels = torch.randint(clusters, (size,))
    x = dist.StudentT(3.0, 8 * torch.randn(clusters, dim)[labels], 1.0).sample()
    return x, labels


def _with_blocks(x, start, is_warm=True):
    dp, zero = DP("dp", start), torch.zeros(x.shape[1])

    def model():
        log_weights = dp.model()
        loc = dp.atoms("loc", dist.Normal(zero, 10.0))
        law = dist.StudentT(3.0, loc, dp.atoms("scale", dist.LogNormal(zero, 1.0))).to_event(1)
        with pyro.plate("rows", len(x)):
            pyro.sample("x", Mixture(log_weights, law), obs=x)

    init = {"dp.loc": start.mean(x), "dp.scale": start.std(x)}
    return model, MixtureGuide(model, dp, init=init) if is_warm else AutoNormal(model)


def _with_pyro_alone(x, start):
    """The same model and start, with Beta sticks and ``MixtureSameFamily``."""
    size, zero = start.truncation, torch.zeros(start.truncation, x.shape[1])

    def model():
        sticks = pyro.sample("sticks", dist.Beta(1.0, 1.0).expand([size - 1]).to_event(1))
        left = nn.functional.pad((1 - sticks).cumprod(-1), (1, 0), value=1)
        choice = dist.Categorical(nn.functional.pad(sticks, (0, 1), value=1) * left)
        loc = pyro.sample("loc", dist.Normal(zero, 10.0).to_event(2))
        scale = pyro.sample("scale", dist.LogNormal(zero, 1.0).to_event(2))
        law = dist.MixtureSameFamily(choice, dist.StudentT(3.0, loc, scale).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", law, obs=x)

    init = init_to_value(values={"loc": start.mean(x), "scale": start.std(x)})
    return model, AutoNormal(model, init_loc_fn=init)


def _svi(model, guide):
    return pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.03}), pyro.infer.Trace_ELBO())


def starts(options):
    def run(clusters, is_warm, seed):
        x, labels = _student_mixture(seed, 1000)
        model, guide = _with_blocks(x, warm_start(x, clusters=clusters, seed=seed), is_warm)
        svi = _svi(model, guide)
        for _ in range(800):
            svi.step()
        return adjusted_rand_score(labels, responsibilities(model, guide, "x").argmax(1))

    ways = {
        "conjugate fit": (None, True),
        "k-means, 10 centres": (10, True),
        "none: `AutoNormal`, 11 components": (10, False),
    }
    rows = ((name, ", ".join(f"{run(*w, s):.2f}" for s in SEEDS)) for name, w in ways.items())
    print_table(["start", "ARI of each seed"], rows)


def step(options):
    """Whole runs in alternating pieces, so that a slow spell of the machine meets both."""
    x, _ = _digits()
    _plain(0)[1](x, 25)  # loads the compiled code
    trainers = [_plain(0, prior)[1] for prior in (StandardNormal, DPMixturePrior)]
    pieces = [[timed(lambda t=t: t(x, 5))[0] for t in trainers] for _ in range(EPOCHS // 5)]
    base, ours = 1e3 * np.sum(pieces, 0) / (EPOCHS * len(x.split(128)))
    print_table(
        ["standard normal, ms", "`DPMixturePrior`, ms", "added"],
        [(f"{base:.2f}", f"{ours:.2f}", f"{ours / base - 1:.0%}")],
    )


def svi_step(options):
    def row(size):
        x, _ = _student_mixture(0, size)
        start = warm_start(x, clusters=15, seed=0)
        times = [best_time(_svi(*way(x, start)).step) for way in (_with_blocks, _with_pyro_alone)]
        return f"{size:,}", *(f"{1e3 * time:.1f}" for time in times)

    print_table(["rows", "blocks, ms", "Pyro alone, ms"], map(row, (1000, 100_000)))


def large_step(options):
    """Batches of 4,096 in 32 columns from 64 clusters, after the first searches."""
    device = options.device
    steps = 100 if device.type == "cpu" else 2048
    centres = 3 * torch.randn(64, 32, device=device)
    log_scale = torch.full((32,), -1.0, device=device, requires_grad=True)
    shift = torch.zeros_like(log_scale, requires_grad=True)

    def run(prior, steps):
        for _ in range(steps):
            x = centres[torch.randint(64, (4096,), device=device)]
            q = Normal(x + torch.randn_like(x) + shift, log_scale.exp(), validate_args=False)
            prior.kl(q).mean().backward()
            prior.update(q)

    def row(name, prior):
        run(prior, steps // 5)
        seconds = timed(lambda: run(prior, steps))[0]
        return name, getattr(prior, "num_components", 1), f"{1e3 * seconds / steps:.2f}"

    priors = {
        "standard normal": StandardNormal(32),
        "`DPMixturePrior`": DPMixturePrior(32).to(device),
    }
    print_table(["prior", "components", "ms a step"], (row(*item) for item in priors.items()))


if __name__ == "__main__":
    parts = [digits, late, pendigits, head, starts, step, svi_step, large_step]
    main(__doc__, {part.__name__: part for part in parts}, device=torch.device("cpu"))
