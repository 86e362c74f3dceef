"""A DP mixture of Student's t, written in Pyro, beside the Gaussian fit that starts it."""

import os
from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch

from torchbnp.pyro import DP, Mixture, MixtureGuide, responsibilities, warm_start

STEPS = 10 if os.environ.get("TORCHBNP_QUICK") else 800

pyro.set_rng_seed(0)
centres = torch.tensor([[0.0, 0.0], [12.0, 2.0], [4.0, 12.0]])
x = dist.StudentT(2.0, centres, 1.0).sample((400,)).flatten(0, 1)

start = warm_start(x, seed=0)
dp = DP("dp", start)


def model(x):
    log_weights = dp.model()
    loc = dp.atoms("loc", dist.Normal(torch.zeros(2), 20.0))
    scale = dp.atoms("scale", dist.LogNormal(torch.zeros(2), 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("x", Mixture(log_weights, dist.StudentT(2.0, loc, scale).to_event(1)), obs=x)


guide = MixtureGuide(model, dp, init={"dp.loc": start.mean(x), "dp.scale": start.std(x)})
svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.03}), pyro.infer.Trace_ELBO())
for _ in range(STEPS):
    svi.step(x)

figure, axes = plt.subplots(1, 2, figsize=(10, 4.5), layout="constrained")
shares = {"Gaussian": start.responsibilities, "Student's t": responsibilities(model, guide, "x", x)}
for axis, (name, each) in zip(axes, shares.items(), strict=True):
    labels = each.argmax(1)
    axis.scatter(*x.T, c=labels, cmap="tab10", vmin=0, vmax=9, s=6)
    axis.set(title=f"{name}: {len(labels.unique())} clusters", xlim=(-20, 30), ylim=(-20, 30))

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/student_mixture.png", dpi=110)
