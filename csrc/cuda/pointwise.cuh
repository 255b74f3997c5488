// What the two fused forwards share: the depthwise step, and the pointwise step's two ends.
#pragma once

#include "patch.cuh"

namespace fastdw {

// This thread's patch of one slice. C also gives kMiddleBias and kMiddleActivation.
template <typename C, typename Sink>
FASTDW_INLINE void convolve_slice(const Tiling& tiling, const View& input, Shared stage,
                                  Shared filters, In<C> bias, Point tile, Point place,
                                  const Sink& middle) {
  using Rows = typename C::Rows;
  using Columns = typename C::Columns;
  using Input = Operand<typename C::SourceLayout, C::kVec, Rows, Columns>;
  constexpr int kFilters = Patch<C>::kOutputs;
  float starts[kFilters] = {};
  if (tiling.has_work(tile, place)) {
    if constexpr (C::kMiddleBias) {
      bias += (tile.channel + place.channel) * kFilters;
      for_each<kFilters>([&](int o) { starts[o] = load(bias + o); });
    }
    Patch<C> patch;
    patch.read_filters(filters, tile, place);
    patch.template forward<C::kMiddleActivation>(typename Input::Source(input, stage, tile, place),
                                                 starts, middle);
  } else if (place.channel < tiling.lanes) {
    // Channels past the tensor meet zero weights, so they must not hold a NaN.
    for_each<Rows::kPatch * Columns::kPatch>(
        [&](int i) { middle.write(i / Columns::kPatch, i % Columns::kPatch, starts); });
  }
}

// A thread's pointwise sums. C gives kWarpsDown, kWarpsAcross, kTilesDown (of 16 pixels) and
// kTilesAcross (of 16 outputs) for each warp, kWeightCopyBytes, kStoreCount, kResidual and
// kActivation.
template <typename C>
class Products {
 public:
  using T = typename C::T;
  static constexpr int kOutputs = C::kWarpsAcross * C::kTilesAcross * 16;

  float sums[C::kTilesDown][C::kTilesAcross][2][4];

  // Starts copying weight[kOutputs][first, first + kDepth) to place(row, byte), with zeros outside
  // the tensor. Each 16 outputs are reordered so that a thread's sums are of four neighbours.
  template <int kDepth, typename Place>
  static FASTDW_INLINE void fetch_weights(const T* weight, int outputs, int depth, int first,
                                          Place place) {
    constexpr int kPiece = C::kWeightCopyBytes / kSize<T>, kPieces = kDepth / kPiece;
    constexpr int kThreads = C::kWarpsDown * C::kWarpsAcross * 32;
    constexpr int kRounds = ceil_divide(kOutputs * kPieces, kThreads);
#pragma unroll(kRounds <= 2 ? kRounds : 1)
    for (int round = 0; round < kRounds; ++round) {
      const int item = round * kThreads + thread_index();
      if (kOutputs * kPieces % kThreads && item >= kOutputs * kPieces) break;
      const int output = u32(item) / kPieces, channel = (item - output * kPieces) * kPiece;
      const int row = (output & ~14) | (output & 2) << 2 | (output & 12) >> 1;
      copy_or_zero<C::kWeightCopyBytes>(place(row, channel * kSize<T>),
                                        weight + (i64(output) * depth + first + channel),
                                        output < outputs && first + channel < depth);
    }
  }

  static FASTDW_INLINE int first_pixel() {
    return thread_index() / 32 % C::kWarpsDown * C::kTilesDown * 16;
  }
  static FASTDW_INLINE int first_output() {
    return thread_index() / 32 / C::kWarpsDown * C::kTilesAcross * 16;
  }

  FASTDW_INLINE void clear() {
    for_each<C::kTilesDown * C::kTilesAcross * 8>([&](int i) {
      sums[i / 8 / C::kTilesAcross][i / 8 % C::kTilesAcross][i / 4 % 2][i % 4] = 0.0f;
    });
  }

  // Adds the bias, which may be null, and any residual. Writes what lies in the tile and in the
  // tensor.
  template <typename Params>
  FASTDW_INLINE void write(const Params& p, const T* bias, const T* residual, T* output,
                           Point corner) {
    const int lane = thread_index() % 32, first = first_output() + lane % 4 * 4;
    const Point shape = p.output.shape;
    if (bias) {
      for_each<C::kTilesAcross * 4>([&](int i) {
        const int channel = corner.channel + first + i / 4 * 16 + i % 4;
        const float value = channel < shape.channel ? load(bias + channel) : 0.0f;
        for_each<C::kTilesDown * 2>([&](int row) { sum(row, i / 4, i % 4) += value; });
      });
    }
    const auto for_each_pixel = [&](auto body) {
      for_each<C::kTilesDown * 2>([&](int row) {
        int image = first_pixel() + row * 8 + lane / 4;
        const int x = p.tile_width.split(image), y = p.tile_height.split(image);
        const Point offset{image, first, y, x}, at = corner + offset;
        const bool inside = image < p.output.box.image && at.image < shape.image &&
                            at.row < shape.row && at.column < shape.column;
        body(row, offset, int(opaque(u32(inside ? shape.channel - at.channel : 0))));
      });
    };
    if constexpr (C::kResidual) {
      for_each_pixel([&](int row, Point offset, int left) {
        constexpr int kCount = C::OwnedLayout::kChannelsLast ? C::kStoreCount : 1;
        const char* from = p.output.address(residual, corner) + offset.dot(p.output.stride);
        for_each<C::kTilesAcross * 4 / kCount>([&](int piece) {
          const int n = piece * kCount / 4, i = piece * kCount % 4, channel = n * 16 + i;
          const i64 step = C::OwnedLayout::kChannelsLast ? kSize<T> : p.output.stride.channel;
          const auto bits = load_bits_if<kCount * kSize<T>>(channel < left, from + channel * step);
          for_each<kCount>([&](int j) { sum(row, n, i + j) += element<T>(bits, j); });
        });
      });
    }
    for_each_pixel([&](int row, Point offset, int left) {
      const typename C::OwnedLayout::Writer writer(p.output, output, corner, offset);
      for_each<C::kTilesAcross * 4 / C::kStoreCount>([&](int piece) {
        const int n = piece * C::kStoreCount / 4, i = piece * C::kStoreCount % 4;
        float values[C::kStoreCount];
        for_each<C::kStoreCount>([&](int j) { values[j] = sum(row, n, i + j); });
        activate<C::kActivation>(values);
        writer.write_if(n * 16 + i < left, n * 16 + i, 0, 0, values);
      });
    });
  }

 private:
  // This thread's sum for its pixel `row` and output `i` of its four in tile `n`.
  FASTDW_INLINE float& sum(int row, int n, int i) {
    return sums[row / 2][n][i / 2][row % 2 * 2 + i % 2];
  }
};

}  // namespace fastdw
