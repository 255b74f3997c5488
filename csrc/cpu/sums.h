// Long sums, in an order that depends on the problem alone.
#pragma once

#include "cpu/image.h"
#include "cpu/threads.h"

namespace fastdw::cpu {

// Work whose cuts fix the order of a sum is cut for this many threads, however many there are.
constexpr Index kMostThreads = 64;

// One running fp32 sum over about this many pixels is still accurate.
constexpr Index kMostSlabPixels = 4096;

// Each tile reads the whole pointwise weight, and this many pixels pay for that.
constexpr Index kWeightPixels = 192;

// A *slab* is a run of tiles that share partial sums. Slabs of at most `most` tiles keep fp32 sums
// accurate. Where `least` tiles still pay for their partial sums, there are enough for 64 threads.
inline Split plan_slabs(Index tiles, Index groups, Index least, Index most) {
  Split slabs{tiles};
  slabs.limit_to(std::min(most, std::max(least, tiles * groups / kMostThreads)));
  slabs.even_out();
  return slabs;
}

// For the gradient of a pointwise weight, whose shorter side is `narrower`. A slab has enough
// pixels that its partial sums are smaller than its share of the tensors.
inline Split plan_product_slabs(Index tiles, Index groups, Index tile_pixels, Index narrower) {
  const Index pixels = std::max({kWeightPixels, 2 * narrower, std::min<Index>(8 * narrower, 1024)});
  const Index least = ceil_div(pixels, tile_pixels);
  return plan_slabs(tiles, groups, least, std::max(least, kMostSlabPixels / tile_pixels));
}

// For a pass that adds nothing up.
inline Split single_slabs(Index tiles) { return {tiles, tiles}; }

struct SlabTile {
  Index slab, group, tile;
  bool first;  // In its slab.
};

// Calls body(tile, next) on the tiles of these items, which number the pairs of slab and group.
// The last `next` is null.
template <class Body>
void for_slab_tiles(const Split& slabs, Index groups, Queue& items, Body body) {
  const auto start = [&](Index item) -> SlabTile {
    return {item / groups, item % groups, slabs[item / groups].begin, true};
  };
  for (Index item = items.take(), then = -1; item >= 0; item = then >= 0 ? then : items.take()) {
    const Index end = slabs[item / groups].end;
    for (SlabTile now = start(item); now.tile < end; ++now.tile, now.first = false) {
      const bool is_last = now.tile + 1 == end;
      if (is_last) then = items.take_ahead();
      const SlabTile next =
          is_last && then >= 0 ? start(then) : SlabTile{now.slab, now.group, now.tile + 1, false};
      body(now, is_last && then < 0 ? nullptr : &next);
    }
  }
}

// Adds the pixels of a box to one block of totals for each block of channels.
inline void add_pixels(const Kernels& kernels, const Box& box, const View& view, float* totals,
                       Index totals_block) {
  const Index count = blocks(kernels, box);
  for (Index y = box.rows.begin; y < box.rows.end; ++y) {
    for (Index block = 0; block < count; ++block) {
      kernels.add_up[view.bf16](totals + block * totals_block,
                                view.at(y, box.columns.begin) + block * view.block, view.column,
                                length(box.columns));
    }
  }
}

// Adds to `count` floats of the first slab their counterparts in the others, `step` apart.
inline void add_slabs(const Kernels& kernels, float* first, Index count, Index step, Index slabs) {
  if (slabs == 1) return;
  for (float* total = first; total < first + count; total += kernels.lanes) {
    kernels.add_up[0](total, total + step, step, slabs - 1);
  }
}

}  // namespace fastdw::cpu
