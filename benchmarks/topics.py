"""HDPTopicModel beside tomotopy and scikit-learn: held-out scores, speed and memory."""

import gzip
import subprocess
import sys
import tempfile
import time
import warnings
from functools import cache
from os import environ
from typing import NamedTuple

import numpy as np
import pyro
import torch
from scipy import sparse

from benchmarks.harness import best_time, main, peak_memory, print_table, timed
from torchbnp import HDPTopicModel, NaturalELBO

warnings.filterwarnings("ignore", ".*(topics allowed|not converged|The training result)")

ITERATIONS = 1000  # of tomotopy's samplers


class Split(NamedTuple):
    """Nine tenths of the documents, and four fifths and one fifth of the others' tokens."""

    train: sparse.csr_array
    seen: sparse.csr_array
    held: sparse.csr_array


def as_matrix(documents, width):
    rows = np.repeat(np.arange(len(documents)), list(map(len, documents)))
    cells = np.ones(len(rows), np.float32), (rows, np.concatenate(documents))
    return sparse.csr_array(cells, (len(documents), width))


@cache
def load(data, name):
    with gzip.open(data / "topics" / name / f"{name}.ldac.gz", "rt") as file:
        bags = [np.array(line.replace(":", " ").split()[1:], int) for line in file]
    documents = [np.sort(bag[::2].repeat(bag[1::2])) for bag in bags]
    width, random = np.concatenate(documents).max() + 1, np.random.RandomState(0)
    test, train = np.split(random.permutation(len(documents)), [len(documents) // 10])
    shuffled = [random.permutation(documents[d]) for d in test]
    halves = [np.split(tokens, [int(0.8 * len(tokens))]) for tokens in shuffled if len(tokens) > 1]
    parts = [documents[d] for d in train], *zip(*halves, strict=True)
    return Split(*(as_matrix(part, width) for part in parts))


def completion(topics, prior, split):
    """Nats a held-out word, with proportions found in the same way for every system."""
    seen, held = split.seen.toarray(), split.held.toarray()
    shares = np.ones((len(seen), len(topics)))
    for _ in range(100):
        shares = prior + shares * ((seen / (shares @ topics)) @ topics.T)
    return (held * np.log(shares / shares.sum(1, keepdims=True) @ topics)).sum() / held.sum()


def score(model, split):
    weights, topics = (each.double().cpu().numpy() for each in (model.weights, model.topics))
    return completion(topics, model.group_concentration * weights, split)


def fitted(counts, truncation=100, seed=0, **options):
    return HDPTopicModel(truncation=truncation).fit(counts, seed=seed, progress=False, **options)


def tokens_of(counts):
    rows = (counts[[d]] for d in range(counts.shape[0]))
    return [list(map(str, row.indices.repeat(row.data.astype(int)))) for row in rows]


def gibbs(split, size, hierarchical=False):
    """tomotopy's seconds to train, its score and its model."""
    import tomotopy

    if hierarchical:  # its defaults score half a nat lower
        model = tomotopy.HDPModel(initial_k=size, alpha=1e4, gamma=1, eta=0.03, seed=0)
        model.optim_interval = 0
    else:
        model = tomotopy.LDAModel(k=size, eta=0.03, seed=0)
    for tokens in filter(None, tokens_of(split.train)):
        model.add_doc(tokens)
    seconds, _ = timed(lambda: model.train(ITERATIONS, workers=torch.get_num_threads()))
    live = [k for k in range(model.k) if not hierarchical or model.is_live_topic(k)]
    topics = np.full((len(live), split.train.shape[1]), model.eta)
    topics[:, list(map(int, model.used_vocabs))] = [
        model.get_topic_word_dist(k, normalize=False) for k in live
    ]
    sizes = np.asarray(model.get_count_by_topics())[live]
    prior = 10 * sizes / sizes.sum() if hierarchical else np.asarray(model.alpha, float)
    return seconds, completion(topics / topics.sum(1, keepdims=True), prior, split), model


def quality(options):
    def rows():
        cases = [("kos", 100, 3), ("ap", 100, 3), ("ap", None, 1), ("20ng", 100, 3)]
        for name, truncation, seeds in cases:
            split = load(options.data, name)
            models = [fitted(split.train, truncation, seed) for seed in range(seeds)]
            yield (
                name,
                truncation or "none",
                ", ".join(str(model.num_topics) for model in models),
                ", ".join(str(model.history[-1].sweep) for model in models),
                ", ".join(f"{score(model, split):.3f}" for model in models),
            )

    print_table(["corpus", "truncation", "topics", "sweeps", "score"], rows())


def peers(options):
    cases = [("ap", 100), ("kos", 100), ("20ng", 100)]
    rows = ((n, size, f"{gibbs(load(options.data, n), size)[1]:.3f}") for n, size in cases)
    print_table(["corpus", "topics", "tomotopy's LDA"], rows)


def routes(options):
    """Every way to train, on AP at truncation 100."""
    split = load(options.data, "ap")
    size = split.train.shape[0]

    def svi(elbo, steps, batch_size):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        model = HDPTopicModel(truncation=100)
        trainer = pyro.infer.SVI(model.model, model.guide, pyro.optim.Adam({"lr": 0.05}), elbo)
        for _ in range(steps):
            trainer.step(split.train, batch_size=batch_size)
        return model

    def stream():
        model = HDPTopicModel(truncation=100)
        for first in range(0, size, 100):
            model.partial_fit(split.train[first : first + 100], seed=first)
        return model

    ways = {
        "`partial_fit`, 100 documents at a time": stream,
        "`NaturalELBO()`, 15 full steps": lambda: svi(NaturalELBO(), 15, None),
        "`NaturalELBO()`, 50 steps of 256": lambda: svi(NaturalELBO(), 50, 256),
        "`Trace_ELBO` and Adam, 50 steps of 256": lambda: svi(pyro.infer.Trace_ELBO(), 50, 256),
    }
    models = ((name, way()) for name, way in ways.items())
    rows = ((name, model.num_topics, f"{score(model, split):.3f}") for name, model in models)
    print_table(["route", "topics", "score"], rows)


def speed(options):
    """Fits on AP at 100 topics, and then the proportions of its test documents."""
    from sklearn.decomposition import LatentDirichletAllocation

    split = load(options.data, "ap")
    fitted(split.train[:50])
    whole, model = timed(lambda: fitted(split.train))
    short = [timed(lambda n=n: fitted(split.train, max_sweeps=n)) for n in (20, 25, 30, 40, 60)]
    short = [(seconds, score(each, split)) for seconds, each in [*short, (whole, model)]]
    print(f"torchbnp's whole fit: {whole:.2f} s, score {short[-1][1]:.3f}\n")
    found = {"LDA": gibbs(split, 100), "tuned HDP": gibbs(split, 100, hierarchical=True)}

    def rows():
        for name, (seconds, target, _) in found.items():
            sooner = min((time for time, reached in short if reached >= target), default=np.inf)
            ratios = f"{seconds / sooner:.0f}", f"{seconds / whole:.1f}"
            yield name, f"{target:.3f}", f"{seconds:.1f}", f"{sooner:.2f}", *ratios

    header = ["tomotopy", "score", "s", "torchbnp to that score, s", "sooner", "whole fit, faster"]
    print_table(header, rows())

    lda, threads = found["LDA"][2], torch.get_num_threads()
    scikit = LatentDirichletAllocation(100, max_iter=5, random_state=0).fit(split.train)

    def transforms():
        for counts in split.seen[:1], split.seen, split.train:
            texts = tokens_of(counts)
            ways = [
                lambda c=counts: model.transform(c),
                lambda c=counts: scikit.transform(c),
                lambda t=texts: lda.infer(list(map(lda.make_doc, t)), workers=threads),
            ]
            own, *others = (1e3 * best_time(way, 0.5) for way in ways)
            yield len(texts), *(f"{ms:.3g}" for ms in (own, *others, min(others) / own))

    print()
    print_table(["documents", "torchbnp, ms", "scikit-learn", "tomotopy", "speed-up"], transforms())


def first_call(options):
    """A tiny fit in a new process, after imports, with an empty cache and then a full one."""
    program = (
        "import time; from torchbnp import HDPTopicModel; start = time.perf_counter(); "
        "HDPTopicModel().fit([[1, 2], [3, 1]]); print(f'{time.perf_counter() - start:.1f}')"
    )
    with tempfile.TemporaryDirectory() as folder:
        command, settings = [sys.executable, "-c", program], {**environ, "NUMBA_CACHE_DIR": folder}
        times = [subprocess.check_output(command, env=settings, text=True) for _ in range(2)]
    print_table(["compiling, s", "cached, s"], [[each.strip() for each in times]])


def fit_copies(data, copies, max_sweeps):
    split = load(data, "20ng")
    counts = sparse.vstack([split.train] * copies, "csr")
    fitted(counts[:50])
    start = time.perf_counter()
    model = fitted(counts, 200, max_sweeps=max_sweeps)
    return counts.sum(dtype=float), time.perf_counter() - start, model.num_topics


def scaling(options):
    """Twelve sweeps of copies of 20ng at 200 topics, with all the work around them."""
    runs = (fit_copies(options.data, copies, 12) for copies in (1, 3, 11))
    rows = ((f"{n:,.0f}", f"{seconds:.1f}", f"{1e6 * seconds / n:.2f}") for n, seconds, _ in runs)
    print_table(["tokens", "s", "µs a token"], rows)


def memory(options):
    """Copies of 20ng at 200 topics, for the fewest sweeps that start from a crowd."""
    peak, (tokens, _, topics) = peak_memory(fit_copies, options.data, 11, 120)
    row = f"{tokens:,.0f}", topics, f"{peak / 1e9:.2f}"
    print_table(["tokens", "topics", "peak GB"], [row])


if __name__ == "__main__":
    parts = quality, peers, routes, speed, first_call, scaling, memory
    main(__doc__, {part.__name__: part for part in parts})
