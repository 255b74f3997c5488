"""Plans the fused separable backward of csrc/cuda/separable_backward.cuh."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice, product
from typing import NamedTuple

from fastdw.backends.cuda import patches, tiles
from fastdw.backends.cuda.device import WARP, Device, ceil_div, round_up
from fastdw.backends.cuda.fused import (
    MATRIX,
    MAX_OUTPUTS,
    arranged,
    copying_cycles,
    lane_cost,
    step_cycles,
)
from fastdw.backends.cuda.patches import TILE_SLOTS, Patch
from fastdw.backends.cuda.source import Config, Kernel, Launch
from fastdw.backends.cuda.structs import SeparableBackwardParams
from fastdw.backends.cuda.tiles import LINE, SLOTS_PER_CYCLE, Operand, Option, Tile
from fastdw.problem import Problem

BLOCK_SIZES = (128, 256)
DEPTHS = (16, 32, 48, 64)
PATCHES = 4


class Shares(NamedTuple):
    """How the warps share the pointwise weights' gradient: outputs, channels and pixels."""

    down: int
    across: int
    splits: int


def options(
    problem: Problem, needs_input: bool, device: Device, overlaps: bool = False
) -> Iterator[Option]:
    """With `overlaps`, half of the warps start on their products while the others convolve."""
    if not _fits(problem):
        return
    possible = [patch for patch in patches.candidates(problem, True, exact=False) if patch.vec <= 2]
    for threads, depth in product(BLOCK_SIZES[overlaps:], DEPTHS):
        if round_up(problem.channels, depth) > 1.2 * round_up(problem.channels, MATRIX):
            continue
        option = partial(_option, problem, needs_input, overlaps, device)
        found = (
            [*filter(None, map(partial(option, patch), _tiles(problem, patch, threads, depth)))]
            for patch in possible
        )
        for group in islice(filter(None, found), PATCHES):
            yield from group


def _fits(problem: Problem) -> bool:
    return (
        problem.dtype.itemsize == 2
        and problem.multiplier == 1
        and not (problem.options.depthwise_bias or problem.options.depthwise_activation)
        and problem.pointwise <= MAX_OUTPUTS
        and problem.pointwise % 2 == 0
        and patches.is_tileable(problem)
        and patches.is_addressable(problem._replace(channels_last=True))
        and all(axis.span >= axis.stride + axis.padding for axis in problem.axes)
    )


