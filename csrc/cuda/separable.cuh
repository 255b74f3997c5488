// Fused depthwise + pointwise forward on tensor cores, in either layout.
// A block takes a tile of pixels and all output channels, and walks over the input channels one
// slice a step. Its threads convolve their patches into `middle` [pixel][channel], in shared
// memory and rounded to the input dtype. Its warps then multiply that by the slice's pointwise
// weights into sums that stay in registers. The copies of the next one or two steps fly meanwhile.
// With kWarpgroups there are two `middle`s, and one step's product runs while the next is
// convolved. Device memory sees the input and the output once, and the intermediate never.
#pragma once

#include "pointwise.cuh"
#include "pointwise_statistics.cuh"

namespace fastdw {

struct SeparableParams {
  Tiling tiling;
  View input, output;
  Divisor tile_width, tile_height;  // In pixels.
  int zero_bytes, stages, stage_bytes;
  int middle_offset;
  // A slice's pointwise weights and, from filter_offset, its depthwise filters share a slot. With
  // a slot for every slice they are fetched once; otherwise the slots take turns.
  int slots, slots_offset, slot_bytes, filter_offset;
};

// One slice of one tile, and where its operands lie.
struct SeparableStep {
  int tile, slice = 0, stage = 0, slot = 0;

  FASTDW_INLINE Shared input(const SeparableParams& p) const {
    return shared_memory() + p.zero_bytes + stage * p.stage_bytes;
  }
  FASTDW_INLINE Shared weights(const SeparableParams& p) const {
    return shared_memory() + p.slots_offset + slot * p.slot_bytes;
  }

  FASTDW_INLINE void advance(const SeparableParams& p) {
    if (++slice == p.tiling.slices.value) slice = 0, tile += p.tiling.parts;
    if (++stage == p.stages) stage = 0;
    if (++slot == p.slots) slot = 0;
  }
};

// C gives what Patch and Products need, and kDepth (intermediate channels a step).
// With kMeasures, it also leaves the `moments` of its output for finish_moments.
template <typename C>
FASTDW_INLINE void separable_forward(const SeparableParams& p, In<C> input, In<C> depthwise_weight,
                                     In<C> pointwise_weight, In<C> bias, In<C> depthwise_bias,
                                     In<C> D, In<C> residual, Out<C> output, float* moments) {
  using T = typename C::T;
  using Rows = typename C::Rows;
  using Columns = typename C::Columns;
  using Input = Operand<typename C::SourceLayout, C::kVec, Rows, Columns>;
  constexpr int kFilters = Patch<C>::kOutputs;
  constexpr int kPixels = Products<C>::kPixels, kOutputs = Products<C>::kOutputs;
  // A step's channels are one matrix with padded rows, or else panels, one after the other.
  constexpr int kBytes = C::kWarpgroups ? kPanelRow : C::kDepth * kSize<T>;
  constexpr int kPitch = C::kWarpgroups ? kPanelRow : kBytes + kLine;
  constexpr int kMatrices = C::kDepth * kSize<T> / kBytes;
  const auto column = [](int rows, u32 byte) {
    return kMatrices == 1 ? byte : byte / kBytes * rows * kPitch + byte % kBytes;
  };
  const Tiling& tiling = p.tiling;
  const int slices = tiling.slices.value;

  SeparableStep ahead{block_index()}, step{block_index()};
  const auto fetch = [&] {
    if (ahead.tile < tiling.tiles) {
      const Point tile = tiling.tile(ahead.tile, ahead.slice);
      Input::template fetch<kRowsAtOnce>(p.input, ahead.input(p), input, tile);
      if (p.slots != slices || ahead.tile == block_index()) {
        const Shared to = ahead.weights(p);
        Patch<C>::fetch_filters(tiling, to + p.filter_offset, depthwise_weight, D, tile);
        fetch_weights<C, kOutputs, C::kDepth>(
            pointwise_weight, p.output.shape.channel, tiling.extent.channel * kFilters,
            ahead.slice * C::kDepth, [&](int output, int byte) {
              return placed<kPitch>(to + Products<C>::row_of(output) * kPitch +
                                    column(kOutputs, byte));
            });
      }
    }
    end_batch();
    ahead.advance(p);
  };
  // After this, `step` has landed, and no warp still reads what it or the next fetch overwrites.
  const auto begin_step = [&] {
    p.stages == 2 ? wait_for_batches<0>() : wait_for_batches<1>();
    if constexpr (C::kWarpgroups) show_to_warpgroups();
    barrier();
  };

  const Point place = tiling.place();
  const Shared middle = shared_memory() + p.middle_offset;
  const auto own = MiddleWriter<T, kPitch>::template at<C>(
      p, place, middle + column(kPixels, place.channel * kFilters * kSize<T>));
  int turn = 0;  // The offset of the `middle` in use.
  Shared weights = 0;
  const auto convolve = [&] {
    weights = step.weights(p);
    if constexpr (C::kWarpgroups) turn ^= kMatrices * kPixels * kPitch;
    if (!C::kWarpgroups || step.tile < tiling.tiles) {
      convolve_slice<C>(tiling, p.input, step.input(p), weights + p.filter_offset, depthwise_bias,
                        tiling.tile(step.tile, step.slice), place,
                        MiddleWriter<T, kPitch>{own.first + turn, own.row_pitch});
    }
    step.advance(p);
  };
  // Of the step that was convolved last.
  const auto multiply = [&](Products<C>& products) {
    for_each<kMatrices>([&](int i) {
      products.template multiply<kBytes, kPitch>(middle + turn + column(kPixels, i * kBytes),
                                                 weights + column(kOutputs, i * kBytes));
    });
  };

  C::SourceLayout::clear(p.zero_bytes);
#pragma unroll 1
  for (int i = 1; i < p.stages; ++i) fetch();
  if constexpr (C::kWarpgroups) begin_step(), fetch(), convolve();
  PointwiseStatistics<C> statistics;
#pragma unroll 1
  for (int index = block_index(); index < tiling.tiles; index += tiling.parts) {
    Products<C> products;
    products.clear();
    int left = slices;
#pragma unroll 1
    do {
      begin_step();
      if constexpr (C::kWarpgroups) multiply(products);
      fetch();
      convolve();
      if constexpr (!C::kWarpgroups) barrier(), multiply(products);
      products.template wait<0>();
    } while (--left);
    const Point corner = elements<1, OwnAxis<Rows>, OwnAxis<Columns>>(tiling.tile(index, 0));
    products.write(p, bias, residual, output, corner);
    if constexpr (C::kMeasures) statistics.add(products);
    C::OwnedLayout::flush(p.output, output, corner);
  }
  if constexpr (C::kMeasures) statistics.write(moments, p.output.shape.channel);
}

}  // namespace fastdw
