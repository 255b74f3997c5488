// One small matrix product in each lane. A tile of 3 x 3 sums takes 6 loads for 9 multiply-adds.
#pragma once

#include "cpu/kernels/vector.h"

namespace fastdw::cpu::FASTDW_ISA {

template <int kRows, int kColumns>
FASTDW_INLINE void lanewise_tile(const Lanewise& p, const float* left, const float* right,
                                 float* out) {
  Vector sums[kRows][kColumns] = {};
  for (Index step = p.depth; step > 0; --step) {
    FASTDW_UNROLL
    for (int row = 0; row < kRows; ++row) {
      FASTDW_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        sums[row][column] = multiply_add(load(left + row * p.left.row),
                                         load(right + column * p.right.step), sums[row][column]);
      }
    }
    advance(left, p.left.step);
    advance(right, p.right.row);
  }
  FASTDW_UNROLL
  for (int row = 0; row < kRows; ++row) {
    FASTDW_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      float* to = out + row * p.out.row + column * p.out.step;
      store(to, p.accumulate ? load(to) + sums[row][column] : sums[row][column]);
    }
  }
}

template <int kRows>
FASTDW_INLINE void lanewise_rows(const Lanewise& p, Index block, Index row) {
  const float* const left = p.left.data + block * p.left.block + row * p.left.row;
  const float* const right = p.right.data + block * p.right.block;
  float* const out = p.out.data + block * p.out.block + row * p.out.row;
  Index column = 0;
  for (; column + 3 <= p.columns; column += 3) {
    lanewise_tile<kRows, 3>(p, left, right + column * p.right.step, out + column * p.out.step);
  }
  for (; column < p.columns; ++column) {
    lanewise_tile<kRows, 1>(p, left, right + column * p.right.step, out + column * p.out.step);
  }
}

inline void multiply_lanes(const Lanewise& arguments) {
  const Lanewise p = arguments;
  for (Index block = 0; block < p.blocks; ++block) {
    Index row = 0;
    for (; row + 3 <= p.rows; row += 3) lanewise_rows<3>(p, block, row);
    for (; row < p.rows; ++row) lanewise_rows<1>(p, block, row);
  }
}

}  // namespace fastdw::cpu::FASTDW_ISA
