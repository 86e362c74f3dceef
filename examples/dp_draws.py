"""Draws of a Dirichlet process: a few heavy atoms at first, and the base as α grows."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch.distributions import Normal

from torchbnp import plot
from torchbnp.distributions import GEM
from torchbnp.processes import DirichletProcess

torch.manual_seed(0)
base, points = Normal(0.0, 1.0), torch.linspace(-3, 3, 400)

figure, axes = plt.subplots(3, 4, figsize=(13, 8), layout="constrained")
for (top, middle, bottom), concentration in zip(axes.T, [0.5, 5, 50, 500], strict=True):
    process = DirichletProcess(concentration, base)
    plot.sticks(GEM(concentration, 13).sample((1000,))[:, :12], ax=top)
    top.set(title=f"α = {concentration}", xlabel="the first sticks")
    plot.sticks(process.sample(), ax=middle).set(xlabel="the atoms of one draw", xlim=(-3, 3))
    plot.cdf(process, points, ax=bottom)

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/dp_draws.png", dpi=120)
print("Saved figures/dp_draws.png")
