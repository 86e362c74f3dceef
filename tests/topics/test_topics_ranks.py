"""Two Gloo processes on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.topics.planted_topics import distances
from tests.topics.topic_ranks_program import COUNTS, TOPICS
from torchbnp import HDPTopicModel


def test_two_ranks_match_one_process_and_a_killed_fit_resumes(tmp_path):
    command = [sys.executable, "-m", "tests.topics.topic_ranks_program", str(tmp_path)]
    options = {"cwd": Path(__file__).parents[2], "stderr": subprocess.PIPE, "text": True}
    options["env"] = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    ranks = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
    try:
        errors = [rank.communicate(timeout=200)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [1, -9], errors

    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    alone = HDPTopicModel().fit(COUNTS, seed=0)
    assert alone.num_topics == len(first["batches"]) == 6
    for name in "uneven", "empty", "batches":
        assert torch.equal(first[name], second[name])
    for name in "uneven", "empty":
        assert_close(first[name], alone.topics, rtol=0, atol=1e-6)
    assert "negative count" in first["error"]
    assert "negative count" in second["error"]

    resumed = HDPTopicModel().fit(COUNTS, seed=0, checkpoint=tmp_path / "fit.pt")
    assert resumed.history[0].score == pytest.approx(alone.history[0].score)
    assert resumed.history != alone.history
    assert resumed.num_topics == 6
    assert distances(resumed, TOPICS).max() < 0.1
