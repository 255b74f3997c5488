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

  FASTDW_INLINE void add(float value, bool may_be_first = true) {
    if (may_be_first && count == 0.0f) pivot = value;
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
    for_each<Total::kFields>(
        [&](int i) { other.field[i] = shuffle(total.field[i], thread_index() ^ distance); });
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

// The step from a channel's moments to its column of the table and its running statistics.
// Making one starts its loads. Any tensor may be null.
template <typename C>
struct Finisher {
  const ChannelParams& p;
  const ChannelTeam& team;
  float gain, shift, old_mean, old_variance;
  bool counts;
  Bits<8> old_batches;

  // `affine` holds the weight and the bias, and `running` the mean, the variance and the count.
  // For a cumulative average the count already has this batch, since every block reads it.
  FASTDW_INLINE Finisher(const ChannelParams& p, const ChannelTeam& team, const Address* affine,
                         const Address* running)
      : p(p),
        team(team),
        gain(team.read<typename C::P>(affine[0], 1.0f)),
        shift(team.read<typename C::P>(affine[1], 0.0f)),
        old_mean(team.read<typename C::P>(running[0], 0.0f)),
        old_variance(team.read<typename C::P>(running[1], 0.0f)),
        counts(team.leads && running[2].value && (p.momentum < 0.0f || team.channel == 0)),
        old_batches(counts ? load_bits<8>(running[2].value) : Bits<8>{}) {}

  // For the team's leader alone.
  FASTDW_INLINE void finish(Moments total, const Address* running, float* table,
                            float (&column)[kTableRows]) const {
    column[kMean] = total.field[1];
    column[kVariance] = total.field[2] / p.population;
    column[kScale] = gain * inverse_deviation(column[kVariance], p.eps);
    column[kBias] = shift;
    const int at = team.channel;
    for_each<kTableRows>([&](int i) { store(table + i64(i) * p.channels + at, column[i]); });
    const i64 seen = i64(old_batches.word[1]) << 32 | old_batches.word[0];
    const Statistic<C> mean = running[0], variance = running[1];
    if (mean) {
      const float share = p.momentum < 0.0f ? 1.0f / float(seen) : p.momentum;
      const float unbiased = total.field[2] / (p.population - 1.0f);
      store(mean + at, multiply_add(share, column[kMean], (1.0f - share) * old_mean));
      store(variance + at, multiply_add(share, unbiased, (1.0f - share) * old_variance));
    }
    if (counts && at == 0) {
      const i64 next = seen + (p.momentum >= 0.0f);
      store_bits(running[2].value, Bits<8>{{u32(next), u32(next >> 32)}});
    }
  }
};

// The arguments of a kernel that ends with kRunning tensors which it updates in place. The emulator
// runs each launch twice, so there copies of their old values follow the other tensors that it
// reads.
template <int kReads, int kWrites, int kRunning, int kCount>
struct Updating {
  static constexpr bool kCopies = kCount > kReads + kWrites + kRunning;
  Address all[kCount];

  FASTDW_INLINE const Address* reads() const { return all; }
  FASTDW_INLINE const Address* writes() const { return running() - kWrites; }
  FASTDW_INLINE const Address* running() const { return all + kCount - kRunning; }
  FASTDW_INLINE const Address* old() const { return kCopies ? all + kReads : running(); }
};

// Reads moments[channel][part], the weight and the bias; writes the table.
template <typename C, typename... Addresses>
FASTDW_INLINE void finish_moments(const ChannelParams& p, Addresses... addresses) {
  const Updating<3, 1, 3, sizeof...(addresses)> tensors = {{addresses...}};
  const ChannelTeam team(p);
  const Finisher<C> finisher(p, team, tensors.reads() + 1, tensors.old());
  const Moments total = team.merged<Moments>(p, tensors.reads()[0]);
  float column[kTableRows];
  if (team.leads) finisher.finish(total, tensors.running(), tensors.writes()[0], column);
}

// Given a channel's sums of g and of g * (x - mean), where g is the gradient of z, the gradient of
// x is scale * g - offset - slope * (x - mean).
struct Pull {
  float offset, slope, grad_weight;

  FASTDW_INLINE Pull(float plain, float weighted, float variance, float scale, float eps,
                     float population) {
    const float inverse = inverse_deviation(variance, eps), share = scale / population;
    grad_weight = inverse * weighted;
    offset = share * plain;
    slope = share * inverse * grad_weight;
  }
};

}  // namespace fastdw
