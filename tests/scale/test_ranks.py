"""Two Gloo processes on the loopback interface, with uneven shards."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.scale import ranks_program
from torchbnp import DPMixture, HDPMixture

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface"),
    pytest.mark.filterwarnings("ignore:the fit has not converged"),
]


def launch(folder, name):
    """Both ranks' exit codes and error output."""
    root = Path(__file__).parents[2]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(root)}
    ranks = [
        subprocess.Popen(
            [sys.executable, ranks_program.__file__, folder, str(rank), name],
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        errors = [rank.communicate(timeout=240)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return [rank.returncode for rank in ranks], errors


def opened(state):
    model = HDPMixture() if state["_extra_state"]["model"] == "HDPMixture" else DPMixture()
    model.load_state_dict(state)
    return model


def test_two_ranks_match_one_process_and_outlive_a_kill(tmp_path):
    codes, errors = launch(tmp_path, "first")
    assert codes == [1, -signal.SIGKILL], errors
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    x, groups = ranks_program.data()

    dp, hdp = ranks_program.starts(x, groups)
    dp.fit(x, **ranks_program.STEPS)
    hdp.fit(x, groups, **ranks_program.STEPS)
    torch.testing.assert_close(opened(first["dp steps"]).covariances, dp.covariances)
    torch.testing.assert_close(opened(first["hdp steps"]).group_weights, hdp.group_weights)

    dp, hdp = DPMixture().fit(x, seed=0), HDPMixture().fit(x, groups, seed=0)
    for name, whole in [("dp", dp), ("hdp", hdp), ("batches", hdp)]:
        model, twin = opened(first[name]), opened(second[name])
        assert torch.equal(model.means, twin.means)
        assert model.history == twin.history
        assert model.num_components == 5
        assert model.history[-1].elbo == pytest.approx(whole.history[-1].elbo, abs=0.5)
    assert opened(first["hdp"]).group_labels == list("abcde")

    # An open process group changes nothing unless it is passed.
    alone = DPMixture().fit(x[: ranks_program.CUT], seed=0)
    torch.testing.assert_close(opened(first["alone"]).means, alone.means)
    assert "rank 1 failed with ValueError: x has an infinite value" in first["error"]
    assert "the ranks differ" in second["disagreement"]

    saved = torch.load(tmp_path / "fit.pt")["progress"]
    assert saved["latest"] is not None
    codes, errors = launch(tmp_path, "second")
    assert codes == [0, 0], errors
    resumed = opened(torch.load(tmp_path / "resumed-1.pt"))
    assert resumed.history[-1].elbo == pytest.approx(dp.history[-1].elbo, abs=0.5)
    assert not (tmp_path / "never.pt").exists()


def test_a_process_group_must_be_one():
    with pytest.raises(TypeError, match="such as torch.distributed.group.WORLD"):
        DPMixture().fit([1.0, 2.0], process_group=True)
