"""The structs that kernels take, field for field as in csrc/cuda, where they are described.

Every kernel's source asserts that the two agree; see `source.py`.
"""

import ctypes
from functools import cache, lru_cache
from typing import Annotated, Any, NamedTuple

Wide = Annotated[int, "i64"]  # A plain `int` has 32 bits.


class Divisor(NamedTuple):
    value: int
    magic: int
    shift: int


@lru_cache(maxsize=4096)
def divisor(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(value, (2**32 * (2**shift - value)) // value + 1, shift)


class Point(NamedTuple):
    image: int
    channel: int
    row: int
    column: int


class Tiling(NamedTuple):
    extent: Point
    lanes: int
    inner_lanes: Divisor
    columns: Divisor
    rows: Divisor
    images: Divisor
    slices: Divisor
    tiles_across: Divisor
    tiles_down: Divisor
    parts: int
    tiles: int


class View(NamedTuple):
    bytes: Wide
    shape: Point
    stride: Point
    box: Point
    pitch: Point
    offset: int
    run_planes: Divisor
    run_rows: Divisor
    team: Divisor
    teams: int
    columns: Divisor


class DepthwiseParams(NamedTuple):
    tiling: Tiling
    source: View
    input: View
    owned: View
    zero_bytes: int
    stages: int
    stage_bytes: int
    output_offset: int


class SeparableParams(NamedTuple):
    tiling: Tiling
    input: View
    output: View
    tile_width: Divisor
    tile_height: Divisor
    zero_bytes: int
    stages: int
    stage_bytes: int
    middle_offset: int
    slots: int
    slots_offset: int
    slot_bytes: int
    filter_offset: int


class WideParams(NamedTuple):
    tiling: Tiling
    input: View
    output: View
    tile_width: Divisor
    tile_height: Divisor
    zero_bytes: int
    stage_bytes: int
    filter_offset: int
    middle_offset: int
    panel_bytes: int
    panels: int
    ring_offset: int


class SeparableBackwardParams(NamedTuple):
    tiling: Tiling
    input: View
    grad_output: View
    grad_middle: View
    grad_input: View
    zero_bytes: int
    stage_bytes: int
    middle_offset: int
    weights_offset: int
    pixels: int
    first_owned: int
    end_owned: int


class TransposeParams(NamedTuple):
    elements: Wide
    rows: int
    columns: int
    tile_rows: int
    tile_columns: int
    tiles_across: Divisor
    tiles_down: Divisor
    source_pitch: int
    result_pitch: int
    result_offset: int


class Grid(NamedTuple):
    image_stride: Wide
    channel_stride: Wide
    row_stride: int
    column_stride: int
    shape: Point


class SlabParams(NamedTuple):
    source: Grid
    input: Grid
    result: Grid
    slices: Divisor
    slabs_across: Divisor
    slabs_down: Divisor
    parts: int
    tiles: int
    needs_bias: int


class GeneralAxis(NamedTuple):
    source_size: Wide
    size: Wide
    taps: Wide
    stride: Wide
    dilation: Wide
    padding: Wide
    spread: Wide


class GeneralParams(NamedTuple):
    rows: GeneralAxis
    columns: GeneralAxis
    images: Wide
    source_channels: Wide
    channels: Wide
    fan_in: Wide
    fan_out: Wide
    first_weight: Wide
    filter_stride: Wide
    tap_stride: Wide
    lanes: Wide = 0
    parts: Wide = 0


class FinishParams(NamedTuple):
    filters: Wide
    taps: Wide
    parts: Wide
    lanes: Wide


_SCALARS: dict[Any, Any] = {int: ctypes.c_uint32, Wide: ctypes.c_int64, float: ctypes.c_float}


def pack(params: tuple) -> bytes:
    return bytes(_native(type(params))(*params))


def layout_check(kind: Any) -> str:
    """C++ that compiles only if the struct has these fields, in this order, and no others."""
    size = ctypes.sizeof(_native(kind))
    return f"static_assert(sizeof({kind.__name__}{_initialiser(kind)}) == {size});"


@cache
def _native(kind: Any) -> Any:
    if kind in _SCALARS:
        return _SCALARS[kind]
    fields = [(name, _native(field)) for name, field in kind.__annotations__.items()]
    return type(kind.__name__, (ctypes.Structure,), {"_fields_": fields})


def _initialiser(kind: Any) -> str:
    if kind in _SCALARS:
        return "0"
    fields = (f".{name} = {_initialiser(field)}" for name, field in kind.__annotations__.items())
    return f"{{{', '.join(fields)}}}"
