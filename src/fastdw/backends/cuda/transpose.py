"""Plans the change of layout in csrc/cuda/transpose.cuh."""

import torch

from fastdw.backends.cuda.device import balanced, ceil_div, round_up
from fastdw.backends.cuda.source import TYPE_NAMES, Kernel, Launch
from fastdw.backends.cuda.structs import TransposeParams, divisor
from fastdw.backends.cuda.tiles import LINE, pitch_apart

TILE_BYTES = 16384


def launch(dtype: torch.dtype, matrices: int, rows: int, columns: int) -> Launch:
    size = dtype.itemsize
    area, line = TILE_BYTES // size, LINE // size
    tile_rows = round_up(balanced(rows, max(64, area // round_up(columns, line))), line)
    tile_columns = round_up(balanced(columns, area // tile_rows), line)
    across, down = ceil_div(columns, tile_columns), ceil_div(rows, tile_rows)
    source_pitch = pitch_apart(tile_columns, columns, line) * size
    result_pitch = pitch_apart(tile_rows, rows, line) * size
    offset = round_up(tile_rows * source_pitch, LINE) + LINE
    tiles = rows, columns, tile_rows, tile_columns, divisor(across), divisor(down)
    params = TransposeParams(matrices * rows * columns, *tiles, source_pitch, result_pitch, offset)
    config = (("T", TYPE_NAMES[dtype]),)
    kernel = Kernel("transpose.cuh", "transpose", TransposeParams, 2, config, 40)
    shared_bytes = offset + tile_columns * result_pitch + 2 * LINE
    return Launch(kernel, matrices * across * down, 256, shared_bytes, params)
