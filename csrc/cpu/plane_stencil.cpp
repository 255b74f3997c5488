#include "cpu/plane_stencil.h"

#include <utility>

#include "cpu/sizes.h"

namespace fastdw::cpu {

Range PlaneStencil::Direction::window(Range range) const {
  return {std::clamp<Index>(range.begin + offset, 0, sources),
          std::clamp<Index>(range.end + offset + (taps - 1) * dilation, 0, sources)};
}

PlaneStencil::Direction PlaneStencil::direction(const Axis& a, bool backward) {
  if (backward) return {a.size, a.out, a.taps, a.dilation, a.padding - (a.taps - 1) * a.dilation};
  return {a.out, a.size, a.taps, a.dilation, -a.padding};
}

bool PlaneStencil::covers(const Kernels& kernels, const Geometry& g) {
  // Stores that overrun a row need each row to be written once, and in order.
  const bool in_order = g.height.dilation == 1 && g.height.taps <= kMaxStripTaps;
  return g.height.stride == 1 && g.width.stride == 1 &&
         (in_order || std::min(g.width.size, g.width.out) >= kernels.lanes);
}

PlaneStencil::PlaneStencil(const Kernels& kernels, const Geometry& g, bool backward,
                           Index part_floats)
    : kernels_(kernels),
      backward_(backward),
      part_floats_(part_floats),
      rows_(direction(g.height, backward)),
      columns_(direction(g.width, backward)) {
  if (is_one_row(g)) {
    plan_row(plan_columns());
  } else {
    plan_plane(plan_columns());
  }
  share_out(rows_.sources * columns_.sources);
}

std::vector<PlaneStencil::Column> PlaneStencil::plan_columns() {
  const Index lanes = kernels_.lanes;
  const auto [targets, sources, taps, dilation, offset] = columns_;
  std::vector<Column> columns;
  bool was_whole = false;
  for (Index owned = 0; owned < targets; owned += lanes) {
    const Index target = std::max<Index>(0, std::min(owned, targets - lanes));
    const Index first = target + offset;  // What lane 0 reads through tap 0.
    const bool whole =
        owned + lanes <= targets && first >= 0 && first + (taps - 1) * dilation + lanes <= sources;
    const Range used = {std::clamp<Index>(ceil_div(1 - lanes - first, dilation), 0, taps),
                        std::clamp<Index>(ceil_div(sources - first, dilation), 0, taps)};
    columns.push_back(
        {target, used, whole && was_whole ? columns.back().masks : Index(stored_masks_.size())});
    if (std::exchange(was_whole, whole) && whole) continue;
    for (Index tap = used.begin; tap <= used.end; ++tap) {  // Kernels load one mask too many.
      for (Index lane = 0; lane < lanes; ++lane) {
        const Index source = first + tap * dilation + lane;
        const bool real = source >= 0 && source < sources && target + lane < targets;
        stored_masks_.push_back(real ? ~0u : 0);
        summed_masks_.push_back(real && target + lane >= owned ? ~0u : 0);
      }
    }
  }
  return columns;
}

// A part is one or more *bands*: rows that give each phase of the dilation one strip.
void PlaneStencil::plan_plane(const std::vector<Column>& columns) {
  const Index dilation = rows_.dilation;
  source_step_ = dilation * columns_.sources;
  target_step_ = dilation * columns_.targets;
  Split bands{rows_.targets, 1, dilation}, taps{rows_.taps};
  taps.limit_to(kMaxStripTaps);
  // The longest strips leave no register for the mask, and were up to a fifth slower.
  const Index strip =
      std::clamp<Index>(part_floats_ / (dilation * columns_.targets), kLeastRows, kShortStrip);
  bands.limit_to(dilation * strip);
  Split parts{bands.parts};
  parts.limit_to(part_floats_ / (bands.longest() * columns_.targets));
  for (Index part = 0; part < parts.parts; ++part) {
    const Range own = parts[part];
    for (Index band = own.begin; band < own.end; ++band) {
      const Range rows = bands[band];
      for (Index row = rows.begin; row < std::min(rows.begin + dilation, rows.end); ++row) {
        const Index count = ceil_div(rows.end - row, dilation);
        for (const Column& column : columns) {
          for (Index piece = 0; piece < taps.parts; ++piece) {
            const Range some = taps[piece];
            unsigned inside = 0;
            for (Index i = 0; i < count + length(some) - 1; ++i) {
              const Index source = row + (some.begin + i) * dilation + rows_.offset;
              inside |= unsigned(source >= 0 && source < rows_.sources) << i;
            }
            add_strip(column, row, some, count, inside);
          }
        }
      }
    }
    const Range rows = {bands[own.begin].begin, bands[own.end - 1].end},
                window = rows_.window(rows);
    end_part({rows.begin * columns_.targets, rows.end * columns_.targets},
             {window.begin * columns_.sources, window.end * columns_.sources});
  }
}

// With one row, strips lie along it, over neighbouring vectors that share their masks.
void PlaneStencil::plan_row(const std::vector<Column>& columns) {
  source_step_ = target_step_ = kernels_.lanes;
  // The last two vectors may overlap, so they stay in one part.
  Split parts{std::max<Index>(1, columns.size() - 1)};
  parts.limit_to(part_floats_ / kernels_.lanes);
  for (Index part = 0; part < parts.parts; ++part) {
    const Range own = {parts[part].begin,
                       part + 1 < parts.parts ? parts[part].end : Index(columns.size())};
    for (Index first = own.begin, end = first; first < own.end; first = end) {
      const Index most = piece(own, first, kernels_.strip_length[0]).end;
      while (end < most && columns[end].masks == columns[first].masks) ++end;
      add_strip(columns[first], 0, {0, 1}, end - first, ~0u);
    }
    const Range target = {own.begin * kernels_.lanes,
                          std::min(own.end * kernels_.lanes, columns_.targets)};
    end_part(target, columns_.window(target));
  }
}

void PlaneStencil::add_strip(const Column& column, Index row, Range taps, Index count,
                             unsigned inside) {
  const Index tap = taps.begin * columns_.taps + column.taps.begin;
  const Index source_row = row + taps.begin * rows_.dilation + rows_.offset;
  const Index source_column =
      column.target + column.taps.begin * columns_.dilation + columns_.offset;
  const Index index = strips_.size();
  strips_.push_back({source_row * columns_.sources + source_column,
                     row * columns_.targets + column.target,
                     backward_ ? rows_.taps * columns_.taps - 1 - tap : tap, column.masks,
                     length(column.taps), inside});
  const Run run = {length(taps), count, taps.begin > 0, {index, index + 1}};
  const bool open = Index(runs_.size()) > (parts_.empty() ? 0 : parts_.back().runs.end);
  if (open && runs_.back().taps == run.taps && runs_.back().length == count && !run.accumulate &&
      !runs_.back().accumulate) {
    ++runs_.back().strips.end;
  } else {
    runs_.push_back(run);
  }
}

void PlaneStencil::end_part(Range target, Range source) {
  parts_.push_back(
      {target, source, 0, {parts_.empty() ? 0 : parts_.back().runs.end, Index(runs_.size())}});
}

Index PlaneStencil::steps(const Part& part) const {
  return runs_[part.runs.end - 1].strips.end - runs_[part.runs.begin].strips.begin;
}

void PlaneStencil::convolve(const Part& part, Index planes, Planes source, Planes target,
                            const float* filter, const float* bias, Prefetch& prefetch,
                            Ahead) const {
  // An overrun must land on a plane that is yet to be written.
  const Index together = overruns() && length(part.runs) > 1 ? 1 : planes;
  for (Index plane = 0; plane < planes; plane += together) {
    scan(kernels_.convolve_planes, part, source.from(plane), target.from(plane),
         const_cast<float*>(filter) + plane * rows_.taps * columns_.taps,
         {together, bias ? bias + plane : nullptr, stored_masks_.data()}, prefetch);
  }
}

void PlaneStencil::correlate(const Part& part, Index planes, Planes source, Planes target,
                             float* sums, Prefetch& prefetch, Ahead) const {
  scan(kernels_.correlate_planes, part, source, target, sums,
       {planes, nullptr, summed_masks_.data()}, prefetch);
}

void PlaneStencil::scan(const ScanKernels& table, const Part& part, Planes source, Planes target,
                        float* filter, Scan scan, Prefetch& prefetch) const {
  const Index sign = backward_ ? -1 : 1;
  scan.source = {source.origin, columns_.dilation, source_step_, source.step};
  scan.target = {target.origin, 0, target_step_, target.step};
  scan.filter = {filter, sign, sign * columns_.taps, rows_.taps * columns_.taps};
  for (Index index = part.runs.begin; index < part.runs.end; ++index) {
    const Run& run = runs_[index];
    scan.strips = strips_.data() + run.strips.begin;
    scan.strips_end = strips_.data() + run.strips.end;
    scan.accumulate = run.accumulate;
    table[run.taps - 1][run.length - 1](scan, prefetch);
  }
}

}  // namespace fastdw::cpu
