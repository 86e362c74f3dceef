"""Two processes under DistributedDataParallel keep one prior."""

import os
import subprocess
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributions import Normal
from torch.nn.parallel import DistributedDataParallel

from torchbnp.nn import DPMixturePrior


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(4))
        self.prior = DPMixturePrior(4, num_groups=2)

    def forward(self, x, group):
        q = Normal(x + self.shift, 0.3)
        self.prior.update(q, group)
        return self.prior.kl(q, group).mean()


def train(rank, folder):
    """Each process has its own seed, batch size, group and clusters."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    network = Network()
    parallel, history = DistributedDataParallel(network), []
    optimizer = torch.optim.SGD(network.parameters(), 1e-3)
    for step in range(180):
        size = 40 + 30 * rank
        labels = torch.randint(2, (size,)) + rank + (rank == 1 and step > 85)
        optimizer.zero_grad()
        parallel(10 * torch.eye(4)[labels] + torch.randn(size, 4), rank).backward()
        optimizer.step()
        prior = network.prior
        history.append([prior.component_ids, prior.means, prior.covariances, prior.group_weights])
    checkpoint = [prior.state_dict()]
    dist.broadcast_object_list(checkpoint)
    prior.load_state_dict(checkpoint[0])
    prior.update(10 * torch.eye(4)[labels] + torch.randn(size, 4), rank, moves=True)
    assert rank == 0 or prior._tracker.window.rows == size  # the saved rows are held once
    torch.save(history, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_all_ranks_keep_the_same_prior_and_make_the_same_moves(tmp_path):
    program = "import runpy, sys, pathlib as p; runpy.run_path(sys.argv[1])['train']"
    program += "(int(sys.argv[2]), p.Path(sys.argv[3]))"
    command = [sys.executable, "-c", program, __file__]
    ranks = [subprocess.Popen([*command, str(rank), tmp_path]) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert [len(first[step][0]) for step in (0, 80, -1)] == [1, 3, 4]
    _, means, _, weights = first[-1]
    expected = torch.tensor([[0.5, 0.5, 0, 0], [0, 0, 0.5, 0.5]])
    torch.testing.assert_close(weights[:, means.argmax(0)], expected, atol=0.06, rtol=0)
