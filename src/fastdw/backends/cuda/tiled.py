"""Plans the register-tiled depthwise kernels of csrc/cuda/depthwise.cuh."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from fastdw.activations import CODES
from fastdw.backends.cuda import patches, tiles
from fastdw.backends.cuda.device import WARP, Device, balanced, round_up
from fastdw.backends.cuda.patches import TILE_SLOTS, Patch
from fastdw.backends.cuda.source import Kernel, Launch
from fastdw.backends.cuda.structs import DepthwiseParams
from fastdw.backends.cuda.tiles import LINE, SECTOR, SLOTS_PER_CYCLE, Operand, Option, Tile
from fastdw.problem import Problem

BLOCK_SIZES = (128, 256)
PATCHES = {"1-D": 1, "channels last": 5, "channels first": 3}  # How many are priced in full.
IN_FLIGHT_BYTES = 48 * 1024  # Of one processor: twice its share of bandwidth x latency on an H100.
LEAST_THREADS = 384  # Of one processor: bounds the shared memory that a patch may need.
SLICE_BYTES = (64, 128, 256, 512)
# Instructions for one element, as read from the SASS.
NORMALISING_SLOTS = 4
ACTIVATION_SLOTS = {None: 0, "relu": 1, "relu6": 2, "silu": 5, "hardswish": 5, "gelu": 26}
GATING_SLOTS = 6
PULLING_SLOTS = {"vectors": 6, "scalars": 7, "channels first": 9}
SLOPE_SLOTS = {None: 0, "relu": 3, "relu6": 4, "silu": 9, "hardswish": 7, "gelu": 32}
SLOTS_PER_BYTE = 33.5 / 3.0  # An H100 issues 33.5 T instructions, and copies 3.0 TB, a second.
# The share of that rate in the main loop of the best channels-last 5x5 backward of h100-sweep.txt.
ISSUED_SHARE = 0.52
LINKING_MARGIN = 1.4  # For the smaller tiles that a second source leaves room for.


class Needs(NamedTuple):
    """Which gradients a backward pass computes."""

    input: bool
    weight: bool
    bias: bool

    @property
    def sums(self) -> int:
        return self.input + (self.weight or self.bias)


class Extras(NamedTuple):
    """What only these kernels can do."""

    stored_channels: int = 0  # The input is a slice of a tensor with this many.
    measures: bool = False  # The forward leaves its output's moments.
    normalises: bool = False  # A BatchNorm and then `activation` are applied to each input read.
    activation: str | None = None
    gates: bool = False  # The backward passes that activation, and leaves that BatchNorm's sums.
    pulls: bool = False  # The backward starts after the next BatchNorm and its activation `pulled`.
    pulled: str | None = None

    @property
    def read_slots(self) -> int:
        """What normalising adds to each read of an input element."""
        return self.normalises * (NORMALISING_SLOTS + ACTIVATION_SLOTS[self.activation])

    @property
    def gate_slots(self) -> int:
        """What gating adds to each input element."""
        return self.gates * (GATING_SLOTS + SLOPE_SLOTS[self.activation])

    def pull_slots(self, patch: Patch, channels_last: bool) -> int:
        """What pulling adds to each read of an output's gradient."""
        reads = "vectors" if patch.filters > 1 else "scalars"
        return self.pulls * (
            PULLING_SLOTS[reads if channels_last else "channels first"] + SLOPE_SLOTS[self.pulled]
        )

    def slots(self, patch: Patch, channels_last: bool) -> int:
        """What they add to one patch."""
        if not patch.rows.backward:
            return patch.window * patch.vec * self.read_slots
        own = patch.pixels * patch.vec * (self.read_slots + self.gate_slots)
        return own + patch.window * patch.filters * self.pull_slots(patch, channels_last)

    def registers(self, patch: Patch) -> int:
        before = self.normalises * (3 * patch.vec + 8) + self.gates * (2 * patch.vec + 4)
        return before + self.measures * 3 * patch.filters + self.pulls * (5 * patch.filters + 32)


PLAIN = Extras()


def options(
    problem: Problem, needs: Needs | None, device: Device, extras: Extras = PLAIN
) -> Iterator[Option]:
    if patches.is_tileable(problem):
        for patch in _patches(problem, device, needs):
            for tile in _tiles(problem, patch) if _linking_pays(problem, patch, extras) else ():
                if option := _option(problem, device, needs, patch, tile, extras):
                    yield option


