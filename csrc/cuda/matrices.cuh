// What the separable kernels do with matrices in shared memory, in either direction.
#pragma once

#include "elements.cuh"

namespace fastdw {

// The rows that a thread starts copying at a time. These kernels have few warps to a processor,
// and all of them wait at the next barrier for those that copy.
inline constexpr int kRowsAtOnce = 4;

// A matrix's rows are either panel rows, or an odd number of 16-byte pieces apart. Both put eight
// rows into different banks. This is where a piece lies, given where it would without a swizzle.
template <int kPitch>
FASTDW_INLINE Shared placed(Shared address) {
  static_assert(kPitch == kPanelRow || kPitch % 32 == kLine);
  return kPitch == kPanelRow ? swizzled(address) : address;
}

// Starts copying weight[kOutputs][first, first + kDepth) to place(output, byte), with zeros outside
// the tensor. C gives kWeightCopyBytes and kWarps.
template <typename C, int kOutputs, int kDepth, typename Place>
FASTDW_INLINE void fetch_weights(In<C> weight, int outputs, int depth, int first, Place place) {
  constexpr int kElement = kSize<typename C::T>, kThreads = C::kWarps * 32;
  constexpr int kPiece = C::kWeightCopyBytes / kElement, kPieces = kDepth / kPiece;
  constexpr int kRounds = ceil_divide(kOutputs * kPieces, kThreads);
#pragma unroll(kRounds <= 2 ? kRounds : 1)
  for (int round = 0; round < kRounds; ++round) {
    const int item = round * kThreads + thread_index();
    if (kOutputs * kPieces % kThreads && item >= kOutputs * kPieces) break;
    const int output = u32(item) / kPieces, channel = (item - output * kPieces) * kPiece;
    copy_or_zero<C::kWeightCopyBytes>(place(output, channel * kElement),
                                      weight + (i64(output) * depth + first + channel),
                                      output < outputs && first + channel < depth);
  }
}

// sums[m][n] += left(m) x right(n), for a warp's tiles of 16 x 16 and 32 bytes of depth.
template <typename T, int kDown, int kAcross, typename Left, typename Right>
FASTDW_INLINE void multiply_tiles(float (&sums)[kDown][kAcross][2][4], Left left, Right right) {
  Bits<16> a[kDown];
  for_each<kDown>([&](int m) { a[m] = left(m); });
  for_each<kAcross>([&](int n) {
    const Bits<16> b = right(n);
    for_each<kDown>([&](int m) {
      multiply_matrices<T>(sums[m][n][0], a[m], b.word[0], b.word[1]);
      multiply_matrices<T>(sums[m][n][1], a[m], b.word[2], b.word[3]);
    });
  });
}

}  // namespace fastdw
