"""A deep kernel follows a jump, for which a stationary kernel must be rough everywhere."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

from torchbnp import GPRegression, plot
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
    error = (gp.predict_mean(x_test) - y_test).abs().mean()
    plot.gp(gp, grid, samples=0, ax=ax).set_title(f"{name}: mean held-out error {error:.3f}")

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/gp_deep_kernel.png", dpi=130)
