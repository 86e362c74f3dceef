"""A whole fit: starts, a rehearsal on a sample of large data, restarts and progress."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor
from tqdm import tqdm

from torchbnp.inference.merge import OVERLAPPING
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.moves import Moves
from torchbnp.inference.rows import Rows
from torchbnp.inference.search import Components, Record, Search, Settings
from torchbnp.inference.start import start
from torchbnp.inference.sweep import local_pass

_USUAL_ROWS = 2**14
_ROWS_PER_STATISTIC = 32
_GROWTH = 8
_QUIET_SECONDS = 5


def fit(
    mixture: Mixture,
    rows: Rows,
    warm: Components | None,
    settings: Settings,
    restarts: int,
    generator: torch.Generator,
    progress: bool,
) -> Search:
    """The best of several searches, each on its own copy of ``mixture``."""
    with tqdm(desc="fit", unit=" steps", delay=_QUIET_SECONDS, disable=not progress) as bar:

        def report(record: Record) -> None:
            status = f"{record.num_components} components, ELBO {record.elbo:,.1f}"
            bar.set_postfix_str(status, refresh=False)
            bar.update()

        def search(mixture: Mixture) -> Search:
            if warm is not None and settings.moves:
                mixture.family.coarsen()
            first = rehearse(mixture, rows, settings, generator, report) if warm is None else warm
            return Search(mixture, rows, first, settings, Moves(generator), report).run()

        searches = (search(copy.deepcopy(mixture)) for _ in range(restarts))
        return max(searches, key=lambda search: search.objective)


def rehearse(
    mixture: Mixture,
    rows: Rows,
    settings: Settings,
    generator: torch.Generator,
    report: Callable[[Record], None] = lambda record: None,
) -> Components:
    """Start afresh, and search large data on growing samples."""
    components = start(mixture, rows, generator)
    size = _first_rehearsal(mixture, rows, components.table, generator)
    while settings.moves and 2 * size < len(rows):
        sample = rows.sample(size, generator)
        share = sample.mass / rows.mass
        search = Search(
            mixture, sample, components.scaled(share), settings, Moves(generator), report
        )
        components = search.run(refine=False).components.extrapolated(mixture, 1 / share)
        size *= _GROWTH
    return components


def _first_rehearsal(
    mixture: Mixture, rows: Rows, table: Tensor, generator: torch.Generator
) -> int:
    """The size of the first of the growing samples on which large data is searched.

    Samples make passes cheap. They also heal a cluster that the start has cut into many
    overlapping pieces: on few rows each merge of two gains, while on many it loses at first.
    """
    small = _ROWS_PER_STATISTIC * mixture.width(table)
    if small >= min(_USUAL_ROWS, len(rows) // 2):
        return _USUAL_ROWS
    sample = rows.sample(small, generator)
    entropy = local_pass(mixture, sample, mixture.posterior(table), len(table)).entropy
    return small if entropy > OVERLAPPING * sample.mass else _USUAL_ROWS
