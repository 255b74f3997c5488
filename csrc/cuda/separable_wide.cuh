// Fused 16-bit depthwise + pointwise forward for many outputs, in either layout.
// A block of eight warps takes up to 128 pixels. It first convolves all their channels, once,
// into `middle`, which fills most of shared memory. It then takes 128 outputs at a time, and
// streams their weights from L2 through a ring, in the memory that staged the input.
// On Hopper two warpgroups multiply the panels; elsewhere each warp loads its fragments of them.
#pragma once

#include "pointwise.cuh"

namespace fastdw {

struct WideParams {
  Tiling tiling;
  View input, output;
  Divisor tile_width, tile_height;  // In pixels.
  int zero_bytes, stage_bytes, filter_offset;
  // `middle` is `panels` matrices of [pixel][32 channels]. It and the ring start on 1 KiB.
  int middle_offset, panel_bytes, panels, ring_offset;
};

// C gives what Patch and Products need, and kDepth (channels a step) and kRing (its stages).
template <typename C>
FASTDW_INLINE void separable_wide(const WideParams& p, In<C> input, In<C> depthwise_weight,
                                  In<C> pointwise_weight, In<C> bias, In<C> depthwise_bias, In<C> D,
                                  In<C> residual, Out<C> output, float*) {
  using T = typename C::T;
  using Rows = typename C::Rows;
  using Columns = typename C::Columns;
  using Input = Operand<typename C::SourceLayout, C::kVec, Rows, Columns>;
  constexpr int kFilters = Patch<C>::kOutputs, kOutputs = Products<C>::kOutputs;
  // A warpgroup may still be reading the panel before the one that it has started.
  constexpr int kRingStage = kOutputs * kPanelRow, kAhead = C::kRing - 1 - C::kWarpgroups;
  const Tiling& tiling = p.tiling;
  const Shared shared = shared_memory(), middle = shared + p.middle_offset;
  const Shared stages = shared + p.ring_offset, ring = stages;
  const Point place = tiling.place();

  const auto fetch = [&](int slice) {
    const Point tile = tiling.tile(block_index(), slice);
    const Shared stage = stages + slice % 2 * p.stage_bytes;
    Input::template fetch<kRowsAtOnce>(p.input, stage, input, tile);
    Patch<C>::fetch_filters(tiling, stage + p.filter_offset, depthwise_weight, D, tile);
  };
  C::SourceLayout::clear(p.zero_bytes);
  fetch(0);
#pragma unroll 1
  for (int slice = 0; slice < tiling.slices.value; ++slice) {
    wait_for_copies();
    barrier();
    if (slice + 1 < tiling.slices.value) fetch(slice + 1);
    const Shared stage = stages + slice % 2 * p.stage_bytes;
    const int channel = slice * C::kDepth + place.channel * kFilters, panel = channel / 32;
    const auto sink = MiddleWriter<T, kPanelRow>::template at<C>(
        p, place, middle + panel * p.panel_bytes + channel % 32 * 2);
    if (panel < p.panels) {
      convolve_slice<C>(tiling, p.input, stage, stage + p.filter_offset, depthwise_bias,
                        tiling.tile(block_index(), slice), place, sink);
    }
  }
  barrier();

  const int outputs = p.output.shape.channel;
  Point corner = elements<1, OwnAxis<Rows>, OwnAxis<Columns>>(tiling.tile(block_index(), 0));
  const auto stream = [&](int first, int panel) {
    if (panel < p.panels && first < outputs) {
      const int depth = tiling.extent.channel * kFilters;
      const Shared to = ring + u32(panel) % C::kRing * kRingStage;
      fetch_weights<C, kOutputs, 32>(
          pointwise_weight + i64(first) * depth, outputs - first, depth, panel * 32,
          [&](int output, int byte) {
            return swizzled(to + Products<C>::row_of(output) * kPanelRow + byte);
          });
    }
    end_batch();
  };
  const auto start_stream = [&](int first) {
#pragma unroll 1
    for (int panel = 0; panel < kAhead; ++panel) stream(first, panel);
  };
  start_stream(0);
#pragma unroll 1
  for (; corner.channel < outputs; corner.channel += kOutputs) {
    Products<C> products;
    products.clear();
#pragma unroll 1
    for (int panel = 0; panel < p.panels; ++panel) {
      // This panel's weights have landed, and no warp still reads the stage that is filled next.
      wait_for_batches<kAhead - 1>();
      if constexpr (C::kWarpgroups) show_to_warpgroups();
      barrier();
      products.template multiply<kPanelRow, kPanelRow>(middle + panel * p.panel_bytes,
                                                       ring + u32(panel) % C::kRing * kRingStage);
      stream(corner.channel, panel + kAhead);
      products.template wait<1>();
    }
    products.template wait<0>();
    barrier();
    // Channels first, the results are gathered where the ring is.
    if constexpr (C::OwnedLayout::kChannelsLast) start_stream(corner.channel + kOutputs);
    products.write(p, bias, residual, output, corner);
    if constexpr (!C::OwnedLayout::kChannelsLast) {
      C::OwnedLayout::flush(p.output, output, corner);
      barrier();
      start_stream(corner.channel + kOutputs);
    }
  }
}

}  // namespace fastdw
