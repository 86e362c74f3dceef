"""Mixtures of data that does not fit: a capped heap, streams, and the traffic between ranks."""

import os
import resource
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch.distributed as dist
from sklearn.metrics import adjusted_rand_score

from benchmarks.harness import main, peak_memory, print_table, timed
from tests.planted import planted, planted_groups, separated_centres
from torchbnp import DPMixture, HDPMixture
from torchbnp.inference import ranks

CAP, FILE_ROWS, FILE_COLUMNS, FILE_CLUSTERS = 10**9, 25_000_000, 32, 5
# Columns, rows in each of the 20 clusters, and rows in a batch.
STREAMS = [(2, 100, 10), (2, 2000, 500), (8, 1000, 250), (32, 1000, 1000), (8, 20_000, 30_000)]


def fit_under_the_cap(folder, is_grouped):
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    data = [np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("x", "groups")]
    model = HDPMixture() if is_grouped else DPMixture()
    return model.fit(*data[: 1 + is_grouped], seed=0, progress=False).num_components


def memory(options):
    rng = np.random.default_rng(0)
    centres = separated_centres(FILE_CLUSTERS, FILE_COLUMNS, 8, rng).astype(np.float32)
    with tempfile.TemporaryDirectory() as name:
        folder, shape = Path(name), (FILE_ROWS, FILE_COLUMNS)
        x = np.lib.format.open_memmap(folder / "x.npy", "w+", np.float32, shape)
        for n, part in enumerate(np.split(x, 100)):  # one cluster after another
            part[:] = (
                rng.standard_normal(part.shape, np.float32) + centres[n * FILE_CLUSTERS // 100]
            )
        x.flush()
        np.save(folder / "groups.npy", np.arange(FILE_ROWS) // 10_000)
        rows = (
            [
                kind,
                x.nbytes / 1e9,
                CAP / 1e9,
                peak_memory(fit_under_the_cap, folder, kind == "HDP")[1],
            ]
            for kind in ("DP", "HDP")
        )
        print_table(["model", "file, GB", "cap, GB", f"found of {FILE_CLUSTERS}"], rows)


def follow(x, size, seed):
    model = DPMixture()
    for start in range(0, len(x), size):
        model.partial_fit(x[start : start + size], seed=seed)
    return model


def stream(options):
    def row(dim, rows, size):
        counts, aris = [], []
        for seed in range(3):
            x, labels = planted([rows] * 20, dim, seed)
            model = follow(x[np.argsort(labels)], size, seed)
            counts.append(str(model.num_components))
            aris.append(adjusted_rand_score(labels, model.predict(x)))
        return [dim, f"{rows:,}", f"{size:,}", ", ".join(counts), f"{min(aris):.3f}"]

    header = ["D", "rows in a cluster", "batch", "found", "least ARI"]
    print_table(header, (row(*case) for case in STREAMS))


def throughput(options):
    x = planted([50_000] * 20, 16)[0].astype(np.float32)
    follow(x[:10_000], 5000, 0)
    rows = (
        [f"{size:,}", f"{len(x) / timed(lambda size=size: follow(x, size, 0))[0]:,.0f}"]
        for size in (1000, 10_000, 100_000)
    )
    print_table(["batch", "rows a second"], rows)


def traffic(options):
    """What one rank hands to the collectives, which is the same however many ranks there are."""

    def row(model, count, dim, groups):
        x, labels, _, _ = planted_groups(
            [200_000 // groups] * groups, count, dim, concentration=20 if groups > 1 else 1e4
        )
        data = [x.astype(np.float32), labels][: 1 + (groups > 1)]
        shared = {"process_group": dist.group.WORLD, "seed": 0, "progress": False}
        with (
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
            mock.patch.object(
                ranks.Ranks, "_unpack", autospec=True, side_effect=ranks.Ranks._unpack
            ) as unpack,
        ):
            model.fit(*data, **shared)
        sums = [call.args[0].nbytes for call in reduce.call_args_list]
        others = sum(len(call.args[1]) for call in unpack.call_args_list)
        case = f"{model.num_components}, {dim}, {groups:,}"
        return [case, f"{sums[-1]:,}", len(sums), f"{sum(sums) / 1e6:.1f}", f"{others / 1e6:.1f}"]

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group(
            "gloo", store=dist.FileStore(f"{folder}/store", 1), rank=0, world_size=1
        )
        cases = [(DPMixture(), 16, 2, 1), (DPMixture(), 64, 32, 1), (HDPMixture(), 32, 16, 10_000)]
        header = ["K, D, G", "a step, bytes", "sums in a fit", "their MB", "other MB"]
        print_table(header, (row(*case) for case in cases))
        dist.destroy_process_group()


if __name__ == "__main__":
    main(
        __doc__, {"memory": memory, "stream": stream, "throughput": throughput, "traffic": traffic}
    )
