"""Plans the launches of csrc/cuda/norm.cuh and summed.cuh, whose structs walk.cuh describes."""

import math
from typing import NamedTuple

import torch

from fastdw.activations import CODES
from fastdw.backends.cuda.device import WARP, Device, balanced, ceil_div
from fastdw.backends.cuda.source import TYPE_NAMES, Config, Kernel, Launch
from fastdw.backends.cuda.structs import Divisor, Wide, divisor
from fastdw.errors import BackendError
from fastdw.norm.problem import Norm

THREADS = 256
CHANNEL_THREADS = 64  # Few, so that the per-channel steps spread over many processors.
SLICE_VECTORS = 16  # Wider slices leave more partial totals; narrower ones split memory pages.
LONG_PLANE_VECTORS = 64


class WalkParams(NamedTuple):
    elements: Wide
    channels: Divisor
    plane: Divisor
    slices: Divisor
    parts: int
    items: int
    reversed: int
    lanes: Divisor
    groups: int
    vectors: Divisor
    row: int
    copies: int
    slice_planes: int
    pitch: int
    team: int
    eps: float


class ChannelParams(NamedTuple):
    channels: int
    parts: int
    team: int
    population: float
    eps: float
    momentum: float


class FoldParams(NamedTuple):
    weights: int
    filter: Divisor
    eps: float


class Pass(NamedTuple):
    """A kernel that walks the tensor."""

    function: str
    tensors: int
    registers: int
    depth: int  # Loads in flight for each tensor.
    kept: int  # Floats that a thread keeps of each channel.
    fields: int = 0  # Floats in a partial total.
    header: str = "norm.cuh"
    follows: bool = False  # Whether it comes straight after a convolution, with no totals between.


# A pass that leaves totals, or `follows`, goes backwards. It starts on what its producer left in
# L2, and ends where the pass after it starts.
MOMENTS = Pass("norm_moments", 2, 80, 4, 0, 3)
FORWARD = Pass("norm_forward", 4, 80, 4, 3)
FROZEN = Pass("norm_frozen", 8, 80, 4, 3)
SUMS = Pass("norm_sums", 6, 128, 4, 3, 2)
BACKWARD = Pass("norm_backward", 5, 128, 4, 5)
MEASURED_FORWARD = FORWARD._replace(follows=True)
GATED_BACKWARD = BACKWARD._replace(follows=True)
SUMMED_FORWARD = Pass("summed_forward", 7, 128, 2, 9, 0, "summed.cuh")
SUMMED_SUMS = Pass("summed_sums", 10, 128, 2, 3, 2, "summed.cuh")
SUMMED_BACKWARD = Pass("summed_backward", 13, 255, 4, 12, 0, "summed.cuh")


def walk(
    step: Pass, norm: Norm, device: Device, activation: str | None = None, residual: bool = False
) -> Launch:
    params, by_planes, ragged = geometry(norm)
    registers, depth = step.registers, step.depth
    if residual or ragged:
        registers, depth = max(128, registers), depth if registers < 128 else depth // 2
    config: Config = {
        "T": TYPE_NAMES[norm.dtype],
        "P": TYPE_NAMES[parameter_dtype(norm) if step is FROZEN else torch.float32],
        "kByPlanes": by_planes,
        "kRagged": ragged,
        "kDepth": depth,
        "kActivation": CODES[activation],
        "kResidual": residual,
        "kFrozen": step is BACKWARD and not norm.settings.training,
    }
    kernel = Kernel(
        step.header, step.function, WalkParams, step.tensors, tuple(config.items()), registers
    )
    kept = 0 if by_planes else step.kept * params.slice_planes * norm.plane
    shared_bytes = 4 * max(kept, step.fields * params.groups * params.pitch)
    capacity = device.processors * device.resident_blocks(THREADS, registers, shared_bytes)
    slices = params.slices.value
    parts = whole_waves(slices, ceil_div(params.items, params.groups * depth), capacity)
    params = params._replace(parts=parts, reversed=step.fields > 0 or step.follows)
    return Launch(kernel, slices * parts, THREADS, shared_bytes, params)


def per_channel(
    header: str, function: str, tensors: int, norm: Norm, parts: int, **members: str | int
) -> Launch:
    """A step that merges `parts` totals for each channel."""
    config = (("P", TYPE_NAMES[parameter_dtype(norm)]), *members.items())
    kernel = Kernel(header, function, ChannelParams, tensors, config)
    team = min(WARP, 1 << (parts - 1).bit_length())
    _, momentum, eps, _ = norm.settings
    params = ChannelParams(
        norm.channels, parts, team, norm.population, eps, -1.0 if momentum is None else momentum
    )
    return Launch(
        kernel, ceil_div(norm.channels * team, CHANNEL_THREADS), CHANNEL_THREADS, 0, params
    )


