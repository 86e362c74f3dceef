"""One of two ranks, for ``test_topics_ranks.py``: ``topic_ranks_program.py FOLDER RANK``."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.topics.planted_topics import planted
from torchbnp import HDPTopicModel
from torchbnp.inference.topics import chain, epochs

COUNTS, TOPICS, _ = planted(6, 500)
CUT, LAST_SWEEP = 130, 45


def main(folder, rank):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2
    )
    own, shared = COUNTS[CUT:] if rank else COUNTS[:CUT], {"process_group": dist.group.WORLD}
    found = {
        "uneven": HDPTopicModel().fit(own, seed=0, **shared).topics,
        "empty": HDPTopicModel().fit(COUNTS if rank else [], seed=0, **shared).topics,
    }
    try:
        HDPTopicModel().fit(own * (1 - 2 * rank), **shared)
    except (ValueError, RuntimeError) as error:
        found["error"] = str(error)
    epochs.SAMPLE = 3000
    found["batches"] = HDPTopicModel().fit([own[:100], own[100:]], seed=0, **shared).topics
    torch.save(found, folder / f"{rank}.pt")

    sweep = chain.sweep

    def dying(*args):
        if rank == 1 and args[-1].step == LAST_SWEEP:
            os.kill(os.getpid(), signal.SIGKILL)
        return sweep(*args)

    chain.sweep = dying
    HDPTopicModel().fit(own, seed=0, checkpoint=folder / "fit.pt", checkpoint_every=0, **shared)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
