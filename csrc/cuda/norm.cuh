// BatchNorm, a residual and an activation: y = activate((x - mean) * scale + bias + residual).
// Training reads x twice and writes y; the backward reads x and the gradient twice and writes one.
// Every pass is bound by memory. C gives what Walk needs, and P, kActivation, kResidual, kFrozen.
// Requires: data tensors start at multiples of 16 bytes.
#pragma once

#include "activation.cuh"
#include "walk.cuh"

namespace fastdw {

template <typename C>
FASTDW_INLINE void norm_moments(const WalkParams& p, In<C> input, float* moments) {
  constexpr int kVec = Walk<C>::kVec;
  const Walk<C> walk(p);
  Tally tallies[kVec];
  walk.template run<1>(
      &input, [] {},
      [&](auto spot, const auto& values) {
        for_each<kVec>([&](int i) {
          if (spot.has(i)) tallies[i].add(values[0][i]);
        });
      });
  Moments mine[kVec];
  for_each<kVec>([&](int i) { mine[i] = tallies[i].moments(); });
  walk.collect(mine, moments);
}

// What a thread keeps of each channel.
enum : int { kCentre, kFactor, kShift, kOffset, kSlope };

FASTDW_INLINE void read_table(const WalkParams& p, const float* table, int channel, float* found) {
  const i64 channels = p.channels.value;
  found[kCentre] = load(table + kMean * channels + channel);
  found[kFactor] = load(table + kScale * channels + channel);
  found[kShift] = load(table + kBias * channels + channel);
}

template <typename C, typename Describe>
FASTDW_INLINE void normalize(const Walk<C>& walk, In<C> input, In<C> residual, Out<C> output,
                             Describe describe) {
  constexpr int kVec = Walk<C>::kVec;
  const In<C> sources[] = {input, residual};
  float own[3][kVec];
  walk.template run<1 + C::kResidual>(
      sources, [&] { walk.spread(own, describe); },
      [&](auto spot, const auto& values) {
        float results[kVec];
        for_each<kVec>([&](int i) {
          float z = multiply_add(values[0][i] - own[kCentre][i], own[kFactor][i], own[kShift][i]);
          if constexpr (C::kResidual) z += values[1][i];
          results[i] = activate<C::kActivation>(z);
        });
        walk.write(output, spot, results);
      });
}

template <typename C>
FASTDW_INLINE void norm_forward(const WalkParams& p, In<C> input, In<C> residual,
                                const float* table, Out<C> output) {
  normalize(Walk<C>(p), input, residual, output,
            [&](int channel, float* found) { read_table(p, table, channel, found); });
}

// With given statistics, in one launch. `weight`, `bias` and `table` may be null.
template <typename C>
FASTDW_INLINE void norm_frozen(const WalkParams& p, In<C> input, In<C> residual, Parameter<C> mean,
                               Parameter<C> variance, Parameter<C> weight, Parameter<C> bias,
                               Out<C> output, float* table) {
  const auto describe = [&](int channel, float* found) {
    const float gain = weight ? load(weight + channel) : 1.0f;
    found[kCentre] = load(mean + channel);
    found[kShift] = bias ? load(bias + channel) : 0.0f;
    found[kFactor] = gain * inverse_deviation(load(variance + channel), p.eps);
  };
  normalize(Walk<C>(p), input, residual, output, describe);
  const i64 channels = table ? p.channels.value : 0;
#pragma unroll 1
  for (i64 channel = i64(block_index()) * block_threads() + thread_index(); channel < channels;
       channel += i64(grid_blocks()) * block_threads()) {
    float found[3];
    describe(channel, found);
    const float row[] = {found[kCentre], load(variance + channel), found[kFactor], found[kShift]};
    for_each<kTableRows>([&](int i) { store(table + i * channels + channel, row[i]); });
  }
}

// Leaves sums[channel][part] of g and of g * (x - mean), where g is the gradient before the
// activation. With a residual it also writes g, which is the residual's gradient.
template <typename C>
FASTDW_INLINE void norm_sums(const WalkParams& p, In<C> grad_output, In<C> input, In<C> residual,
                             const float* table, float* sums, Out<C> grad_residual) {
  constexpr int kVec = Walk<C>::kVec;
  const Walk<C> walk(p);
  const In<C> sources[] = {grad_output, input, residual};
  float own[3][kVec];
  Sums<2> mine[kVec] = {};
  walk.template run<2 + C::kResidual>(
      sources,
      [&] {
        walk.spread(own, [&](int channel, float* found) { read_table(p, table, channel, found); });
      },
      [&](auto spot, const auto& values) {
        float grads[kVec];
        for_each<kVec>([&](int i) {
          const float gap = values[1][i] - own[kCentre][i];
          float z = multiply_add(gap, own[kFactor][i], own[kShift][i]);
          if constexpr (C::kResidual) z += values[2][i];
          grads[i] = activation_gradient<C::kActivation>(z, values[0][i]);
          if (spot.has(i)) {
            mine[i].field[0] += grads[i];
            mine[i].field[1] = multiply_add(grads[i], gap, mine[i].field[1]);
          }
        });
        if constexpr (C::kResidual) walk.write(grad_residual, spot, grads);
      });
  walk.collect(mine, sums);
}

// Adds the sums up into the parameters' gradients, which may be null, and into slopes[2][channel],
// which holds each Pull's offset and slope.
template <typename C>
FASTDW_INLINE void finish_sums(const ChannelParams& p, const float* sums, const float* table,
                               float* slopes, Statistic<C> grad_weight, Statistic<C> grad_bias) {
  const ChannelTeam team(p);
  const float variance = team.read(table + i64(kVariance) * p.channels, 1.0f);
  const float scale = team.read(table + i64(kScale) * p.channels, 0.0f);
  const Sums<2> total = team.merged<Sums<2>>(p, sums);
  if (!team.leads) return;
  const Pull pull(total.field[0], total.field[1], variance, scale, p.eps, p.population);
  store(slopes + team.channel, pull.offset);
  store(slopes + p.channels + team.channel, pull.slope);
  if (grad_weight) store(grad_weight + team.channel, pull.grad_weight);
  if (grad_bias) store(grad_bias + team.channel, total.field[0]);
}

// `slopes` is not read under frozen statistics.
template <typename C>
FASTDW_INLINE void norm_backward(const WalkParams& p, In<C> grad_output, In<C> input,
                                 const float* table, const float* slopes, Out<C> grad_input) {
  constexpr int kVec = Walk<C>::kVec;
  const Walk<C> walk(p);
  const In<C> sources[] = {grad_output, input};
  float own[C::kFrozen ? 3 : 5][kVec];
  walk.template run<2>(
      sources,
      [&] {
        walk.spread(own, [&](int channel, float* found) {
          read_table(p, table, channel, found);
          if constexpr (!C::kFrozen) {
            found[kOffset] = load(slopes + channel);
            found[kSlope] = load(slopes + p.channels.value + channel);
          }
        });
      },
      [&](auto spot, const auto& values) {
        float results[kVec];
        for_each<kVec>([&](int i) {
          const float gap = values[1][i] - own[kCentre][i];
          const float z = multiply_add(gap, own[kFactor][i], own[kShift][i]);
          const float grad = activation_gradient<C::kActivation>(z, values[0][i]);
          float pull = 0.0f;
          if constexpr (!C::kFrozen) pull = multiply_add(gap, own[kSlope][i], own[kOffset][i]);
          results[i] = multiply_add(grad, own[kFactor][i], -pull);
        });
        walk.write(grad_input, spot, results);
      });
}

struct FoldParams {
  int weights;
  Divisor filter;  // Its weights.
  float eps;
};

// Folds frozen statistics into a convolution. C gives T, P and W. Both biases and `gain` may be
// null.
template <typename C>
FASTDW_INLINE void fold_norm(const FoldParams& p, const typename C::W* weight,
                             const typename C::W* bias, Parameter<C> mean, Parameter<C> variance,
                             Parameter<C> gain, Parameter<C> shift, Out<C> folded_weight,
                             Out<C> folded_bias) {
  const int at = block_index() * block_threads() + thread_index();
  if (at >= p.weights) return;
  int channel = at;
  const bool leads = p.filter.split(channel) == 0;
  const auto read = [&](auto* tensor, float otherwise) {
    return tensor ? load(tensor + channel) : otherwise;
  };
  const float gap = read(bias, 0.0f) - load(mean + channel), start = read(shift, 0.0f);
  const float value = load(weight + at);
  const float scale = read(gain, 1.0f) * inverse_deviation(load(variance + channel), p.eps);
  store(folded_weight + at, value * scale);
  if (leads) store(folded_bias + channel, multiply_add(gap, scale, start));
}

}  // namespace fastdw
