// Adds partial sums in a fixed order, so that gradients repeat bit for bit.
#pragma once

#include "elements.cuh"

namespace fastdw {

// Adds values over each kLanes neighbouring lanes of a warp; lane l gets the sum of value
// l % kCount. Each exchange halves the values that a lane has left. Both counts are powers of two.
// With kStride, lanes that far apart are neighbours, and l stands for lane / kStride.
template <int kLanes, int kStride = 1, int kCount>
FASTDW_INLINE float fold_lanes(float (&values)[kCount]) {
  const int lane = thread_index() % 32;
  for_each_constant<5>([&](auto step) {
    constexpr int kApart = kCount >> (step.kValue + 1);
    for_each<kApart>([&](int i) {
      const bool upper = lane & kApart * kStride;
      const float low = values[i], high = values[i + kApart];
      values[i] = (upper ? high : low) + shuffle(upper ? low : high, lane ^ kApart * kStride);
    });
  });
#pragma unroll
  for (int apart = kCount; apart < kLanes; apart *= 2)
    values[0] += shuffle(values[0], lane ^ apart * kStride);
  return values[0];
}

// Adds each lane's values over the block's groups, and calls finish(lane, index, total) once for
// each. Threads with a lane past `lanes` only help. Overwrites the start of shared memory.
template <int kCount, typename Value, typename Finish>
FASTDW_INLINE void sum_over_groups(int lane, int lanes, int group, int groups, Value value,
                                   Finish finish) {
  const int totals = lanes * kCount;
  const auto address = [&](int row, int at) { return shared_memory() + (row * totals + at) * 4; };
  barrier();
  if (lane < lanes) {
    for_each<kCount>(
        [&](int i) { store_bits(address(group, lane * kCount + i), narrow<f32>({value(i)})); });
  }
  barrier();
#pragma unroll 1
  for (int at = thread_index(); at < totals; at += block_threads()) {
    float total = 0.0f;
#pragma unroll 8
    for (int i = 0; i < groups; ++i) total += element<f32>(load_bits<4>(address(i, at)), 0);
    finish(at / kCount, at % kCount, total);
  }
}

struct FinishParams {
  i64 filters, taps, parts, lanes;
};

// Rounds the sum over parts of partial[part][filter][taps + 1] into the weight and bias gradients.
// Either may be null. A block takes `lanes` sums, and its groups share the parts.
template <typename C>
FASTDW_INLINE void finish_gradients(const FinishParams& p, const float* partial, Out<C> grad_weight,
                                    Out<C> grad_bias) {
  const int lanes = p.lanes, lane = thread_index() % lanes;
  const int groups = block_threads() / lanes, group = thread_index() / lanes;
  const i64 sums = p.filters * (p.taps + 1), first = i64(block_index()) * lanes;
  float sum = 0.0f;
  if (first + lane < sums) {
#pragma unroll 8
    for (int part = group; part < p.parts; part += groups) {
      sum += load(partial + part * sums + first + lane);
    }
  }
  sum_over_groups<1>(
      lane, lanes, group, groups, [&](int) { return sum; },
      [&](int at, int, float total) {
        const i64 filter = (first + at) / (p.taps + 1), tap = first + at - filter * (p.taps + 1);
        if (filter >= p.filters) return;
        if (tap < p.taps && grad_weight) store(grad_weight + filter * p.taps + tap, total);
        if (tap == p.taps && grad_bias) store(grad_bias + filter, total);
      });
}

}  // namespace fastdw