def normalising_pays(problem: Problem, device: Device, extras: Extras) -> bool:
    """Whether its instructions, in both passes, take less time than reading and writing the input.

    None of them is counted as hidden behind the kernels' own wait for memory.
    """
    overlaps = (patch.overlap for patch in _patches(problem, device, None))
    reads = min(overlaps, default=math.inf) + 1
    return reads * extras.read_slots < 2 * problem.dtype.itemsize * SLOTS_PER_BYTE


def links(needs: Needs, extras: Extras, pulled: str | None) -> list[Extras]:
    """The backward passes that gate or pull, the most sparing first. They have options only where
    that pays.
    """
    pulling = extras._replace(pulls=True, pulled=pulled)
    if extras.normalises and needs.input:
        return [pulling._replace(gates=True), extras._replace(gates=True), pulling]
    return [pulling]


def _linking_pays(problem: Problem, patch: Patch, extras: Extras) -> bool:
    """Gating spares a launch that moves the input twice, and pulling one that moves the output
    three times. Again no instruction is counted as hidden.
    """
    one_pass = problem.dtype.itemsize * SLOTS_PER_BYTE * ISSUED_SHARE / LINKING_MARGIN
    pulling = patch.overlap * extras.pull_slots(patch, problem.channels_last)
    return extras.gate_slots < 2 * one_pass and pulling < 3 * one_pass


def _patches(problem: Problem, device: Device, needs: Needs | None) -> list[Patch]:
    """The cheapest patches that leave a processor enough threads."""
    size, channels_last = problem.dtype.itemsize, problem.channels_last
    backward, sums = needs is not None, needs.sums if needs else 1
    # A small problem takes small patches, to reach every processor.
    elements = math.prod(problem.input_shape if backward else problem.output_shape)
    largest = 16 if elements < 32 * 256 * device.processors else math.inf

    def shared_bytes(patch: Patch) -> float:
        own = patch.pixels * patch.owned_vec
        steps = patch.rows.step * patch.columns.step
        source = patch.source_vec * math.sqrt(steps * patch.window)  # Threads share their halos.
        return size * (2 * (source + backward * own) + (not channels_last) * own)

    possible = [
        patch
        for patch in patches.candidates(problem, backward)
        if device.register_cap(patch.registers(channels_last, sums))
    ]
    good = (
        patch
        for patch in possible
        if shared_bytes(patch) * LEAST_THREADS <= device.shared_bytes
        and patch.pixels * patch.owned_vec <= largest
    )
    # Channels first, bank conflicts depend on the width, so a few patches are tried in full.
    kind = "channels last" if channels_last else "channels first"
    chosen = list(islice(good, PATCHES["1-D" if problem.height.size == 1 else kind]))
    return chosen or sorted(possible, key=shared_bytes)[:1]


