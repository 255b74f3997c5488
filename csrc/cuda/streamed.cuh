// One warp's share of a large fp32 filter, with the interface of `Banded`.
// A lane keeps its whole strip and one row of the filter in registers, and streams source rows
// past them. Columns that hold only padding are left out of the code.
#pragma once

#include "reduce.cuh"
#include "slabs.cuh"

namespace fastdw {

template <typename C>
class Streamed {
 public:
  using T = typename C::T;
  using Source = typename C::Source;
  using Owned = typename C::Owned;

  static FASTDW_INLINE bool convolve(int lane, Shared region, Shared filter, float bias) {
    const Strip<C, Source> source(region, lane, 0);
    float sums[kRows][kColumns];
    for_each<kRows * kColumns>([&](int i) { sums[i / kColumns][i % kColumns] = bias; });
#pragma unroll 1
    for (int tap = 0; tap < C::kTapsDown; ++tap) {
      float weights[kTaps];
      for_each<kTaps>([&](int t) {
        const int at = tap * kTaps + t;
        weights[t] = element<T>(
            load_bits<4>(filter + (C::kBackward ? C::kTapsDown * kTaps - 1 - at : at) * 4), 0);
      });
      for_each_meeting(source, tap, [&](int r, int x, int t, float value) {
        sums[r][x] = multiply_add(value, weights[t], sums[r][x]);
      });
    }

    warp_barrier();
    const Strip<C, Owned> result(region, lane, 0);
    for_each<kRows * kColumns / 4>([&](int piece) {
      const int r = piece * 4 / kColumns, x = piece * 4 % kColumns;
      float four[4] = {sums[r][x], sums[r][x + 1], sums[r][x + 2], sums[r][x + 3]};
      activate<C::kActivation>(four);
      store_bits_if(result.has(r), result[r] + x * 4, narrow<T>(four));
    });
    return true;
  }

  template <typename Add>
  static FASTDW_INLINE void correlate(int lane, Shared region, Add add) {
    constexpr int kGroup = kTaps > 16 ? 32 : kTaps > 8 ? 16 : kTaps > 4 ? 8 : 4;
    const Strip<C, Source> source(region, lane, 0);
    const Strip<C, Owned> owned(region, lane, 0);
    float held[kRows][kColumns];
    for_each<kRows>([&](int r) {
      for_each_element<kColumns>(owned[r], [&](int x, float value) { held[r][x] = value; });
    });
#pragma unroll 1
    for (int tap = 0; tap < C::kTapsDown; ++tap) {
      float sums[ceil_divide(kTaps, kGroup)][kGroup] = {};
      for_each_meeting(source, tap, [&](int r, int x, int t, float value) {
        float& sum = sums[t / kGroup][t % kGroup];
        sum = multiply_add(value, held[r][x], sum);
      });
      for_each<ceil_divide(kTaps, kGroup)>([&](int group) {
        const float folded = fold_lanes<32>(sums[group]);
        if (lane < kGroup && group * kGroup + lane < kTaps) add(tap, group * kGroup + lane, folded);
      });
    }
  }

  static FASTDW_INLINE float total(int lane, Shared region) {
    const Strip<C, Source> source(region, lane, 0);
    float sum = 0.0f;
    for_each<kRows>([&](int r) {
      for_each_element<Source::kColumns>(source[r], [&](int column, float value) {
        if (within(column - Source::kLeft, kColumns)) sum += value;
      });
    });
    return sum;
  }

 private:
  static constexpr int kRows = C::kStripRows, kColumns = Owned::kColumns, kTaps = C::kTapsAcross;

  template <int kCount, typename Body>
  static FASTDW_INLINE void for_each_element(Shared row, Body body) {
    for_each_constant<kCount / 4>([&](auto piece) {
      float values[4];
      load<T>(row + piece.kValue * kLine, values);
      for_each<4>([&](int i) { body(piece.kValue * 4 + i, values[i]); });
    });
  }

  // Every owned position, tap and source value that meet in one row of the filter.
  template <typename Body>
  static FASTDW_INLINE void for_each_meeting(const Strip<C, Source>& source, int tap, Body body) {
    for_each_constant<kRows>([&](auto r) {
      const int row = r.kValue + tap * C::kDilationDown - C::kPadTop;
      if (!source.any_has(row)) return;
      for_each_element<Source::kColumns>(source[row], [&](int column, float value) {
        for_each<kTaps>([&](int t) {
          const int x = column - Source::kLeft + C::kPadLeft - t * C::kDilationAcross;
          if (within(x, kColumns)) body(r.kValue, x, t, value);
        });
      });
    });
  }
};

}  // namespace fastdw
