// The statistics of ACNet's depthwise branches, and their gradients. A strip of a branch's output
// lives only in registers: it costs a load and a multiply-add for each tap, and the gradients two
// more of each and a store.
#pragma once

#include "cpu/kernels/vector.h"
#include "cpu/norm_kernels.h"

namespace fastdw::cpu::FASTDW_ISA {

template <bool kGradients, bool kUnit, int kLength>
FASTDW_INLINE void branch_strip(const BranchRow& row, Index column) {
  const Index step = kUnit ? kLanes : row.step, start = column * step;
  const bool first = row.first && column == 0;
  for (Index branch = 0, begin = 0; branch < kBranches; begin += row.taps[branch++]) {
    const Index end = begin + row.taps[branch];
    Vector values[kLength] = {};
    for (Index tap = begin; tap < end; ++tap) {
      const float* source = row.source + start + row.offsets[tap];
      const Vector weight = load(row.weights + tap * kLanes);
      FASTDW_UNROLL
      for (int j = 0; j < kLength; ++j) {
        values[j] = multiply_add(weight, load(source + j * step), values[j]);
      }
    }
    if constexpr (kGradients) {
      const float* own = row.coefficients + branch * kCoefficients * kLanes;
      const Vector centre = load(own + kCentre * kLanes), slope = -load(own + kSlope * kLanes);
      const Vector offset = -load(own + kOffset * kLanes);
      FASTDW_UNROLL
      for (Vector& value : values) value = multiply_add(value - centre, slope, offset);
      for (Index tap = begin; tap < end; ++tap) {
        const Index at = start + row.offsets[tap];
        const float* source = row.source + at;
        Vector sums[2] = {first ? Vector{} : load(row.sums + tap * kLanes), {}};
        FASTDW_UNROLL
        for (int j = 0; j < kLength; ++j) {
          sums[j % 2] = multiply_add(values[j], load(source + j * step), sums[j % 2]);
        }
        store(row.sums + tap * kLanes, sums[0] + sums[1]);
        if (!row.grad) continue;
        float* grad = row.grad + at;
        const Vector weight = load(row.weights + tap * kLanes);
        FASTDW_UNROLL
        for (int j = 0; j < kLength; ++j) {
          store(grad + j * step, multiply_add(values[j], weight, load(grad + j * step)));
        }
      }
    } else {
      float* sums = row.sums + branch * kSums * kLanes;
      if (first) store(sums + kPivot * kLanes, values[0]);
      const Vector pivot = load(sums + kPivot * kLanes);
      Vector plain = {}, squares = {};
      FASTDW_UNROLL
      for (const Vector& value : values) {
        plain += value - pivot;
        squares = multiply_add(value - pivot, value - pivot, squares);
      }
      store(sums + kPlain * kLanes, first ? plain : plain + load(sums + kPlain * kLanes));
      store(sums + kWeighted * kLanes, first ? squares : squares + load(sums + kWeighted * kLanes));
    }
  }
}

// Feature maps are mostly multiples of 7 wide.
template <bool kGradients, bool kUnit>
void branch_strips(const BranchRow row) {
  Index column = 0;
  for (; column + 7 <= row.columns; column += 7) branch_strip<kGradients, kUnit, 7>(row, column);
  for (; column + 3 <= row.columns; column += 3) branch_strip<kGradients, kUnit, 3>(row, column);
  for (; column < row.columns; ++column) branch_strip<kGradients, kUnit, 1>(row, column);
}

template <bool kGradients>
void branch_row(const BranchRow& row) {
  row.step == kLanes ? branch_strips<kGradients, true>(row) : branch_strips<kGradients, false>(row);
}

}  // namespace fastdw::cpu::FASTDW_ISA
