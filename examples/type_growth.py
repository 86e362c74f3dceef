"""The number of types grows as log n under a DP, as log log n under an HDP, and can be forecast."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch.distributions import Normal

from torchbnp.distributions import ChineseRestaurant, NumberOfTypes
from torchbnp.processes import HierarchicalDirichletProcess, Population

torch.manual_seed(0)
figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.3), layout="constrained")

sizes = torch.logspace(0, 4.5, 40).round().long().unique()
for depth, name in enumerate(["DP", "HDP, 2 levels", "HDP, 3 levels"], start=1):
    process = HierarchicalDirichletProcess([10.0] * depth, Normal(0.0, 1.0))
    dishes = process.franchise(sizes[-1], (60,)).dishes
    types = (dishes.cummax(-1).values[:, sizes - 1] + 1).float()
    left.plot(sizes, types.mean(0), label=name)
    left.fill_between(sizes, *types.quantile(torch.tensor([0.1, 0.9]), dim=0), alpha=0.2)
exact = [NumberOfTypes(10.0, size).mean for size in sizes]
left.plot(sizes, exact, "k:", label="DP, exact mean")
left.set(xscale="log", xlabel="draws", ylabel="types")
left.set_title("Every concentration 10: mean and middle 80% of 60 runs")
left.legend()

# See a tenth of a sample with a discount, estimate its parameters, and forecast the rest.
labels = ChineseRestaurant(10.0, 20_000, discount=0.4).sample()
seen = Population(labels[:2000])
right.plot(labels.cummax(-1).values + 1, "k", label="the sample")
more = torch.arange(0, 18_001, 1000)
for discount, name in [(None, "Pitman–Yor"), (0, "DP")]:
    estimate = seen.estimate(discount)
    laws = [seen.new_types(draws, *estimate) for draws in more]
    mean, spread = torch.tensor([[seen.num_types + law.mean, 2 * law.stddev] for law in laws]).T
    label = f"{name} forecast: α = {estimate.concentration:.1f}, d = {estimate.discount:.2f}"
    right.plot(2000 + more, mean, "--", label=label)
    right.fill_between(2000 + more, mean - spread, mean + spread, alpha=0.2)
right.set(xlabel="draws", ylabel="types")
right.set_title("Forecasts from 2,000 draws, ± 2 sd at the estimates")
right.legend()

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/type_growth.png", dpi=120)
print("Saved figures/type_growth.png")
