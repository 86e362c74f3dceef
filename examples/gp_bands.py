"""Fit a GP with default settings, and draw its bands, some samples, and the effect of an update."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from torchbnp import GPRegression

rng = np.random.default_rng(0)


def measure(x):
    return 20 + 5 * np.sin(x) + 0.4 * x + rng.normal(0, 0.6, len(x))


def draw(ax, gp, title):
    grid = np.linspace(-1, 17, 300)
    for noise, opacity, label in [(True, 0.15, "new targets"), (False, 0.35, "the function")]:
        normal = gp.predict(grid, noise=noise)
        low, high = normal.mean - 1.96 * normal.stddev, normal.mean + 1.96 * normal.stddev
        ax.fill_between(grid, low, high, color="C0", alpha=opacity, lw=0, label=f"95% of {label}")
    ax.plot(grid, gp.sample(grid, 4, seed=0).T, color="C0", lw=0.6)
    ax.plot(grid, normal.mean, color="navy", label="mean")
    ax.plot(x, y, "k.")
    ax.set(title=title, xlabel="x")


x = np.concatenate([rng.uniform(0, 5, 25), rng.uniform(11, 15, 20)])
y = measure(x)
gp = GPRegression().fit(x, y)
print(gp)

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
draw(left, gp, "The fit, with four posterior samples")

x_more = np.array([6.5, 8.0, 9.5])
y_more = measure(x_more)
draw(right, gp.update(x_more, y_more), "After an update with three more points")
right.plot(x_more, y_more, "o", color="C3")
left.set_ylabel("y")
left.legend(loc="upper left")

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/gp_bands.png", dpi=130)
