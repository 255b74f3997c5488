// What the two fused forwards share: the depthwise step, and the pointwise step after it.
#pragma once

#include "matrices.cuh"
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

// Takes a patch's depthwise results, into a matrix of [pixel][channel].
template <typename T, int kPitch>
struct MiddleWriter {
  Shared first;
  int row_pitch;

  // `lane` is the address of this thread's channels in the tile's first pixel.
  template <typename C, typename Params>
  static FASTDW_INLINE MiddleWriter at(const Params& p, Point place, Shared lane) {
    const int row = place.image * p.tile_height.value + place.row * C::Rows::kPatch;
    const int pixel = row * p.tile_width.value + place.column * C::Columns::kPatch;
    return {lane + pixel * kPitch, p.tile_width.value * kPitch};
  }

  template <int kCount>
  FASTDW_INLINE void write(int row, int column, const float (&values)[kCount]) const {
    float rounded[kCount];
    for_each<kCount>([&](int i) {
      rounded[i] = kSame<T, f32> ? float_from_bits(round_tf32(values[i])) : values[i];
    });
    const Shared to = opaque(first + row * row_pitch) + column * kPitch;
    store_bits(placed<kPitch>(to), narrow<T>(rounded));
  }
};

// A thread's pointwise sums. C gives kWarpsDown, kWarpsAcross, kTilesDown (of 16 pixels) and
// kTilesAcross (of 16 outputs) for each warp, kWarpgroups (whether Hopper's asynchronous products
// make them), kStoreCount, kResidual, kActivation and kMeasures.
template <typename C>
class Products {
 public:
  using T = typename C::T;
  static constexpr int kPixels = C::kWarpsDown * C::kTilesDown * 16;
  static constexpr int kOutputs = C::kWarpsAcross * C::kTilesAcross * 16;
  // Lanes four apart have the same outputs, and the four lanes between them the same pixels.
  static constexpr int kOwnPixels = C::kTilesDown * 2, kOwnOutputs = C::kTilesAcross * 4;

  // The row of the weights' matrix that holds an output. The order gives a thread runs of kRun.
  static FASTDW_INLINE int row_of(u32 output) {
    return (output & (-4 * kRun | 1)) | (output & (kRun - 2)) * 4 | output / kRun % 4 * 2;
  }

  // The tile's output that is this thread's `i`.
  static FASTDW_INLINE int output_of(int i) {
    return first_output() + thread_index() % 4 * kRun + output_step(i);
  }

  static FASTDW_INLINE int warp_down() { return u32(thread_index()) / 32 % C::kWarpsDown; }

  FASTDW_INLINE float& sum(int pixel, int i) {
    return sums_[pixel / 2][i / 4][i / 2 % 2][pixel % 2 * 2 + i % 2];
  }

  // After `write`, whether the tensor has this thread's pixel.
  FASTDW_INLINE u32 has(int pixel) const { return left_[pixel] > 0; }

  FASTDW_INLINE void clear() {
    for_each<kOwnPixels * kOwnOutputs>(
        [&](int i) { sum(i / kOwnOutputs, i % kOwnOutputs) = 0.0f; });
  }

