"""Dirichlet densities on the simplex, with draws from each."""

from pathlib import Path

import matplotlib.pyplot as plt

from torchbnp import plot
from torchbnp.distributions import Dirichlet

concentrations = [(0.2, 0.2, 0.2), (1, 1, 1), (8, 8, 8), (2, 5, 12)]

figure, axes = plt.subplots(1, 4, figsize=(13, 3.4), layout="constrained")
for ax, concentration in zip(axes, concentrations, strict=True):
    plot.simplex(Dirichlet(concentration), labels=["w₁", "w₂", "w₃"], ax=ax)
    ax.set_title(f"α = {concentration}")
figure.colorbar(axes[0].collections[0], ax=axes, label="log density", extend="both", shrink=0.8)

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/dirichlet_simplex.png", dpi=120)
print("Saved figures/dirichlet_simplex.png")
