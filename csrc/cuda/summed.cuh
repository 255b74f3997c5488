// The sum of three training-mode BatchNorms, as in a dense ACNet block. With their statistics, the
// forward moves 7 tensors and the backward 11, where three chained steps move 11 and 15.
// Requires: what norm.cuh does.
#pragma once

#include "norm.cuh"

namespace fastdw {

constexpr int kSummands = 3;

// Gives own[row * kSummands + b] what describe(b, channel, found) finds for summand b.
template <int kRows, typename C, typename Describe>
FASTDW_INLINE void spread_summands(const Walk<C>& walk,
                                   float (&own)[kRows * kSummands][Walk<C>::kVec],
                                   Describe describe) {
  walk.spread(own, [&](int channel, float* all) {
    for_each<kSummands>([&](int b) {
      float found[kSlope + 1];
      describe(b, channel, found);
      for_each<kRows>([&](int row) { all[row * kSummands + b] = found[row]; });
    });
  });
}

template <typename C>
FASTDW_INLINE void summed_forward(const WalkParams& p, In<C> x0, In<C> x1, In<C> x2,
                                  const float* t0, const float* t1, const float* t2,
                                  Out<C> output) {
  constexpr int kVec = Walk<C>::kVec;
  const Walk<C> walk(p);
  const In<C> sources[] = {x0, x1, x2};
  const float* const tables[] = {t0, t1, t2};
  float own[3 * kSummands][kVec];
  float* const shifts = own[kShift * kSummands];
  walk.template run<kSummands>(
      sources,
      [&] {
        spread_summands<3>(walk, own, [&](int b, int channel, float* found) {
          read_table(p, tables[b], channel, found);
        });
        for_each<kVec>([&](int i) {
          shifts[i] += own[kShift * kSummands + 1][i] + own[kShift * kSummands + 2][i];
        });
      },
      [&](auto spot, const auto& values) {
        float results[kVec];
        for_each<kVec>([&](int i) {
          results[i] = shifts[i];
          for_each<kSummands>([&](int b) {
            const float gap = values[b][i] - own[kCentre * kSummands + b][i];
            results[i] = multiply_add(gap, own[kFactor * kSummands + b][i], results[i]);
          });
        });
        walk.write(output, spot, results);
      });
}

// Leaves what `norm_sums` would for each summand.
template <typename C>
FASTDW_INLINE void summed_sums(const WalkParams& p, In<C> grad_output, In<C> x0, In<C> x1, In<C> x2,
                               const float* t0, const float* t1, const float* t2, float* s0,
                               float* s1, float* s2) {
  constexpr int kVec = Walk<C>::kVec;
  const Walk<C> walk(p);
  const In<C> sources[] = {x0, x1, x2, grad_output};
  const float* const tables[] = {t0, t1, t2};
  float* const sums[] = {s0, s1, s2};
  float centres[kSummands][kVec], plain[kVec] = {}, weighted[kSummands][kVec] = {};
  walk.template run<kSummands + 1>(
      sources,
      [&] {
        spread_summands<1>(walk, centres, [&](int b, int channel, float* found) {
          read_table(p, tables[b], channel, found);
        });
      },
      [&](auto spot, const auto& values) {
        for_each<kVec>([&](int i) {
          if (!spot.has(i)) return;
          const float grad = values[kSummands][i];
          plain[i] += grad;
          for_each<kSummands>([&](int b) {
            weighted[b][i] = multiply_add(grad, values[b][i] - centres[b][i], weighted[b][i]);
          });
        });
      });
  for_each<kSummands>([&](int b) {
    Sums<2> mine[kVec];
    for_each<kVec>([&](int i) { mine[i] = {{plain[i], weighted[b][i]}}; });
    walk.collect(mine, sums[b]);
  });
}

template <typename C>
FASTDW_INLINE void summed_backward(const WalkParams& p, In<C> grad_output, In<C> x0, In<C> x1,
                                   In<C> x2, const float* t0, const float* t1, const float* t2,
                                   const float* s0, const float* s1, const float* s2, Out<C> g0,
                                   Out<C> g1, Out<C> g2) {
  constexpr int kVec = Walk<C>::kVec;
  constexpr int kPullOffset = kShift, kPullSlope = kShift + 1;  // No activation needs the shift.
  const Walk<C> walk(p);
  const In<C> sources[] = {x0, x1, x2, grad_output};
  const float *const tables[] = {t0, t1, t2}, *const slopes[] = {s0, s1, s2};
  const Out<C> grads[] = {g0, g1, g2};
  float own[4 * kSummands][kVec];
  walk.template run<kSummands + 1>(
      sources,
      [&] {
        spread_summands<4>(walk, own, [&](int b, int channel, float* found) {
          read_table(p, tables[b], channel, found);
          found[kPullOffset] = load(slopes[b] + channel);
          found[kPullSlope] = load(slopes[b] + p.channels.value + channel);
        });
      },
      [&](auto spot, const auto& values) {
        for_each<kSummands>([&](int b) {
          float results[kVec];
          for_each<kVec>([&](int i) {
            const auto row = [&](int k) { return own[k * kSummands + b][i]; };
            const float pull =
                multiply_add(values[b][i] - row(kCentre), row(kPullSlope), row(kPullOffset));
            results[i] = multiply_add(values[kSummands][i], row(kFactor), -pull);
          });
          walk.write(grads[b], spot, results);
        });
      });
}

}  // namespace fastdw