  // Adds middle[pixel][kBytes] x weights[row][kBytes]. Warpgroups only start to.
  template <int kBytes, int kPitch>
  FASTDW_INLINE void multiply(Shared middle, Shared weights) {
    weights += first_output() * kPitch;
    if constexpr (C::kWarpgroups) {
      static_assert(kBytes == kPanelRow && kPitch == kPanelRow && C::kWarpsDown % 4 == 0);
      middle += warp_down() / 4 * 64 * kPitch;
      for_each<C::kTilesDown>(
          [&](int m) { multiply_panels<T>(sums_[m], middle + m * kTileStep * kPitch, weights); });
    } else {
      const int lane = thread_index() % 32;
      middle += (warp_down() * 16 + lane % 16) * kPitch + lane / 16 * kLine;
      weights += (lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * kLine;
      for_each<kBytes / 32>([&](int step) {
        const Shared left = placed<kPitch>(middle + step * 32);
        const Shared right = placed<kPitch>(weights + step * 32);
        multiply_tiles<T>(
            sums_, [&](int m) { return load_matrices(left + m * kTileStep * kPitch); },
            [&](int n) {
              Bits<16> b = load_matrices(right + n * 16 * kPitch);
              if constexpr (kSame<T, f32>) {
                for_each<4>([&](int i) { b.word[i] = round_tf32(float_from_bits(b.word[i])); });
              }
              return b;
            });
      });
    }
  }

  // Returns when all but the newest kPending calls of `multiply` have finished.
  template <int kPending>
  FASTDW_INLINE void wait() {
    if constexpr (C::kWarpgroups) {
      for_each<C::kTilesDown>([&](int m) { wait_for_panels<kPending * C::kTilesDown>(sums_[m]); });
    }
  }

  // Adds the bias, which may be null, and any residual. Writes what lies in the tile and in the
  // tensor. With kMeasures, each sum becomes what was written.
  template <typename Params>
  FASTDW_INLINE void write(const Params& p, const T* bias, const T* residual, T* output,
                           Point corner) {
    const int first = output_of(0);
    const Point shape = p.output.shape;
    if (bias) {
      for_each<kOwnOutputs>([&](int i) {
        const int channel = corner.channel + first + output_step(i);
        const float value = channel < shape.channel ? load(bias + channel) : 0.0f;
        for_each<kOwnPixels>([&](int pixel) { sum(pixel, i) += value; });
      });
    }
    const auto for_each_pixel = [&](auto body) {
      for_each<kOwnPixels>([&](int pixel) {
        int image = pixel / 2 * kTileStep + pixel % 2 * 8;
        image += warp_down() * 16 + thread_index() % 32 / 4;
        const int x = p.tile_width.split(image), y = p.tile_height.split(image);
        const Point offset{image, first, y, x}, at = corner + offset;
        const bool inside = image < p.output.box.image && at.image < shape.image &&
                            at.row < shape.row && at.column < shape.column;
        left_[pixel] = opaque(u32(inside ? shape.channel - at.channel : 0));
        body(pixel, offset);
      });
    };
    if constexpr (C::kResidual) {
      for_each_pixel([&](int pixel, Point offset) {
        constexpr int kCount = C::OwnedLayout::kChannelsLast ? C::kStoreCount : 1;
        const char* from = p.output.address(residual, corner) + offset.dot(p.output.stride);
        for_each<kOwnOutputs / kCount>([&](int piece) {
          const int channel = output_step(piece * kCount);
          const i64 step = C::OwnedLayout::kChannelsLast ? kSize<T> : p.output.stride.channel;
          const auto bits =
              load_bits_if<kCount * kSize<T>>(channel < left_[pixel], from + channel * step);
          for_each<kCount>([&](int j) { sum(pixel, piece * kCount + j) += element<T>(bits, j); });
        });
      });
    }
    for_each_pixel([&](int pixel, Point offset) {
      const typename C::OwnedLayout::Writer writer(p.output, output, corner, offset);
      for_each<kOwnOutputs / C::kStoreCount>([&](int piece) {
        const int i = piece * C::kStoreCount;
        float values[C::kStoreCount];
        for_each<C::kStoreCount>([&](int j) { values[j] = sum(pixel, i + j); });
        activate<C::kActivation>(values);
        writer.write_if(output_step(i) < left_[pixel], output_step(i), 0, 0, values);
        if constexpr (C::kMeasures) {
          for_each<C::kStoreCount>(
              [&](int j) { sum(pixel, i + j) = element<T>(narrow<T>(values), j); });
        }
      });
    });
  }

 private:
  static constexpr int kRun = most(C::kStoreCount, 4);  // Neighbouring outputs of one thread.
  static constexpr int kTileStep = C::kWarpsDown * 16;  // Pixels between a warp's tiles.
  static_assert(kOwnOutputs % kRun == 0);

  static FASTDW_INLINE int first_output() {
    return u32(thread_index()) / 32 / C::kWarpsDown * C::kTilesAcross * 16;
  }
  static FASTDW_INLINE int output_step(int i) { return i / kRun * 4 * kRun + i % kRun; }

  float sums_[C::kTilesDown][C::kTilesAcross][2][4];
  int left_[kOwnPixels];  // The tensor's channels from this thread's first on, if it has the pixel.
};

}  // namespace fastdw
