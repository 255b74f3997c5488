"""Plans the fused forward for many outputs, in csrc/cuda/separable_wide.cuh."""

import math
from collections.abc import Iterator
from itertools import product

from fastdw.backends.cuda import fused, patches, tiles
from fastdw.backends.cuda.device import WARP, Device, ceil_div, round_up
from fastdw.backends.cuda.fused import GROUP_OUTPUTS, PANEL_ROW
from fastdw.backends.cuda.patches import TILE_SLOTS, Patch
from fastdw.backends.cuda.source import Kernel, Launch
from fastdw.backends.cuda.structs import WideParams, divisor
from fastdw.backends.cuda.tiles import (
    L2_BYTES_PER_CYCLE,
    LINE,
    SLOTS_PER_CYCLE,
    Operand,
    Option,
    Tile,
)
from fastdw.problem import Problem

THREADS, OUTPUTS = 256, GROUP_OUTPUTS
# Warpgroups take the first. Warps alone take fewer where shared memory holds no more.
PIXELS = (128, 96, 64, 48, 32, 16)
PANEL = PANEL_ROW // 2  # Channels.
RING_CYCLES = 64  # What a panel takes besides its product: a barrier, and starting the next copies.
MAX_RING = 8


def options(problem: Problem, device: Device) -> Iterator[Option]:
    if problem.dtype.itemsize != 2 or not patches.is_tileable(problem):
        return
    grouped = fused.has_warpgroups(problem, device)
    possible = [patch for patch in patches.candidates(problem, False) if patch.vec <= 2]
    for pixels in PIXELS[: 1 if grouped else None]:
        found = [
            option
            for patch, panels in product(possible, (1, 2) if grouped else (1, 2, 4))
            for tile in _tiles(problem, patch, panels * PANEL // patch.filters, pixels)
            if (option := _option(problem, device, patch, tile, grouped))
        ]
        if found:
            yield from found
            return


def _tiles(problem: Problem, patch: Patch, lanes: int, pixels: int) -> list[Tile]:
    """Those that could keep at least half of these pixels and of the threads busy."""
    groups = min(THREADS // lanes, pixels // patch.pixels)
    if 2 * groups * patch.pixels < pixels or 2 * groups * lanes < THREADS:
        return []
    return fused.arranged(problem, patch, lanes, groups, THREADS)


def _option(
    problem: Problem, device: Device, patch: Patch, tile: Tile, grouped: bool
) -> Option | None:
    counts = tile.counts
    pixels = counts.image * counts.row * counts.column * patch.pixels
    warps = fused.shared_out(THREADS, pixels, OUTPUTS, grouped)
    input = Operand(problem, tile, tiles.input_shape(problem), patch.vec, patch.rows, patch.columns)
    chunk = tile._replace(counts=counts._replace(channel=OUTPUTS))
    shape = tiles.output_shape(problem)
    output = Operand(problem, chunk, shape, 1, patch.rows.own, patch.columns.own)

    # Shared memory: zeros, the panels, and one area for the stages, the ring and the results.
    # Past its pixels a panel overlaps what follows it, whose products are not used.
    panels = ceil_div(problem.depthwise_channels, PANEL)
    panel_bytes = round_up(pixels, 8) * PANEL_ROW
    stage_bytes = input.bytes + round_up(counts.channel * patch.weights * 2, LINE) + LINE
    middle_offset = round_up(input.zero_bytes, 1024)
    last_panel = middle_offset + (panels - 1) * panel_bytes
    ring_offset = round_up(last_panel + warps.pixels * PANEL_ROW, 1024)
    room = device.block_shared_bytes - ring_offset
    ring = min(room // (OUTPUTS * PANEL_ROW), MAX_RING)
    area = max(2 * stage_bytes, ring * OUTPUTS * PANEL_ROW, output.result_bytes)
    registers = device.register_cap(max(patch.registers(problem.channels_last), 200))
    addressable = input.is_addressable and output.is_addressable and tile.tiles < 2**30
    if ring < 3 + grouped or area > room or not registers or not addressable:
        return None

    slots = patch.slots(problem.channels_last) + 2 * patch.weights + TILE_SLOTS
    step = THREADS // WARP * slots / SLOTS_PER_CYCLE + input.transfer_cycles()
    step += fused.copying_cycles(problem, input)
    streaming = OUTPUTS * PANEL_ROW / L2_BYTES_PER_CYCLE
    each_panel = max(2 * warps.cycles + RING_CYCLES, streaming)
    each_chunk = panels * each_panel + output.transfer_cycles(result=True)
    cycles = tile.slices * step + ceil_div(problem.pointwise, OUTPUTS) * each_chunk
    config = fused.config(problem, patch, counts.channel, warps, input, output) | {"kRing": ring}
    kernel = Kernel(
        "separable_wide.cuh", "separable_wide", WideParams, 9, tuple(config.items()), registers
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
