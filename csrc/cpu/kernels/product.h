// The matrix microkernel. A tile of rows x blocks sums stays in registers while elements of the
// left matrix are broadcast against blocks of the right: 6 x 2 with 16 registers (8 loads for 12
// multiply-adds) and 6 x 4 with 32 (10 for 24). It runs at the multiply-add peak while the panel
// of the right matrix stays in cache.
#pragma once

#include "cpu/kernels/prefetch.h"

namespace fastdw::cpu::FASTDW_ISA {

constexpr int kPanelBlocks = kRegisters == 16 ? 2 : 4;

// Registers hold the sums, one row of the panel and one broadcast. Each row also needs an address
// register, which allows 8.
constexpr int product_rows(int blocks) {
  const int rows = (kRegisters - blocks - 1) / blocks;
  return rows < 8 ? rows : 8;
}

template <class T, int kRows, int kBlocks>
FASTDW_INLINE void multiply_tile(const Product& p, const float* left, float* out) {
  Vector sums[kRows][kBlocks];
  float* fetched = out;
  FASTDW_UNROLL
  for (int row = 0; row < kRows; ++row, advance(fetched, p.out_row)) {
    FASTDW_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      sums[row][block] = p.bias ? load(p.bias + block * kLanes) : Vector{};
      __builtin_prefetch(fetched + block * p.out_block, 1);
    }
  }
  const float* right = p.right;
  _Pragma("GCC unroll 2") for (Index step = p.depth; step > 0; --step) {
    Vector panel[kBlocks];
    FASTDW_UNROLL
    for (int block = 0; block < kBlocks; ++block) panel[block] = load(right + block * kLanes);
    FASTDW_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vector factor = broadcast(load_bits<float>(left + row * p.left_row));
      FASTDW_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        sums[row][block] = multiply_add(factor, panel[block], sums[row][block], T{});
      }
    }
    advance(left, p.left_depth);
    advance(right, p.right_depth);
  }
  FASTDW_UNROLL
  for (int row = 0; row < kRows; ++row, advance(out, p.out_row)) {
    FASTDW_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      float* to = out + block * p.out_block;
      const Vector sum = sums[row][block];
      if (block == kBlocks - 1 && __builtin_expect(p.tail, 0)) {
        if (kIsBf16<T> && p.bf16_out) {
          store_first(as<T>(to), p.tail, sum);
        } else {
          store_first(to, p.tail, p.accumulate ? load_first(to, p.tail) + sum : sum);
        }
      } else if (kIsBf16<T> && p.bf16_out) {
        store(as<T>(to), sum);
      } else {
        store(to, p.accumulate ? load(to) + sum : sum);
      }
    }
  }
}

template <class T, int kBlocks, int kRows = product_rows(kBlocks)>
void multiply(const Product& arguments, Prefetch& prefetch) {
  Product p = arguments;
  // Tiles are as equal as can be: one of a single row would wait on its own sums.
  for (Index tiles = (p.rows + kRows - 1) / kRows; p.rows > tiles * (kRows - 1); --tiles) {
    prefetch_some(prefetch);
    multiply_tile<T, kRows, kBlocks>(p, p.left, p.out);
    p.rows -= kRows;
    p.left += kRows * p.left_row;
    p.out += kRows * p.out_row;
  }
  if constexpr (kRows > 1) {
    const Product rest = p;
    if (rest.rows > 0) multiply<T, kBlocks, kRows - 1>(rest, prefetch);
  }
}

}  // namespace fastdw::cpu::FASTDW_ISA
