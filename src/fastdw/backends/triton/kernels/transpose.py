"""Transposes a batch of matrices, which turns one layout into the other."""

import triton
import triton.language as tl

from fastdw.backends.triton.kernels.language import program


@triton.jit
def transpose(
    source: tl.tensor,
    target: tl.tensor,
    row_vectors: tl.tensor,
    column_vectors: tl.tensor,
    K: tl.constexpr,
) -> None:
    rows, columns = row_vectors * K.row_vector, column_vectors * K.column_vector
    down, across = (rows + (K.tile - 1)) // K.tile, (columns + (K.tile - 1)) // K.tile
    rest = program(rows) // across
    column = program(rows) % across * K.tile + tl.arange(0, K.tile)[None, :]
    row, matrix = rest % down * K.tile + tl.arange(0, K.tile)[:, None], rest // down
    mask = (row < rows) & (column < columns)
    values = tl.load(source + (matrix * rows + row) * columns + column, mask)
    tl.store(target + (matrix * columns + column) * rows + row, values, mask)
