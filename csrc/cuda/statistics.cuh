// BatchNorm's statistics, taken by a tiled forward as it writes its results.
#pragma once

#include "moments.cuh"
#include "tiling.cuh"

namespace fastdw {

// A thread's statistics of its rounded results. They are gathered around the first, so that a
// large mean cancels before it is squared.
template <int kCount>
struct Statistics {
  float count = 0.0f, pivots[kCount] = {}, sums[kCount] = {}, squares[kCount] = {};

  // Merges the block's into moments[filter][part]. Overwrites the start of shared memory.
  FASTDW_INLINE void write(const Tiling& tiling, float* moments) const {
    int part = block_index();
    const int first = tiling.slices.split(part) * tiling.lanes, groups = tiling.groups();
    const int filters = least(tiling.lanes, tiling.extent.channel - first) * kCount;
    const Point place = tiling.place();
    const auto address = [&](int filter, int group) {
      return shared_memory() + (filter * groups + group) * kLine;
    };
    barrier();
    if (place.channel < tiling.lanes) {
      for_each<kCount>([&](int i) {
        const Moments own = Tally{count, pivots[i], sums[i], squares[i]}.moments();
        store_bits(address(place.channel * kCount + i, tiling.group(place)),
                   narrow<f32>({own.field[0], own.field[1], own.field[2], 0.0f}));
      });
    }
    barrier();
    const int team = groups > 32 ? 32 : groups > 8 ? 4 : 1;
#pragma unroll 1
    for (int start = 0; start < filters; start += block_threads() / team) {
      const int filter = start + thread_index() / team;
      const Moments total =
          team_total<Moments>(team, filter < filters ? groups : 0, [&](int group) {
            float fields[4];
            load<f32>(address(filter, group), fields);
            return Moments{{fields[0], fields[1], fields[2]}};
          });
      if (filter < filters && thread_index() % team == 0)
        store_total(moments, i64(first * kCount + filter) * tiling.parts + part, total);
    }
  }
};

template <typename T, typename Sink, int kCount>
struct MeasuringSink {
  Sink sink;
  Statistics<kCount>& seen;

  FASTDW_INLINE void write(int row, int column, const float (&values)[kCount]) const {
    sink.write(row, column, values);
    const u32 exists = sink.has(row, column);  // A patch's first result always does.
    for_each<kCount>([&](int i) {
      const float value = element<T>(narrow<T>(values), i);
      if (row == 0 && column == 0 && seen.count == 0.0f) seen.pivots[i] = value;
      const float gap = value - seen.pivots[i];
      seen.sums[i] = multiply_add_if(exists, gap, 1.0f, seen.sums[i]);
      seen.squares[i] = multiply_add_if(exists, gap, gap, seen.squares[i]);
    });
    seen.count = multiply_add_if(exists, 1.0f, 1.0f, seen.count);
  }
};

}  // namespace fastdw
