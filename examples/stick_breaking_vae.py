"""A VAE whose code is a set of stick weights uses as many of them as each digit needs."""

import os
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

from torchbnp import plot
from torchbnp.nn import StickBreaking

EPOCHS = 2 if os.environ.get("TORCHBNP_QUICK") else 150
STICKS = 30

torch.manual_seed(0)
x = torch.tensor(load_digits().data / 16).float()
sticks = StickBreaking(128, STICKS, concentration=3.0)
encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), sticks)
decoder = nn.Sequential(nn.Linear(STICKS, 128), nn.ReLU(), nn.Linear(128, 64), nn.Sigmoid())
nn.init.normal_(decoder[0].weight)  # as for an embedding, since a code's entries sum to one
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 5e-3)

losses = []
for _ in range(EPOCHS):
    for batch in x[torch.randperm(len(x))].tensor_split(14):
        q = encoder(batch)
        pixels = torch.distributions.Normal(decoder(q.rsample()), 0.1)
        loss = (sticks.kl(q) - pixels.log_prob(batch).sum(-1)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
assert torch.tensor(losses).isfinite().all()

with torch.no_grad():
    weights = encoder(x).mean
    rows = [x[:10], decoder(weights[:10]), decoder(sticks.prior().sample((10,)))]
used = (weights.cumsum(-1) < 0.99).sum(-1) + 1
print(f"loss {losses[0]:.0f} to {losses[-1]:.0f}; {used.min()} to {used.max()} sticks a digit")

figure, ((left, right), (mean, middle)) = plt.subplots(2, 2, figsize=(10, 6), layout="constrained")
left.plot(losses, linewidth=0.7)
left.set(xlabel="step", ylabel="−ELBO of a digit")
plot.sticks(weights, ax=mean).set(xlabel="stick", ylabel="weight in a code")
mean.legend(["90% of digits"])
middle.bar(range(STICKS + 1), used.bincount(minlength=STICKS + 1).numpy())
middle.set(xlabel="sticks that hold 99% of a code", ylabel="digits")
right.imshow(torch.cat([torch.cat(list(row.view(-1, 8, 8)), 1) for row in rows]), cmap="gray_r")
right.set(xticks=[], yticks=[3.5, 11.5, 19.5], yticklabels=["data", "decoded", "prior draws"])

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/stick_breaking_vae.png", dpi=110)
