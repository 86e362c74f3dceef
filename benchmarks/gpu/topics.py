"""HDPTopicModel beside tomotopy's LDA on all of the host's cores."""

import torch

from benchmarks.gpu.floor import rates
from benchmarks.harness import print_table, timed
from benchmarks.topics import gibbs, load, score
from torchbnp import HDPTopicModel
from torchbnp.ops.topics import LANES

TOPICS = 200


def fit(options):
    """On 20ng. The floor reads and writes each entry's responsibilities once a sweep."""
    if not (path := options.data / "topics" / "20ng").exists():
        print(f"{path} is missing; see --data")
        return
    split = load(options.data, "20ng")
    split = split._replace(train=split.train[: int(options.scale * split.train.shape[0])])
    model = HDPTopicModel(truncation=TOPICS).to(options.device)
    model.fit(split.train, seed=0, max_sweeps=12, progress=False)  # compiles
    seconds, _ = timed(lambda: model.fit(split.train, seed=0, progress=False))
    size = model.history[-1].sweep * split.train.nnz * (8 * LANES + 8)
    floor = rates(options.device).floor(torch.float32, 0, size)
    peer, peer_score, _ = gibbs(split, TOPICS)
    rows = [
        ["torchbnp", f"{seconds:.2f}", f"{floor:.3f}", f"{score(model, split):.3f}"],
        ["tomotopy's LDA", f"{peer:.1f} ({peer / seconds:.1f}×)", "", f"{peer_score:.3f}"],
    ]
    print_table(["system", "fit, s", "floor, s", "nats a held-out word"], rows)
