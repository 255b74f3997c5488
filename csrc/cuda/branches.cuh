// Turns the three depthwise branches of an ACNet block into one filter and bias, using the batch's
// statistics, and differentiates that. A branch's output lives only in registers.
//
// A thread stays on one channel and takes a patch at a time, straight from global memory through
// L1. Backward it computes every output that reads its patch of the input again, so it is bound by
// arithmetic: about 80 instructions an element at 3x3, and 35 forward.
// fastdw.norm.branches describes the tensors.
#pragma once

#include "moments.cuh"
#include "reduce.cuh"
#include "tiling.cuh"

namespace fastdw {

inline constexpr int kBranches = 3;

// The taps of the square, the vertical and the horizontal branch, one after the other.
// C gives kHigh and kWide.
template <typename C>
struct Taps {
  static constexpr int kSquare = C::kHigh * C::kWide, kAll = kSquare + C::kHigh + C::kWide;

  static FASTDW_INLINE constexpr int branch(int t) {
    return (t >= kSquare) + (t >= kSquare + C::kHigh);
  }
  static FASTDW_INLINE constexpr int first(int b) { return (b > 0) * kSquare + (b > 1) * C::kHigh; }
  static FASTDW_INLINE constexpr int count(int b) {
    return b == 0 ? kSquare : b == 1 ? C::kHigh : C::kWide;
  }
  static FASTDW_INLINE constexpr int row(int t) {
    return branch(t) == 0 ? t / C::kWide : branch(t) == 1 ? t - kSquare : C::kHigh / 2;
  }
  static FASTDW_INLINE constexpr int column(int t) {
    return branch(t) == 0 ? t % C::kWide : branch(t) == 1 ? C::kWide / 2 : t - first(2);
  }
  static FASTDW_INLINE constexpr int position(int t) { return row(t) * C::kWide + column(t); }

  // Where a channel's tap lies in its branch's own weight.
  static FASTDW_INLINE i64 in_weight(int t, int channel) {
    return i64(channel) * count(branch(t)) + t - first(branch(t));
  }
};

// One channel's column of the saved tensor.
struct Saved {
  const float* column;
  i64 channels;

  FASTDW_INLINE float table(int b, int row) const {
    return load(column + (b * kTableRows + row) * channels);
  }
  FASTDW_INLINE float weight(int t) const { return table(kBranches, t); }
};

// A patch owns kPatch outputs, and the kPatch x kStride inputs that start at the same place.
// It computes outputs [kFirst, kFirst + kOutputs), counted from its own, from a window of inputs.
template <bool kBackward, int kTaps, int kStride, int kDilation, int kPadding, int kPatch_>
struct BranchAxis {
  static constexpr int kPatch = kPatch_, kInputs = kPatch * kStride;
  static constexpr int kReach = (kTaps - 1) * kDilation;
  static constexpr int kFirst = kBackward ? least(0, -floor_divide(kReach - kPadding, kStride)) : 0;
  static constexpr int kOutputs =
      (kBackward ? most(kPatch, (kInputs - 1 + kPadding) / kStride + 1) : kPatch) - kFirst;
  static constexpr int kOrigin = kFirst * kStride - kPadding;
  static constexpr int kWindow = (kOutputs - 1) * kStride + kReach + 1;

  static FASTDW_INLINE constexpr int at(int output, int tap) {
    return output * kStride + tap * kDilation;
  }
  static FASTDW_INLINE constexpr int window_end(int output) {
    return output < 0 ? 0 : at(output, kTaps - 1) + 1;
  }
  static FASTDW_INLINE constexpr bool owns_output(int output) {
    return output + kFirst >= 0 && output + kFirst < kPatch;
  }
  static FASTDW_INLINE constexpr bool owns_input(int at) {
    return at + kOrigin >= 0 && at + kOrigin < kInputs;
  }
};

struct BranchParams {
  int channels, height, width, out_height, out_width;
  Divisor across, down;  // Patches.
  Divisor slices;
  int lanes, groups;  // A block's channels, and its threads on each. Both are powers of two.
  int items, parts;
  float population, eps;
};

// C gives T, P, kHigh, kWide, kChannelsLast and the BranchAxis types Rows and Columns.
template <typename C>
struct BranchThread {
  using Rows = typename C::Rows;
  using Columns = typename C::Columns;
  using Window = float[Rows::kWindow][Columns::kWindow];