def _shares(warps: int, outputs: int, depth: int) -> tuple[Shares, int, int]:
    """The cheapest, with the tiles that each warp then has."""

    def tiles_of(shares: Shares) -> tuple[int, int]:
        return ceil_div(outputs, MATRIX * shares.down), depth // MATRIX // shares.across

    def cycles(shares: Shares) -> float:
        down, across = tiles_of(shares)
        return step_cycles(down, across) / shares.splits + 100 * max(down * across - 4, 0)

    best = min(
        (
            Shares(down, across, warps // down // across)
            for down, across in product((1, 2, 4, 8), (1, 2, 4))
            if down * across <= warps and depth // MATRIX % across == 0
        ),
        key=cycles,
    )
    return best, *tiles_of(best)


def _tiles(problem: Problem, patch: Patch, threads: int, depth: int) -> list[Tile]:
    lanes = depth // patch.vec
    return arranged(problem, patch, lanes, threads // lanes, threads)


def _option(
    problem: Problem, needs_input: bool, overlaps: bool, device: Device, patch: Patch, tile: Tile
) -> Option | None:
    warps, depth = tile.threads // WARP, tile.counts.channel * patch.vec
    shares, down, across = _shares(warps, problem.pointwise, depth)
    outputs = shares.down * down * MATRIX
    estimate = patch.registers(problem.channels_last, 1 + needs_input) + 8 * down * across + 12
    if not (registers := device.register_cap(estimate)):
        return None

    rows, columns = patch.rows, patch.columns
    forward = patch._replace(rows=rows.forward, columns=columns.forward)
    pixelwise = problem._replace(channels_last=True)
    inputs, results = tiles.input_shape(problem), tiles.output_shape(problem)
    input = Operand(problem, tile, inputs, patch.vec, forward.rows, forward.columns)
    grad_input = Operand(problem, tile, inputs, patch.vec, rows.own, columns.own)
    whole = tile._replace(counts=tile.counts._replace(channel=outputs))
    grad = Operand(pixelwise, whole, results, 1, rows, columns, LINE)
    middle = Operand(pixelwise, tile, results, patch.vec, rows, columns, LINE)
    box = grad.box
    pixels = box.image * box.row * box.column
    first_owned = -rows.offset * box.column - columns.offset
    end_owned = pixels - (rows.window + rows.offset - rows.step) * box.column

    def product_cycles(shape: tuple[int, int]) -> float:
        teams = warps * shape[1] * MATRIX // depth
        return ceil_div(pixels, MATRIX * shape[0] * teams) * warps * step_cycles(*shape)

    slices = depth // MATRIX
    pixel_tiles, depth_tiles = min(
        (
            (m, n)
            for m, n in product((1, 2, 3), range(1, slices + 1))
            if slices % n == 0 and warps % (slices // n) == 0 and m * n <= 6
        ),
        key=product_cycles,
    )

    # Shared memory: zeros, two stages, the three boxes of pixels, the weights, and the results.
    padded = max(round_up(pixels, MATRIX * pixel_tiles), end_owned + MATRIX)
    pitch, filter_bytes = depth * 2 + LINE, round_up(tile.counts.channel * patch.weights * 2, LINE)
    stage_bytes = max(input.bytes, filter_bytes + LINE)
    middle_offset = input.zero_bytes + 2 * stage_bytes
    grad_offset = middle_offset + 2 * padded * pitch
    weights_offset = grad_offset + padded * (outputs * 2 + LINE)
    results_offset = weights_offset + outputs * pitch
    sums = math.prod(tile.counts) * (patch.weights + patch.filters) * 4
    shared_bytes = max(results_offset + needs_input * grad_input.result_bytes, sums)
    resident = device.resident_blocks(tile.threads, registers, shared_bytes)
    addressable = input.is_addressable and grad.is_addressable and grad_input.is_addressable
    if not resident or tile.tiles >= 2**30 or not addressable:
        return None
    registers = device.widest_cap(tile.threads, resident, shared_bytes)

    slots = patch.slots(problem.channels_last) + forward.slots(problem.channels_last)
    cycles = warps * (slots + 2 * TILE_SLOTS) / SLOTS_PER_CYCLE
    cycles += input.transfer_cycles() + grad.transfer_cycles() + grad_input.transfer_cycles(True)
    cycles += (input.access_cycles() + middle.access_cycles()) / 2
    cycles += product_cycles((pixel_tiles, depth_tiles)) * outputs / MATRIX
    steps = ceil_div(end_owned - first_owned, MATRIX * shares.splits)
    cycles += steps * warps * step_cycles(down, across)
    cycles += (copying_cycles(problem, input) + copying_cycles(pixelwise, grad)) / resident
    parts, cost = tiles.schedule(device, resident, tile.threads, tile.slices, tile.tiles, cycles)

    config: Config = {
        **patch.config(problem),
        "ForwardRows": forward.rows.cpp,
        "ForwardColumns": forward.columns.cpp,
        "SourceLayout": input.layout,
        "GradLayout": grad.layout,
        "OwnedLayout": grad_input.layout,
        "kNeedsInput": needs_input,
        "kNeedsWeight": True,
        "kOverlaps": overlaps,
        "kDepth": depth,
        "kOutputs": outputs,
        "kWarps": warps,
        "kPixelTiles": pixel_tiles,
        "kDepthTiles": depth_tiles,
        "kWarpsDown": shares.down,
        "kWarpsAcross": shares.across,
        "kSplits": shares.splits,
        "kWeightCopyBytes": math.gcd(problem.channels * 2, LINE),
    }
    kernel = Kernel(
        "separable_backward.cuh",
        "separable_backward",
        SeparableBackwardParams,
        7,
        tuple(config.items()),
        registers,
    )
    params = SeparableBackwardParams(
        tile.tiling(parts),
        input.view(0),
        grad.view(grad_offset),
        middle.view(middle_offset + padded * pitch),
        grad_input.view(results_offset),
        *(input.zero_bytes, stage_bytes, middle_offset, weights_offset),
        *(pixels, first_owned, end_owned),
    )
    launch = Launch(kernel, tile.slices * parts, tile.threads, shared_bytes, params, parts)
    return cost * lane_cost(problem, patch), launch


def pointwise_parts(launch: Launch) -> int:
    return launch.parts * int(dict(launch.kernel.config)["kSplits"])
