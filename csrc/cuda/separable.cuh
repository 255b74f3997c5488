// Fused depthwise + pointwise forward on tensor cores, in either layout.
// A block takes a tile of pixels and all output channels, and walks over the input channels one
// slice a step. Its threads convolve their patches into `middle` [pixel][channel], in shared
// memory and rounded to the input dtype. Its warps then multiply that by the slice's pointwise
// weights into sums that stay in registers. The next step's copies fly meanwhile.
// Device memory sees the input and the output once, and the intermediate never.
#pragma once

#include "patch.cuh"

namespace fastdw {

struct SeparableParams {
  Tiling tiling;
  View input, output;
  Divisor tile_width, tile_height;  // In pixels.
  int zero_bytes, stage_bytes;
  int middle_offset;
  // Each slice's depthwise filters and pointwise weights share a slot. With a slot for every
  // slice they are fetched once; otherwise two slots take turns.
  int slots, slots_offset, slot_bytes, filter_bytes;
};

// C gives what Patch needs, and kDepth (intermediate channels a step), kWarpsDown, kWarpsAcross,
// kTilesDown (of 16 pixels) and kTilesAcross (of 16 outputs) for each warp, kWeightCopyBytes and
// kStoreCount.
template <typename C>
class Pointwise {
 public:
  using T = typename C::T;
  // An odd number of 16-byte pieces, so that eight rows fall into different banks.
  static constexpr int kPitch = C::kDepth * kSize<T> + kLine;
  static_assert(kPitch % 32 == kLine);

  // Takes a patch's depthwise results.
  struct Middle {
    Shared first;
    int row_pitch;

    template <int kCount>
    FASTDW_INLINE void write(int row, int column, const float (&values)[kCount]) const {
      float rounded[kCount];
      for_each<kCount>([&](int i) {
        rounded[i] = kSame<T, f32> ? float_from_bits(round_tf32(values[i])) : values[i];
      });
      store_bits(opaque(first + row * row_pitch) + column * kPitch, narrow<T>(rounded));
    }
  };

  // Starts copying weight[all outputs][first, first + kDepth), with zeros outside the tensor.
  // Each 16 outputs are reordered so that a thread's sums are of four neighbouring outputs.
  static FASTDW_INLINE void fetch_weights(Shared to, const T* weight, int outputs, int depth,
                                          int first) {
    constexpr int kPiece = C::kWeightCopyBytes / kSize<T>, kPieces = C::kDepth / kPiece;
#pragma unroll 1
    for (int item = thread_index(); item < kOutputs * kPieces; item += block_threads()) {
      const int output = u32(item) / kPieces, channel = (item - output * kPieces) * kPiece;
      const int row = (output & ~14) | (output & 2) << 2 | (output & 12) >> 1;
      copy_or_zero<C::kWeightCopyBytes>(to + row * kPitch + channel * kSize<T>,
                                        weight + (i64(output) * depth + first + channel),
                                        output < outputs && first + channel < depth);
    }
  }

  FASTDW_INLINE void clear() {
    for_each<C::kTilesDown * C::kTilesAcross * 8>([&](int i) {
      sums_[i / 8 / C::kTilesAcross][i / 8 % C::kTilesAcross][i / 4 % 2][i % 4] = 0.0f;
    });
  }

