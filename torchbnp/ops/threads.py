"""Running Numba's parallel loops on torch's threads."""

import threading
from collections.abc import Callable
from typing import Any

import numba
import torch

_LOCK = threading.Lock()  # Numba's portable thread pool aborts if two threads enter it


def run_parallel(kernel: Callable[..., Any], *args: Any) -> Any:
    """Call ``kernel(threads, *args)``, a ``parallel=True`` function, on torch's thread count.

    The kernel must not enter ``prange`` when ``threads`` is 1: that is how a forked
    ``DataLoader`` worker runs, and OpenMP does not survive a fork.
    """
    threads = torch.get_num_threads()
    with _LOCK:
        before = numba.get_num_threads()
        try:
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
            return kernel(threads, *args)
        finally:
            numba.set_num_threads(before)
            # Numba's start-up resets the count of the OpenMP runtime that it shares with torch.
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
