"""Plans the fused separable forward of csrc/cuda/separable.cuh."""

import math
from collections.abc import Iterator
from itertools import islice, product
from typing import NamedTuple

from fastdw.activations import CODES
from fastdw.backends.cuda import patches, tiles
from fastdw.backends.cuda.device import WARP, Device, ceil_div, round_up
from fastdw.backends.cuda.patches import TILE_SLOTS, Patch
from fastdw.backends.cuda.source import Config, Kernel, Launch
from fastdw.backends.cuda.structs import SeparableParams, divisor
from fastdw.backends.cuda.tiled import IN_FLIGHT_BYTES
from fastdw.backends.cuda.tiles import (
    L2_BYTES_PER_CYCLE,
    LINE,
    SLOTS_PER_CYCLE,
    Operand,
    Option,
    Tile,
)
from fastdw.problem import Problem

# Above this, a tile whose sums fit in registers has too few pixels to pay for the weights.
MAX_OUTPUTS = 256
BLOCK_SIZES = (128, 256)
DEPTH_BYTES = (32, 64, 96, 128)
MATRIX = 16  # Pixels, and outputs, of one tile of sums.
# A warpgroup multiplies 64 pixels by 128 outputs, from panels whose rows have 64 bytes.
GROUP_WARPS, GROUP_OUTPUTS, PANEL_ROW = 4, 128, 64
PANEL_ALIGNMENT = 8 * PANEL_ROW
MEASURING_SLOTS = 6  # Of one output.
# On an H100, channels-last lanes of two bytes took this much longer than the model gave them.
NARROW_LANE_COST = 1.1
ROW_CYCLES = 16  # A thread that copies a column of the tile holds up its block this long a row.


def step_cycles(down: int, across: int) -> float:
    """A warp's, for 32 bytes of depth: two matrix instructions a tile, and four cycles a load."""
    return 3.2 * down * across + 4 * (down + across)


class Warps(NamedTuple):
    """How the warps share a tile's pixels (down) and outputs (across)."""

    down: int
    across: int
    tiles_down: int
    tiles_across: int
    grouped: bool = False  # Whether they multiply as Hopper's warpgroups.

    @property
    def pixels(self) -> int:
        return self.down * self.tiles_down * MATRIX

    @property
    def outputs(self) -> int:
        return self.across * self.tiles_across * MATRIX

    @property
    def registers(self) -> int:
        return 8 * self.tiles_down * self.tiles_across

    @property
    def cycles(self) -> float:
        """For 32 bytes of depth. A warpgroup's count in full, though other work may overlap."""
        if self.grouped:
            return self.pixels * self.outputs / 128
        return self.down * self.across * step_cycles(self.tiles_down, self.tiles_across)


class Block(NamedTuple):
    """What is compiled in."""

    threads: int
    lanes: int
    patch: Patch
    warps: Warps
    registers: int


class _Memory(NamedTuple):
    """A block's shared memory: two counts, three offsets, its size, and how many blocks fit."""

    stages: int
    slots: int
    middle: int
    weights: int
    results: int
    total: int
    resident: int