def fold(norm: Norm, weight_dtype: torch.dtype) -> Launch:
    """`norm` describes the weight as one image, whose channels are its filters."""
    dtypes = {"T": norm.dtype, "P": parameter_dtype(norm), "W": weight_dtype}
    config = tuple((name, TYPE_NAMES[dtype]) for name, dtype in dtypes.items())
    params = FoldParams(
        norm.channels * norm.population, divisor(norm.population), norm.settings.eps
    )
    kernel = Kernel("norm.cuh", "fold_norm", FoldParams, 8, config, 32)
    return Launch(kernel, ceil_div(params.weights, THREADS), THREADS, 0, params)


def parameter_dtype(norm: Norm) -> torch.dtype:
    return norm.parameter_dtype or torch.float32


def totals(launch: Launch) -> int:
    """How many partial totals a walk leaves for each channel."""
    return launch.params.parts * launch.params.copies


def whole_waves(slices: int, most: int, capacity: int) -> int:
    """The fewest blocks for each slice, up to `most`, that nearly fill their last wave."""
    choices = [min(most, max(1, waves * capacity // slices)) for waves in (1, 2, 3, 4)]

    def fill(parts: int) -> float:
        return min(0.85, slices * parts / (ceil_div(slices * parts, capacity) * capacity))

    return max(choices, key=fill)


def geometry(norm: Norm) -> tuple[WalkParams, bool, bool]:
    """The walk before it is cut into parts, whether it goes by planes, and whether it is ragged."""
    vector, plane, channels = 16 // norm.dtype.itemsize, norm.plane, norm.channels
    elements = norm.population * channels
    unit = vector // math.gcd(plane, vector)  # The fewest planes that make whole vectors.
    unit_lanes = unit * plane // vector
    by_planes = unit_lanes > THREADS or (unit == 1 and unit_lanes >= LONG_PLANE_VECTORS)
    if by_planes:
        ragged = unit > 1
        vectors = ceil_div(plane + (vector - 1) * ragged, vector)
        items, row, copies = norm.shape[0] * vectors, 0, 1
        slice_planes, lanes, pitch, team = 1, 1, 1, WARP
    else:
        copies = vector // math.gcd(channels * plane, vector)
        row = copies * channels * plane
        items, ragged, vectors = ceil_div(elements, row), elements % row != 0, 1
        units = _slice_units(copies * channels // unit, unit_lanes, items)
        slice_planes, lanes = units * unit, units * unit_lanes
        team = min(WARP, 1 << max(THREADS // slice_planes, 1).bit_length() - 1)
        # A team's members read from neighbouring groups, which this puts in different banks.
        pitch = lanes * vector + (max(4, WARP // team) - lanes * vector) % WARP * (lanes > 2)
    if max(items, row, plane, channels) >= 2**30:
        raise BackendError(f"a BatchNorm of shape {norm.shape} has an axis that is too long")
    params = WalkParams(
        elements=elements,
        channels=divisor(channels),
        plane=divisor(plane),
        slices=divisor(ceil_div(copies * channels, slice_planes)),
        parts=1,
        items=items,
        reversed=False,
        lanes=divisor(lanes),
        groups=THREADS // lanes,
        vectors=divisor(vectors),
        row=row,
        copies=copies,
        slice_planes=slice_planes,
        pitch=pitch,
        team=team,
        eps=norm.settings.eps,
    )
    return params, by_planes, ragged


def _slice_units(units: int, unit_lanes: int, rows: int) -> int:
    """How many of a row's units make a slice. With few rows, it widens to keep threads busy."""
    lanes = max(SLICE_VECTORS, THREADS // rows)
    if units * unit_lanes <= max(lanes, 2 * SLICE_VECTORS):
        return units
    if unit_lanes == 1:
        return min(lanes, 2 * ceil_div(balanced(units, lanes), 2))  # Whole 32-byte sectors.
    least = min(units, ceil_div(lanes, unit_lanes), THREADS // unit_lanes)
    choices = range(least, min(units, THREADS // unit_lanes) + 1)
    return min(choices, key=lambda count: max(THREADS % (count * unit_lanes), THREADS // 8))
