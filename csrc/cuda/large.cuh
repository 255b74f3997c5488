// Depthwise forward, and the one-pass backward, for large filters at unit stride, in either layout.
// Both slide the filter over a source with a halo: the input or, with the filter turned round, the
// output gradient. The backward also correlates that source with the input, for the weight's.
// Blocks, and channels first even warps, are independent: some compute while others move data.
#pragma once

#include "banded.cuh"
#include "streamed.cuh"

namespace fastdw {

// Sums straight from global memory, for results that a padding zero may have turned into NaNs.
template <typename C>
struct Repair {
  using T = typename C::T;
  using Owned = typename C::Owned;
  static constexpr int kTaps = C::kTapsDown * C::kTapsAcross;
  static constexpr int kPixels = Owned::kRows * Owned::kColumns;

  const SlabParams& p;
  const T* source;
  int channel;

  static FASTDW_INLINE float read(const Grid& grid, const T* tensor, Point at) {
    return load(reinterpret_cast<const T*>(grid.address(tensor, at)));
  }

  // What an owned position meets at an element of the weight.
  static FASTDW_INLINE Point met(Point at, int weight) {
    const int tap = C::kBackward ? kTaps - 1 - weight : weight;
    return at + Point{0, 0, tap / C::kTapsAcross * C::kDilationDown - C::kPadTop,
                      tap % C::kTapsAcross * C::kDilationAcross - C::kPadLeft};
  }

  FASTDW_INLINE Point position(int tile, int item) const {
    return slab_corner<C>(p, tile * C::kSlabs + item / kPixels, channel) +
           Point{0, 0, item % kPixels / Owned::kColumns, item % Owned::kColumns};
  }

  FASTDW_INLINE void results(Shared region, Shared filter, float bias, int tile) const {
    warp_barrier();
#pragma unroll 1
    for (int item = thread_index() % 32; item < C::kSlabs * kPixels; item += 32) {
      const Shared to = region + Owned::kOffset + item / kPixels * Owned::kSlabPitch +
                        Owned::row_offset(item % kPixels / Owned::kColumns) +
                        item % Owned::kColumns * kSize<T>;
      if (is_finite(element<T>(load_bits<kSize<T>>(to), 0))) continue;
      const Point at = position(tile, item);
      float sum = bias;
#pragma unroll 1
      for (int i = 0; i < kTaps && sum == sum; ++i) {
        if (!p.source.has(met(at, i))) continue;
        const float weight = element<T>(load_bits<kSize<T>>(filter + i * kSize<T>), 0);
        sum = multiply_add(read(p.source, source, met(at, i)), weight, sum);
      }
      store_bits(to, narrow<T>({activate<C::kActivation>(sum)}));
    }
  }

  FASTDW_INLINE float weight_gradient(const T* input, int part, int weight) const {
    float sum = 0.0f;
#pragma unroll 1
    for (int tile = part; tile < p.tiles; tile += p.parts) {
#pragma unroll 1
      for (int item = 0; item < C::kSlabs * kPixels && sum == sum; ++item) {
        const Point at = position(tile, item), other = met(at, weight);
        if (!p.input.has(at) || !p.source.has(other)) continue;
        sum = multiply_add(read(p.input, input, at), read(p.source, source, other), sum);
      }
    }
    return sum;
  }
};

// C gives Engine, the boxes, the filter's geometry and the offsets within a region. The backward
// leaves partial[part][filter][taps + 1] for finish_gradients. `bias` may be null.
template <typename C>
FASTDW_INLINE void large_pass(const SlabParams& p, In<C> source, In<C> input, In<C> weight,
                              In<C> bias, Out<C> result, float* partial) {
  using T = typename C::T;
  using Engine = typename C::Engine;
  using SourceMover = Mover<C, typename C::Source>;
  using OwnedMover = Mover<C, typename C::Owned>;
  constexpr int kTaps = Repair<C>::kTaps;
  int part = block_index();
  const int lane = thread_index() % 32, first_channel = p.slices.split(part) * C::kChannels;
  const int channel = first_channel + thread_index() / 32;
  const bool active = channel < p.source.shape.channel;
  const Shared own = region<C>(thread_index() / 32), totals = own + C::kTotalsOffset;
  const Shared filter = own + C::kFilterOffset + u32(channel) * kTaps * kSize<T> % kLine;
  const Repair<C> repair{p, source, channel};

  fill_zeros(own, C::kZeroBytes, Team{lane, 32});
  if constexpr (C::kNeedsWeight) fill_zeros(totals, kTaps * 4, Team{lane, 32});
  if (C::kNeedsResult && active) {
    copy_run(weight + i64(p.source.shape.channel) * kTaps, filter,
             reinterpret_cast<const char*>(weight + i64(channel) * kTaps), kTaps * kSize<T>,
             Team{lane, 32});
  }
  const float start = bias && active ? load(bias + channel) : 0.0f;
  float grad_bias = 0.0f;
  const auto stage = [&](int tile) {
    if (!C::kStaged || tile >= p.tiles) return;
    SourceMover::stage(p, p.source, source, Turn(tile, first_channel));
    if constexpr (C::kNeedsWeight) OwnedMover::stage(p, p.input, input, Turn(tile, first_channel));
  };
  stage(part);

#pragma unroll 1
  for (int tile = part; tile < p.tiles; tile += p.parts) {
    const Turn turn(tile, first_channel);
    const int lane = turn.thread % 32;
    if constexpr (C::kStaged) wait_for_copies();
    SourceMover::load(p, p.source, source, turn);
    if constexpr (C::kNeedsWeight) OwnedMover::load(p, p.input, input, turn);
    if constexpr (!C::kStaged) wait_for_copies();
    stage(tile + p.parts);
    OwnedMover::synchronize();
    if (active) {
      if constexpr (C::kLeavesSums) {
        if (p.needs_bias) grad_bias += Engine::total(lane, own);
      }
      if constexpr (C::kNeedsWeight) {
        Engine::correlate(lane, own, [&](int row, int column, float sum) {
          const Shared total = totals + (kTaps - 1 - row * C::kTapsAcross - column) * 4;
          store_bits(total, narrow<f32>({element<f32>(load_bits<4>(total), 0) + sum}));
        });
      }
      if constexpr (C::kNeedsResult) {
        if (!Engine::convolve(lane, own, filter, start)) repair.results(own, filter, start, tile);
      }
    }
    OwnedMover::synchronize();
    if constexpr (C::kNeedsResult) {
      OwnedMover::store(p, p.result, result, turn);
      OwnedMover::synchronize();
    }
  }

  if (!C::kLeavesSums || !active) return;
  partial += (i64(part) * p.source.shape.channel + channel) * (kTaps + 1);
  float shares[1] = {grad_bias};
  grad_bias = fold_lanes<32>(shares);
  if (lane == 0) store(partial + kTaps, grad_bias);
#pragma unroll 1
  for (int i = lane; i < kTaps; i += 32) {
    const float total = C::kNeedsWeight ? element<f32>(load_bits<4>(totals + i * 4), 0) : 0.0f;
    store(partial + i, is_finite(total) ? total : repair.weight_gradient(input, part, i));
  }
}

}  // namespace fastdw
