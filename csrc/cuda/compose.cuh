// DO-Conv's weight, (D + identity) x W for each input channel, and the gradients of W and D.
//
// A *copy* is one of the outputs that read an input channel. A thread keeps a row or a column of
// that channel's matrix in registers while the copies stream past. Neighbouring threads read the
// same filter, so each byte comes from memory once and the rest from the first-level cache: a
// dense 3x3 layer takes 9 loads for each weight forward and 10 backward.
#pragma once

#include "reduce.cuh"

namespace fastdw {

struct ComposeParams {
  i64 inputs;                      // Of all groups.
  i64 copies, channels;            // The outputs and the inputs of one group.
  i64 channel_stride, tap_stride;  // Of the weight.
  i64 run;                         // Forward: the copies that a thread takes.
  i64 across;                      // Forward: the blocks that cover every row once.
  i64 lanes;  // Backward: the columns of a block. Its other threads share their copies.
};

// Entry (tap, column) of one channel's D + identity.
template <int kTaps, int kDepth, typename P>
FASTDW_INLINE float with_identity(const P* matrix, int tap, int column) {
  const bool one = column < kDepth / kTaps * kTaps && column % kTaps == tap;
  return load(matrix + tap * kDepth + column) + (one ? 1.0f : 0.0f);
}

// Where the filters that read one input channel lie.
template <typename C>
struct Readers {
  i64 W, weight, W_step, weight_step;

  FASTDW_INLINE Readers(const ComposeParams& p, i64 input)
      : W_step(p.channels * C::kDepth), weight_step(p.channels * C::kTaps) {
    const i64 group = input / p.channels, channel = input - group * p.channels;
    W = group * p.copies * W_step + channel * C::kDepth;
    weight = group * p.copies * weight_step + channel * p.channel_stride;
  }
};

// kLanes threads share one row of the matrix. With kBatch > 1 they hold it in registers, and load
// that many copies before they store any.
template <typename C>
FASTDW_INLINE void compose_forward(const ComposeParams& p, const typename C::P* W,
                                   const typename C::P* D, Out<C> weight) {
  constexpr int kLanes = C::kLanes, kEach = (C::kDepth + kLanes - 1) / kLanes;
  const int part = block_index() / int(p.across), lane = thread_index() % kLanes;
  const i64 item = (i64(block_index() % int(p.across)) * block_threads() + thread_index()) / kLanes;
  const i64 row = least(item, p.inputs * C::kTaps - 1), input = row / C::kTaps;
  const int tap = row - input * C::kTaps;
  const Readers<C> at(p, input);
  D += input * C::kTaps * C::kDepth;
  const auto column = [&](int i) { return least(i * kLanes + lane, C::kDepth - 1); };
  const auto entry = [&](int i) { return with_identity<C::kTaps, C::kDepth>(D, tap, column(i)); };
  float held[C::kBatch > 1 ? kEach : 1];
  if constexpr (C::kBatch > 1) for_each<kEach>([&](int i) { held[i] = entry(i); });

  const i64 end = least(p.copies, (part + 1) * p.run);
#pragma unroll 1
  for (i64 first = part * p.run; first < end; first += C::kBatch) {
    float sums[C::kBatch] = {};
    for_each<C::kBatch>([&](int b) {
      const auto* const filter = W + at.W + least(first + b, end - 1) * at.W_step;
      const auto add = [&](int i, float factor) {
        const float sum = multiply_add(factor, load(filter + column(i)), sums[b]);
        sums[b] = i * kLanes + lane < C::kDepth ? sum : sums[b];
      };
      if constexpr (C::kBatch > 1) {
        for_each<kEach>([&](int i) { add(i, held[i]); });
      } else {
#pragma unroll 16
        for (int i = 0; i < kEach; ++i) add(i, entry(i));
      }
    });
    for_each<C::kBatch>([&](int b) {
      float sum[1] = {sums[b]};
      const float total = fold_lanes<kLanes>(sum);
      if (item == row && lane == 0 && first + b < end)
        store(weight + at.weight + (first + b) * at.weight_step + tap * p.tap_stride, total);
    });
  }
}

// A thread owns one column of the matrix, kPiece taps at a time, for a share of the copies. Either
// gradient may be null.
template <typename C>
FASTDW_INLINE void compose_backward(const ComposeParams& p, In<C> grad, const typename C::P* W,
                                    const typename C::P* D, typename C::P* grad_W,
                                    typename C::P* grad_D) {
  constexpr int kTaps = C::kTaps, kDepth = C::kDepth, kPiece = C::kPiece;
  constexpr bool kWhole = kPiece == kTaps;
  const int lanes = p.lanes, lane = thread_index() % lanes;
  const int groups = block_threads() / lanes, group = thread_index() / lanes;
  const i64 columns = p.inputs * kDepth, first_column = i64(block_index()) * lanes;
  const i64 index = least(first_column + lane, columns - 1), input = index / kDepth;
  const int column = index - input * kDepth;
  const Readers<C> at(p, input);
  const bool to_W = grad_W && first_column + lane < columns;
  const auto entry = [&](int tap) {
    return with_identity<kTaps, kDepth>(D + input * kTaps * kDepth, tap, column);
  };
  const auto grad_at = [&](i64 copy, int tap) {
    return load(grad + at.weight + copy * at.weight_step + tap * p.tap_stride);
  };
  const auto in_W = [&](i64 copy) { return at.W + copy * at.W_step + column; };

  float held[kWhole ? kTaps : 1];
  if constexpr (kWhole) {
    for_each<kTaps>([&](int tap) { held[tap] = entry(tap); });
  } else {
    for (i64 copy = group; to_W && copy < p.copies; copy += groups) {
      float sum = 0.0f;
#pragma unroll 16
      for (int tap = 0; tap < kTaps; ++tap) sum = multiply_add(entry(tap), grad_at(copy, tap), sum);
      store(grad_W + in_W(copy), sum);
    }
  }

#pragma unroll 1
  for (int first_tap = 0; first_tap < kTaps && (kWhole || grad_D); first_tap += kPiece) {
    float sums[kPiece] = {};
#pragma unroll 1
    for (i64 first = group; first < p.copies; first += C::kBatch * groups) {
      float results[C::kBatch] = {};
      for_each<C::kBatch>([&](int b) {
        const bool real = first + b * groups < p.copies;
        const i64 copy = real ? first + b * groups : first;
        const float w = load(W + in_W(copy));
        for_each<kPiece>([&](int i) {
          const float g = grad_at(copy, least(first_tap + i, kTaps - 1));
          sums[i] = multiply_add_if(real, g, w, sums[i]);
          if constexpr (kWhole) results[b] = multiply_add(held[i], g, results[b]);
        });
      });
      for_each<C::kBatch>([&](int b) {
        const i64 copy = first + b * groups;
        if (kWhole && to_W && copy < p.copies) store(grad_W + in_W(copy), results[b]);
      });
    }
    const auto finish = [&](int of_lane, int i, float total) {
      const i64 of = first_column + of_lane, channel = of / kDepth;
      if (grad_D && of < columns && first_tap + i < kTaps)
        store(grad_D + of + (channel * (kTaps - 1) + first_tap + i) * kDepth, total);
    };
    if (groups == 1) {
      for_each<kPiece>([&](int i) { finish(lane, i, sums[i]); });
    } else {
      sum_over_groups<kPiece>(lane, lanes, group, groups, [&](int i) { return sums[i]; }, finish);
    }
  }
}

}  // namespace fastdw
