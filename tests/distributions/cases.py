"""The table that drives the contract suite, with references that share no code with torchbnp."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import special, stats

from torchbnp import distributions as d

INF, NAN = math.inf, math.nan


@dataclass
class Case:
    """``reference`` takes the parameters as arrays.

    For a discrete law it returns every outcome's probability. For a continuous one it returns a
    function from draws to their log-densities and to columns that should be independent uniforms.
    """

    name: str
    build: Callable
    parameters: tuple
    other: tuple
    event_shape: tuple
    reference: Callable
    invalid: list
    outside: list
    lacks: set = field(default_factory=set)

    def tensors(self, values=None, **options):
        options = {"dtype": torch.float64, **options}
        return [torch.tensor(value, **options) for value in values or self.parameters]

    def law(self, values=None, **options):
        return self.build(*self.tensors(values, **options))

    def expected(self):
        return self.reference(*map(np.array, self.parameters))


def beta(a, b):
    return lambda v: (stats.beta.logpdf(v, a, b), stats.beta.cdf(v, a, b)[:, None])


def sticks(a, b):
    def score(w):
        left = 1 - np.cumsum(w, -1) + w
        v = (w / left)[:, :-1]
        return (stats.beta.logpdf(v, a, b) - np.log(left[:, :-1])).sum(-1), stats.beta.cdf(v, a, b)

    return score


def logit_sticks(a, b):
    def score(x):
        v = special.expit(x)
        return (stats.beta.logpdf(v, a, b) + np.log(v * (1 - v))).sum(-1), stats.beta.cdf(v, a, b)

    return score


def dirichlet_fractions(alpha):
    return alpha[:-1], alpha.sum() - np.cumsum(alpha)[:-1]


def dirichlet(alpha):
    fractions = sticks(*dirichlet_fractions(alpha))
    return lambda w: (stats.dirichlet.logpdf(w.T, alpha), fractions(w)[1])


def gem_fractions(alpha, discount=0.0):
    return 1 - discount, alpha + discount * np.arange(1, 4)


def normal_wishart(loc, kappa, df, scatter):
    """In two dimensions, with one mean and a diagonal scatter matrix."""
    scale, df = np.diag(scatter**-2.0), float(df)

    def score(x):
        factor = np.zeros((len(x), 2, 2))
        factor[:, 0, 0], factor[:, 1, 1], factor[:, 1, 0] = (
            np.exp(x[:, 2]),
            np.exp(x[:, 3]),
            x[:, 4],
        )
        precision = factor.transpose(0, 2, 1) @ factor
        white = np.sqrt(kappa) * np.einsum("nij,nj->ni", factor, x[:, :2] - loc)
        density = stats.wishart.logpdf(precision.transpose(1, 2, 0), df, scale)
        density += stats.norm.logpdf(white).sum(-1) + np.log(kappa) + x[:, 2] + x[:, 3]
        jacobian = np.log(4) + 2 * x[:, 2] + 3 * x[:, 3]
        chi2 = stats.chi2.cdf(precision[:, 0, 0] / scale[0, 0], df)
        return density + jacobian, np.column_stack([stats.norm.cdf(white), chi2])

    return score


def urn(alpha, discount, draws, seen=()):
    """Every sequence of labels with its probability, by following the urn one draw at a time."""
    outcomes = {tuple(seen): 1.0}
    for _ in range(draws):
        longer = {}
        for labels, probability in outcomes.items():
            sizes = Counter(labels)
            weights = {label: size - discount for label, size in sizes.items()}
            weights[len(sizes)] = alpha + discount * len(sizes)
            for label, weight in weights.items():
                longer[*labels, label] = probability * weight / sum(weights.values())
        outcomes = longer
    return outcomes


def summarised(outcomes, summary):
    law = defaultdict(float)
    for labels, probability in outcomes.items():
        law[summary(labels)] += probability
    return dict(law)


def spectrum(labels):
    sizes = list(Counter(labels).values())
    return tuple(sizes.count(size) for size in range(1, len(labels) + 1))


def with_logit_form(name, build, parameters, other, fractions, invalid):
    outside = [[0.5, 0.5, 0.5, 0.5], [0.6, 0.5, 0.1, -0.2]]
    weights = Case(
        name, build, parameters, other, (4,), lambda *p: sticks(*fractions(*p)), invalid, outside
    )
    logits = Case(
        f"{name}.logit_sticks",
        lambda *p: build(*p).logit_sticks(),
        parameters,
        other,
        (3,),
        lambda *p: logit_sticks(*fractions(*p)),
        invalid,
        [[0.0, NAN, 0.0]],
    )
    return weights, logits


BAD_URNS = [(0.0, 0.0), (-0.5, 0.3), (1.0, 1.0), (1.0, -0.1), (INF, 0.0), (NAN, 0.1), (1.0, NAN)]
TOP = [0.4, 0.1, 0.3, 0.2]

CASES = [
    Case(
        "Beta",
        d.Beta,
        (0.7, 2.5),
        (1.5, 1.2),
        (),
        beta,
        [(0, 1), (1, -1), (INF, 1), (1, NAN)],
        [1.1],
    ),
    Case(
        "Dirichlet",
        d.Dirichlet,
        ([0.8, 2.0, 3.5],),
        ([1.5, 1.0, 2.0],),
        (3,),
        dirichlet,
        [([1, 0, 1],), ([1, INF, 1],), ([NAN, 1, 1],), (1.0,)],
        [[0.5, 0.6, 0.1]],
    ),
    *with_logit_form(
        "BetaSticks",
        d.BetaSticks,
        ([0.8, 2.0, 3.0], [4.0, 1.5, 1.1]),
        ([1.0, 1.5, 2.0], [2.0, 2.0, 2.0]),
        lambda a, b: (a, b),
        [([1, 0, 1], [1, 1, 1]), ([1, 1, 1], [1, INF, 1]), (1.0, 1.0)],
    ),
    *with_logit_form(
        "GEM",
        lambda a: d.GEM(a, 4),
        (2.0,),
        (3.5,),
        gem_fractions,
        [(0.0,), (-1.0,), (INF,), (NAN,)],
    ),
    *with_logit_form(
        "GEM(discount)",
        lambda a, k: d.GEM(a, 4, k),
        (1.5, 0.3),
        (2.5, 0.1),
        gem_fractions,
        BAD_URNS,
    ),
    *with_logit_form(
        "GroupSticks",
        d.GroupSticks,
        (8.0, TOP),
        (6.0, [0.25, 0.25, 0.3, 0.2]),
        lambda beta, top: dirichlet_fractions(beta * top),
        [(0.0, TOP), (INF, TOP), (1.0, [0.5, 0.5, 0.0, 0.0]), (1.0, [0.5] * 4), (1.0, 1.0)],
    ),
    Case(
        "NormalWishart",
        lambda m, k, df, s: d.NormalWishart(m[..., None, :], k[..., None], df, s.diag_embed()),
        ([0.5, -1.0], 2.0, 5.0, [1.5, 0.7]),
        ([0.0, 0.0], 1.0, 4.0, [1.0, 1.0]),
        (5,),
        normal_wishart,
        [([0, 0], 0, 4, [1, 1]), ([0, 0], 1, 0.5, [1, 1]), ([0, 0], 1, 4, [1, -1])],
        [[NAN] * 5],
        lacks={"moments", "entropy"},
    ),
    Case(
        "ChineseRestaurant",
        lambda a, k: d.ChineseRestaurant(a, 5, k),
        (1.2, 0.35),
        (0.6, 0.1),
        (5,),
        lambda a, k: urn(a, k, 5),
        BAD_URNS,
        [[1, 0, 0, 0, 0], [0, 2, 1, 0, 0], [0, -1, 0, 0, 0], [0, 0.5, 0, 0, 0]],
        lacks={"moments"},
    ),
    Case(
        "ChineseRestaurant(no discount)",
        lambda a: d.ChineseRestaurant(a, 5),
        (1.7,),
        (0.6,),
        (5,),
        lambda a: urn(a, 0, 5),
        [(0.0,)],
        [[0, 0, 0, 0, 5]],
        lacks={"moments"},
    ),
    Case(
        "Ewens",
        lambda a, k: d.Ewens(a, 6, k),
        (-0.1, 0.5),
        (2.0, 0.2),
        (6,),
        lambda a, k: summarised(urn(a, k, 6), spectrum),
        BAD_URNS,
        [[1, 1, 0, 0, 0, 0], [8, -1, 0, 0, 0, 0]],
        lacks={"entropy"},
    ),
    Case(
        "NumberOfTypes",
        lambda a, k: d.NumberOfTypes(a, 7, k),
        (1.2, 0.35),
        (2.0, 0.1),
        (),
        lambda a, k: summarised(urn(a, k, 7), lambda labels: max(labels) + 1),
        BAD_URNS,
        [0, 8, 1.5],
    ),
    Case(
        "NewTypes",
        lambda a, k: d.NewTypes(a, 4, k, seen_draws=3, seen_types=2),
        (1.2, 0.35),
        (2.0, 0.1),
        (),
        lambda a, k: summarised(urn(a, k, 4, seen=(0, 0, 1)), lambda labels: max(labels) - 1),
        BAD_URNS,
        [-1, 5],
    ),
]
