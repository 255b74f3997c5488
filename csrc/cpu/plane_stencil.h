// Lists the strips that cover one plane, for a stride of one.
#pragma once

#include "cpu/plane_filter.h"

namespace fastdw::cpu {

class PlaneStencil : public PlaneFilter {
 public:
  static constexpr Index kLeastRows = 4;  // Of a strip, however small the parts should be.

  PlaneStencil(const Kernels& kernels, const Geometry& geometry, bool backward, Index part_floats);

  Index steps(const Part& part) const override;
  // Stores then run past the end of each row, for the next row to overwrite.
  bool overruns() const override { return columns_.targets < kernels_.lanes; }
  void convolve(const Part& part, Index planes, Planes source, Planes target, const float* filter,
                const float* bias, Prefetch& prefetch, Ahead ahead) const override;
  void correlate(const Part& part, Index planes, Planes source, Planes target, float* sums,
                 Prefetch& prefetch, Ahead ahead) const override;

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
};

}  // namespace fastdw::cpu
