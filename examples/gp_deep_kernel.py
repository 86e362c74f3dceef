"""A deep kernel follows a jump, for which a stationary kernel must be rough everywhere."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

from torchbnp import GPRegression
from torchbnp.gp import DeepKernel

torch.manual_seed(0)


def measure(rows):
    x = 6 * torch.rand(rows) - 3
    return x, 0.5 * x.sin() + 2 * (x > 0.5) + 0.08 * torch.randn(rows)


(x, y), (x_test, y_test) = measure(300), measure(2000)
network = nn.Sequential(nn.Linear(1, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
models = {
    "Default kernel": GPRegression().fit(x, y),
    "Deep kernel": GPRegression(DeepKernel(network)).fit(x, y),
}

grid = torch.linspace(-3, 3, 600)
figure, axes = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
for ax, (name, gp) in zip(axes, models.items(), strict=True):
    normal = gp.predict(grid)
    low, high = normal.mean - 1.96 * normal.stddev, normal.mean + 1.96 * normal.stddev
    ax.plot(x, y, "k.", ms=3)
    ax.plot(grid, normal.mean, color="C0", label="mean")
    ax.fill_between(grid, low, high, color="C0", alpha=0.25, lw=0, label="95% of new targets")
    error = (gp.predict(x_test).mean - y_test).abs().mean()
    ax.set(title=f"{name}: mean held-out error {error:.3f}", xlabel="x")
axes[0].set_ylabel("y")
axes[0].legend()

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/gp_deep_kernel.png", dpi=130)
