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


def step_cycles(down: int, across: int) -> float:
    """A warp's, for 32 bytes of depth: two matrix instructions a tile, and four cycles a load."""
    return 3.2 * down * across + 4 * (down + across)


class Warps(NamedTuple):
    """How the warps share a tile's pixels (down) and outputs (across)."""

    down: int
    across: int
    tiles_down: int
    tiles_across: int

    @property
    def registers(self) -> int:
        return 8 * self.tiles_down * self.tiles_across

    @property
    def cycles(self) -> float:
        return self.down * self.across * step_cycles(self.tiles_down, self.tiles_across)


class Block(NamedTuple):
    """What is compiled in."""

    threads: int
    lanes: int
    patch: Patch
    warps: Warps
    registers: int


def options(problem: Problem, device: Device) -> Iterator[Option]:
    if problem.pointwise <= MAX_OUTPUTS and patches.is_tileable(problem):
        for block in _blocks(problem, device):
            threads, lanes = block.threads, block.lanes
            shapes = arranged(problem, block.patch, lanes, threads // lanes, threads)
            for tile, resident_weights in product(shapes, (True, False)):
                if option := _option(problem, device, block, tile, resident_weights):
                    yield option


def _blocks(problem: Problem, device: Device) -> Iterator[Block]:
    size = problem.dtype.itemsize
    # Wider lanes would leave the sums too few registers.
    possible = [patch for patch in patches.candidates(problem, False) if patch.vec * size <= 4]

    def fitting(threads: int, depth: int) -> Iterator[Block]:
        for patch in possible:
            lanes = depth // patch.filters
            warps = _warps(threads, threads // lanes * patch.pixels, problem.pointwise)
            # The patch's registers are free again while the matrices are loaded.
            others = max(patch.registers(problem.channels_last), 4 * warps.tiles_down + 48)
            cap = device.register_cap(warps.registers + others + 16)
            staged = patch.window * patch.vec * size * threads
            if cap and staged <= 48 * 1024:
                yield Block(threads, lanes, patch, warps, cap)

    # The depths that waste least on the last slice, and then the deepest.
    needed = problem.depthwise_channels * size
    depths = sorted(
        DEPTH_BYTES, key=lambda depth: (round_up(needed, depth) // (needed / 8), -depth)
    )
    for threads, depth in product(BLOCK_SIZES, depths[:3]):
        blocks = list(fitting(threads, depth // size))
        # The cheapest patches, and the cheapest that lets another block share the processor.
        yield from blocks[:2]
        yield from islice((b for b in blocks[2:] if b.registers < blocks[0].registers), 1)


def _warps(threads: int, pixels: int, outputs: int) -> Warps:
    count = threads // WARP
    splits = (
        Warps(count // n, n, ceil_div(pixels, MATRIX * count // n), ceil_div(outputs, MATRIX * n))
        for n in (1, 2, 4, 8)
        if n <= count
    )
    return min(splits, key=lambda warps: warps.cycles)


def arranged(problem: Problem, patch: Patch, lanes: int, groups: int, threads: int) -> list[Tile]:
    extent = tiles.extent_of(problem, patch)
    # Channels first, a warp reads across planes and writes across channels: 8 x 4 suits both.
    inner = lanes if problem.channels_last else math.gcd(lanes, 8)
    counts = tiles.arrangements(extent, lanes, groups)
    return [Tile(extent, count, inner, threads) for count in counts]


def _option(
    problem: Problem, device: Device, block: Block, tile: Tile, resident_weights: bool
) -> Option | None:
    patch, warps, size = block.patch, block.warps, problem.dtype.itemsize
    if not resident_weights and tile.slices <= 2:
        return None
    input = Operand(problem, tile, tiles.input_shape(problem), patch.vec, patch.rows, patch.columns)
    whole = tile._replace(counts=tile.counts._replace(channel=problem.pointwise))
    shape = tiles.output_shape(problem)
    output = Operand(problem, whole, shape, 1, patch.rows.own, patch.columns.own)

    # Shared memory: zeros, two stages, the intermediate, the weights' slots, and the results.
    depth = block.lanes * patch.filters
    pitch = depth * size + LINE
    filter_bytes = round_up(block.lanes * patch.weights * size, LINE) + LINE
    slot_bytes = filter_bytes + warps.across * warps.tiles_across * MATRIX * pitch
    slots = tile.slices if resident_weights else 2
    middle_offset = input.zero_bytes + 2 * input.bytes
    slots_offset = middle_offset + warps.down * warps.tiles_down * MATRIX * pitch
    results = slots_offset + slots * slot_bytes
    shared_bytes = results + output.result_bytes
    resident = device.resident_blocks(block.threads, block.registers, shared_bytes)
    if not resident or tile.tiles >= 2**30 or not (input.is_addressable and output.is_addressable):
        return None

    warp_count = block.threads // WARP
    issue = warp_count * (patch.slots(problem.channels_last) + 2 * patch.weights + TILE_SLOTS)
    step = issue / SLOTS_PER_CYCLE + input.transfer_cycles() + input.access_cycles() / 2
    step += warps.cycles * depth * size / 32
    step += 0 if resident_weights else slot_bytes / L2_BYTES_PER_CYCLE
    cycles = tile.slices * step + output.transfer_cycles(result=True)
    cycles += warp_count * warps.registers * (2 if problem.channels_last else 4) / SLOTS_PER_CYCLE
    parts, cost = tiles.schedule(device, resident, block.threads, 1, tile.tiles, cycles)

    kernel = Kernel(
        "separable.cuh",
        "separable_forward",
        SeparableParams,
        8,
        tuple(config(problem, patch, block.lanes, warps, input, output).items()),
        block.registers,
    )
    params = SeparableParams(
        tile.tiling(parts),
        input.view(0),
        output.view(results),
        divisor(tile.counts.column * patch.columns.patch),
        divisor(tile.counts.row * patch.rows.patch),
        input.zero_bytes,
        input.bytes,
        middle_offset,
        slots,
        slots_offset,
        slot_bytes,
        filter_bytes,
    )
    return cost, Launch(kernel, parts, block.threads, shared_bytes, params)


def config(
    problem: Problem, patch: Patch, lanes: int, warps: Warps, input: Operand, output: Operand
) -> Config:
    """What csrc/cuda/pointwise.cuh needs."""
    size, depth = problem.dtype.itemsize, lanes * patch.filters
    return {
        **patch.config(problem),
        "SourceLayout": input.layout,
        "OwnedLayout": output.layout,
        "kMiddleBias": problem.options.depthwise_bias,
        "kMiddleActivation": CODES[problem.options.depthwise_activation],
        "kResidual": problem.options.residual,
        "kActivation": CODES[problem.options.activation],
        "kDepth": depth,
        "kWarpsDown": warps.down,
        "kWarpsAcross": warps.across,
        "kTilesDown": warps.tiles_down,
        "kTilesAcross": warps.tiles_across,
        "kWeightCopyBytes": math.gcd(problem.depthwise_channels * size, LINE),
        "kStoreCount": math.gcd(problem.pointwise, 4),
    }
