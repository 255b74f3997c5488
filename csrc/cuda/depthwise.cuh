// Register-tiled depthwise forward, and the one-pass backward, in either layout.
// A block stays on one slice of channels, so its threads load their filters once. It walks over
// tiles through two or three stages of shared memory: later tiles' copies fly while this one is
// computed. Every tensor crosses device memory once; only the tiles' halos are read again, from L2.
#pragma once

#include "normalising.cuh"
#include "patch.cuh"
#include "statistics.cuh"

namespace fastdw {

struct DepthwiseParams {
  Tiling tiling;
  // `owned` has the patches' shape: the output, or the input gradient. The backward alone
  // reads `input`, which has that shape too.
  View source, input, owned;
  int zero_bytes;  // The stages follow the row of zeros.
  int stages, stage_bytes;
  int output_offset;  // A backward that pulls keeps the output so far after its gradient.
};

// Reads the block's filters, then calls fetch(stage, tile) ahead of compute(stage, tile).
template <typename C, typename Fetch, typename Compute>
FASTDW_INLINE void for_each_tile(const DepthwiseParams& p, Patch<C>& patch, In<C> weight, In<C> D,
                                 Fetch fetch, Compute compute) {
  const Tiling& tiling = p.tiling;
  int index = block_index();
  const int slice = tiling.slices.split(index);
  const Shared stages = shared_memory() + p.zero_bytes;
  const Shared last = stages + (p.stages - 1) * p.stage_bytes;
  const auto start = [&](Shared stage, int ahead) {
    const int later = index + ahead * tiling.parts;
    if (later < tiling.tiles) fetch(stage, tiling.tile(later, slice));
    end_batch();
  };

  const auto wait_for_tile = [&] { p.stages == 2 ? wait_for_batches<0>() : wait_for_batches<1>(); };

  // The filters borrow the last stage.
  const Point first = tiling.tile(index, slice);
  C::SourceLayout::clear(p.zero_bytes);
  if constexpr (!C::kComposed) Patch<C>::fetch_filters(tiling, last, weight, D, first);
#pragma unroll 1
  for (int i = 0; i < p.stages - 1; ++i) start(stages + i * p.stage_bytes, i);
  if constexpr (C::kComposed) Patch<C>::fetch_filters(tiling, last, weight, D, first);
  wait_for_tile();
  barrier();
  Point place = tiling.place();
  place.channel = least(place.channel, tiling.lanes - 1);
  patch.read_filters(last, first, place);

#pragma unroll 1
  for (Shared stage = stages, free = last; index < tiling.tiles; index += tiling.parts) {
    // This tile has landed, and no thread still reads the one before it.
    wait_for_tile();
    barrier();
    start(free, p.stages - 1);
    compute(stage, tiling.tile(index, slice));
    free = stage;
    stage = stage == last ? stages : stage + p.stage_bytes;
  }
}

// The lane, along the whole tensor, that this block's slice starts at.
FASTDW_INLINE int first_lane(const Tiling& tiling) {
  int index = block_index();
  return tiling.slices.split(index) * tiling.lanes;
}

// With kMeasures, it also leaves the `moments` of its output for finish_moments.
template <typename C>
FASTDW_INLINE void depthwise_forward(const DepthwiseParams& p, In<C> input, In<C> weight, In<C> D,
                                     const void* table, In<C> bias, Out<C> output, float* moments) {
  constexpr int kOutputs = Patch<C>::kOutputs;
  using Input = Operand<typename C::SourceLayout, C::kVec, typename C::Rows, typename C::Columns>;
  using Output = Operand<typename C::OwnedLayout, kOutputs, OwnAxis<typename C::Rows>,
                         OwnAxis<typename C::Columns>>;
  const Point place = p.tiling.place();
  const int lane = first_lane(p.tiling) + place.channel;
  float biases[kOutputs] = {};
  if (bias && lane < p.tiling.extent.channel) {
    for_each<kOutputs>([&](int o) { biases[o] = load(bias + lane * kOutputs + o); });
  }

  const Normaliser<C> norm(table, lane, p.tiling.extent.channel);
  Statistics<kOutputs> statistics;
  Patch<C> patch;
  for_each_tile(
      p, patch, weight, D,
      [&](Shared stage, Point tile) { Input::fetch(p.source, stage, input, tile); },
      [&](Shared stage, Point tile) {
        if (p.tiling.has_work(tile, place)) {
          using Sink = typename Output::Sink;
          const auto source = norm.reading(typename Input::Source(p.source, stage, tile, place));
          const Sink sink(p.owned, output, tile, place);
          if constexpr (C::kMeasures) {
            const MeasuringSink<typename C::T, Sink, kOutputs> measuring{sink, statistics};
            patch.template forward<C::kActivation>(source, biases, measuring);
          } else {
            patch.template forward<C::kActivation>(source, biases, sink);
          }
        }
        Output::flush(p.owned, output, tile);
      });
  if constexpr (C::kMeasures) statistics.write(p.tiling, moments);
}

// Leaves partial[part][filter][taps + 1] for finish_gradients. `table` and `sums` belong to the
// BatchNorm before the convolution, and `output`, `next_table` and `slopes` to the one after it.
template <typename C>
FASTDW_INLINE void depthwise_backward(const DepthwiseParams& p, In<C> grad_output, In<C> input,
                                      In<C> weight, const void* table, In<C> output,
                                      const float* next_table, const float* slopes,
                                      Out<C> grad_input, float* partial, float* sums) {
  constexpr int kOutputs = Patch<C>::kOutputs, kSums = Patch<C>::kTaps + 1;
  using Grad = Operand<typename C::SourceLayout, kOutputs, typename C::Rows, typename C::Columns>;
  using Input = Operand<typename C::OwnedLayout, C::kVec, OwnAxis<typename C::Rows>,
                        OwnAxis<typename C::Columns>>;
  const Tiling& tiling = p.tiling;
  const Point place = tiling.place();
  const int lane = first_lane(tiling) + place.channel;
  Normaliser<C> norm(table, lane, tiling.extent.channel);
  const Puller<C> next(next_table, slopes, lane, tiling.extent.channel);
  float totals[kOutputs][kSums] = {};

  Patch<C> patch;
  for_each_tile(
      p, patch, weight, nullptr,
      [&](Shared stage, Point tile) {
        Grad::fetch(p.source, stage, grad_output, tile);
        if constexpr (C::kPulls) Grad::fetch(p.source, stage + p.output_offset, output, tile);
        if constexpr (C::kNeedsWeight || C::kGates || C::kInputActivation != kIdentity) {
          Input::fetch(p.input, stage, input, tile);
        }
      },
      [&](Shared stage, Point tile) {
        if (tiling.has_work(tile, place)) {
          const typename Grad::Source grads(p.source, stage, tile, place);
          const typename Grad::Source outputs(p.source, stage + p.output_offset, tile, place);
          const typename Input::Source inputs(p.input, stage, tile, place);
          const typename Input::Sink sink(p.owned, grad_input, tile, place);
          patch.backward(next.reading(grads, outputs), norm.reading(inputs),
                         norm.writing(inputs, sink), totals);
        }
        if constexpr (C::kNeedsInput) Input::flush(p.owned, grad_input, tile);
      });

  if constexpr (C::kNeedsWeight) store_totals(tiling, totals, partial);
  if constexpr (C::kGates) norm.store_sums(tiling, sums);
}

// The arguments of `large_pass`. The forward takes D or a BatchNorm's table for `input`, and its
// moments for `partial`. The backward takes that table for `bias`.
template <typename C>
FASTDW_INLINE void tiled_pass(const DepthwiseParams& p, In<C> source, In<C> input, In<C> weight,
                              In<C> bias, Out<C> result, float* partial) {
  if constexpr (C::kBackward) {
    depthwise_backward<C>(p, source, input, weight, bias, nullptr, nullptr, nullptr, result,
                          partial, nullptr);
  } else {
    depthwise_forward<C>(p, source, weight, input, input, bias, result, partial);
  }
}

}  // namespace fastdw
