// One warp's share of a large 16-bit filter, on tensor cores.
// Each row of a filter is a banded matrix, of which only the 8 x 8 blocks on the band are made.
// The 16 rows of a matrix instruction are the same row of 16 strips, so that one load serves
// kStripRows rows of the filter. Blocks and rows that hold only padding are left out of the code.
#pragma once

#include "reduce.cuh"
#include "slabs.cuh"

namespace fastdw {

template <typename C>
class Banded {
 public:
  using T = typename C::T;
  using Source = typename C::Source;
  using Owned = typename C::Owned;

  // Fills the owned box, which may lie over the source. False if the band's zeros may have
  // spread a NaN or an Inf beyond its window.
  static FASTDW_INLINE bool convolve(int lane, Shared region, Shared filter, float bias) {
    const Strip<C, Source> source(region, lane % 16, lane / 16 * kLine);
    float sums[kRows][kOut][4];
    for_each<kRows * kOut * 4>([&](int i) { sums[i / 4 / kOut][i / 4 % kOut][i % 4] = bias; });
    u32 bands[C::kTapsDown][2][kBands];
    for_each_constant<kSteps>([&](auto constant) {
      constexpr int kStep = constant.kValue;
      if constexpr (tap_at(kStep) >= 0)
        read_bands(lane, filter, tap_at(kStep), bands[tap_at(kStep)]);
      if constexpr (is_needed(kStep)) {
        u32 a[kIn][2];
        read_row<false>(source[kStep - C::kPadTop], a);
        for_each_product(kStep, [&](int r, int tap, int n, int band, int count) {
          const int i = n + kFirst + band;
          if (count == 2) {
            multiply_matrices<T>(sums[r][n], {{a[i][0], a[i][1], a[i + 1][0], a[i + 1][1]}},
                                 bands[tap][band % 2][band], bands[tap][band % 2][band + 1]);
          } else {
            multiply_half_matrices<T>(sums[r][n], a[i][0], a[i][1], bands[tap][0][band]);
          }
        });
      }
    });

    warp_barrier();
    float probe = 0.0f;  // What spoils one sum spoils the seven beside it.
    for_each<2>([&](int half) {
      const Strip<C, Owned> result(region, lane / 4 + half * 8, lane % 4 * 4);
      for_each<kRows>([&](int r) {
        const Shared to = result[r];
        for_each<kOut>([&](int n) {
          float pair[2] = {sums[r][n][half * 2], sums[r][n][half * 2 + 1]};
          probe += pair[0];
          activate<C::kActivation>(pair);
          store_bits_if(result.has(r), to + n * kLine, narrow<T>(pair));
        });
      });
    });
    return !any_lane(!is_finite(probe));
  }

  // Calls add(row, column, sum) once for each tap, with the sum of owned x source at that tap.
  // Blocks of owned^T x source that are equally far from the diagonal share their registers.
  template <typename Add>
  static FASTDW_INLINE void correlate(int lane, Shared region, Add add) {
    const Strip<C, Source> source(region, lane % 16, lane / 16 * kLine);
    const Strip<C, Owned> owned(region, lane % 8 + lane / 16 * 8, lane / 8 % 2 * kLine);
    // An odd last block is paired with zeros.
    Bits<16> a[kRows][ceil_divide(kOut, 2)];
    for_each<kRows>([&](int r) {
      for_each<ceil_divide(kOut, 2)>([&](int n) {
        a[r][n] = load_matrices<4, true>(owned[r] + n * 2 * kLine);
        if (2 * n + 1 == kOut) a[r][n].word[1] = a[r][n].word[3] = 0;
      });
    });
    u32 b[kSteps][kIn][2];
    for_each_constant<kSteps>([&](auto constant) {
      constexpr int kStep = constant.kValue, kTop = kStep - (kRows - 1), kTap = tap_at(kTop);
      if constexpr (is_needed(kStep)) read_row<true>(source[kStep - C::kPadTop], b[kStep]);
      if constexpr (kTap >= 0 && meets_source(kTap)) {
        // The first block of a pair lies on band d, and the second on band d - 1.
        float sums[kBands + 1][4] = {}, bands[kBands][2];
        for_each<kRows>([&](int r) {
          for_each<ceil_divide(kOut, 2) * (kBands + 1)>([&](int item) {
            const int n = item / (kBands + 1), d = item % (kBands + 1), i = 2 * n + kFirst + d;
            if (!has_step(kTop + r) || !within(i, kIn) || (d == kBands && 2 * n + 1 == kOut))
              return;
            multiply_matrices<T>(sums[d], a[r][n], b[kTop + r][i][0], b[kTop + r][i][1]);
          });
        });
        for_each<kBands * 2>(
            [&](int i) { bands[i / 2][i % 2] = sums[i / 2][i % 2] + sums[i / 2 + 1][2 + i % 2]; });
        add_diagonals(lane, kTap, bands, add);
      }
    });
  }

