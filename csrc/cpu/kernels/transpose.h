// Transposes a square of kLanes vectors in registers, with log2(kLanes) shuffles for each.
#pragma once

#include "cpu/kernels/vector.h"

namespace fastdw::cpu::FASTDW_ISA {

// Lane `lane` of the low or high zip of two vectors, in pieces of `piece` lanes. Small pieces zip
// within each 128 bits, where shuffles are cheapest.
constexpr int zip_source(int lane, int piece, bool high) {
  const int group = piece < 4 ? 4 : 2 * piece;
  const int within = lane % group, turn = within / piece;
  return turn % 2 * kLanes + lane - within + high * group / 2 + turn / 2 * piece + within % piece;
}

using EachLane = std::make_integer_sequence<int, kLanes>;

// Numbers the lanes of `a`, and then those of `b`.
template <int... kSource>
FASTDW_INLINE Vector pick(Vector a, Vector b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource...);
#else
  return __builtin_shuffle(a, b, Words{kSource...});
#endif
}

template <int kPiece, bool kHigh, int... kLane>
FASTDW_INLINE Vector zip(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
  return pick<zip_source(kLane, kPiece, kHigh)...>(a, b);
}

// Afterwards column i of the square is `rows[transposed_row(i)]`.
template <int kPiece = 1>
FASTDW_INLINE void transpose(Vector (&rows)[kLanes]) {
  if constexpr (kPiece < kLanes) {
    constexpr EachLane kAll;
    FASTDW_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & kPiece) continue;
      const Vector a = rows[i], b = rows[i + kPiece];
      rows[i] = zip<kPiece, false>(a, b, kAll);
      rows[i + kPiece] = zip<kPiece, true>(a, b, kAll);
    }
    transpose<2 * kPiece>(rows);
  }
}

// Lane i of the result is the sum of the lanes of `rows[i]`. It takes two shuffles for each.
template <int kPiece = 1>
FASTDW_INLINE Vector transpose_and_add(Vector (&rows)[kLanes]) {
  if constexpr (kPiece < kLanes) {
    constexpr EachLane kAll;
    FASTDW_UNROLL
    for (int i = 0; i < kLanes; i += 2 * kPiece) {
      const Vector a = rows[i], b = rows[i + kPiece];
      rows[i] = zip<kPiece, false>(a, b, kAll) + zip<kPiece, true>(a, b, kAll);
    }
    transpose_and_add<2 * kPiece>(rows);
  }
  return rows[0];
}

// The two rounds within 128 bits leave the two low bits of the index swapped.
constexpr int transposed_row(int i) { return (i & ~3) | (i & 1) << 1 | (i & 2) >> 1; }

}  // namespace fastdw::cpu::FASTDW_ISA
