"""What every benchmark shares: its command line, timing, peak memory and tables."""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch

T = TypeVar("T")
Part = Callable[[argparse.Namespace], None]


def main(description: str | None, parts: dict[str, Part], **defaults: Any) -> None:
    """Run the parts named on the command line, or all of them. ``defaults`` add options."""
    parser = argparse.ArgumentParser(description=description)
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(parts)} (default: all)")
    parser.add_argument("--data", type=Path, default=Path("data"), help="folder of the real sets")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for name in options.parts or parts:
        print(f"\n## {name}\n", flush=True)
        parts[name](options)


def timed(work: Callable[[], T]) -> tuple[float, T]:
    """Seconds that one call takes, with all that it queues on a GPU, and its result."""
    start = _clock()
    result = work()
    return _clock() - start, result


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def best_time(work: Callable[[], Any], budget: float = 1.0) -> float:
    """The least seconds a call takes, repeating until ``budget`` seconds are spent."""
    times: list[float] = []
    while sum(times) < budget:
        times.append(timed(work)[0])
    return min(times)


def peak_memory(work: Callable[..., T], *args: Any) -> tuple[int, T]:
    """Peak resident bytes of a fresh process that runs ``work(*args)``, and its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_with_peak, work, *args).result()


def _with_peak(work: Callable[..., T], *args: Any) -> tuple[int, T]:
    result = work(*args)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, result


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print("| " + " | ".join(header) + " |\n" + "| --- " * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