def options(
    problem: Problem, device: Device, measures: bool = False, overlaps: bool = False
) -> Iterator[Option]:
    """With `overlaps`, warpgroups multiply one slice while the next is convolved."""
    if overlaps and not (has_warpgroups(problem, device) and 2 * problem.pointwise > GROUP_OUTPUTS):
        return
    if problem.pointwise <= MAX_OUTPUTS and patches.is_tileable(problem):
        for block in _blocks(problem, device, measures, overlaps):
            threads, lanes = block.threads, block.lanes
            shapes = arranged(problem, block.patch, lanes, threads // lanes, threads)
            for tile, resident_weights in product(shapes, (True, False)):
                if option := _option(problem, device, block, tile, resident_weights, measures):
                    yield option


def has_warpgroups(problem: Problem, device: Device) -> bool:
    return device.arch == 90 and problem.dtype.itemsize == 2


def _blocks(problem: Problem, device: Device, measures: bool, grouped: bool) -> Iterator[Block]:
    size = problem.dtype.itemsize
    # Wider lanes would leave the sums too few registers.
    possible = [patch for patch in patches.candidates(problem, False) if patch.vec * size <= 4]

    def fitting(threads: int, depth: int) -> Iterator[Block]:
        for patch in possible:
            lanes = depth // patch.filters
            warps = shared_out(threads, threads // lanes * patch.pixels, problem.pointwise, grouped)
            # The patch's registers are free again while the matrices are loaded.
            others = max(patch.registers(problem.channels_last), 4 * warps.tiles_down + 48)
            moments = measures * (3 * ceil_div(warps.tiles_across, 2) + 2 * warps.tiles_down)
            cap = device.register_cap(warps.registers + others + moments + 16)
            staged = patch.window * patch.vec * size * threads
            if cap and staged <= 48 * 1024:
                yield Block(threads, lanes, patch, warps, cap)

    # The depths that waste least on the last slice, and then the deepest.
    needed = problem.depthwise_channels * size
    depths = sorted(
        (depth for depth in DEPTH_BYTES if not grouped or depth % PANEL_ROW == 0),
        key=lambda depth: (round_up(needed, depth) // (needed / 8), -depth),
    )
    least = grouped * ceil_div(problem.pointwise, GROUP_OUTPUTS) * GROUP_WARPS * WARP
    for threads, depth in product((n for n in BLOCK_SIZES if n >= least), depths[:3]):
        blocks = list(fitting(threads, depth // size))
        # The cheapest patches, and the cheapest that lets another block share the processor.
        yield from blocks[:2]
        yield from islice((b for b in blocks[2:] if b.registers < blocks[0].registers), 1)


def shared_out(threads: int, pixels: int, outputs: int, grouped: bool) -> Warps:
    count = threads // WARP

    def split(across: int, each: int) -> Warps:
        down = count // across
        return Warps(down, across, ceil_div(pixels, MATRIX * down), each, grouped)

    if grouped:
        return split(ceil_div(outputs, GROUP_OUTPUTS), GROUP_OUTPUTS // MATRIX)
    splits = (split(n, ceil_div(outputs, MATRIX * n)) for n in (1, 2, 4, 8) if n <= count)
    return min(splits, key=lambda warps: warps.cycles)


def copying_cycles(problem: Problem, *operands: Operand) -> int:
    """How long a block waits for those of its threads that start a tile's copies."""
    return problem.channels_last * ROW_CYCLES * sum(operand.box.row for operand in operands)


def lane_cost(problem: Problem, patch: Patch) -> float:
    is_narrow = problem.channels_last and patch.vec * problem.dtype.itemsize < 4
    return NARROW_LANE_COST if is_narrow else 1


def arranged(problem: Problem, patch: Patch, lanes: int, groups: int, threads: int) -> list[Tile]:
    extent = tiles.extent_of(problem, patch)
    # Channels first, a warp reads across planes and writes across channels: 8 x 4 suits both.
    inner = lanes if problem.channels_last else math.gcd(lanes, 8)
    counts = tiles.arrangements(extent, lanes, groups)
    return [Tile(extent, count, inner, threads) for count in counts]


def _option(
    problem: Problem,
    device: Device,
    block: Block,
    tile: Tile,
    resident_weights: bool,
    measures: bool,
) -> Option | None:
    patch, warps, size = block.patch, block.warps, problem.dtype.itemsize
    if not resident_weights and tile.slices <= 2 + warps.grouped:
        return None
    input = Operand(problem, tile, tiles.input_shape(problem), patch.vec, patch.rows, patch.columns)
    whole = tile._replace(counts=tile.counts._replace(channel=problem.pointwise))
    shape = tiles.output_shape(problem)
    output = Operand(problem, whole, shape, 1, patch.rows.own, patch.columns.own)

    # Shared memory: zeros, the stages, the intermediate, the weights' slots, and the results.
    depth = block.lanes * patch.filters
    pitch, unit = (depth * size, PANEL_ALIGNMENT) if warps.grouped else (depth * size + LINE, LINE)
    filter_offset = warps.outputs * pitch
    slot_bytes = round_up(filter_offset + block.lanes * patch.weights * size + LINE, unit)

    def laid_out(stages: int) -> _Memory:
        slots = tile.slices if resident_weights else stages + warps.grouped
        middle = round_up(input.zero_bytes + stages * input.bytes, unit)
        weights = middle + (1 + warps.grouped) * warps.pixels * pitch
        results = weights + slots * slot_bytes
        total = max(results + output.result_bytes, measures * warps.down * warps.outputs * LINE)
        resident = device.resident_blocks(block.threads, block.registers, total)
        return _Memory(stages, slots, middle, weights, results, total, resident)

    memory = laid_out(2)
    resident = memory.resident
    if not resident or tile.tiles >= 2**30 or not (input.is_addressable and output.is_addressable):
        return None
    # A third stage, where two keep too little in flight and it displaces no block.
    if resident * input.bytes < IN_FLIGHT_BYTES and laid_out(3).resident == resident:
        memory = laid_out(3)

    warp_count = block.threads // WARP
    issue = warp_count * (patch.slots(problem.channels_last) + 2 * patch.weights + TILE_SLOTS)
    step = issue / SLOTS_PER_CYCLE + input.transfer_cycles() + input.access_cycles() / 2
    step += warps.cycles * depth * size / 32
    step += 0 if resident_weights else slot_bytes / L2_BYTES_PER_CYCLE
    step += copying_cycles(problem, input) / resident
    cycles = tile.slices * step + output.transfer_cycles(result=True)
    each_output = (2 if problem.channels_last else 4) + measures * MEASURING_SLOTS
    cycles += warp_count * warps.registers * each_output / SLOTS_PER_CYCLE
    parts, cost = tiles.schedule(device, resident, block.threads, 1, tile.tiles, cycles)

    members = config(problem, patch, block.lanes, warps, input, output) | {"kMeasures": measures}
    kernel = Kernel(
        "separable.cuh",
        "separable_forward",
        SeparableParams,
        9,
        tuple(members.items()),
        block.registers,
    )
    params = SeparableParams(
        tile.tiling(parts),
        input.view(0),
        output.view(memory.results),
        divisor(tile.counts.column * patch.columns.patch),
        divisor(tile.counts.row * patch.rows.patch),
        *(input.zero_bytes, memory.stages, input.bytes, memory.middle),
        *(memory.slots, memory.weights, slot_bytes, filter_offset),
    )
    launch = Launch(kernel, parts, block.threads, memory.total, params, parts)
    return cost * lane_cost(problem, patch), launch


def config(
    problem: Problem, patch: Patch, lanes: int, warps: Warps, input: Operand, output: Operand
) -> Config:
    """What csrc/cuda/pointwise.cuh needs."""
    size, depth = problem.dtype.itemsize, lanes * patch.filters
    # Sixteen bytes at a time, a warp's store makes half as many requests.
    stores_lines = problem.channels_last and size == 2 and warps.tiles_across % 2 == 0
    return {
        **patch.config(problem),
        "SourceLayout": input.layout,
        "OwnedLayout": output.layout,
        "kMiddleBias": problem.options.depthwise_bias,
        "kMiddleActivation": CODES[problem.options.depthwise_activation],
        "kResidual": problem.options.residual,
        "kActivation": CODES[problem.options.activation],
        "kDepth": depth,
        "kWarpgroups": warps.grouped,
        "kWarps": warps.down * warps.across,
        "kWarpsDown": warps.down,
        "kWarpsAcross": warps.across,
        "kTilesDown": warps.tiles_down,
        "kTilesAcross": warps.tiles_across,
        "kWeightCopyBytes": math.gcd(problem.depthwise_channels * size, LINE),
        "kStoreCount": math.gcd(problem.pointwise, 8 if stores_lines else 4),
        "kMeasures": False,
    }