  // This lane's share of the sum of the source over the slabs, without their halos.
  static FASTDW_INLINE float total(int lane, Shared region) {
    const Strip<C, Source> source(region, lane % 16, lane / 16 * kLine);
    const u32 ones = round_pair<T>(1.0f, 1.0f);
    float sums[4] = {};
    for_each<kRows>([&](int r) {
      u32 a[kIn][2];
      read_row<false>(source[r], a);
      for_each<kIn>([&](int i) {
        const int first = i * 8 - Source::kLeft, column = first + lane % 4 * 2;
        if (first + 8 <= 0 || first >= Owned::kColumns) return;
        const u32 keep =
            first >= 0 && first + 8 <= Owned::kColumns
                ? ~0u
                : pair_mask(within(column, Owned::kColumns), within(column + 1, Owned::kColumns));
        multiply_half_matrices<T>(sums, a[i][0] & keep, a[i][1] & keep, ones);
      });
    });
    return lane % 4 == 0 ? sums[0] + sums[2] : 0.0f;
  }

 private:
  static constexpr int kRows = C::kStripRows;
  static constexpr int kOut = Owned::kColumns / 8, kIn = Source::kColumns / 8;
  static constexpr int kSpan = (C::kTapsAcross - 1) * C::kDilationAcross + 1;
  static constexpr int kSteps = kRows + (C::kTapsDown - 1) * C::kDilationDown;
  // Owned block n meets source blocks n + kFirst onwards, from column kLead of the first.
  static constexpr int kFirst = floor_divide(Source::kLeft - C::kPadLeft, 8);
  static constexpr int kLead = Source::kLeft - C::kPadLeft - 8 * kFirst;
  static constexpr int kBands = ceil_divide(kLead + kSpan + 7, 8), kPairs = kBands / 2 + 1;

  static FASTDW_INLINE u32 pair_mask(bool low, bool high) {
    return (low ? 0xffffu : 0u) | (high ? 0xffff0000u : 0u);
  }

  // The row of the filter that lies this far down, or -1.
  static FASTDW_INLINE constexpr int tap_at(int distance) {
    const int tap = distance / C::kDilationDown;
    return distance >= 0 && distance % C::kDilationDown == 0 && tap < C::kTapsDown ? tap : -1;
  }

  static FASTDW_INLINE constexpr bool has_step(int step) {
    return Strip<C, Source>::any_has(step - C::kPadTop);
  }

  static FASTDW_INLINE constexpr bool is_needed(int step) {
    bool met = false;
    for (int r = 0; r < kRows; ++r) met |= tap_at(step - r) >= 0;
    return met && has_step(step);
  }

  static FASTDW_INLINE constexpr bool meets_source(int tap) {
    bool met = false;
    for (int r = 0; r < kRows; ++r) met |= has_step(tap * C::kDilationDown + r);
    return met;
  }

  template <bool kTransposed, int kBlocks>
  static FASTDW_INLINE void read_row(Shared row, u32 (&blocks)[kBlocks][2]) {
    for_each<kBlocks / 2>([&](int pair) {
      const auto bits = load_matrices<4, kTransposed>(row + pair * 2 * kLine);
      for_each<4>([&](int i) { blocks[pair * 2 + i / 2][i % 2] = bits.word[i]; });
    });
    if constexpr (kBlocks % 2) {
      const auto bits = load_matrices<2, kTransposed>(row + (kBlocks - 1) * kLine);
      for_each<2>([&](int i) { blocks[kBlocks - 1][i] = bits.word[i]; });
    }
  }

