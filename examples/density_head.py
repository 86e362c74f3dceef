"""A density head follows a target that forks, where one Gaussian straddles the gap."""

import os
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

from torchbnp.nn import DensityHead

STEPS = 20 if os.environ.get("TORCHBNP_QUICK") else 600


def fork(size):
    """Inputs, and targets with one mode below zero and two above."""
    x = 4 * torch.rand(size, 1) - 1
    branch = torch.randn_like(x).sign()
    return x, 0.4 * (2 * x).sin() + 0.5 * branch * x.relu() + 0.1 * torch.randn_like(x)


def trained(x, y, truncation, steps):
    body = [nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh()]
    network = nn.Sequential(*body, DensityHead(32, 1, truncation))
    optimizer = torch.optim.Adam(network.parameters(), 5e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        network(x).log_prob(y).mean().neg().backward()
        optimizer.step()
    return network.requires_grad_(False)


if __name__ == "__main__":
    torch.manual_seed(0)
    (x, y), (x_new, y_new) = fork(1000), fork(5000)
    across, up = torch.linspace(-1, 3, 200), torch.linspace(-2.2, 2.2, 200)

    figure, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    for axis, name, truncation in zip(axes, ("one Gaussian", "16 sticks"), (1, 16), strict=True):
        network = trained(x, y, truncation, STEPS)
        density = network(across[:, None]).log_prob(up[:, None, None]).exp()
        axis.pcolormesh(across, up, density, cmap="Blues", vmax=3)
        axis.scatter(x, y, s=1, c="k", alpha=0.3)
        score = network(x_new).log_prob(y_new).mean()
        axis.set(title=f"{name}: {score:.2f} nats a held-out row", xlabel="x", ylabel="y")

    Path("figures").mkdir(exist_ok=True)
    figure.savefig("figures/density_head.png", dpi=110)
