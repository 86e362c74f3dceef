"""Fit a GP with default settings, and draw its bands, some samples, and the effect of an update."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from torchbnp import GPRegression, plot

rng = np.random.default_rng(0)


def measure(x):
    return 20 + 5 * np.sin(x) + 0.4 * x + rng.normal(0, 0.6, len(x))


x = np.concatenate([rng.uniform(0, 5, 25), rng.uniform(11, 15, 20)])
y = measure(x)
gp = GPRegression().fit(x, y)
print(gp.summary())

grid = np.linspace(-1, 17, 300)
figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
plot.gp(gp, grid, samples=4, ax=left).set_title("The fit, with four posterior samples")

x_more = np.array([6.5, 8.0, 9.5])
y_more = measure(x_more)
gp.update(x_more, y_more)
plot.gp(gp, grid, samples=4, ax=right).set_title("After an update with three more points")
right.plot(x_more, y_more, "o", color="C3")

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/gp_bands.png", dpi=130)
