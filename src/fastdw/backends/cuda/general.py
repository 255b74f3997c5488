"""Plans the kernels that take any geometry (csrc/cuda/general.cuh), and the sum of parts."""

import math

from fastdw.backends.cuda.device import WARP, Device, balanced, ceil_div
from fastdw.backends.cuda.source import TYPE_NAMES, Config, Kernel, Launch
from fastdw.backends.cuda.structs import FinishParams, GeneralAxis, GeneralParams
from fastdw.problem import Axis, Problem

THREADS = 256
MAX_BLOCKS = 2**31 - 1


def convolution(problem: Problem, transposed: bool) -> Launch:
    """The forward, or the input gradient. Channels last, it takes the weight as [tap][filter]."""
    filters, taps = problem.depthwise_channels, problem.taps
    filter_stride, tap_stride = (1, filters) if problem.channels_last else (taps, 1)
    if transposed:
        params = GeneralParams(
            *(_transposed(problem.height), _transposed(problem.width)),
            *(problem.batch, filters, problem.channels, problem.multiplier, 1),
            *((taps - 1) * tap_stride, filter_stride, -tap_stride),
        )
    else:
        params = _forward(problem)._replace(filter_stride=filter_stride, tap_stride=tap_stride)
    kernel, run, _ = _kernel("general_convolve", 4, problem, params)
    items = problem.batch * params.channels * params.rows.size * ceil_div(params.columns.size, run)
    return Launch(kernel, min(ceil_div(items, THREADS), MAX_BLOCKS), THREADS, 0, params)


def weight_gradient(problem: Problem, device: Device) -> Launch:
    params = _forward(problem)
    kernel, run, chunk = _kernel("general_weight_gradient", 3, problem, params)
    items = problem.batch * problem.height.out * ceil_div(problem.width.out, run)
    filters = problem.depthwise_channels
    lanes = min(1 << (filters - 1).bit_length(), WARP) if problem.channels_last else 1
    blocks = ceil_div(filters, lanes) * problem.height.taps * ceil_div(problem.width.taps, chunk)
    # Enough blocks to fill the device, while each thread still has several runs to add.
    parts = min(ceil_div(8 * device.processors, blocks), ceil_div(items * lanes, 8 * THREADS))
    params = params._replace(lanes=lanes, parts=parts)
    return Launch(kernel, blocks * parts, THREADS, THREADS * (chunk + 1) * 4, params, parts)


def finish(problem: Problem, parts: int, pointwise: bool = False) -> Launch:
    """Adds the parts that either backward leaves. Many parts take more threads for each sum."""
    config = (("T", TYPE_NAMES[problem.dtype]),)
    kernel = Kernel("reduce.cuh", "finish_gradients", FinishParams, 3, config)
    lanes = 128 if parts <= 16 else 32 if parts <= 64 else 8
    filters, *taps = problem.parameter_shapes[pointwise]
    params = FinishParams(filters, math.prod(taps), parts, lanes)
    blocks = ceil_div(params.filters * (params.taps + 1), lanes)
    return Launch(kernel, blocks, THREADS, THREADS * 4, params)


def needs_wide_index(problem: Problem) -> bool:
    """Whether an offset, or a position that a ragged run or chunk looks at, passes 32 bits."""
    shapes = (problem.input_shape, problem.output_shape, problem.parameter_shapes[0])
    positions = (
        axis.size + axis.padding + axis.padding_end + axis.span + 16 * (axis.stride + axis.dilation)
        for axis in problem.axes
    )
    return max(*map(math.prod, shapes), *positions) >= 2**30


def _forward(problem: Problem) -> GeneralParams:
    rows, columns = (
        GeneralAxis(axis.size, axis.out, axis.taps, axis.stride, axis.dilation, axis.padding, 1)
        for axis in (problem.height, problem.width)
    )
    channels = (problem.channels, problem.depthwise_channels)
    return GeneralParams(rows, columns, problem.batch, *channels, 1, problem.multiplier, 0, 0, 0)


def _transposed(axis: Axis) -> GeneralAxis:
    padding = axis.span - 1 - axis.padding
    return GeneralAxis(axis.out, axis.size, axis.taps, 1, axis.dilation, padding, axis.stride)


def _kernel(
    function: str, tensors: int, problem: Problem, params: GeneralParams
) -> tuple[Kernel, int, int]:
    """The kernel, with the columns and the taps that a thread takes at a time."""
    columns = params.columns
    dense = columns.stride == columns.dilation == 1
    run, chunk = (8, balanced(columns.taps, 16)) if dense else (4, balanced(columns.taps, 4))
    config: Config = {
        "T": TYPE_NAMES[problem.dtype],
        "Index": "i64" if needs_wide_index(problem) else "int",
        "kChannelsLast": problem.channels_last,
        "kRun": run,
        "kChunk": chunk,
        "kDense": dense,
        "kColumnSpread": columns.spread,
    }
    return (
        Kernel("general.cuh", function, GeneralParams, tensors, tuple(config.items())),
        run,
        chunk,
    )
