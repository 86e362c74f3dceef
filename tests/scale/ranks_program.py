"""One of two ranks, for ``test_ranks.py``: ``ranks_program.py FOLDER RANK ROUND``."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from tests.planted import planted_groups
from torchbnp import DPMixture, HDPMixture
from torchbnp.inference import stream
from torchbnp.inference.search import Search

STEPS = {"warm_start": True, "moves": False, "max_steps": 5, "tolerance": 0}
CUT = 500


def data():
    """Sorted, so that the first rank has no row of some groups, and the second of others."""
    x, groups, _, _ = planted_groups([400, 300, 300, 500, 300], 5, 2, separation=6)
    order = np.argsort(-groups, kind="stable")
    return x[order], np.array(list("abcde"))[groups[order]]


def starts(x, groups):
    options = {"seed": 0, "moves": False, "max_steps": 1}
    return DPMixture().fit(x, **options), HDPMixture().fit(x, groups, **options)


def first_round(x, groups, own, shared):
    dp, hdp = starts(x, groups)
    found = {
        "dp steps": dp.fit(x[own], **STEPS, **shared),
        "hdp steps": hdp.fit(x[own], groups[own], **STEPS, **shared),
        "dp": DPMixture().fit(x[own], **shared),
        "hdp": HDPMixture().fit(x[own], groups[own], **shared),
        "alone": DPMixture().fit(x[own], seed=0),
    }
    stream._HELD_CELLS = stream._HELD_ROWS = 300
    batches = list(zip(np.array_split(x[own], 4), np.array_split(groups[own], 4), strict=True))
    found["batches"] = HDPMixture().fit(batches, **shared)
    results = {name: model.state_dict() for name, model in found.items()}
    try:
        DPMixture().fit(x[own] + (np.inf if dist.get_rank() else 0), **shared)
    except (ValueError, RuntimeError) as error:
        results["error"] = str(error)
    try:
        DPMixture().fit(x[own], restarts=1 + dist.get_rank(), **shared)
    except ValueError as error:
        results["disagreement"] = str(error)
    return results


def main(folder, rank, is_first):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / f"store-{is_first}"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    x, groups = data()
    own, shared = slice(CUT, None) if rank else slice(CUT), {"process_group": dist.group.WORLD}
    if is_first:
        torch.save(first_round(x, groups, own, shared), folder / f"{rank}.pt")

    accept, records = Search._accept, []

    def counting(search, action, state):
        records.append(action)
        if is_first and rank == 1 and len(records) == 12:
            os.kill(os.getpid(), signal.SIGKILL)
        accept(search, action, state)

    Search._accept = counting
    path = folder / ("fit.pt" if rank == 0 else "never.pt")
    model = DPMixture().fit(x[own], seed=0, checkpoint=path, checkpoint_every=0, **shared)
    torch.save(model.state_dict(), folder / f"resumed-{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "first")
