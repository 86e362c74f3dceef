"""Pyro's own tools on the built-in mixtures' ``model``."""

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_value

from tests.planted import planted
from torchbnp import DPMixture, HDPMixture


@pytest.fixture(params=[DPMixture, HDPMixture])
def fitted(request):
    x, labels = map(torch.tensor, planted([90, 30], 2))
    groups = [labels.where(torch.arange(120) % 2 == 0, 0)] if request.param is HDPMixture else []
    mixture = request.param().fit(x, *groups, seed=0)
    guide = pyro.poutine.trace(mixture.guide).get_trace(x, *groups, marginalize=True)
    values = {name: site["value"].detach() for name, site in guide.iter_stochastic_nodes()}
    return mixture, (x, *groups), init_to_value(values=values)


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive(fitted, parallel):
    mixture, (x, *groups), _ = fitted
    predictive = Predictive(mixture.model, guide=mixture.guide, num_samples=20, parallel=parallel)
    rows = predictive(None, *groups, total=120)[f"{mixture.name}.x"]
    assert rows.shape == (20, 120, 2)
    np.testing.assert_allclose(rows.mean((0, 1)), x.mean(0), atol=0.5)


def test_autonormal(fitted):
    mixture, data, init = fitted
    guide = AutoNormal(mixture.model, init_loc_fn=init, init_scale=0.5)
    svi = SVI(mixture.model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    losses = [svi.step(*data, marginalize=True) for _ in range(40)]
    assert np.mean(losses[-10:]) < np.mean(losses[:10]) - 10


def test_nuts(fitted):
    mixture, data, init = fitted
    kernel = NUTS(mixture.model, init_strategy=init, max_tree_depth=2, step_size=0.05)
    mcmc = MCMC(kernel, num_samples=6, warmup_steps=8, disable_progbar=True)
    mcmc.run(*data, marginalize=True)
    draws = mcmc.get_samples()
    assert draws[f"{mixture.name}.components"].std(0).min() > 0
    rows = Predictive(mixture.model, draws)(None, *data[1:], total=120)[f"{mixture.name}.x"]
    np.testing.assert_allclose(rows.mean((0, 1)), data[0].mean(0), atol=1)
