"""Urns, stick weights and rate functions, beside the code that one would otherwise write."""

import argparse
import random
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from scipy import optimize, special
from torch.nn.functional import pad

from benchmarks.harness import best_time, main, print_table, timed
from torchbnp.distributions import GEM, ChineseRestaurant
from torchbnp.processes import HierarchicalDirichletProcess, measure_rate

CUSTOMERS = 1_000_000
RATES, ATOMS, SCIPY_RATES = 10_000, 50, 300


def compared(ours: float, peer: float) -> list[str]:
    return [f"{ours * 1e3:,.2f} ms", f"{peer * 1e3:,.2f} ms", f"{peer / ours:,.1f}×"]


def seat_in_a_loop(concentration: float, discount: float, customers: int) -> list[int]:
    """The quickest plain loop: constant work for each customer, and no array calls."""
    labels, joiners, tables = [], [], 0
    for seated in range(customers):
        draw = random.random() * (concentration + seated) - concentration
        if draw < discount * tables:
            label, tables = tables, tables + 1
        else:
            if draw < tables:
                label = int((draw - discount * tables) / (1 - discount))
            else:
                label = joiners[int(draw - tables)]
            joiners.append(label)
        labels.append(label)
    return labels


def franchise_in_a_loop(concentration: float, sizes: list[int]) -> list[int]:
    tables, opened = [], 0
    for size in sizes:
        labels = seat_in_a_loop(concentration, 0.0, size)
        tables += [opened + label for label in labels]
        opened += max(labels) + 1
    dishes = seat_in_a_loop(concentration, 0.0, opened)
    return [dishes[table] for table in tables]


def restaurant(_: argparse.Namespace) -> None:
    def rows() -> Iterator[list[str]]:
        for discount in [0.0, 0.5, 0.9]:
            ours = best_time(ChineseRestaurant(5.0, CUSTOMERS, discount).sample)
            peer = best_time(partial(seat_in_a_loop, 5.0, discount, CUSTOMERS))
            yield [f"one restaurant, discount {discount}", *compared(ours, peer)]
        sizes = [CUSTOMERS // 1000] * 1000
        hdp = HierarchicalDirichletProcess([5.0, 5.0], torch.distributions.Normal(0.0, 1.0))
        ours = best_time(partial(hdp.franchise, sizes))
        peer = best_time(partial(franchise_in_a_loop, 5.0, sizes))
        yield ["franchise of 1,000 restaurants", *compared(ours, peer)]

    print_table([f"{CUSTOMERS:,} customers", "torchbnp", "Python loop", "speed-up"], rows())


def naive_gem(concentration: float, truncation: int, discount: float, draws: int) -> tuple:
    """Weights by ``cumprod``, and the density of their fractions, with no change of variables."""
    steps = torch.arange(1, truncation)
    sticks = torch.distributions.Beta(1 - discount, concentration + discount * steps)
    fractions = sticks.rsample((draws,))
    weights = pad(fractions, (0, 1), value=1) * pad((1 - fractions).cumprod(-1), (1, 0), value=1)
    return weights, sticks.log_prob(fractions).sum(-1)


def our_gem(concentration: float, truncation: int, discount: float, draws: int) -> tuple:
    law = GEM(concentration, truncation, discount)
    weights = law.rsample((draws,))
    return weights, law.log_prob(weights)


def gem(_: argparse.Namespace) -> None:
    def rows() -> Iterator[list[str]]:
        for discount in [0.0, 0.3]:
            for draws, truncation in [(1, 50), (100, 50), (10_000, 100), (1000, 1000)]:
                arguments = (2.0, truncation, discount, draws)
                ours, peer = (best_time(partial(f, *arguments), 0.5) for f in (our_gem, naive_gem))
                yield [f"{draws:,} × {truncation:,}", str(discount), *compared(ours, peer)]

    print("Construction, `rsample` and `log_prob`, in float32.\n")
    print_table(["draws × sticks", "discount", "torchbnp", "Beta and cumprod", "speed-up"], rows())


def scipy_rate(mu: np.ndarray, base: np.ndarray, concentrations: tuple[float, ...]) -> float:
    """L-BFGS-B on the logits of the middle measures, with an exact gradient and a good start."""
    costs = np.array(concentrations)[:, None] / max(concentrations)
    logs = np.log(np.linspace(base, mu, len(costs) + 1))

    def cost_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        logs[1:-1] = special.log_softmax(x.reshape(-1, len(mu)), -1)
        masses = np.exp(logs[:-1])
        terms = costs * masses * (logs[:-1] - logs[1:])
        slope = terms[1:] - costs[:-1] * masses[:-1]
        return terms.sum(), (slope - masses[1:] * slope.sum(-1, keepdims=True)).ravel()

    return optimize.minimize(
        cost_and_gradient, logs[1:-1].flatten(), jac=True, method="L-BFGS-B"
    ).fun


def rates(_: argparse.Namespace) -> None:
    mu, base = np.random.default_rng(0).dirichlet(np.ones(ATOMS), (2, RATES))
    pairs = list(zip(mu[:SCIPY_RATES], base, strict=False))

    def rows() -> Iterator[list[str]]:
        for levels in [(1.0, 1.0), (1.0, 2.0), (4.0, 1.0), (1.0, 1.0, 1.0)]:
            ours = best_time(partial(measure_rate, mu, base, levels))
            peer, found = timed(lambda c=levels: [scipy_rate(*pair, c) for pair in pairs])
            excess = np.array(found) - measure_rate(mu, base, levels)[:SCIPY_RATES].numpy()
            times = compared(ours, peer * RATES / SCIPY_RATES)
            yield [str(levels), *times, f"{excess.min():.0e} to {excess.max():.0e}"]

    print(f"{RATES:,} rates of {ATOMS} atoms. SciPy's time is scaled from {SCIPY_RATES} of them.\n")
    header = ["concentrations", "torchbnp", "scipy.optimize.minimize", "speed-up", "SciPy − ours"]
    print_table(header, rows())


if __name__ == "__main__":
    main(__doc__, {"restaurant": restaurant, "gem": gem, "rates": rates})