  struct Patch {
    i64 plane;
    int down, across;
  };

  const BranchParams& p;
  int part, lane, group, first_channel, channel;
  bool exists;

  FASTDW_INLINE explicit BranchThread(const BranchParams& params) : p(params), part(block_index()) {
    lane = C::kChannelsLast ? thread_index() % p.lanes : thread_index() / p.groups;
    group = C::kChannelsLast ? thread_index() / p.lanes : thread_index() % p.groups;
    first_channel = p.slices.split(part) * p.lanes;
    exists = first_channel + lane < p.channels;
    channel = exists ? first_channel + lane : 0;
  }

  FASTDW_INLINE int live_lanes() const { return least(p.lanes, p.channels - first_channel); }
  FASTDW_INLINE int pixel_step() const { return C::kChannelsLast ? p.channels : 1; }

  template <typename Body>
  FASTDW_INLINE void for_patches(Body body) const {
#pragma unroll 1
    for (int item = exists ? part * p.groups + group : p.items; item < p.items;
         item += p.parts * p.groups) {
      int image = item;
      const int across = p.across.split(image), down = p.down.split(image);
      const i64 pixels = p.height * p.width;
      const i64 inside = C::kChannelsLast ? channel : channel * pixels;
      body(Patch{image * pixels * p.channels + inside, down, across});
    }
  }

