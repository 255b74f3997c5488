// The depthwise kernel with lanes along channels. Strips lie along rows, and blocks go innermost.
#pragma once

#include "cpu/kernels/prefetch.h"
#include "cpu/kernels/strip.h"

namespace fastdw::cpu::FASTDW_ISA {

struct ChannelLanes {
  static FASTDW_INLINE Vector tap(const float* filter) { return load(filter); }
  FASTDW_INLINE Vector keep(Vector values) const { return values; }
  FASTDW_INLINE void next_line() {}
};

// The bits below `count`, out of kBits.
template <int kBits>
FASTDW_INLINE unsigned low_bits(Index count) {
  return (1u << (count < 0 ? 0 : count > kBits ? kBits : count)) - 1;
}

template <Into kInto, int kTaps, int kLength>
void sweep(const Sweep& arguments, Range rows, Range blocks, Prefetch& prefetch) {
  const Sweep s = arguments;
  constexpr int kLoads = kLength + kTaps - 1;
  for (Index row = rows.begin; row < rows.end; ++row) {
    const RowTaps taps = s.rows[row];
    const float* source =
        s.source.data + taps.source * s.source.row + blocks.begin * s.source.block;
    float* target = s.target.data + row * s.target.row + blocks.begin * s.target.block;
    float* const filter = s.filter.data + taps.tap * s.filter.row;
    for (Index column = 0; column < s.strips * kLength; column += kLength) {
      const unsigned inside =
          low_bits<kLoads>(s.inside.end - column) & ~low_bits<kLoads>(s.inside.begin - column);
      if (!inside && (kInto == Into::kFilter || s.accumulate)) continue;
      const float* from = source + column * s.source.step;
      float* to = target + column * s.target.step;
      with_known<kTaps, kLength>(inside, taps.count, [&](auto known) FASTDW_INLINE_LAMBDA {
        for (Index block = blocks.begin; block < blocks.end; ++block) {
          prefetch_some(prefetch);
          const Index offset = block * s.filter.block;
          run_strip<kInto, kTaps, kLength>(
              known,
              {from, to, filter + offset, s.source.step, s.target.step, s.filter.step, taps.count,
               s.next_source_row, s.next_filter_row, inside},
              ChannelLanes{}, s.accumulate, s.bias ? load(s.bias + offset) : Vector{});
          from += s.source.block;
          to += s.target.block;
        }
      });
    }
  }
}

}  // namespace fastdw::cpu::FASTDW_ISA
