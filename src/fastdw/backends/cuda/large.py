"""Plans the large-filter kernels of csrc/cuda/large.cuh. slabs.cuh defines the terms."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from fastdw.activations import CODES
from fastdw.backends.cuda import tiles
from fastdw.backends.cuda.device import WARP, Device, balanced, ceil_div, round_up
from fastdw.backends.cuda.patches import is_addressable, owned_size
from fastdw.backends.cuda.source import TYPE_NAMES, Config, Kernel, Launch
from fastdw.backends.cuda.structs import Grid, Point, SlabParams, divisor
from fastdw.backends.cuda.tiled import Needs
from fastdw.backends.cuda.tiles import LINE, SECTOR, SLOTS_PER_CYCLE, Option
from fastdw.problem import Axis, Problem

MAX_SPAN = 160
MAX_PRODUCTS = 3600  # Unrolled instructions of one pass over a tile.
MAX_WHOLE = 96  # Longer axes are never compiled in.
# The cost model; see tiles.py.
PRODUCT_CYCLES, READ_CYCLES, BAND_CYCLES = 1.0, 0.1, 1.0
ITEM_SLOTS, PIXEL_BYTES, MEMORY_BYTES_PER_CYCLE = 8, 4, 15
LATENCY_CYCLES, IDLE_WARPS = 1500, 4


class Extent(NamedTuple):
    """One axis of a slab, and of the source box around it."""

    owned: int
    before: int
    source: int
    padding: int  # Before the source's first element.
    slabs: int  # Along the axis.


class Slabs(NamedTuple):
    """The shape of a tile."""

    rows: Extent
    columns: Extent
    strip_rows: int
    slabs: int

    @property
    def strips(self) -> int:
        return ceil_div(self.rows.owned, self.strip_rows)


def options(problem: Problem, needs: Needs | None, device: Device) -> Iterator[Option]:
    is_simple = problem.multiplier == 1 and not (
        problem.options.input_activation or problem.options.D
    )
    if is_simple and is_addressable(problem) and all(map(_fits, problem.axes)):
        can_stage = problem.channels_last and problem.channels * problem.dtype.itemsize % 4 == 0
        for choice in product(
            _shapes(problem, needs is not None), _channels(problem), {False, can_stage}
        ):
            if option := _option(problem, needs, device, *choice):
                yield option


def _fits(axis: Axis) -> bool:
    return axis.stride == 1 and axis.padding < axis.span <= MAX_SPAN


def _channels(problem: Problem) -> tuple[int, ...]:
    if not problem.channels_last:
        return (4,)
    return (4, 8, 16) if problem.dtype.itemsize == 2 else (4, 8)


def _extent(axis: Axis, backward: bool, limit: int, unit: int, piece: int, even: bool) -> Extent:
    """Slabs of at most `limit`. Their sizes come in `unit`s, and their halos start on a `piece`.

    With `even`, a few of them share the axis evenly.
    """
    size, source = owned_size(axis, backward), axis.out if backward else axis.size
    padding = axis.span - 1 - axis.padding if backward else axis.padding
    if size <= limit and source <= MAX_WHOLE:
        return Extent(round_up(size, unit), 0, round_up(source, unit), padding, 1)
    owned = round_up(balanced(size, limit), unit) if even and size < 4 * limit else limit
    before = round_up(padding, piece)
    length = round_up(before + owned + axis.span - 1 - padding, unit)
    return Extent(owned, before, length, padding, ceil_div(size, owned))


def _shapes(problem: Problem, backward: bool) -> list[Slabs]:
    size = problem.dtype.itemsize
    lanes, unit = (16 if size == 2 else WARP), LINE // size
    source_width = problem.width.out if backward else problem.width.size
    piece = 1 if problem.channels_last else math.gcd(source_width, unit)
    found = set()
    # Planes that are not square usually change from call to call, so they get coarser shapes.
    is_square = problem.height.size == problem.width.size
    coarse = 1 if is_square or problem.height.size == 1 else 8
    for width, height in product(
        (16, 32, 48, 64, 128), (1, 2, 3, 4, 7) if is_square else (1, 2, 3)
    ):
        columns = _extent(problem.width, backward, width, unit, piece, is_square)
        rows = _extent(problem.height, backward, lanes * height, coarse, 1, is_square)
        strip_rows = balanced(rows.owned, height)
        strips = ceil_div(rows.owned, strip_rows)
        if rows.slabs > 1:
            rows = _extent(problem.height, backward, strips * strip_rows, strip_rows, 1, False)
        found.add(Slabs(rows, columns, strip_rows, lanes // strips))
    return sorted(found)


def _piece(problem: Problem, tensor: Point, channels: int) -> int:
    """The bytes of the widest access that is always aligned."""
    run = math.gcd(tensor.channel, channels) if problem.channels_last else tensor.column
    return math.gcd(run * problem.dtype.itemsize, LINE)


def _box(
    problem: Problem, shape: Slabs, offset: int, tensor: Point, channels: int, halo: bool
) -> tuple[tuple[int, ...], int]:
    """The fields of `Box` in slabs.cuh but the last, and its bytes."""
    size, rows, columns = problem.dtype.itemsize, shape.rows, shape.columns
    top, left = (rows.before, columns.before) if halo else (0, 0)
    height, width = (rows.source, columns.source) if halo else (rows.owned, columns.owned)
    pitch = width * size
    strip_pitch = shape.strip_rows * pitch | LINE
    slab_pitch = ceil_div(height, shape.strip_rows) * strip_pitch
    slab_pitch += (shape.strips * strip_pitch - slab_pitch) % 128 * (shape.slabs > 1)
    piece = _piece(problem, tensor, channels)
    fields = (offset, top, left, height, width, pitch, shape.strip_rows, strip_pitch, slab_pitch)
    return (*fields, piece), shape.slabs * slab_pitch


def _grid(problem: Problem, shape: Point) -> Grid:
    strides = (stride * problem.dtype.itemsize for stride in problem.strides(shape))
    image, channel, row, column = strides
    return Grid(image, channel, row % 2**31, column, shape)


def _products(problem: Problem, shape: Slabs) -> tuple[float, int]:
    """The matrix instructions, or multiply-adds, of one pass over a tile, and those in its code."""
    axis, rows, columns = problem.width, shape.rows, shape.columns
    lead = columns.before - columns.padding
    reach = (shape.strips - 1) * shape.strip_rows
    met = sum(
        -reach <= r + tap * problem.height.dilation + rows.before - rows.padding < rows.source
        for r, tap in product(range(shape.strip_rows), range(problem.height.taps))
    )
    if problem.dtype.itemsize == 4:
        row = sum(
            max(0, min(columns.owned, columns.source - shift) - max(0, -shift))
            for shift in range(lead, lead + axis.span, axis.dilation)
        )
        return met * row, shape.strip_rows * row
    blocks = (
        min(columns.source, x + lead + axis.span + 14) // 8 - max(0, x + lead) // 8
        for x in range(0, columns.owned, 8)
    )
    row = sum(ceil_div(max(count, 0), 2) for count in blocks)
    return met * row, met * row


def _registers(problem: Problem, shape: Slabs, needs_weight: bool) -> int:
    """An estimate; `runtime.unspilled` has the last word."""
    rows, columns = shape.strip_rows, shape.columns
    if problem.dtype.itemsize == 4:
        return rows * columns.owned + problem.width.taps + 48
    bands = ceil_div(problem.width.span + 14, 8)
    ring = min(rows, problem.height.taps)
    convolve = rows * columns.owned // 2 + (ring + 1) * 2 * bands + columns.source // 4
    correlate = (rows * columns.owned + (rows + 1) * columns.source) // 4 + 6 * bands
    return max(convolve, needs_weight * correlate) + 40


def _move_cycles(
    problem: Problem, shape: Slabs, channels: int, tensor: Point, rows: int, columns: int
) -> tuple[float, float]:
    """For a block to move one box: for the sectors that it touches, and for its instructions."""
    size = problem.dtype.itemsize
    count = _piece(problem, tensor, channels) // size
    pixels = shape.slabs * min(rows, tensor.row) * min(columns, tensor.column)
    if problem.channels_last:
        traffic: float = pixels * (round_up(channels * size, SECTOR) + PIXEL_BYTES)
        slots = size / 2 + ITEM_SLOTS / count
    else:
        traffic = pixels * channels * (size + SECTOR / columns * (shape.columns.slabs > 1))
        slots = ITEM_SLOTS / count
    issue = shape.slabs * rows * columns * channels * slots / WARP / SLOTS_PER_CYCLE
    return traffic / MEMORY_BYTES_PER_CYCLE, issue


def _compute_cycles(
    problem: Problem, shape: Slabs, products: float, convolves: bool, correlates: bool
) -> float:
    """For a warp's tile: its products, its reads, and what each filter row adds."""
    taps, width = problem.height.taps, shape.columns.source
    if problem.dtype.itemsize == 4:
        each = (products + taps * (shape.strip_rows * width + 2 * problem.width.taps)) / 4
        return each * (convolves + correlates) + taps * problem.width.taps * correlates
    steps = min(shape.strip_rows + problem.height.span - 1, 2 * shape.rows.source)
    each = products * PRODUCT_CYCLES + steps * width * READ_CYCLES
    bands = taps * ceil_div(problem.width.span + 7, 8) * BAND_CYCLES
    return (each + bands) * convolves + (each + 2 * bands) * correlates + shape.columns.owned / 2


