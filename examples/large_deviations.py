"""Exact tail probabilities of a DP and an HDP converge to the rate functions I2 and I4."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch

from torchbnp.processes import log_tail_probability, measure_rate

base_mass, base = 0.3, [0.3, 0.7]
masses = torch.linspace(0.3, 0.9, 40, dtype=torch.float64)
concentrations = torch.logspace(0.5, 4, 25, dtype=torch.float64)

figure, axes = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
for depth, name, rate_name in [(1, "DP", "$I_2$"), (2, "HDP", "$I_4$")]:
    axis, equal = axes[depth - 1], [1.0] * depth
    for alpha, shade in [(10, "0.75"), (30, "0.55"), (300, "0.2")]:
        exact = log_tail_probability(masses, base_mass, [alpha] * depth)
        axis.plot(masses, -exact / alpha, color=shade, label=f"α = {alpha}")
    rates = measure_rate(torch.stack([masses, 1 - masses], -1), base, equal)
    axis.plot(masses, rates, f"C{depth - 1}--", lw=2, label=rate_name)
    axis.set(title=f"{name}, H(A) = {base_mass}", xlabel="mass m", ylim=(0, 1.25))
    axis.legend()

    exact = log_tail_probability(0.6, base_mass, [concentrations] * depth)
    axes[2].semilogx(concentrations, -exact / concentrations, label=name)
    limit = measure_rate([0.6, 0.4], base, equal)
    axes[2].axhline(limit, color=f"C{depth - 1}", ls="--", label=f"{rate_name} = {limit:.4f}")
axes[0].set_ylabel("−log P(G(A) ≥ m) / α")
axes[2].set(title="m = 0.6", xlabel="α, at every level", ylim=(0, None))
axes[2].legend()

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/large_deviations.png", dpi=120)
print("Saved figures/large_deviations.png")