  // Calls body(row, column, exists, values, window) on each output, where values[b] is branch b's
  // output plus start[b].
  template <typename Body>
  FASTDW_INLINE void for_outputs(In<C> input, Patch patch, const float (&weights)[Taps<C>::kAll],
                                 const float (&start)[kBranches], Body body) const {
    using T = typename C::T;
    const int top = patch.down * Rows::kInputs + Rows::kOrigin;
    const int left = patch.across * Columns::kInputs + Columns::kOrigin;
    Window window;
    for_each_constant<Rows::kOutputs>([&](auto output_row) {
      constexpr int kRow = output_row.kValue, kLoaded = Rows::window_end(kRow - 1);
      for_each<Rows::window_end(kRow) - kLoaded>([&](int i) {
        const int y = top + kLoaded + i;
        const In<C> line = opaque(input + patch.plane + (y * p.width + left) * pixel_step());
        for_each<Columns::kWindow>([&](int x) {
          const bool inside = within(y, p.height) & within(left + x, p.width);
          window[kLoaded + i][x] =
              element<T>(load_bits_if<kSize<T>>(inside, line + x * pixel_step()), 0);
        });
      });
      for_each<Columns::kOutputs>([&](int column) {
        float values[kBranches] = {start[0], start[1], start[2]};
        for_each<Taps<C>::kAll>([&](int t) {
          const int y = Rows::at(kRow, Taps<C>::row(t));
          const int x = Columns::at(column, Taps<C>::column(t));
          float& value = values[Taps<C>::branch(t)];
          value = multiply_add(weights[t], window[y][x], value);
        });
        const bool there =
            within(patch.down * Rows::kPatch + Rows::kFirst + kRow, p.out_height) &
            within(patch.across * Columns::kPatch + Columns::kFirst + column, p.out_width);
        body(kRow, column, there, values, window);
      });
    });
  }
};

// Leaves moments[branch][channel][part].
template <typename C>
FASTDW_INLINE void branch_moments(const BranchParams& p, In<C> input, Parameter<C> square,
                                  Parameter<C> vertical, Parameter<C> horizontal, float* moments) {
  const BranchThread<C> self(p);
  const Parameter<C> given[] = {square, vertical, horizontal};
  float weights[Taps<C>::kAll];
  for_each<Taps<C>::kAll>([&](int t) {
    weights[t] = load(given[Taps<C>::branch(t)] + Taps<C>::in_weight(t, self.channel));
  });
  Tally tallies[kBranches];
  self.for_patches([&](auto patch) {
    self.for_outputs(input, patch, weights, {},
                     [&](int row, int column, bool there, const auto& values, const auto&) {
                       for_each<kBranches>([&](int b) {
                         if (there) tallies[b].add(values[b], row + column == 0);
                       });
                     });
  });

  const auto address = [&](int b, int field, int at) {
    return shared_memory() + ((b * Moments::kFields + field) * block_threads() + at) * 4;
  };
  for_each<kBranches * Moments::kFields>([&](int i) {
    const int b = i / Moments::kFields, field = i % Moments::kFields;
    store_bits(address(b, field, self.lane * p.groups + self.group),
               narrow<f32>({tallies[b].moments().field[field]}));
  });
  barrier();
  const int team = least(p.groups, 32), lane = thread_index() / team;
  const bool live = lane < self.live_lanes();
#pragma unroll 1
  for (int b = 0; b < kBranches; ++b) {
    const Moments total = team_total<Moments>(team, live ? p.groups : 0, [&](int group) {
      Moments term;
      for_each<Moments::kFields>([&](int field) {
        term.field[field] =
            element<f32>(load_bits<4>(address(b, field, lane * p.groups + group)), 0);
      });
      return term;
    });
    if (live && thread_index() % team == 0) {
      const i64 channel = i64(b) * p.channels + self.first_channel + lane;
      store_total(moments, channel * p.parts + self.part, total);
    }
  }
}

// Reads the moments, the three weights, and each BatchNorm's weight and bias. Writes the filter,
// the bias and the saved tensor.
template <typename C, typename... Addresses>
FASTDW_INLINE void finish_branches(const ChannelParams& p, Addresses... addresses) {
  using Tap = Taps<C>;
  const Updating<10, 3, 9, sizeof...(addresses)> tensors = {{addresses...}};
  const Address *reads = tensors.reads(), *writes = tensors.writes();
  const ChannelTeam team(p);
  const auto finisher = [&](int b) {
    return Finisher<C>(p, team, reads + 4 + 2 * b, tensors.old() + 3 * b);
  };
  const Finisher<C> finishers[] = {finisher(0), finisher(1), finisher(2)};
  float weights[Tap::kAll];
  for_each<Tap::kAll>([&](int t) {
    const Parameter<C> weight = reads[1 + Tap::branch(t)];
    weights[t] = team.leads ? load(weight + Tap::in_weight(t, team.channel)) : 0.0f;
  });
  const float* moments = reads[0];
  Moments totals[kBranches];
  for_each<kBranches>([&](int b) {
    totals[b] = team.merged<Moments>(p, moments + i64(b) * p.channels * p.parts * Moments::kFields);
  });
  if (!team.leads) return;

  const Out<C> filter = writes[0], bias = writes[1];
  float *saved = writes[2], columns[kBranches][kTableRows], shift = 0.0f, taps[Tap::kSquare] = {};
  for_each<kBranches>([&](int b) {
    float* table = saved + i64(b) * kTableRows * p.channels;
    finishers[b].finish(totals[b], tensors.running() + 3 * b, table, columns[b]);
    shift += multiply_add(-columns[b][kScale], columns[b][kMean], columns[b][kBias]);
  });
  for_each<Tap::kAll>([&](int t) {
    float& tap = taps[Tap::position(t)];
    tap = multiply_add(columns[Tap::branch(t)][kScale], weights[t], tap);
    store(saved + i64(kBranches * kTableRows + t) * p.channels + team.channel, weights[t]);
  });
  for_each<Tap::kSquare>(
      [&](int t) { store(filter + i64(team.channel) * Tap::kSquare + t, taps[t]); });
  store(bias + team.channel, shift);
}

struct BranchFoldParams {
  int weights;  // Of the square branch.
  // The weights' axes: `outer` and `inner` are the inputs and one, or channels last the reverse.
  Divisor inner, wide, high, outer;
  float eps;
};

// The filter and bias of any block under frozen statistics. Reads the three weights, and each
// BatchNorm's mean, variance, weight and bias; the last two may be null. C gives T and P.
template <typename C, typename... Addresses>
FASTDW_INLINE void fold_branches(const BranchFoldParams& p, Addresses... addresses) {
  const Address tensors[] = {addresses...};
  const int at = block_index() * block_threads() + thread_index();
  if (at >= p.weights) return;
  int plane = at;
  const int inside = p.inner.split(plane), column = p.wide.split(plane), row = p.high.split(plane);
  int channel = plane;
  const bool leads = p.outer.split(channel) + row + column + inside == 0;
  const bool holds[] = {true, column == p.wide.value / 2, row == p.high.value / 2};
  const int places[] = {at, (plane * p.high.value + row) * p.inner.value + inside,
                        (plane * p.wide.value + column) * p.inner.value + inside};
  float tap = 0.0f, shift = 0.0f;
  for_each<kBranches>([&](int b) {
    const auto read = [&](int index, float otherwise) {
      const Parameter<C> tensor = tensors[kBranches + 4 * b + index];
      return tensor ? load(tensor + channel) : otherwise;
    };
    const Parameter<C> weight = tensors[b];
    const float scale = read(2, 1.0f) * inverse_deviation(read(1, 1.0f), p.eps);
    if (holds[b]) tap = multiply_add(scale, load(weight + places[b]), tap);
    shift += multiply_add(-scale, read(0, 0.0f), read(3, 0.0f));
  });
  const Out<C> filter = tensors[5 * kBranches], bias = tensors[5 * kBranches + 1];
  store(filter + at, tap);
  if (leads) store(bias + channel, shift);
}

// What the gradients of the filter and the bias ask of one channel's branches.
template <typename C>
struct BranchPulls {
  using Tap = Taps<C>;
  float weights[Tap::kAll], of_filter[Tap::kSquare], of_bias;
  float means[kBranches], scales[kBranches];
  float offsets[kBranches], slopes[kBranches], grad_gains[kBranches];

