"""HDPMixture beside one pooled DPMixture, and one DPMixture for each group."""

import numpy as np
import pandas as pd
import torch
from pyro.infer import SVI
from pyro.optim import Adam
from scipy.special import logsumexp
from sklearn.metrics import adjusted_rand_score

from benchmarks.harness import best_time, main, print_table, timed
from tests.planted import planted_groups
from torchbnp import DPMixture, HDPMixture, NaturalELBO

SEEDS = range(3)
# Groups, training rows in each, components, columns, separation and group concentration.
PLANTED = [(10, 100, 5, 2, 8, 3), (10, 100, 6, 2, 3, 3), (50, 50, 10, 8, 4, 3)]
PLANTED += [(1000, 8, 6, 2, 4, 1), (20, 100, 6, 2, 4, 1000)]
MOST_APART = 50  # groups, beyond which a fit for each takes too long
SHAPES = [(100_000, 8, 20), (200_000, 2, 16), (200_000, 16, 32), (1_000_000, 8, 16)]
GROUPS = 10_000


def compared(x, groups, train, seed):
    """The three kinds of fit, and their mean log-densities of the rows not in ``train``."""
    options, test = {"seed": seed, "progress": False}, ~train
    shared = HDPMixture().fit(x[train], groups[train], **options)
    pooled = DPMixture().fit(x[train], **options)
    apart = np.nan
    if len(shared.group_labels) <= MOST_APART:
        masks = [groups == label for label in shared.group_labels]
        parts = [DPMixture().fit(x[train & m], **options).log_prob(x[test & m]) for m in masks]
        apart = torch.cat(parts).mean()
    scores = shared.log_prob(x[test], groups[test]).mean(), pooled.log_prob(x[test]).mean(), apart
    return shared, pooled, list(map(float, scores))


def planted(options):
    def row(size, rows, count, dim, separation, concentration):
        found = []
        for seed in SEEDS:
            x, groups, labels, weights = planted_groups(
                [2 * rows] * size, count, dim, seed, separation, concentration
            )
            train = pd.Series(groups).groupby(groups).cumcount().to_numpy() < rows
            shared, pooled, scores = compared(x, groups, train, seed)
            centres = np.stack([x[labels == k].mean(0) for k in np.unique(labels)])
            weights = weights[:, np.unique(labels)]
            nearest = torch.cdist(shared.means, torch.tensor(centres)).argmin(1)
            estimate = shared.group_weights.numpy() @ np.eye(len(centres))[nearest]
            squares = ((x[~train, None] - centres) ** 2).sum(-1) + dim * np.log(2 * np.pi)
            true = logsumexp(-squares / 2, 1, weights[groups[~train]]).mean()
            error = np.abs(estimate - weights).sum(1).mean() / 2
            counts = shared.num_components, pooled.num_components
            found.append([*counts, shared.group_concentration, error, *scores, true])
        found = np.array(found)
        counts = [", ".join(f"{n:.0f}" for n in column) for column in found.T[:2]]
        beta, *rest = found[:, 2:].mean(0)
        case = f"{size:,} × {rows}", count, dim, separation, concentration
        return [*case, *counts, f"{beta:.3g}", *(f"{value:.3f}" for value in rest)]

    header = ["groups × rows", "K", "D", "gap", "β", "found", "pooled finds", "learned β"]
    print_table(
        [*header, "weights' error", "HDP", "pooled", "apart", "true"], (row(*c) for c in PLANTED)
    )


def read_gvhd(folder):
    cells = pd.read_csv(folder / "grouped" / "gvhd" / "gvhd.csv")
    return cells.drop(columns="sample"), cells["sample"]


def real(options):
    folder = options.data / "grouped" / "mocap6"
    frames = pd.read_csv(folder / "sensor_data_per_tstep.csv")
    actions = pd.read_csv(folder / "actions_per_tstep.csv")["action_name"].to_numpy()
    sets = {"gvhd": (*read_gvhd(options.data), None)}
    sets["mocap6"] = frames.iloc[:, 2:], frames["seq_id"], actions

    def row(name, x, groups, labels):
        x, groups, found = x.to_numpy(float), groups.to_numpy(), []
        train = np.random.default_rng(0).random(len(x)) < 0.8
        for seed in SEEDS:
            shared, pooled, scores = compared(x, groups, train, seed)
            fits = shared.predict(x, groups), pooled.predict(x)
            aris = [np.nan if labels is None else adjusted_rand_score(labels, f) for f in fits]
            found.append([shared.num_components, pooled.num_components, *scores, *aris])
        return [name, *(f"{value:.2f}" for value in np.mean(found, 0))]

    header = ["set", "HDP's K", "pooled K", "HDP", "pooled", "apart", "HDP's ARI", "pooled ARI"]
    print_table(header, (row(name, *data) for name, data in sets.items()))


def gvhd(options):
    x, samples = read_gvhd(options.data)
    for seed in SEEDS:
        model = HDPMixture().fit(x, samples, seed=seed, progress=False)
        table = pd.DataFrame(model.means.numpy(), columns=x.columns)
        table[model.group_labels] = model.group_counts.T.numpy()
        table = table.round().astype(int).sort_values(["CD3", "CD4"], ascending=False)
        print(f"\nseed {seed}: {model.num_components} components\n")
        print_table(table.columns, table.to_numpy())


def passes(options):
    def row(rows, dim, count):
        x, groups, _, _ = planted_groups([rows // GROUPS] * GROUPS, count, dim, concentration=5)
        x, groups, fits, steps = torch.tensor(x).float(), torch.tensor(groups), [], []
        for model, data in (DPMixture(), [x]), (HDPMixture(), [x, groups]):
            model.fit(*(part[:5000] for part in data), progress=False)  # loads the compiled loops
            fits.append(timed(lambda m=model, d=data: m.fit(*d, seed=0, progress=False))[0])
            svi = SVI(model.model, model.guide, Adam({}), NaturalELBO(moves_every=None))
            steps.append(1e3 * best_time(lambda s=svi, d=data: s.step(*d), 0.5))
        cells = *steps, steps[1] / steps[0], *fits
        return [f"{rows:,}, {dim}, {count}", *(f"{cell:.3g}" for cell in cells)]

    header = ["N, D, K", "DP pass, ms", "HDP pass, ms", "ratio", "DP fit, s", "HDP fit, s"]
    print_table(header, (row(*shape) for shape in SHAPES))


if __name__ == "__main__":
    main(__doc__, {"planted": planted, "real": real, "gvhd": gvhd, "pass": passes})