  // Reads up to 15 elements past either end of the filter, and masks them. Each block is made
  // twice, to be paired with the one before it and with the one after.
  static FASTDW_INLINE void read_bands(int lane, Shared filter, int tap, u32 (&bands)[2][kBands]) {
    constexpr int kDirection = C::kBackward ? -kSize<T> : kSize<T>, kApart = C::kDilationAcross;
    const int start = lane % 4 * 2 - lane / 4 - kLead;
    filter += (C::kBackward ? C::kTapsDown * C::kTapsAcross - 1 : 0) * kSize<T>;
    for_each<kBands>([&](int band) {
      u32 bits[2];
      bool valid[2];
      for_each<2>([&](int i) {
        const int at = start + band * 8 + i;
        valid[i] = within(at, kSpan) && at % kApart == 0;
        const Shared from = kApart == 1
                                ? opaque(filter + start * kDirection) + (at - start) * kDirection
                                : opaque(filter + at / kApart * kDirection);
        bits[i] = load_bits<2>(from + tap * C::kTapsAcross * kDirection).word[0];
      });
      const bool full = kApart == 1 && band * 8 - 7 - kLead >= 0 && band * 8 + 7 - kLead < kSpan;
      const u32 keep = full ? ~0u : pair_mask(valid[0], valid[1]);
      bands[0][band] = halves(bits[0], bits[1], 0) & keep;
      bands[1][band] = (bits[1] * 0x10000u + bits[0]) & keep;
    });
  }

  // The products of one source row: `count` blocks of the band at a time. Source blocks are paired
  // as they were loaded, because an instruction takes neighbouring registers.
  template <typename Body>
  static FASTDW_INLINE void for_each_product(int step, Body body) {
    for_each<kPairs * kOut>([&](int item) {
      const int pair = item / kOut, n = item % kOut;
      const int first = most(0, -(n + kFirst)), end = least(kBands, kIn - n - kFirst);
      const int early = (n + kFirst + first) & 1;
      const int band = most(first, first + 2 * pair - early);
      const int count = least(end, first + 2 * pair + 2 - early) - band;
      if (count <= 0) return;
      for_each<kRows>([&](int r) {
        if (tap_at(step - r) >= 0) body(r, tap_at(step - r), n, band, count);
      });
    });
  }

  // Element (o, i) of band d belongs to position 8 d + i - o - kLead of the span. Shuffles bring
  // positions 8 n + g to the lanes of row g, and a fold adds up each row.
  template <typename Add>
  static FASTDW_INLINE void add_diagonals(int lane, int tap, const float (&bands)[kBands][2],
                                          Add add) {
    constexpr int kBlocks = ceil_divide(kSpan, 8), kGroup = kBlocks > 2 ? 4 : kBlocks;
    const int g = lane / 4, t = lane % 4;
    const auto band = [&](int d, int i) { return d < kBands ? bands[d][i] : 0.0f; };
    for_each<ceil_divide(kBlocks, kGroup)>([&](int group) {
      float values[kGroup] = {};
      for_each<kGroup * 2>([&](int item) {
        const int n = group * kGroup + item / 2, i = item % 2, behind = g + kLead - 2 * t - i;
        if (n >= kBlocks) return;
        const float offer = behind <= 0                ? band(n, i)
                            : behind <= 8 || kLead < 2 ? band(n + 1, i)
                                                       : band(n + 2, i);
        const float moved = shuffle(offer, (-behind & 7) * 4 + t);
        values[item / 2] = i ? values[item / 2] + moved : moved;
      });
      const float folded = fold_lanes<4>(values);
      const int at = (group * kGroup + t) * 8 + g;
      if (t < kGroup && at < kSpan && at % C::kDilationAcross == 0) {
        add(tap, at / C::kDilationAcross, folded);
      }
    });
  }
};

}  // namespace fastdw
