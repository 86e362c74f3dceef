"""Draws of a Dirichlet process: a few heavy atoms at first, and the base as α grows."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch.distributions import Normal

from torchbnp.processes import DirichletProcess

torch.manual_seed(0)
base, points = Normal(0.0, 1.0), torch.linspace(-3, 3, 400)

figure, axes = plt.subplots(2, 4, figsize=(13, 5.5), sharex=True, layout="constrained")
for (top, bottom), concentration in zip(axes.T, [0.5, 5, 50, 500], strict=True):
    process = DirichletProcess(concentration, base)
    measures, band = process.sample((8,)), process.cdf_band(points)
    curves = measures.cdf(points[:, None])

    top.vlines(measures.atoms[0], 0, measures.weights[0], color="C0")
    top.set(title=f"α = {concentration}", xlim=(-3, 3), ylim=(0, None))
    bottom.fill_between(points, band.lower, band.upper, color="0.9", label="95% at each point")
    bottom.plot(points, curves[:, 1:], color="C1", lw=0.7, drawstyle="steps-post")
    bottom.plot(points, curves[:, 0], color="C0", drawstyle="steps-post", label="the draw above")
    bottom.plot(points, band.mean, "k--", label="base")
    bottom.set_xlabel("x")
axes[0, 0].set_ylabel("weights of one draw")
axes[1, 0].set_ylabel("distribution functions of 8 draws")
axes[1, -1].legend(loc="upper left", fontsize=8)

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/dp_draws.png", dpi=120)
print("Saved figures/dp_draws.png")
