"""Rows that follow one of several lines: the lines, and the density of y given x."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from torchbnp import DPMixture, plot

rng = np.random.default_rng(0)
line, x = rng.integers(3, size=450), rng.uniform(-3, 3, 450)
y = np.choose(line, [2 * x, 1 - x, 0.3 * x - 3]) + (0.2 + 0.2 * line) * rng.normal(size=450)
rows = np.column_stack([x, y])
model = DPMixture("linear_regression").fit(rows, seed=0)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained", sharey=True)
plot.clusters(model, rows, ax=left)
found = model.estimates
for k in range(model.num_components):
    left.axline(
        (0, float(found["intercepts"][k])), slope=float(found["coefficients"][k]), c=f"C{k}"
    )
left.set(title=f"{model.num_components} lines", xlabel="x", ylabel="y")

grid = np.linspace(-7, 7, 400)
for place, style in ((-2, "k-"), (2, "k--")):
    right.plot(model.conditional([place]).log_prob(grid).exp(), grid, style, label=f"x = {place}")
right.legend()
right.set(title="y given x", xlabel="density")

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/regression_mixture.png", dpi=110)