  FASTDW_INLINE BranchPulls(const float* tensor, int channels, int channel, In<C> grad_filter,
                            In<C> grad_bias, float eps, float population)
      : of_bias(load(grad_bias + channel)) {
    const Saved saved{tensor + channel, channels};
    for_each<Tap::kSquare>(
        [&](int t) { of_filter[t] = load(grad_filter + i64(channel) * Tap::kSquare + t); });
    // The output's gradient times each branch's centred output, summed.
    float weighted[kBranches], variances[kBranches];
    for_each<kBranches>([&](int b) {
      means[b] = saved.table(b, kMean);
      variances[b] = saved.table(b, kVariance);
      scales[b] = saved.table(b, kScale);
      weighted[b] = -means[b] * of_bias;
    });
    for_each<Tap::kAll>([&](int t) {
      weights[t] = saved.weight(t);
      float& sum = weighted[Tap::branch(t)];
      sum = multiply_add(of_filter[Tap::position(t)], weights[t], sum);
    });
    for_each<kBranches>([&](int b) {
      const Pull pull(of_bias, weighted[b], variances[b], scales[b], eps, population);
      offsets[b] = pull.offset;
      slopes[b] = pull.slope;
      grad_gains[b] = pull.grad_weight;
    });
  }
};

// Adds the statistics' share of the input's gradient to `grad_so_far`, which may be null, and
// leaves their share of the weights' in sums[channel][part][tap]. C also gives kInput, whether the
// former is wanted, and kRun, the columns of one access to it.
template <typename C>
FASTDW_INLINE void branch_gradients(const BranchParams& p, In<C> input, const float* saved,
                                    In<C> grad_filter, In<C> grad_bias, In<C> grad_so_far,
                                    Out<C> grad_input, float* sums) {
  using T = typename C::T;
  using Tap = Taps<C>;
  using Rows = typename C::Rows;
  using Columns = typename C::Columns;
  const BranchThread<C> self(p);
  const BranchPulls<C> own(saved, p.channels, self.channel, grad_filter, grad_bias, p.eps,
                           p.population);
  const float start[] = {-own.means[0], -own.means[1], -own.means[2]};
  float totals[Tap::kAll] = {};
  self.for_patches([&](auto patch) {
    float grads[Rows::kInputs][Columns::kInputs / C::kRun][C::kRun];
    const auto for_runs = [&](auto body) {
      for_each<Rows::kInputs>([&](int row) {
        for_each<Columns::kInputs / C::kRun>([&](int run) {
          const int y = patch.down * Rows::kInputs + row;
          const int x = patch.across * Columns::kInputs + run * C::kRun;
          const bool inside = (y < p.height) & (x < p.width);
          if (C::kInput) body(inside, (y * p.width + x) * self.pixel_step(), grads[row][run]);
        });
      });
    };
    for_runs([&](bool inside, int at, auto& values) {
      const auto bits =
          load_bits_if<C::kRun * kSize<T>>(inside & (grad_so_far != nullptr),
                                           (grad_so_far ? grad_so_far : input) + patch.plane + at);
      for_each<C::kRun>([&](int i) { values[i] = element<T>(bits, i); });
    });
    self.for_outputs(
        input, patch, own.weights, start,
        [&](int row, int column, bool there, const auto& gaps, const auto& window) {
          float pulls[kBranches];
          for_each<kBranches>([&](int b) {
            pulls[b] = there ? multiply_add(gaps[b], -own.slopes[b], -own.offsets[b]) : 0.0f;
          });
          for_each<Tap::kAll>([&](int t) {
            const int y = Rows::at(row, Tap::row(t)), x = Columns::at(column, Tap::column(t));
            const float pull = pulls[Tap::branch(t)];
            if (Rows::owns_output(row) && Columns::owns_output(column)) {
              totals[t] = multiply_add(pull, window[y][x], totals[t]);
            }
            if (C::kInput && Rows::owns_input(y) && Columns::owns_input(x)) {
              const int at = x + Columns::kOrigin;
              float& grad = grads[y + Rows::kOrigin][at / C::kRun][at % C::kRun];
              grad = multiply_add(pull, own.weights[t], grad);
            }
          });
        });
    for_runs([&](bool inside, int at, auto& values) {
      store_bits_if(inside, grad_input + patch.plane + at, narrow<T>(values));
    });
  });
  sum_over_groups<Tap::kAll>(
      self.lane, self.live_lanes(), self.group, p.groups, [&](int t) { return totals[t]; },
      [&](int lane, int t, float total) {
        store(sums + (i64(self.first_channel + lane) * p.parts + self.part) * Tap::kAll + t, total);
      });
}

// Writes the gradients of the three weights, of the three BatchNorms' weights and of their biases,
// one after the other.
template <typename C>
FASTDW_INLINE void finish_branch_gradients(const ChannelParams& p, const float* sums,
                                           const float* saved, In<C> grad_filter, In<C> grad_bias,
                                           Statistic<C> grads) {
  using Tap = Taps<C>;
  const ChannelTeam team(p);
  const auto total = team.merged<Sums<Tap::kAll>>(p, sums);
  if (!team.leads) return;
  const BranchPulls<C> own(saved, p.channels, team.channel, grad_filter, grad_bias, p.eps,
                           p.population);
  const i64 channels = p.channels;
  for_each<Tap::kAll>([&](int t) {
    const int b = Tap::branch(t);
    store(grads + Tap::first(b) * channels + Tap::in_weight(t, team.channel),
          multiply_add(own.scales[b], own.of_filter[Tap::position(t)], total.field[t]));
  });
  for_each<kBranches>([&](int b) {
    store(grads + (Tap::kAll + b) * channels + team.channel, own.grad_gains[b]);
    store(grads + (Tap::kAll + kBranches + b) * channels + team.channel, own.of_bias);
  });
}

}  // namespace fastdw
