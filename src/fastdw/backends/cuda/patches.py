"""Chooses what one thread of a tiled kernel computes. csrc/cuda/tiling.cuh defines the terms."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from fastdw.activations import CODES
from fastdw.backends.cuda.device import ceil_div, round_up
from fastdw.backends.cuda.source import TYPE_NAMES, Config
from fastdw.problem import Axis, Problem

MAX_TAPS = 49
MAX_MULTIPLY_ADDS = 3200  # Of one unrolled patch: 50 KB of code.
MAX_WINDOW = 64
MAX_SPAN_AREA = 121  # Beyond it, a dilated filter's tile is mostly halo.
MAX_UNROLLED = 14000  # Window positions x taps; the compiler leaves longer loops rolled.
MAX_SIZE = 2**26  # Keeps every position along an axis, and a pixel's bytes, well within 32 bits.
SHORT_AXIS = 8  # Up to here a patch may span the axis, and then skips the padding.
LONG_AXIS = 64  # From here the patch no longer depends on the size, and so neither does the code.
TILE_SLOTS = 150  # What a thread spends on each tile besides its patch, as read from the SASS.


class Reach(NamedTuple):
    """`Axis` in tiling.cuh."""

    backward: bool
    taps: int
    stride: int
    dilation: int
    padding: int
    patch: int
    offset: int
    window: int
    exact: bool

    @property
    def step(self) -> int:
        return self.patch // self.stride if self.backward else self.patch * self.stride

    @property
    def own(self) -> "Reach":
        return Reach(False, 1, 1, 1, 0, self.patch, 0, self.patch, False)

    @property
    def forward(self) -> "Reach":
        """The forward patch of the outputs that this backward patch lies over."""
        window = self.patch - self.stride + (self.taps - 1) * self.dilation + 1
        return self._replace(backward=False, patch=self.step, offset=-self.padding, window=window)

    @property
    def ring(self) -> int:
        """How many patch positions are being summed at one time."""
        span = (self.taps - 1) * self.dilation + 1
        live = span + self.stride - 1 if self.backward else ceil_div(span, self.stride)
        return min(self.patch, live)

    @property
    def cpp(self) -> str:
        return f"Axis<{', '.join(f'{value:d}' for value in self)}>"


@lru_cache(maxsize=1024)
def _meetings(reach: Reach) -> int:
    """How many pairs of a patch position and a window position a tap joins."""
    sources = range(reach.offset, reach.offset + reach.window)
    outputs, inputs = (sources, range(reach.patch))[:: 1 if reach.backward else -1]
    return sum(
        output * reach.stride + tap * reach.dilation - reach.padding in inputs
        for output, tap in product(outputs, range(reach.taps))
    )


def owned_size(axis: Axis, backward: bool) -> int:
    """What patches must cover. Backward, that includes a place for each output's bias term."""
    return max(axis.size, axis.out * axis.stride) if backward else axis.out


def _reaches(axis: Axis, backward: bool, lengths: tuple[int, ...], short: int) -> list[Reach]:
    size, stride = owned_size(axis, backward), axis.stride
    unit = stride if backward else 1
    patches = {round_up(length, unit) for length in lengths}
    if size <= max(short, 1):
        patches = {patch for patch in patches if patch < size} | {round_up(size, unit)}
    found = []
    for patch in sorted(patches):
        if backward:
            first = ceil_div(axis.padding - axis.span + 1, stride)
            last = (patch - 1 + axis.padding) // stride
        else:
            first, last = -axis.padding, (patch - 1) * stride + axis.span - 1 - axis.padding
        exact = size <= min(patch, short)
        if exact:
            first, last = 0, min(last, (axis.out if backward else axis.size) - 1)
        if last - first < MAX_WINDOW:
            geometry = (axis.taps, stride, axis.dilation, axis.padding)
            found.append(Reach(backward, *geometry, patch, first, last - first + 1, exact))
    return found


