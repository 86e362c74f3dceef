import os

import pyro
import pytest
import torch

torch.set_num_threads(1)  # the suite runs one process per core
os.environ["TORCHBNP_QUICK"] = "1"  # examples train briefly
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def _fresh_globals():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile turns it off


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return torch.device(request.param)


@pytest.fixture
def triton_device():
    """Where Triton's kernels run: on the GPU if there is one, and else in the interpreter."""
    pytest.importorskip("triton")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
