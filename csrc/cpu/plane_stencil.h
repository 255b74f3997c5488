// Lists the strips that cover one plane, for a stride of one. The backward is the same convolution
// with the filter reversed. Offsets count elements from the start of a plane.
#pragma once

#include <vector>

#include "cpu/lookahead.h"

namespace fastdw::cpu {

// What a thread takes at a time, of one plane or of several: the size of a first-level cache.
constexpr Index kPartFloats = 8 << 10;

// The floats of a few planes. `origin` is where element 0 of the first would lie.
struct Planes {
  float* origin;
  Index step;

  Planes from(Index plane) const { return {origin + plane * step, step}; }
};

class PlaneStencil {
 public:
  static constexpr Index kLeastRows = 4;  // Of a strip, however small the parts should be.

  // A cache-sized piece of a plane. Strips touch up to a vector beyond each end of both ranges.
  struct Part {
    Range target, source;
    Index share_end;  // The sources from `source.begin` to here belong to this part alone.
    Range runs;
  };

  PlaneStencil(const Kernels& kernels, const Geometry& geometry, bool backward,
               Index part_floats = kPartFloats);

  const std::vector<Part>& parts() const { return parts_; }
  Index strips(const Part& part) const;
  // Whether stores run past the end of a row, for the next row to overwrite.
  bool overruns() const { return columns_.targets < kernels_.lanes; }

  // target = bias + source * filter, where `filter` holds the taps of each plane.
  void convolve(const Part& part, Index planes, Planes source, Planes target, const float* filter,
                const float* bias, Prefetch& prefetch) const;
  // sums += source * target, where `sums` holds a vector for each tap of each plane.
  void correlate(const Part& part, Index planes, Planes source, Planes target, float* sums,
                 Prefetch& prefetch) const;

  // Whether the rows of a geometry can be covered.
  static bool covers(const Kernels& kernels, const Geometry& geometry);

 private:
  // Tap t of target i reads source i + t * dilation + offset.
  struct Direction {
    Index targets, sources, taps, dilation, offset;

    Range window(Range range) const;
  };

  // The lanes of one vector of columns, and the filter columns that any of them reads through.
  struct Column {
    Index target;
    Range taps;
    Index masks;
  };

  // Consecutive strips for one kernel.
  struct Run {
    Index taps, length;
    bool accumulate;
    Range strips;
  };

  static Direction direction(const Axis& axis, bool backward);
  std::vector<Column> plan_columns();
  void plan_plane(const std::vector<Column>& columns);
  void plan_row(const std::vector<Column>& columns);
  void add_strip(const Column& column, Index row, Range taps, Index length, unsigned inside);
  void end_part(Range target, Range source);
  void scan(const ScanKernels& table, const Part& part, Planes source, Planes target, float* filter,
            Scan scan, Prefetch& prefetch) const;

  const Kernels& kernels_;
  const bool backward_;
  const Index part_floats_;
  const Direction rows_, columns_;
  Index source_step_, target_step_;  // Along a strip.
  // A last vector overlaps the one before it. Its repeated lanes are stored, but not summed.
  std::vector<std::uint32_t> stored_masks_, summed_masks_;
  std::vector<Strip> strips_;
  std::vector<Run> runs_;
  std::vector<Part> parts_;
};

}  // namespace fastdw::cpu