class Patch(NamedTuple):
    vec: int
    multiplier: int
    rows: Reach
    columns: Reach

    @property
    def filters(self) -> int:
        return self.vec * self.multiplier

    @property
    def pixels(self) -> int:
        return self.rows.patch * self.columns.patch

    @property
    def window(self) -> int:
        return self.rows.window * self.columns.window

    @property
    def overlap(self) -> float:
        """How often each element of the source is read."""
        return self.window / (self.rows.step * self.columns.step)

    @property
    def weights(self) -> int:
        return self.filters * self.rows.taps * self.columns.taps

    @property
    def source_vec(self) -> int:
        return self.filters if self.rows.backward else self.vec

    @property
    def owned_vec(self) -> int:
        return self.vec if self.rows.backward else self.filters

    @property
    def multiply_adds(self) -> int:
        meetings = _meetings(self.rows) * _meetings(self.columns)
        return self.filters * meetings * (1 + self.rows.backward)

    def slots(self, channels_last: bool) -> float:
        """Instructions for one patch: a read, a conversion and a write for each element."""
        backward = self.rows.backward
        reads = self.window * (1 + self.source_vec if channels_last else 2 * self.source_vec)
        if backward:
            reads += self.window + self.pixels * (1 + self.vec)
        writes = self.pixels * (3 + self.owned_vec / 2 if channels_last else 3 * self.owned_vec)
        return self.multiply_adds + reads + writes

    def registers(self, channels_last: bool, sums: int = 1) -> int:
        """An estimate for one or two kinds of sums; `runtime.unspilled` has the last word."""
        resident = (
            self.weights + self.filters + self.rows.ring * self.columns.patch * self.owned_vec
        )
        row = min(self.columns.window, 16) * (self.source_vec + (not channels_last))
        return resident * sums + row + 36

    def config(self, problem: Problem) -> Config:
        return {
            "T": TYPE_NAMES[problem.dtype],
            "Rows": self.rows.cpp,
            "Columns": self.columns.cpp,
            "kVec": self.vec,
            "kMultiplier": self.multiplier,
            "kComposed": problem.options.D.depth if problem.options.D else 0,
            "P": TYPE_NAMES[problem.dtype_of("D")],
            "kInputActivation": CODES[problem.options.input_activation],
        }


def is_addressable(problem: Problem) -> bool:
    """Whether positions, and the strides of the axes that take steps, fit in 32 bits."""
    return all(
        size < MAX_SIZE and (size == 1 or stride * problem.dtype.itemsize < 2**31)
        for shape in (problem.input_shape, problem.output_shape)
        for size, stride in zip(shape, problem.strides(shape), strict=True)
    )


def is_tileable(problem: Problem) -> bool:
    """Whether the filters fit in registers, and each window touches the image."""
    pixel_bytes = problem.channels * problem.dtype.itemsize
    return (
        problem.taps <= MAX_TAPS
        and problem.height.span * problem.width.span <= MAX_SPAN_AREA
        and (pixel_bytes % 4 == 0 or not problem.channels_last)  # The least async copy.
        and problem.multiplier in (1, 2, 4)
        and is_addressable(problem)
        and all(axis.padding < axis.span and axis.stride <= 4 for axis in problem.axes)
    )


def candidates(problem: Problem, backward: bool, exact: bool = True) -> Iterator[Patch]:
    """Every patch that the kernels can take for this problem, fastest first."""
    size, channels_last = problem.dtype.itemsize, problem.channels_last
    # Neighbouring channels-first threads hit different banks if a patch is an odd count of words.
    widths: tuple[int, ...]
    if problem.height.size > 1:
        widths, short = (1, 2, 4, 5, 7) if channels_last else (2, 3, 5, 6, 7), SHORT_AXIS
    else:
        widths, short = (4, 8, 16) if channels_last else (7, 14, 30) if size == 2 else (7, 15), 0
    vecs = [
        vec
        for vec in ((1, 2, 4) if channels_last else (1,))
        if problem.channels % vec == 0 and vec * problem.multiplier * size <= 16
    ]
    patches = [
        Patch(vec, problem.multiplier, rows, columns)
        for vec, rows, columns in product(
            vecs,
            _reaches(problem.height, backward, (2, 4, 5, 7, 8, 14), SHORT_AXIS * exact),
            _reaches(problem.width, backward, widths, short * exact),
        )
    ]

    def slots_per_element(patch: Patch) -> float:
        waste = math.prod(
            round_up(size, reach.patch) / size
            for axis, reach in ((problem.height, patch.rows), (problem.width, patch.columns))
            if (size := owned_size(axis, backward)) < LONG_AXIS and problem.height.size > 1
        )
        return waste * (patch.slots(channels_last) + TILE_SLOTS) / (patch.pixels * patch.vec)

    fitting = (
        patch
        for patch in patches
        if patch.multiply_adds <= MAX_MULTIPLY_ADDS and patch.window * problem.taps <= MAX_UNROLLED
    )
    yield from sorted(fitting, key=slots_per_element)
