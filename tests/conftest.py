import pyro
import pytest
import torch

torch.set_num_threads(1)  # the suite runs one process per core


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
