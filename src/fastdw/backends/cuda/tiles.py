"""Arranges patches into a block's tile, and lays the tile out in shared memory."""

import math
from collections.abc import Iterable
from functools import cached_property, partial
from typing import NamedTuple

from fastdw.backends.cuda.device import WARP, Device, balanced, ceil_div, round_up
from fastdw.backends.cuda.patches import Patch, Reach, owned_size
from fastdw.backends.cuda.source import TYPE_NAMES, Launch
from fastdw.backends.cuda.structs import Point, Tiling, View, divisor
from fastdw.problem import Problem

LINE = 16  # Bytes of the widest access.
SECTOR = 32  # Bytes that L2 moves at a time.
# The cost model counts cycles of one processor. It ranks tiles; it does not predict times.
SLOTS_PER_CYCLE = 4
L2_BYTES_PER_CYCLE = 24
LATENCY_CYCLES = 600  # Of device memory: a block has only its next tile in flight.
PIECE_SLOTS, RUN_SLOTS = 8, 45  # For one copy, and for finding a run or a column of copies.


SHORTLIST_KERNELS = 2


class Tile(NamedTuple):
    """How many images, lanes and patches a block takes, out of `extent`."""

    extent: Point
    counts: Point
    inner_lanes: int
    threads: int

    @property
    def slices(self) -> int:
        return ceil_div(self.extent.channel, self.counts.channel)

    @property
    def tiles(self) -> int:
        """Of one slice."""
        return math.prod(map(ceil_div, self.extent, self.counts)) // self.slices

    def tiling(self, parts: int) -> Tiling:
        counts, extent = self.counts, self.extent
        divisors = (
            *(self.inner_lanes, counts.column, counts.row, counts.image, self.slices),
            *(ceil_div(extent.column, counts.column), ceil_div(extent.row, counts.row)),
        )
        return Tiling._make((extent, counts.channel, *map(divisor, divisors), parts, self.tiles))

    def conflicts(self, steps: Point, words: int) -> int:
        """The cycles of one access by the first warp, whose places lie `steps` bytes apart."""
        counts, inner = self.counts, self.inner_lanes
        addresses = [0]
        for size, step in (  # The order of `Tiling::place`.
            (inner, steps.channel),
            (counts.column, steps.column),
            (counts.row, steps.row),
            (counts.image, steps.image),
            (counts.channel // inner, steps.channel * inner),
        ):
            repeats = range(min(size, ceil_div(WARP, len(addresses))))
            addresses = [address + i * step for i in repeats for address in addresses][:WARP]
        banks = [0] * WARP
        for word in {address // 4 + i for address in addresses for i in range(words)}:
            banks[word % WARP] += 1
        return max(banks)


def extent_of(problem: Problem, patch: Patch) -> Point:
    backward = patch.rows.backward
    return Point(
        problem.batch,
        problem.channels // patch.vec,
        ceil_div(owned_size(problem.height, backward), patch.rows.patch),
        ceil_div(owned_size(problem.width, backward), patch.columns.patch),
    )


def arrangements(extent: Point, lanes: int, groups: int) -> list[Point]:
    """Ways to spread this many groups over columns, rows and, if they hold a plane, images."""
    found = []
    for columns in {balanced(extent.column, groups >> halvings) for halvings in range(5)}:
        rows = balanced(extent.row, groups // columns)
        images = balanced(extent.image, groups // (extent.row * extent.column))
        found.append(Point(images, lanes, rows, columns))
    return sorted(found)


def pitch_apart(length: int, stride: int, line: int) -> int:
    """A pitch with the stride's phase, whose runs never share a piece of `line` elements."""
    pitch = length + line - 1 + (stride - length - line + 1) % line
    return pitch + line if pitch % (2 * line) == 0 else pitch  # Spreads the banks.


class Operand:
    """One tensor's part of a tile: `Operand` in patch.cuh, with its cost."""

    def __init__(
        self,
        problem: Problem,
        tile: Tile,
        shape: Point,
        vec: int,
        rows: Reach,
        columns: Reach,
        gap: int = 0,
        stored: int = 0,
    ) -> None:
        """Channels last, `gap` bytes follow each pixel. A slice's tensor has `stored` channels."""
        self._stored = stored or shape.channel
        self._problem, self._tile, self._vec, self._shape = problem, tile, vec, shape
        self._size, self._reaches = problem.dtype.itemsize, (rows, columns)
        counts = tile.counts
        self.box = Point(
            counts.image,
            counts.channel * vec,
            (counts.row - 1) * rows.step + rows.window,
            (counts.column - 1) * columns.step + columns.window,
        )
        self._run_planes = self._run_rows = self._team = 1
        self._traffic = self._slots = 0.0
        if problem.channels_last:
            self._lay_out_pixels(gap // self._size)
        else:
            self._lay_out_runs()

    def _lay_out_pixels(self, gap: int) -> None:
        box, size = self.box, self._size
        self._piece = math.gcd(
            math.gcd(self._shape.channel, self._stored, box.channel) * size, LINE
        )
        row = box.column * (box.channel + gap)
        self._pitch = Point(box.row * row, 1, row, box.channel + gap)
        self.bytes = round_up(box.image * box.row * row * size, LINE)
        pixels = box.image * min(box.row, self._shape.row) * min(box.column, self._shape.column)
        if box.channel == self._stored:
            self._traffic = pixels * box.channel * size
        else:
            self._traffic = pixels * self._run_traffic(box.channel, self._stored)
        self._slots = self.bytes / self._piece * (PIECE_SLOTS + RUN_SLOTS / box.row)

    def _lay_out_runs(self) -> None:
        shape, size, tile = self._shape, self._size, self._tile
        line = LINE // size
        # Where a tile spans an axis, its box takes all of it, and the pieces lie end to end.
        box = self.box
        whole_rows = tile.counts.column >= tile.extent.column
        whole_planes = whole_rows and tile.counts.row >= tile.extent.row
        if whole_rows:
            box = box._replace(column=max(box.column, shape.column - self._reaches[1].offset))
        if whole_planes:
            box = box._replace(row=max(box.row, shape.row - self._reaches[0].offset))

        apart = partial(pitch_apart, line=line)
        plane_stride = shape.row * shape.column
        row = shape.column if whole_rows else apart(box.column, shape.column)
        plane_length = (box.row - 1) * row + box.column
        plane = plane_stride if whole_planes else apart(plane_length, plane_stride)
        image_length = (box.channel - 1) * plane + plane_length
        image = apart(image_length, self._stored * plane_stride)
        self.box, self._pitch = box, Point(image, plane, row, 1)
        self.bytes = round_up(((box.image - 1) * image + image_length + line - 1) * size, LINE)

        self._run_rows = 1 if whole_rows else box.row
        self._run_planes = 1 if whole_planes else box.channel
        runs = box.image * self._run_planes * self._run_rows
        elements = box.image * box.channel * min(box.row, shape.row) * min(box.column, shape.column)
        pieces = ceil_div(elements // runs + line - 1, line)
        # Teams take one run each where they can, but are wide enough to fill a pair of sectors.
        self._team = 1 << (max(tile.threads // runs, min(pieces, 4)).bit_length() - 1)
        self._traffic = runs * self._run_traffic(ceil_div(elements, runs), 1)
        self._slots = runs * (round_up(pieces, self._team) * PIECE_SLOTS + self._team * RUN_SLOTS)

    def _run_traffic(self, length: int, stride: int) -> float:
        """A run's bytes, the sectors that it shares, and one more for breaking DRAM's stride."""
        aligned = math.gcd(length * self._size, stride * self._size, SECTOR)
        return length * self._size + 2 * SECTOR - aligned

    @property
    def layout(self) -> str:
        """The C++ type that moves this operand."""
        dtype = TYPE_NAMES[self._problem.dtype]
        if self._problem.channels_last:
            return f"ChannelsLast<{dtype}, {self.box.channel}, {self._piece}>"
        return f"ChannelsFirst<{dtype}>"

    @property
    def zero_bytes(self) -> int:
        """The row of zeros that a channels-first window reads in place of padding rows."""
        window = self._reaches[1].window
        return 0 if self._problem.channels_last else round_up(window * self._size, LINE)

    @property
    def result_bytes(self) -> int:
        """The shared memory that results are gathered in."""
        return 0 if self._problem.channels_last else self.bytes

    @cached_property
    def _strides(self) -> Point:
        """In bytes. One that does not fit is of an axis that takes no steps; see `is_tileable`."""
        whole = self._shape._replace(channel=self._stored)
        strides = (stride * self._size for stride in self._problem.strides(whole))
        return Point._make(stride if stride < 2**31 else stride % LINE for stride in strides)

    @property
    def is_addressable(self) -> bool:
        """Whether offsets within the box fit in 32 bits."""
        return sum((n - 1) * step for n, step in zip(self.box, self._strides, strict=True)) < 2**31

    def view(self, offset: int) -> View:
        strides = self._problem.strides(self._shape._replace(channel=self._stored))
        last = sum((n - 1) * stride for n, stride in zip(self._shape, strides, strict=True))
        return View(
            (last + 1) * self._size,
            self._shape,
            self._strides,
            self.box,
            Point._make(pitch * self._size for pitch in self._pitch),
            offset,
            divisor(self._run_planes),
            divisor(self._run_rows),
            divisor(self._team),
            self._tile.threads // self._team,
            divisor(self.box.column),
        )

    def transfer_cycles(self, result: bool = False) -> float:
        slots = 0 if result and self._problem.channels_last else self._slots
        return self._traffic / L2_BYTES_PER_CYCLE + slots / WARP / SLOTS_PER_CYCLE

    def access_cycles(self) -> float:
        """Shared-memory cycles for every thread to pass over its window, conflicts included."""
        rows, columns = self._reaches
        channels_last = self._problem.channels_last
        patch = (1, self._vec, rows.step, columns.step)
        steps = Point._make(
            n * pitch * self._size for n, pitch in zip(patch, self._pitch, strict=True)
        )
        ways = self._tile.conflicts(steps, ceil_div(steps.channel, 4) if channels_last else 1)
        accesses = rows.window * columns.window * (1 if channels_last else self._vec)
        return self._tile.threads // WARP * accesses * ways


Option = tuple[float, Launch]  # A launch with its cost.


def ranked(options: Iterable[Option], rank: int = 0) -> Launch | None:
    """The cheapest launch, or a later one of the shortlist that a timed search tries.

    The shortlist has the best few launches of the best few kernels.
    """
    shortlist: list[Launch] = []
    for _, launch in sorted(options, key=lambda option: option[0]):
        rivals = [each.kernel for each in shortlist]
        if len({*rivals, launch.kernel}) <= SHORTLIST_KERNELS > rivals.count(launch.kernel):
            shortlist.append(launch)
        if len(shortlist) > rank:
            break
    return shortlist[-1] if shortlist else None


def input_shape(problem: Problem) -> Point:
    return Point(problem.batch, problem.channels, problem.height.size, problem.width.size)


def output_shape(problem: Problem) -> Point:
    return Point(problem.batch, problem.out_channels, problem.height.out, problem.width.out)


def schedule(
    device: Device, resident: int, threads: int, slices: int, tiles: int, tile_cycles: float
) -> tuple[int, float]:
    """How many blocks share a slice's tiles, so that all run at once, and the cycles it takes."""
    parts = max(min(device.processors * resident // slices, tiles), 1)
    blocks = ceil_div(parts * slices, device.processors)
    together = min(blocks, resident)
    warps = together * threads // WARP
    # The fullest scheduler sets the pace, few warps hide little latency, and one block cannot
    # hide its own barriers.
    stalls = (round_up(warps, SLOTS_PER_CYCLE) + 4) / warps + 0.2 / together
    # The longest block and the average one both count; filling the pipeline costs half a tile.
    steps = (ceil_div(tiles, parts) + tiles / parts + 1) / 2
    return parts, blocks * steps * (tile_cycles * stalls + LATENCY_CYCLES / together)
