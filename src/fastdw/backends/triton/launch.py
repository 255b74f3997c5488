"""A kernel launch, described without Triton."""

from types import SimpleNamespace
from typing import NamedTuple

import torch

from fastdw.problem import Axis


class Gpu(NamedTuple):
    """What the tile rules know about a device."""

    processors: int
    warp: int = 32
    stages: int = 3  # Of a channels_last walk. More than one needs asynchronous copies.
    threads: int = 128  # Of a stencil program.


class Usage(NamedTuple):
    """What one thread of a compiled kernel needs. Zero stands for unknown."""

    registers: int = 0
    spills: bool = False


class Constants(SimpleNamespace):
    """A kernel's `K`: numbers, strings, tuples of them and further `Constants`."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


class Launch(NamedTuple):
    kernel: str  # Its module in `kernels` and its name, such as "banded.spread".
    programs: int
    pointers: tuple[torch.dtype, ...]
    sizes: tuple[int, ...]
    constants: Constants
    reach: int  # No offset or index that matters is larger.
    warps: int = 4
    stages: int = 1
    registers: int = 0  # The most for a thread; zero leaves it to the compiler.

    @property
    def code(self) -> "Launch":
        """The same for all launches that share a binary."""
        return self._replace(programs=0, sizes=(0,) * len(self.sizes), reach=2**31 * self.is_wide)

    @property
    def relaxed(self) -> "Launch":
        """What to compile instead if this spills, as the compiler may to keep more threads."""
        return self._replace(registers=255)

    @property
    def is_wide(self) -> bool:
        """Whether it needs 64-bit offsets. A tile may overhang its tensor."""
        return self.reach >= 2**31 - 2**24


def window(axis: Axis) -> Constants:
    return Constants(
        taps=axis.taps, stride=axis.stride, dilation=axis.dilation, padding=axis.padding
    )
