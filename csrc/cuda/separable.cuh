// Fused depthwise + pointwise forward on tensor cores, in either layout.
// A block takes a tile of pixels and all output channels, and walks over the input channels one
// slice a step. Its threads convolve their patches into `middle` [pixel][channel], in shared
// memory and rounded to the input dtype. Its warps then multiply that by the slice's pointwise
// weights into sums that stay in registers. The next step's copies fly meanwhile.
// Device memory sees the input and the output once, and the intermediate never.
#pragma once

#include "pointwise.cuh"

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

// C gives what Patch and Products need, and kDepth (intermediate channels a step).
template <typename C>
class Pointwise : public Products<C> {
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

  FASTDW_INLINE void accumulate(Shared middle, Shared weights) {
    const int lane = thread_index() % 32;
    middle += (this->first_pixel() + lane % 16) * kPitch + lane / 16 * kLine;
    weights += (this->first_output() + lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * kLine;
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
          multiply_matrices<T>(this->sums[m][n][0], a[m], b.word[0], b.word[1]);
          multiply_matrices<T>(this->sums[m][n][1], a[m], b.word[2], b.word[3]);
        });
      });
    });
  }
};

template <typename C>
FASTDW_INLINE void separable_forward(const SeparableParams& p, In<C> input, In<C> depthwise_weight,
                                     In<C> pointwise_weight, In<C> bias, In<C> depthwise_bias,
                                     In<C> D, In<C> residual, Out<C> output) {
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
    Patch<C>::fetch_filters(tiling, slot(turn, slice), depthwise_weight, D, tile);
    const Shared to = slot(turn, slice) + p.filter_bytes;
    Products<C>::template fetch_weights<C::kDepth>(
        pointwise_weight, p.output.shape.channel, tiling.extent.channel * kOutputs,
        slice * C::kDepth, [&](int row, int bytes) { return to + row * kPitch + bytes; });
  };

  const Point place = tiling.place();
  const Shared middle = shared + p.middle_offset;
  const int row_pitch = p.tile_width.value * kPitch;
  const typename Pointwise<C>::Middle own{
      middle + ((place.image * p.tile_height.value + place.row * Rows::kPatch) * row_pitch +
                place.column * Columns::kPatch * kPitch + place.channel * kOutputs * kSize<T>),
      row_pitch};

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

      convolve_slice<C>(tiling, p.input, stage(turn), slot(turn, slice), depthwise_bias,
                        tiling.tile(index, slice), place, own);
      barrier();
      pointwise.accumulate(middle, slot(turn, slice) + p.filter_bytes);
    }
    const Point corner = elements<1, OwnAxis<Rows>, OwnAxis<Columns>>(tiling.tile(index, 0));
    pointwise.write(p, bias, residual, output, corner);
    C::OwnedLayout::flush(p.output, output, corner);
  }
}

}  // namespace fastdw
