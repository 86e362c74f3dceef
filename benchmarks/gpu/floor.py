"""What the device can do at best, measured."""

from functools import cache
from typing import NamedTuple

import torch

from benchmarks.harness import best_time, print_table


class Rates(NamedTuple):
    """Flops a second in matrix products, and bytes read or written a second."""

    float32: float
    float64: float
    bandwidth: float

    def floor(self, dtype: torch.dtype, flops: float, size: float) -> float:
        """The least seconds for so many flops and so many bytes."""
        rate = self.float32 if dtype == torch.float32 else self.float64
        return max(flops / rate, size / self.bandwidth)


@cache
def rates(device: torch.device) -> Rates:
    """A float32 product may be taken as it is, or as three in TF32."""
    side = 512 if device.type == "cpu" else 8192

    def products(dtype: torch.dtype, precision: str = "highest") -> float:
        a = torch.randn(side, side, dtype=dtype, device=device)
        torch.set_float32_matmul_precision(precision)
        a @ a
        seconds = best_time(lambda: a @ a, 0.1)
        torch.set_float32_matmul_precision("highest")
        return 2 * side**3 / seconds

    source, target = torch.randn(2, 4 * side**2, device=device)
    bandwidth = 2 * source.nbytes / best_time(lambda: target.copy_(source), 0.1)
    single = max(products(torch.float32), products(torch.float32, "high") / 3)
    return Rates(single, products(torch.float64), bandwidth)


def report(options):
    name = torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else "CPU"
    header = ["device", "float32, TFLOP/s", "float64, TFLOP/s", "memory, TB/s"]
    print_table(header, [[name, *(f"{rate / 1e12:.3g}" for rate in rates(options.device))]])
