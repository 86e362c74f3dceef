"""Each cheaper route to a result agrees with the general one."""

import pytest
import scipy.linalg
import torch

from tests.gp.gp_reference import close, wave
from torchbnp import GPRegression
from torchbnp.ops.cholesky import whiten_rows_


@pytest.mark.parametrize("count", [1, 16, 131])
@pytest.mark.parametrize("threads", [1, 3])
def test_whitened_rows_match_scipy(count, threads):
    root, rows = torch.randn(107, 200).double(), torch.randn(count, 107).double()
    factor = torch.linalg.cholesky(root @ root.T).contiguous()
    expected = scipy.linalg.solve_triangular(factor, rows.T, lower=True).T
    torch.set_num_threads(threads)
    try:
        close(whiten_rows_(factor, rows), expected, 1e-12)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("outputs", [1, 2])
def test_the_mean_and_the_evidence_alone_match(outputs, device):
    x, y = wave(300, 2)
    targets = torch.as_tensor(y)[:, None] * torch.arange(1, outputs + 1)
    model = GPRegression().to(device).condition(x, targets)
    new = torch.randn(4000, 2, dtype=torch.float64, device=device)
    close(model.predict_mean(new), model.predict(new).mean, 1e-10)
    tracked = model.predict(new[:300].clone().requires_grad_(), joint=True)
    close(model.predict(new[:300], joint=True).scale_tril, tracked.scale_tril.detach(), 1e-9)
    assert torch.autograd.gradcheck(model.predict_mean, new[:2].clone().requires_grad_())
    expected = model.update(x[:20] + 0.1, targets[:20]).log_marginal_likelihood()
    with torch.no_grad():
        close(model.log_marginal_likelihood(), expected.detach(), 1e-10)
