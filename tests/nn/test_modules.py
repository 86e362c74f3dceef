"""Every layer behaves as a module should."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributions import Normal

from torchbnp.nn import DensityHead, DPMixturePrior, StickBreaking

CENTRES = 10 * torch.eye(4)


def rows(clusters, size=256, device="cpu"):
    return (CENTRES[torch.randint(clusters, (size,))] + torch.randn(size, 4)).to(device)


def groups_of(x):
    return (x[:, 0] > 5).long()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 8)
        self.prior = DPMixturePrior(4, memory=256)
        self.shared = DPMixturePrior(4, num_groups=2, memory=256)
        self.sticks = StickBreaking(8, 5)
        self.head = DensityHead(8, 4, 3, covariance="full")

    def forward(self, x):
        features = self.encoder(x)
        loc, log_scale = features.chunk(2, -1)
        q = Normal(loc + x, log_scale.tanh().exp(), validate_args=False)
        sticks = self.sticks(features)
        terms = [
            self.prior.kl(q),
            -self.prior.log_prob(q.loc),
            self.shared.kl(q, groups_of(x)),
            self.sticks.kl(sticks),
            -self.head(features).log_prob(x),
        ]
        return torch.stack(terms), sticks.rsample(), q


@pytest.fixture
def network(device):
    network = Network().to(device)
    x = rows(2, device=device)
    network.prior.update(x, moves=True)
    network.shared.update(x, groups_of(x), moves=True)
    return network


def test_the_state_is_flat_and_loads_after_the_components_have_changed(network, device):
    x, file = rows(4, device=device), io.BytesIO()
    torch.save({key: value.cpu().clone() for key, value in network.state_dict().items()}, file)
    file.seek(0)
    loaded = Network().to(device)
    loaded.prior.update(x, moves=True)
    loaded.load_state_dict(torch.load(file, weights_only=True))
    assert loaded.prior.num_components == 2
    for _ in range(70):  # and both go on alike, through a step and a search
        for each in (network, loaded):
            each.prior.update(Normal(x, 0.3))
            each.shared.update(x, groups_of(x))
    assert loaded.prior.num_components == 4
    torch.testing.assert_close(loaded(x)[0], network(x)[0])


def test_a_state_carries_its_settings_and_a_wrong_one_is_refused():
    saved, loaded = DPMixturePrior(4, "diag", truncation=3), DPMixturePrior(4)
    loaded.load_state_dict(saved.state_dict())
    loaded.update(rows(4), moves=True)
    assert "'diag', num_components=3" in repr(loaded)
    with pytest.raises(ValueError, match="is for dim=2, num_groups=None, not for dim=4"):
        loaded.load_state_dict(DPMixturePrior(2).state_dict())
    with pytest.raises(ValueError, match="not the state of a torchbnp DPMixturePrior"):
        loaded.load_state_dict({"_extra_state": torch.zeros(3)})
    assert loaded.num_components == 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_independent(network, device, duplicate):
    for _ in range(33):  # so that a reading is on its way from the device
        network.prior.update(rows(2, device=device))
    x, other = rows(4, device=device), duplicate(network)
    before = network(x)[0]
    torch.testing.assert_close(other(x)[0], before)
    other.prior.update(x, moves=True)
    assert (network.prior.num_components, other.prior.num_components) == (2, 4)
    assert torch.equal(network(x)[0], before)


def test_scoring_and_evaluation_mode_change_nothing(network, device):
    x, before = rows(4, device=device), network.prior.get_extra_state()
    network(x)
    network.eval().prior.update(x, moves=True)
    assert torch.equal(before, network.prior.get_extra_state())


def test_an_update_before_the_backward_pass_is_harmless(network, device):
    x, weight = rows(4, device=device), network.encoder.weight
    (expected,) = torch.autograd.grad(network(x)[0].sum(), weight)
    terms, _, q = network(x)
    with torch.inference_mode():
        network.prior.update(q, moves=True)
    torch.testing.assert_close(torch.autograd.grad(terms.sum(), weight)[0], expected)
    network(x)[0].sum().backward()
    assert not list(network.prior.parameters())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_casts_and_moves_keep_the_state(network, device, dtype):
    x = rows(2)
    before = network.prior.log_prob(x.to(device)).cpu()
    network.to("cpu", dtype)
    torch.testing.assert_close(network.prior.log_prob(x), before)
    terms, weights, q = network(x.to(dtype))
    assert terms.dtype == weights.dtype == torch.promote_types(dtype, torch.float32)
    assert network.prior.sample(2).dtype == dtype
    network.prior.update(q, moves=True)
    network.to(device).prior.update(x.to(device), moves=True)


def test_a_prior_built_on_the_meta_device_works_once_it_is_placed(device):
    with torch.device("meta"):
        prior = DPMixturePrior(4, num_groups=2)
    x = rows(2, device=device)
    prior.to_empty(device=device).update(x, groups_of(x), moves=True)
    assert prior.num_components == 2


def test_autocast_leaves_densities_and_statistics_accurate(network, device):
    x = rows(2, device=device)
    exact, far = network(x)[0], 100 + torch.randn(256, 4, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        terms, weights, _ = network(x)
        for _ in range(35):
            network.prior.update(far, moves=None if _ else True)
        assert network.prior.log_prob(far).mean().item() == pytest.approx(-5.7, abs=0.3)
    terms.sum().backward()
    assert terms.dtype == weights.dtype == torch.float32
    torch.testing.assert_close(terms.mean(1), exact.mean(1), rtol=0.03, atol=0.03)
    torch.testing.assert_close(network.prior.covariances[0].cpu(), torch.eye(4), atol=0.3, rtol=0)


def test_one_whole_graph_serves_through_moves(network, device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(network, backend=counter, fullgraph=True)
    for clusters in (3, 4):
        x = rows(clusters, device=device)
        (terms, weights, _), expected = compiled(x), network(x)[0]
        torch.testing.assert_close(terms, expected)
        network.prior.update(x, moves=True)
        network.shared.update(x, groups_of(x), moves=True)
        assert network.prior.num_components == network.shared.num_components == clusters
        (terms.sum() + weights[:, 0].sum()).backward()
    assert counter.frame_count == 1


def test_an_update_may_be_inside_a_compiled_function():
    prior = DPMixturePrior(4)

    @torch.compile(backend="eager")
    def step(z):
        prior.update(z + 1)
        return prior.log_prob(z)

    for _ in range(20):
        step(rows(3))
    assert prior.num_components == 3


@pytest.mark.parametrize("size", [64, 4096])
def test_a_step_without_moves_never_waits_for_the_gpu(network, device, size):
    if device.type != "cuda":
        pytest.skip("only a GPU can be waited for")
    x, before = rows(2, size, device), network.prior.means
    try:
        for step in range(110):
            torch.cuda.set_sync_debug_mode("error" if step > 35 else "default")  # kernels compile
            terms, weights, q = network(x)
            (terms.sum() + weights[:, 0].sum()).backward()
            network.prior.update(q, moves=False)
            network.shared.update(q, groups_of(x), moves=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(before, network.prior.means)


def test_a_state_of_format_1_opens_and_trains_on():
    saved, network = torch.load(Path(__file__).parent / "format-1.pt", weights_only=True), Network()
    network.load_state_dict(saved["state"])
    torch.testing.assert_close(network(saved["x"])[0], saved["terms"])
    for _ in range(40):
        network.prior.update(saved["x"] + 1)
        network.shared.update(saved["x"] + 1, groups_of(saved["x"]))
    assert network.prior.num_components == network.shared.num_components == 2
    assert network.prior.log_prob(saved["x"] + 1).mean() > -7
