"""One small model of each kind: how to fit it, what to ask it, and how to train it further."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from gpytorch import kernels, means, priors

from torchbnp import DPMixture, GPRegression, HDPMixture, HDPTopicModel, families
from torchbnp.nn import DensityHead, DPMixturePrior, StickBreaking

# No generator, whose stream may change: the files of earlier versions are asked about these rows.
STEPS = np.arange(48)
X = np.column_stack([np.sin(STEPS * 1.7), np.cos(STEPS * 2.9)]) + 9.0 * (STEPS[:, None] % 2)
Y = np.sin(X[:, 0]) + 0.1 * np.sin(STEPS * 5.3)
Z = torch.tensor(X)
ANGLES = np.sin(STEPS * 0.7) / 4 + STEPS % 2 * 2
CELLS = np.column_stack(
    [X, STEPS % 2, STEPS % 5, STEPS % 3, STEPS % 4 + 1, np.cos(ANGLES), np.sin(ANGLES), X, Y]
).astype(object)
MIXED = np.column_stack([CELLS, np.array(["a", "b"], object)[STEPS % 2]])
MIXED[3, 0] = MIXED[4, -1] = None
COUNTS = (STEPS[:, None] % 2 == np.arange(10) // 5) * (2 + STEPS[:, None] * np.arange(10) % 3)
GROUPS = [(f"site {n % 2}", n % 3) for n in range(48)]


class Case(NamedTuple):
    fit: Callable
    ask: Callable
    train: Callable


@torch.no_grad()
def results(case, model):
    return list(case.ask(model))


def regression(*arguments, y=Y):
    return Case(
        lambda: GPRegression(*(make() for make in arguments)).fit(X[:16], y[:16], max_steps=5),
        lambda model: (model.predict(X).mean, model.predict(X).stddev),
        lambda model: model.update(X[16:], y[16:]),
    )


def product():
    """Every built-in family."""
    return families.Product(
        {
            (0, 1): families.Gaussian(),
            2: families.Bernoulli(),
            3: families.Poisson(),
            (4, 5): families.Multinomial(),
            (6, 7): families.VonMisesFisher(),
            8: families.FixedGaussian(2.0),
            (9, 10): families.LinearRegression(),
            11: families.Categorical(),
        }
    )


def updated(prior):
    prior.update(Z.to(prior.device), torch.arange(48) % 3, moves=True)
    return prior


def stepped(layer, loss):
    loss(layer).sum().backward()
    torch.optim.SGD(layer.parameters(), 1e-3).step()
    return layer


def on(model, tensor):
    return tensor.to(next(model.parameters()))


def head_loss(head):
    return -head(on(head, Z)).log_prob(on(head, Z.flip(0)))


MODELS = {
    "DPMixturePrior": Case(
        lambda: updated(DPMixturePrior(2, num_groups=3, memory=48, seed=0).double()),
        lambda prior: (prior.log_prob(Z.to(prior.device)), prior.group_weights),
        updated,
    ),
    "DensityHead": Case(
        lambda: DensityHead(2, 2, 3, covariance="full").double(),
        lambda head: [head_loss(head)],
        lambda head: stepped(head, head_loss),
    ),
    "StickBreaking": Case(
        lambda: StickBreaking(2, 4, concentration=3.0, discount=0.2).eval(),
        lambda layer: [layer(on(layer, Z)).mean, layer.kl(layer(on(layer, Z)))],
        lambda layer: stepped(layer, lambda _: layer(on(layer, Z)).mean[:, 0]),
    ),
    "DPMixture": Case(
        lambda: DPMixture(name="cells").fit(X, seed=0),
        lambda model: (model.log_prob(X), model.predict(X), model.component_ids),
        lambda model: model.fit(X[8:] + 0.5, seed=0, warm_start=True),
    ),
    "DPMixture-product": Case(
        lambda: DPMixture(product()).fit(MIXED, seed=0),
        lambda model: (model.log_prob(MIXED), model.impute(MIXED).values),
        lambda model: model.fit(MIXED[8:], seed=0, warm_start=True),
    ),
    "HDPMixture": Case(
        lambda: HDPMixture("diag").fit(X, GROUPS, seed=0),
        lambda model: (model.log_prob(X, GROUPS), model.group_weights),
        lambda model: model.fit(X[8:] + 0.5, GROUPS[8:], seed=0, warm_start=True),
    ),
    "DPMixture-shaped": Case(
        lambda: DPMixture("shaped").fit(X, seed=0),
        lambda model: (model.log_prob(X), model.means),
        lambda model: model.fit(X[8:], seed=0, warm_start=True),
    ),
    "DPMixture-stream": Case(
        lambda: DPMixture("tied").partial_fit(X[:30], seed=0),
        lambda model: (model.log_prob(X), model.component_ids),
        lambda model: model.partial_fit(X[30:]),
    ),
    "DPMixture-finite": Case(
        lambda: DPMixture("spherical", num_components=2).fit(X, seed=0),
        lambda model: (model.log_prob(X), model.weights),
        lambda model: model.fit(X[8:], seed=0),
    ),
    "HDPTopicModel": Case(
        lambda: HDPTopicModel(truncation=5).fit(COUNTS, vocabulary=[*"abcdefghij"], seed=0),
        lambda model: (model.transform(COUNTS), model.topics),
        lambda model: model.partial_fit(COUNTS[:9], seed=0),
    ),
    "GPRegression": regression(y=np.column_stack([Y, X[:, 1]])),
    "GPRegression-stock": regression(
        lambda: (
            kernels.ScaleKernel(kernels.RQKernel(lengthscale_prior=priors.GammaPrior(2, 1)))
            + kernels.LinearKernel(active_dims=[1])
        ),
        means.ZeroMean,
    ),
}