def _tiles(problem: Problem, patch: Patch) -> Iterator[Tile]:
    extent = tiles.extent_of(problem, patch)
    counts = set()
    for threads in BLOCK_SIZES:
        if problem.channels_last:
            lane_bytes = patch.vec * problem.dtype.itemsize
            # Slices start on sectors, or at least on the widest copy that a pixel allows.
            unit = max(math.gcd(extent.channel * lane_bytes, SECTOR) // lane_bytes, 1)
            choices = {
                round_up(balanced(extent.channel, min(target // lane_bytes, threads)), unit)
                for target in SLICE_BYTES
            }
        else:
            groups = {min(extent.column * rows, threads) for rows in (2, 4, extent.row)}
            choices = {balanced(extent.channel, threads // count) for count in groups}
        for lanes in choices:
            counts.update(tiles.arrangements(extent, lanes, threads // lanes))
    for count in sorted(counts):
        for inner in {count.channel} if problem.channels_last else {1, count.channel}:
            yield Tile(extent, count, inner, round_up(math.prod(count), WARP))


def _correction(problem: Problem, patch: Patch, tile: Tile) -> float:
    """What a tile cost on an H100 beyond the model, in benchmarks/results/h100-sweep.txt."""
    forward = not patch.rows.backward
    if not problem.channels_last:
        # Parts of rows never beat whole rows. From a width of 112 the model was 1.1 to 2.2x too
        # hopeful about them, but its pick for a 1-D backward was within 3% of the best.
        splits_rows = tile.counts.column < tile.extent.column
        return 1.4 if splits_rows and (forward or problem.height.size > 1) else 1.0
    # Larger blocks were 4 to 21% faster in most layers.
    small_block = 1.3 if tile.threads <= 128 else 1.0
    # The best 3x3 forward with two-byte stores was 13% behind the best with wider ones.
    is_narrow = forward and problem.taps <= 9 and patch.filters * problem.dtype.itemsize == 2
    # Of two tiles that the model rates alike the wider won by 5%, except in the 3x3 forwards.
    tall = 1.0 if forward and problem.taps <= 9 else tile.counts.row**0.02
    return small_block * (1.1 if is_narrow else 1.0) * tall


def _option(
    problem: Problem,
    device: Device,
    needs: Needs | None,
    patch: Patch,
    tile: Tile,
    extras: Extras,
) -> Option | None:
    shapes = tiles.input_shape(problem), tiles.output_shape(problem)
    source_shape, owned_shape = shapes[::-1] if needs else shapes
    windows = patch.source_vec, patch.rows, patch.columns
    own = patch.owned_vec, patch.rows.own, patch.columns.own
    stored = extras.stored_channels
    source = Operand(problem, tile, source_shape, *windows, stored=0 if needs else stored)
    owned = input = Operand(problem, tile, owned_shape, *own)
    if needs and stored:
        input = Operand(problem, tile, owned_shape, *own, stored=stored)
    adds, writes = (needs.weight or needs.bias, needs.input) if needs else (False, True)
    reads_input = adds or extras.gates or bool(needs and problem.options.input_activation)

    # Shared memory: zeros, the stages, and the results. Filters and partial sums borrow it.
    filter_bytes = (
        round_up(tile.counts.channel * patch.weights * problem.dtype.itemsize, LINE) + LINE
    )
    source_bytes = (1 + extras.pulls) * source.bytes
    stage_bytes = max(source_bytes + reads_input * input.bytes, filter_bytes)
    zero_bytes = max(source.zero_bytes, reads_input * owned.zero_bytes)
    totals = max(adds * (patch.weights + patch.filters), extras.gates * 2 * patch.vec)
    sums = math.prod(tile.counts) * totals * 4
    moments = extras.measures * math.prod(tile.counts) * patch.filters * LINE

    def total(stages: int) -> int:
        return max(zero_bytes + stages * stage_bytes + writes * owned.result_bytes, sums, moments)

    estimate = patch.registers(problem.channels_last, needs.sums if needs else 1)
    registers = device.register_cap(estimate + extras.registers(patch))
    resident = registers and device.resident_blocks(tile.threads, registers, total(2))
    if (
        not resident
        or tile.tiles >= 2**30
        or not all(x.is_addressable for x in (source, input, owned))
    ):
        return None
    # A third stage, where two keep too little in flight and it displaces no block.
    is_free = device.resident_blocks(tile.threads, registers, total(3)) == resident
    stages = 3 if is_free and resident * stage_bytes < IN_FLIGHT_BYTES else 2
    is_linked = extras.gates or extras.pulls
    if is_linked:
        registers = device.widest_cap(tile.threads, resident, total(stages))
    slots = (
        patch.slots(problem.channels_last) + extras.slots(patch, problem.channels_last) + TILE_SLOTS
    )
    cycles = tile.threads // WARP * slots / SLOTS_PER_CYCLE
    cycles += (1 + extras.pulls) * (source.transfer_cycles() + source.access_cycles() / 2)
    cycles += reads_input * owned.transfer_cycles() + writes * owned.transfer_cycles(result=True)
    cycles += (reads_input + (writes and not problem.channels_last)) * owned.access_cycles() / 2
    parts, cost = tiles.schedule(device, resident, tile.threads, tile.slices, tile.tiles, cycles)
    cost *= _correction(problem, patch, tile)

    config = patch.config(problem) | {"SourceLayout": source.layout, "OwnedLayout": input.layout}
    config |= {"kBackward": needs is not None, "kNormalises": extras.normalises}
    config |= {"kNormActivation": CODES[extras.activation]}
    if needs:
        config |= {"kNeedsInput": needs.input, "kNeedsWeight": adds, "kGates": extras.gates}
        config |= {"kPulls": extras.pulls, "kPulledActivation": CODES[extras.pulled]}
    else:
        config |= {"kActivation": CODES[problem.options.activation], "kMeasures": extras.measures}
    name, tensors = ("depthwise_backward", 10) if is_linked else ("tiled_pass", 6)
    kernel = Kernel(
        "depthwise.cuh", name, DepthwiseParams, tensors, tuple(config.items()), registers
    )
    params = DepthwiseParams(
        tile.tiling(parts),
        source.view(0),
        input.view(source_bytes),
        owned.view(zero_bytes + stages * stage_bytes),
        zero_bytes,
        stages,
        stage_bytes,
        source.bytes,
    )
    return cost, Launch(kernel, tile.slices * parts, tile.threads, total(stages), params, parts)