  FASTDW_INLINE void accumulate(Shared middle, Shared weights) {
    const int lane = thread_index() % 32;
    middle += (first_pixel() + lane % 16) * kPitch + lane / 16 * kLine;
    weights += (first_output() + lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * kLine;
    for_each<C::kDepth * kSize<T> / 32>([&](int step) {
      Bits<16> a[C::kTilesDown];
      for_each<C::kTilesDown>(
          [&](int m) { a[m] = load_matrices(middle + m * 16 * kPitch + step * 32); });
      for_each<C::kTilesAcross>([&](int n) {
        Bits<16> b = load_matrices(weights + n * 16 * kPitch + step * 32);
        if constexpr (kSame<T, f32>) {
          for_each<4>([&](int i) { b.word[i] = round_tf32(float_from_bits(b.word[i])); });
        }
        for_each<C::kTilesDown>([&](int m) {
          multiply_matrices<T>(sums_[m][n][0], a[m], b.word[0], b.word[1]);
          multiply_matrices<T>(sums_[m][n][1], a[m], b.word[2], b.word[3]);
        });
      });
    });
  }

  // Adds the bias, which may be null, and any residual. Writes what lies in the tile and in the
  // tensor.
  FASTDW_INLINE void write(const SeparableParams& p, const T* bias, const T* residual, T* output,
                           Point corner) {
    const int lane = thread_index() % 32, first = first_output() + lane % 4 * 4;
    const Point shape = p.output.shape;
    if (bias) {
      for_each<C::kTilesAcross * 4>([&](int i) {
        const int channel = first + i / 4 * 16 + i % 4;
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
        body(row, offset, int(opaque(u32(inside ? shape.channel - first : 0))));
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
  static constexpr int kOutputs = C::kWarpsAcross * C::kTilesAcross * 16;

  static FASTDW_INLINE int first_pixel() {
    return thread_index() / 32 % C::kWarpsDown * C::kTilesDown * 16;
  }
  static FASTDW_INLINE int first_output() {
    return thread_index() / 32 / C::kWarpsDown * C::kTilesAcross * 16;
  }

  // This thread's sum for its pixel `row` and output `i` of its four in tile `n`.
  FASTDW_INLINE float& sum(int row, int n, int i) {
    return sums_[row / 2][n][i / 2][row % 2 * 2 + i % 2];
  }

  float sums_[C::kTilesDown][C::kTilesAcross][2][4];
};

template <typename C>
FASTDW_INLINE void separable_forward(const SeparableParams& p, In<C> input, In<C> depthwise_weight,
                                     In<C> pointwise_weight, In<C> bias, In<C> depthwise_bias,
                                     In<C> residual, Out<C> output) {
  using T = typename C::T;
  using Rows = typename C::Rows;
  using Columns = typename C::Columns;
  using Input = Operand<typename C::SourceLayout, C::kVec, Rows, Columns>;
  constexpr int kOutputs = Patch<C>::kOutputs, kPitch = Pointwise<C>::kPitch;
  const Tiling& tiling = p.tiling;
  const int slices = tiling.slices.value;
  const bool resident = p.slots >= slices;
  const Shared shared = shared_memory();

  const auto stage = [&](int turn) { return shared + p.zero_bytes + turn * p.stage_bytes; };
  const auto slot = [&](int turn, int slice) {
    return shared + p.slots_offset + (resident ? slice : turn) * p.slot_bytes;
  };
  const auto fetch = [&](int turn, int index, int slice) {
    const Point tile = tiling.tile(index, slice);
    Input::fetch(p.input, stage(turn), input, tile);
    if (resident && index != block_index()) return;
    Patch<C>::fetch_filters(tiling, slot(turn, slice), depthwise_weight, tile);
    Pointwise<C>::fetch_weights(slot(turn, slice) + p.filter_bytes, pointwise_weight,
                                p.output.shape.channel, tiling.extent.channel * kOutputs,
                                slice * C::kDepth);
  };

  const Point place = tiling.place();
  const Shared middle = shared + p.middle_offset;
  const int row_pitch = p.tile_width.value * kPitch;
  const typename Pointwise<C>::Middle own{
      middle + ((place.image * p.tile_height.value + place.row * Rows::kPatch) * row_pitch +
                place.column * Columns::kPatch * kPitch + place.channel * kOutputs * kSize<T>),
      row_pitch};
  const float zeros[kOutputs] = {};

  C::SourceLayout::clear(p.zero_bytes);
  fetch(0, block_index(), 0);
  int turn = 0;
#pragma unroll 1
  for (int index = block_index(); index < tiling.tiles; index += tiling.parts) {
    Pointwise<C> pointwise;
    pointwise.clear();
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice, turn ^= 1) {
      // This step has landed, and no warp still reads `middle` or the other turn's buffers.
      wait_for_copies();
      barrier();
      const bool last = slice + 1 == slices;
      const int next = last ? index + tiling.parts : index;
      if (next < tiling.tiles) fetch(turn ^ 1, next, last ? 0 : slice + 1);

      const Point tile = tiling.tile(index, slice);
      if (tiling.has_work(tile, place)) {
        Patch<C> patch;
        patch.read_filters(slot(turn, slice), tile, place);
        float starts[kOutputs] = {};
        if constexpr (C::kMiddleBias) {
          const T* first = depthwise_bias + (tile.channel + place.channel) * kOutputs;
          for_each<kOutputs>([&](int o) { starts[o] = load(first + o); });
        }
        patch.template forward<C::kMiddleActivation>(
            typename Input::Source(p.input, stage(turn), tile, place), starts, own);
      } else if (place.channel < tiling.lanes) {
        // Channels past the tensor meet zero weights, so they must not hold a NaN.
        for_each<Rows::kPatch * Columns::kPatch>(
            [&](int i) { own.write(i / Columns::kPatch, i % Columns::kPatch, zeros); });
      }
      barrier();
      pointwise.accumulate(middle, slot(turn, slice) + p.filter_bytes);
    }
    const Point corner = elements<1, OwnAxis<Rows>, OwnAxis<Columns>>(tiling.tile(index, 0));
    pointwise.write(p, bias, residual, output, corner);
    C::OwnedLayout::flush(p.output, output, corner);
  }
}

}  // namespace fastdw
