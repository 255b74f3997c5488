// Per-channel totals that merge in a fixed order, and the step that ends a BatchNorm's statistics.
#pragma once

#include "elements.cuh"

namespace fastdw {

template <int kCount>
struct Sums {
  static constexpr int kFields = kCount;
  float field[kCount];

  FASTDW_INLINE void merge(const Sums& other) {
    for_each<kCount>([&](int i) { field[i] += other.field[i]; });
  }
};

// The count of some values, their mean, and the sum of their squared distances from it.
// No values are three zeros.
struct Moments {
  static constexpr int kFields = 3;
  float field[3];

  FASTDW_INLINE void merge(const Moments& other) {
    const float count = field[0] + other.field[0], gap = other.field[1] - field[1];
    const float step = field[0] == 0.0f ? gap : gap * (other.field[0] * reciprocal(count));
    field[2] += multiply_add(step * field[0], gap, other.field[2]);
    field[1] += step;
    field[0] = count;
  }
};

// Gathers moments around the first value, so that a large mean cancels before it is squared.
struct Tally {
  float count = 0.0f, pivot = 0.0f, sum = 0.0f, squares = 0.0f;

  FASTDW_INLINE void add(float value) {
    pivot = count == 0.0f ? value : pivot;
    const float gap = value - pivot;
    count += 1.0f;
    sum += gap;
    squares = multiply_add(gap, gap, squares);
  }

  FASTDW_INLINE Moments moments() const {
    const float shift = count == 0.0f ? 0.0f : sum * reciprocal(count);
    return {{count, pivot + shift, larger(multiply_add(-shift, sum, squares), 0.0f)}};
  }
};

template <typename Total>
FASTDW_INLINE Total load_total(const float* totals, i64 index) {
  Total total;
  for_each<Total::kFields>(
      [&](int i) { total.field[i] = load(totals + index * Total::kFields + i); });
  return total;
}

template <typename Total>
FASTDW_INLINE void store_total(float* totals, i64 index, const Total& total) {
  for_each<Total::kFields>(
      [&](int i) { store(totals + index * Total::kFields + i, total.field[i]); });
}

// Merges term(0) to term(count - 1) over `team` neighbouring lanes, a power of two up to 32.
// The first of them gets the result. The whole warp must call it.
template <typename Total, typename Term>
FASTDW_INLINE Total team_total(int team, int count, Term term) {
  constexpr int kBatch = Total::kFields <= 3 ? 8 : 2;
  Total total = {};
#pragma unroll 1
  for (int first = thread_index() & (team - 1); first < count; first += kBatch * team) {
    Total terms[kBatch] = {};
    for_each<kBatch>([&](int i) {
      if (first + i * team < count) terms[i] = term(first + i * team);
    });
    for_each<kBatch>([&](int i) { total.merge(terms[i]); });
  }
#pragma unroll 1
  for (int distance = 1; distance < team; distance *= 2) {
    Total other;
    for_each<Total::kFields>([&](int i) {
      other.field[i] =
          float_from_bits(shuffle(bits_from_float(total.field[i]), thread_index() ^ distance));
    });
    total.merge(other);
  }
  return total;
}

// The rows of the table that describes a normalisation: z = (x - mean) * scale + bias.
enum : int { kMean, kVariance, kScale, kBias, kTableRows };

// What the steps that run once for each channel need. A team of lanes takes a channel.
struct ChannelParams {
  int channels, parts, team;
  float population;  // Values in a channel.
  float eps;
  float momentum;  // Negative for a cumulative average.
};

struct ChannelTeam {
  int channel;
  bool exists, leads;

  FASTDW_INLINE explicit ChannelTeam(const ChannelParams& p)
      : channel(block_index() * (block_threads() / p.team) + thread_index() / p.team),
        exists(channel < p.channels),
        leads(exists && thread_index() % p.team == 0) {}

  // The channel's entry of a tensor that may be null.
  template <typename T>
  FASTDW_INLINE float read(const T* tensor, float otherwise) const {
    return leads && tensor ? load(tensor + channel) : otherwise;
  }

  // Merges totals[channel][part].
  template <typename Total>
  FASTDW_INLINE Total merged(const ChannelParams& p, const float* totals) const {
    return team_total<Total>(p.team, exists ? p.parts : 0, [&](int part) {
      return load_total<Total>(totals, i64(channel) * p.parts + part);
    });
  }
};

FASTDW_INLINE float inverse_deviation(float variance, float eps) {
  return 1.0f / square_root(variance + eps);
}

// Parameters and running statistics, whose dtype may differ from the data's.
template <typename C>
using Parameter = const typename C::P*;
template <typename C>
using Statistic = typename C::P*;

// Merges moments[channel][part] into the table, and updates the running statistics. Every tensor
// but those two may be null. For a cumulative average, `batches` already counts this batch, since
// every block reads it.
template <typename C>
FASTDW_INLINE void finish_moments(const ChannelParams& p, const float* moments, Parameter<C> weight,
                                  Parameter<C> bias, Parameter<C> old_mean,
                                  Parameter<C> old_variance, const i64* old_batches, float* table,
                                  Statistic<C> mean, Statistic<C> variance, i64* batches) {
  const ChannelTeam team(p);
  const float gain = team.read(weight, 1.0f), shift = team.read(bias, 0.0f);
  const float old[2] = {team.read(old_mean, 0.0f), team.read(old_variance, 0.0f)};
  const bool counts = team.leads && old_batches && (p.momentum < 0.0f || team.channel == 0);
  const Bits<8> bits = counts ? load_bits<8>(old_batches) : Bits<8>{};
  const Moments total = team.merged<Moments>(p, moments);
  if (!team.leads) return;

  const float spread = total.field[2] / p.population;
  const float row[] = {total.field[1], spread, gain * inverse_deviation(spread, p.eps), shift};
  for_each<kTableRows>([&](int i) { store(table + i64(i) * p.channels + team.channel, row[i]); });
  const i64 seen = i64(bits.word[1]) << 32 | bits.word[0];
  if (mean) {
    const float share = p.momentum < 0.0f ? 1.0f / float(seen) : p.momentum;
    const float unbiased = total.field[2] / (p.population - 1.0f);
    store(mean + team.channel, multiply_add(share, row[kMean], (1.0f - share) * old[0]));
    store(variance + team.channel, multiply_add(share, unbiased, (1.0f - share) * old[1]));
  }
  if (counts && team.channel == 0) {
    const i64 next = seen + (p.momentum >= 0.0f);
    store_bits(batches, Bits<8>{{u32(next), u32(next >> 32)}});
  }
}

// The same in place. The emulator, which runs each launch twice, takes the form above.
template <typename C>
FASTDW_INLINE void finish_moments(const ChannelParams& p, const float* moments, Parameter<C> weight,
                                  Parameter<C> bias, float* table, Statistic<C> mean,
                                  Statistic<C> variance, i64* batches) {
  finish_moments<C>(p, moments, weight, bias, mean, variance, batches, table, mean, variance,
                    batches);
}

}  // namespace fastdw
