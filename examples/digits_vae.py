"""A VAE whose prior is a DP mixture clusters digits, and adds components for two that come late."""

import os
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix
from torch import nn
from torch.distributions import Normal

from torchbnp.nn import DPMixturePrior

EPOCHS = 2 if os.environ.get("TORCHBNP_QUICK") else 100  # with eight digits, and again with ten


def network(inputs, outputs):
    hidden = [nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(256, outputs))


class VAE(nn.Module):
    def __init__(self, prior, columns=64):
        super().__init__()
        self.encoder, self.decoder = network(columns, 2 * prior.dim), network(prior.dim, columns)
        self.log_noise = nn.Parameter(torch.tensor(-1.5))
        self.prior = prior

    def encode(self, x):
        loc, log_scale = self.encoder(x).chunk(2, -1)
        return Normal(loc, log_scale.exp())

    def forward(self, x):
        q = self.encode(x)
        pixels = Normal(self.decoder(q.rsample()).sigmoid(), self.log_noise.exp())
        return (self.prior.kl(q) - pixels.log_prob(x).sum(-1)).mean(), q


def train(vae, optimizer, x, epochs):
    for _ in range(epochs):
        for batch in x[torch.randperm(len(x))].split(128):
            loss, q = vae(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            vae.prior.update(q)


if __name__ == "__main__":
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    x, vae = torch.tensor(pixels / 16).float(), VAE(DPMixturePrior(10))
    optimizer = torch.optim.Adam(vae.parameters(), 2e-3)

    figure = plt.figure(figsize=(12, 4.5), layout="constrained")
    for panel, known in zip(figure.subfigures(1, 2), (8, 10), strict=True):
        seen = digits < known
        train(vae, optimizer, x[seen], EPOCHS)
        with torch.no_grad():
            used, labels = vae.prior.predict(vae.encode(x[seen])).unique(return_inverse=True)
            table = contingency_matrix(digits[seen], labels)
            order = table.argmax(0).argsort(kind="stable")
            centres = vae.decoder(vae.prior.means[used[order]]).sigmoid().view(-1, 8, 8)
        score = adjusted_rand_score(digits[seen], labels)
        title = f"{known} digits: {vae.prior.num_components} components, ARI {score:.2f}"
        print(title)
        top, bottom = panel.subplots(2, height_ratios=(1, 8))
        top.imshow(torch.cat(list(centres), 1), cmap="gray_r")
        top.set(title=title, xticks=[], yticks=[])
        bottom.imshow(table[:, order], cmap="Blues", aspect="auto")
        bottom.set(xlabel="component", ylabel="digit", xticks=[], yticks=range(known))

    Path("figures").mkdir(exist_ok=True)
    figure.savefig("figures/digits_vae.png", dpi=110)
