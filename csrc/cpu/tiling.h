// Cuts a target into tiles that fit the cache, and those into items of work for threads.
#pragma once

#include "cpu/stencil.h"

namespace fastdw::cpu {

// A *tile* is a rectangle of one sample, or a few whole ones. A *group* is a range of channels.
struct Tiling {
  Index most_stacked;
  Split samples, rows, columns, groups;
  bool flat = false;  // Whether each tile must be a run of consecutive pixels.
  bool upright;       // Whether strips stand in columns, so that rows are the last to be cut.

  Tiling(Index batch, const Stencil& stencil, Split groups);

  Index tiles() const { return samples.parts * rows.parts * columns.parts; }
  Index items() const { return tiles() * groups.parts; }
  Index tile_pixels() const { return samples.longest() * rows.longest() * columns.longest(); }
  Box box(Index tile, Index group) const;

  // Flat tiles of about this many pixels. They keep whole rows where they can.
  // Whole samples may add up to `stacked` pixels.
  void limit_pixels(Index most, Index stacked);
  // Tiles whose windows hold about this many pixels, or more where the halo would take over.
  void limit_window(const Stencil& stencil, Index most);
  // Doubles the items. Returns false if that would pass these least sizes.
  bool refine(Index least_pixels, Index least_channels);
  // Refines until the items divide well among the threads.
  void spread(Index threads, Index least_pixels, Index least_channels);
};

}  // namespace fastdw::cpu
