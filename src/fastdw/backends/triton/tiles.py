"""The constants behind every choice of tile, and the arithmetic that the rules share."""

import math

from fastdw.backends.integers import ceil_div
from fastdw.problem import Problem

STENCIL_TAPS = 49  # The most that stay in registers.
REGISTERS = 220  # The most that a stencil thread is estimated to need.
SPILL_STEP = 12  # How many fewer the next patch needs, after one that spills.
PRODUCTS = 640  # The most that one step unrolls, which bounds the time to compile.
ACCESSES = 36  # Likewise its loads and stores, unless even the smallest patch has about as many.
STAGED = 48  # The most elements that a channels_last thread copies ahead for one step.
LATENCY = 900  # Cycles that an NCHW step waits for its loads.
STAGED_LATENCY = 150  # Those that a channels_last step waits at its barriers.
L2_BYTES = 24  # What L2 gives a processor in a cycle.
WAVES = 4  # Programs of a launch, over those that the GPU holds at a time.
SUM_WAVES = 2  # The same where each program leaves partial sums.
CHANNEL_BLOCK = 64  # The widest, in channels_last.
COMPOSED_PRODUCTS = 9 * 18  # Of a filter that each program composes from W and D for itself.

BAND_ROWS = 128  # Image rows in a banded product.
BAND_STAGES = 3

FUSED_OUTPUTS = 256  # The most pointwise outputs that are fused.
FUSED_BACKWARD_OUTPUTS = 128
FUSED_TAPS = 9
FUSED_THREADS = 256
FUSED_REGISTERS = 128  # So that a processor holds two programs.
FUSED_BLOCK = 32  # The most channels in a tile of the intermediate.
FUSED_ELEMENTS = 2048  # Of that tile.
FUSED_TOTALS = 16384  # The most outputs of a program.

VECTOR_BYTES = 16


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def vector(problem: Problem, *counts: int) -> int:
    """The most elements in one access that divide all the counts."""
    return math.gcd(VECTOR_BYTES // problem.dtype.itemsize, *counts)


def channel_block(channels: int, widest: int, least: int = 16) -> int:
    """The widest block that leaves at most an eighth of the lanes idle."""
    block = min(widest, power_of_two(channels))
    while block > least and ceil_div(channels, block) * block * 7 > channels * 8:
        block //= 2
    return block


def resident_warps(registers: int) -> int:
    """How many a processor with 64K registers holds."""
    return 4 * max(min(64 // ceil_div(registers, 8), 12), 1)


def interpreted_threads(problem: Problem) -> int:
    """An operation takes the interpreter as long on a large tile, so large tensors get those."""
    return min(max(power_of_two(math.prod(problem.input_shape)) // 256, 128), 4096)


def reach(problem: Problem) -> int:
    """A bound on the offsets into any of the problem's tensors, padding included."""
    pixels = math.prod(axis.size + axis.padding + axis.padding_end for axis in problem.axes)
    channels = max(problem.depthwise_channels, problem.pointwise)
    return max(problem.batch * pixels, problem.pointwise) * channels
