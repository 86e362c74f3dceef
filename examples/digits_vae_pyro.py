"""A VAE in Pyro, with a DP mixture at its latent site, clusters digits."""

import os
from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score
from torch import nn

from torchbnp.nn import DPMixturePrior
from torchbnp.pyro import module

EPOCHS = 2 if os.environ.get("TORCHBNP_QUICK") else 100  # with eight digits, and again with ten


def network(inputs, outputs):
    hidden = [nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(256, outputs))


class VAE(nn.Module):
    def __init__(self, dim=10):
        super().__init__()
        self.encoder, self.decoder = network(64, 2 * dim), network(dim, 64)
        self.log_noise = nn.Parameter(torch.tensor(-1.5))
        self.prior = DPMixturePrior(dim)

    def encode(self, x):
        loc, log_scale = self.encoder(x).chunk(2, -1)
        return dist.Normal(loc, log_scale.exp()).to_event(1)

    def model(self, x):
        module("vae", self)
        with pyro.plate("rows", len(x)):
            mean = self.decoder(pyro.sample("z", self.prior)).sigmoid()
            pyro.sample("x", dist.Normal(mean, self.log_noise.exp()).to_event(1), obs=x)

    def guide(self, x):
        q = self.encode(x)
        self.prior.update(q)
        with pyro.plate("rows", len(x)):
            pyro.sample("z", q)


def trainer(vae):
    adam = pyro.optim.Adam({"lr": 2e-3})
    return pyro.infer.SVI(vae.model, vae.guide, adam, pyro.infer.TraceMeanField_ELBO())


def train(svi, x, epochs):
    for _ in range(epochs):
        for batch in x[torch.randperm(len(x))].split(128):
            svi.step(batch)


if __name__ == "__main__":
    pyro.set_rng_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    x, vae = torch.tensor(pixels / 16).float(), VAE()
    svi = trainer(vae)

    figure, axes = plt.subplots(1, 2, figsize=(12, 4.3), layout="constrained")
    for axis, known in zip(axes, (8, 10), strict=True):
        seen = digits < known
        train(svi, x[seen], EPOCHS)
        with torch.no_grad():
            score = adjusted_rand_score(digits[seen], vae.prior.predict(vae.encode(x[seen])))
            z, labels = vae.prior.sample(2000, seed=0, labels=True)
            images = nn.functional.pad(vae.decoder(z).sigmoid().view(-1, 8, 8), (1, 1, 1, 1))
        draws = [images[labels == k][:8] for k in range(vae.prior.num_components)]
        title = f"{known} digits: {vae.prior.num_components} components, ARI {score:.2f}"
        print(title)
        axis.imshow(torch.cat([d.flatten(0, 1) for d in draws if len(d) == 8], 1), cmap="gray_r")
        axis.set(title=title, xlabel="draws from each component", xticks=[], yticks=[])

    Path("figures").mkdir(exist_ok=True)
    figure.savefig("figures/digits_vae_pyro.png", dpi=110)
