"""Plans the fused forward for many outputs, in csrc/cuda/separable_wide.cuh."""

import math
from collections.abc import Iterator

from fastdw.backends.cuda import fused, patches, tiles
from fastdw.backends.cuda.device import WARP, Device, ceil_div, round_up
from fastdw.backends.cuda.patches import TILE_SLOTS, Patch
from fastdw.backends.cuda.source import Kernel, Launch
from fastdw.backends.cuda.structs import WideParams, divisor
from fastdw.backends.cuda.tiles import LINE, SLOTS_PER_CYCLE, Operand, Option, Tile
from fastdw.problem import Problem

THREADS, PIXELS, OUTPUTS = 256, 128, 128
PANEL, PANEL_ROW = 32, 64  # Channels, and their bytes.
PANEL_CYCLES = 320  # 256 at the tensor cores' peak.
RING = range(4, 9)


def options(problem: Problem, device: Device) -> Iterator[Option]:
    if device.arch != 90 or problem.dtype.itemsize != 2 or not patches.is_tileable(problem):
        return
    for patch in patches.candidates(problem, False):
        for depth in (PANEL, 2 * PANEL) if patch.vec <= 2 else ():
            lanes = depth // patch.filters
            groups = min(THREADS // lanes, PIXELS // patch.pixels)
            if 2 * groups * patch.pixels < PIXELS or 2 * groups * lanes < THREADS:
                continue
            for tile in fused.arranged(problem, patch, lanes, groups, THREADS):
                if option := _option(problem, device, patch, tile):
                    yield option


def _option(problem: Problem, device: Device, patch: Patch, tile: Tile) -> Option | None:
    counts = tile.counts
    input = Operand(problem, tile, tiles.input_shape(problem), patch.vec, patch.rows, patch.columns)
    chunk = tile._replace(counts=counts._replace(channel=OUTPUTS))
    shape = tiles.output_shape(problem)
    output = Operand(problem, chunk, shape, 1, patch.rows.own, patch.columns.own)

    # Shared memory: zeros, the panels, and one area for the stages, the ring and the results.
    # Past its pixels a panel overlaps what follows it, whose products are not used.
    panels = ceil_div(problem.depthwise_channels, PANEL)
    panel_bytes = round_up(counts.image * counts.row * counts.column * patch.pixels, 8) * PANEL_ROW
    stage_bytes = input.bytes + round_up(counts.channel * patch.weights * 2, LINE) + LINE
    middle_offset = round_up(input.zero_bytes, 1024)
    ring_offset = round_up(middle_offset + (panels - 1) * panel_bytes + PIXELS * PANEL_ROW, 1024)
    room = device.block_shared_bytes - ring_offset
    ring = min(room // (OUTPUTS * PANEL_ROW), RING[-1])
    area = max(2 * stage_bytes, ring * OUTPUTS * PANEL_ROW, output.result_bytes)
    registers = device.register_cap(max(patch.registers(problem.channels_last), 200))
    addressable = input.is_addressable and output.is_addressable and tile.tiles < 2**30
    if ring not in RING or area > room or not registers or not addressable:
        return None

    slots = patch.slots(problem.channels_last) + 2 * patch.weights + TILE_SLOTS
    step = THREADS // WARP * slots / SLOTS_PER_CYCLE + input.transfer_cycles()
    each_chunk = panels * PANEL_CYCLES + output.transfer_cycles(result=True)
    cycles = tile.slices * step + ceil_div(problem.pointwise, OUTPUTS) * each_chunk
    warps = fused.Warps(THREADS // WARP, 1, 1, OUTPUTS // fused.MATRIX)
    config = fused.config(problem, patch, counts.channel, warps, input, output) | {"kRing": ring}
    kernel = Kernel(
        "separable_wide.cuh", "separable_wide", WideParams, 8, tuple(config.items()), registers
    )
    params = WideParams(
        tile.tiling(tile.tiles),
        input.view(0),
        output.view(ring_offset),
        divisor(counts.column * patch.columns.patch),
        divisor(counts.row * patch.rows.patch),
        *(input.zero_bytes, stage_bytes, input.bytes),
        *(middle_offset, panel_bytes, panels, ring_offset),
    )
    launch = Launch(kernel, tile.tiles, THREADS, ring_offset + area, params)
    return math.ceil(tile.tiles / device.processors) * cycles, launch
