"""Gaussians tile a curved cluster; joining them by overlap gives the cluster back."""

from pathlib import Path

import matplotlib.pyplot as plt
from scipy.cluster.hierarchy import dendrogram
from sklearn.datasets import make_moons

from torchbnp import DPMixture, plot

x, _ = make_moons(1500, noise=0.07, random_state=0)
model = DPMixture().fit(x, seed=0)

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.5), layout="constrained")
plot.clusters(model, x, ax=left).set_title(f"{model.num_components} components")
dendrogram(model.hierarchy().numpy(), ax=middle)
middle.set(title="their hierarchy", xlabel="component", ylabel="−log overlap")
plot.clusters(model, x, num_clusters=2, ax=right).set_title("joined into 2 clusters")

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/joining_components.png", dpi=110)
