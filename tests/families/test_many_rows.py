"""The routes that only many rows take agree with those that a few take."""

import numpy as np
import pytest
import torch

from tests.planted import planted
from torchbnp import DPMixture
from torchbnp.families import Poisson


@pytest.mark.parametrize("family", ["full", Poisson()])
def test_many_rows_with_gaps_give_what_a_few_do(family, device):
    x, rng = planted([2000, 2000], 4, correlation=0.5)[0], np.random.default_rng(0)
    x = x if family == "full" else np.abs(x).round()
    model = DPMixture(family).to(device).fit(x[:300], seed=0)
    x[rng.random(x.shape) < 0.3] = np.nan
    torch.testing.assert_close(model.log_prob(x)[:9], model.log_prob(x[:9]))
    many, few = model.impute(x), model.impute(x[:9])
    torch.testing.assert_close((many.values[:9], many.stddev[:9]), (few.values, few.stddev))