def _option(
    problem: Problem, needs: Needs | None, device: Device, shape: Slabs, channels: int, staged: bool
) -> Option | None:
    size, threads = problem.dtype.itemsize, channels * WARP
    rows, columns = shape.rows, shape.columns
    tensors = tiles.input_shape(problem), tiles.output_shape(problem)
    source, owned = tensors[::-1] if needs else tensors
    writes, correlates, sums = needs or (True, False, False)

    # A region: zeros, the filter between margins, its gradient, and the boxes.
    zero_bytes = max(columns.source, columns.owned) * size + LINE
    filter_offset = zero_bytes + 2 * LINE
    totals_offset = filter_offset + round_up(problem.taps * size, LINE) + 3 * LINE
    offset = totals_offset + correlates * round_up(problem.taps * 4, LINE)
    source_box, source_bytes = _box(problem, shape, offset, source, channels, True)
    owned_offset = offset + correlates * source_bytes
    owned_box, owned_bytes = _box(problem, shape, owned_offset, owned, channels, False)
    region_bytes = max(offset + source_bytes, owned_offset + owned_bytes)
    # The stages follow the regions.
    pixel_bytes = staged * shape.slabs * channels * size
    source_stage = channels * region_bytes + 128
    owned_stage = source_stage + rows.source * columns.source * pixel_bytes
    shared_bytes = owned_stage + correlates * rows.owned * columns.owned * pixel_bytes

    products, unrolled = _products(problem, shape)
    registers = device.register_cap(_registers(problem, shape, correlates))
    resident = registers and device.resident_blocks(threads, registers, shared_bytes)
    slabs = problem.batch * rows.slabs * columns.slabs
    grids = _grid(problem, source), _grid(problem, owned)
    reach = max(rows.source * g.row_stride + columns.source * g.column_stride for g in grids)
    if not resident or unrolled > MAX_PRODUCTS or slabs >= 2**30 or reach >= 2**31:
        return None
    registers = device.widest_cap(threads, resident, shared_bytes)

    tile_count, slices = ceil_div(slabs, shape.slabs), ceil_div(problem.channels, channels)
    moves = [(source, rows.source, columns.source)]
    moves += [(owned, rows.owned, columns.owned)] * (writes + correlates)
    traffic, moving = map(
        sum, zip(*(_move_cycles(problem, shape, channels, *m) for m in moves), strict=True)
    )
    work = moving + channels * _compute_cycles(problem, shape, products, writes, correlates)
    # Many short blocks balance themselves. Backward, each must outweigh the sums that it leaves.
    parts, filling = tile_count, max(device.processors * resident // slices, 1)
    if staged or correlates or sums:
        pixels = shape.slabs * rows.owned * columns.owned
        most = tile_count // 4 if staged else tile_count * pixels // (16 * problem.taps)
        waves = min(max(most // filling, 1), 4)
        parts = balanced(tile_count, waves * device.processors * resident // slices)
    parts = min(parts, (2**31 - 1) // slices)
    blocks, steps = ceil_div(slices * parts, device.processors), ceil_div(tile_count, parts)
    together = min(blocks, resident)
    work *= 1 + IDLE_WARPS / (together * channels)
    # Whatever else is in flight hides the shorter of the two, and the wait for memory.
    others = together * (2 * staged + 1 if problem.channels_last else channels)
    cycles = max(traffic, work) + min(traffic, work) / others
    cost = blocks * (steps * cycles + (1 if staged else steps) * LATENCY_CYCLES / together)

    config: Config = {
        "T": TYPE_NAMES[problem.dtype],
        "Engine": "Banded<Config>" if size == 2 else "Streamed<Config>",
        "Source": f"Box<{', '.join(map(str, source_box))}, {source_stage}>",
        "Owned": f"Box<{', '.join(map(str, owned_box))}, {owned_stage}>",
        "kStaged": staged,
        "kChannelsLast": problem.channels_last,
        "kChannels": channels,
        "kSlabs": shape.slabs,
        "kStrips": shape.strips,
        "kStripRows": shape.strip_rows,
        "kWholePlanes": rows.slabs == columns.slabs == 1,
        "kTapsDown": problem.height.taps,
        "kTapsAcross": problem.width.taps,
        "kDilationDown": problem.height.dilation,
        "kDilationAcross": problem.width.dilation,
        "kPadTop": rows.padding,
        "kPadLeft": columns.padding,
        "kBackward": needs is not None,
        "kNeedsResult": writes,
        "kNeedsWeight": correlates,
        "kLeavesSums": correlates or sums,
        "kActivation": CODES[None if needs else problem.options.activation],
        "kZeroBytes": zero_bytes,
        "kFilterOffset": filter_offset,
        "kTotalsOffset": totals_offset,
        "kRegionBytes": region_bytes,
    }
    kernel = Kernel("large.cuh", "large_pass", SlabParams, 6, tuple(config.items()), registers)
    divisors = map(divisor, (slices, columns.slabs, rows.slabs))
    params = SlabParams._make((*grids, grids[1], *divisors, parts, tile_count, sums))
    return cost, Launch(kernel, slices * parts, threads, shared_bytes, params, parts)
