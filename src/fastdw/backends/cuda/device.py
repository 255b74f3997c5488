"""What the planner knows about a GPU."""

from functools import cache
from typing import NamedTuple

import torch

from fastdw.backends.integers import ceil_div as ceil_div

WARP = 32
# A kernel is compiled under one of these caps; each gives a whole number of warps to a scheduler.
REGISTER_CAPS = (96, 128, 168, 255)


class Device(NamedTuple):
    arch: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # Of one processor.
    threads: int = 2048  # Of one processor.
    register_margin: int = 0  # Added to each estimate of a kernel's registers.

    @property
    def block_shared_bytes(self) -> int:
        """The driver keeps 1 KiB for each block."""
        return self.shared_bytes - 1024

    def register_cap(self, estimate: int) -> int:
        """The cap to compile a kernel under. Zero if even the highest is too low."""
        return next((cap for cap in REGISTER_CAPS if cap >= estimate + self.register_margin), 0)

    def widest_cap(self, threads: int, resident: int, shared_bytes: int) -> int:
        """The highest cap that keeps so many blocks. Spare registers let loads start earlier."""
        return max(
            cap
            for cap in REGISTER_CAPS
            if self.resident_blocks(threads, cap, shared_bytes) == resident
        )

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many blocks one processor holds at a time. Zero if none fits."""
        warps = min(4 * (16384 // (WARP * round_up(registers, 8))), self.threads // WARP)
        by_shared = self.shared_bytes // (round_up(shared_bytes, 128) + 1024)
        return min(warps // (threads // WARP), by_shared, 16)


H100 = Device(90, 132, 228 * 1024)


@cache
def properties(index: int) -> Device:
    found = torch.cuda.get_device_properties(index)
    return Device(
        found.major * 10 + found.minor,
        found.multi_processor_count,
        found.shared_memory_per_multiprocessor,
        found.max_threads_per_multi_processor,
    )


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def balanced(total: int, limit: int) -> int:
    """The smallest piece that covers `total` in as few pieces as one of size `limit` does."""
    return ceil_div(total, ceil_div(total, max(limit, 1)))
