"""Dirichlet densities on the simplex, with draws from each."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch

from torchbnp.distributions import Dirichlet

torch.manual_seed(0)
corners = torch.tensor([[0.0, 0.0], [1.0, 0.0], [0.5, 0.75**0.5]])
concentrations = [(0.2, 0.2, 0.2), (1, 1, 1), (8, 8, 8), (2, 5, 12)]

steps = torch.arange(121.0)
grid = torch.cartesian_prod(steps, steps)
grid = torch.cat([grid, 120 - grid.sum(-1, keepdim=True)], -1)
grid = (grid[grid[:, 2] >= 0] + 1 / 3) / 121  # just inside the edges, where a density may diverge

figure, axes = plt.subplots(1, 4, figsize=(13, 3.4), layout="constrained")
for axis, concentration in zip(axes, concentrations, strict=True):
    law = Dirichlet(concentration)
    log_density = law.log_prob(grid)
    shading = axis.tripcolor(*(grid @ corners).T, log_density, shading="gouraud", vmin=-4, vmax=4)
    axis.scatter(*(law.sample((150,)) @ corners).T, s=9, color="white", edgecolors="black", lw=0.4)
    for index, corner in enumerate(corners, start=1):
        axis.text(
            *(corner + 0.1 * (corner - corners.mean(0))), f"$w_{index}$", ha="center", va="center"
        )
    axis.set_title(f"α = {concentration}", pad=16)
    axis.set_aspect("equal")
    axis.axis("off")
figure.colorbar(shading, ax=axes, label="log density", extend="both", shrink=0.8)

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/dirichlet_simplex.png", dpi=120)
print("Saved figures/dirichlet_simplex.png")
