// Transposes a batch of matrices, which changes a tensor's layout in either direction.
// Rows enter and leave shared memory in aligned 16-byte pieces at any length, as in
// channels_first.cuh: each pitch equals the row's stride modulo 16 bytes.
#pragma once

#include "tiling.cuh"

namespace fastdw {

struct TransposeParams {
  i64 elements;
  int rows, columns;  // Of a source matrix.
  int tile_rows, tile_columns;
  Divisor tiles_across, tiles_down;
  int source_pitch, result_pitch, result_offset;
};

// C gives T. A block of 256 threads takes one tile.
template <typename C>
FASTDW_INLINE void transpose(const TransposeParams& p, In<C> source, Out<C> result) {
  using T = typename C::T;
  int matrix = block_index();
  const int left = p.tiles_across.split(matrix) * p.tile_columns;
  const int top = p.tiles_down.split(matrix) * p.tile_rows;
  const int rows = least(p.tile_rows, p.rows - top);
  const int columns = least(p.tile_columns, p.columns - left);
  const i64 first_read = (i64(matrix) * p.rows + top) * p.columns + left;
  const i64 first_written = (i64(matrix) * p.columns + left) * p.rows + top;
  const Shared from = shared_memory() + u32(first_read) * kSize<T> % kLine;
  const Shared to = shared_memory() + p.result_offset + u32(first_written) * kSize<T> % kLine;
  const int thread = thread_index();
  const Team team{thread % 4, 4};

#pragma unroll 1
  for (int row = thread / 4; row < rows; row += 64) {
    const auto start = reinterpret_cast<const char*>(source + first_read + i64(row) * p.columns);
    copy_run(source + p.elements, from + row * p.source_pitch, start, columns * kSize<T>, team);
  }
  wait_for_copies();
  barrier();
  // A warp moves 4 rows x 8 columns at a time, which suits the banks on both sides.
#pragma unroll 1
  for (int column = thread / 32 * 8 + thread % 8; column < columns; column += 64) {
#pragma unroll 4
    for (int row = thread / 8 % 4; row < rows; row += 4) {
      store_bits(to + column * p.result_pitch + row * kSize<T>,
                 load_bits<kSize<T>>(from + row * p.source_pitch + column * kSize<T>));
    }
  }
  barrier();
#pragma unroll 1
  for (int column = thread / 4; column < columns; column += 64) {
    const auto start = reinterpret_cast<char*>(result + first_written + i64(column) * p.rows);
    store_run<T>(to + column * p.result_pitch, start, rows * kSize<T>, team);
  }
}

}  // namespace fastdw
