// Integer arithmetic on ranges, for the code that plans and drives the microkernels.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/kernels.h"

namespace fastdw::cpu {

// Both require a positive divisor.
constexpr Index floor_div(Index a, Index b) { return a / b - (a % b < 0); }
constexpr Index ceil_div(Index a, Index b) { return a / b + (a % b > 0); }

constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Whether a block fills a cache line. The two kinds of build were tuned on different processors.
constexpr bool is_wide(const Kernels& kernels) { return kernels.lanes == kLineFloats; }

// The lanes that a run of this many takes up, over those that it uses.
constexpr double slack(const Kernels& kernels, Index count) {
  return double(round_up(count, kernels.lanes)) / count;
}

constexpr Index length(Range range) { return range.end - range.begin; }

// Up to `count` indices of `whole`, from `begin` on.
constexpr Range piece(Range whole, Index begin, Index count) {
  return {begin, std::min(begin + count, whole.end)};
}

// `size` indices, cut at multiples of `unit` into `parts` that are as equal as can be. No cut
// leaves fewer than `least_last` indices after it.
struct Split {
  Index size, parts = 1, unit = 1, least_last = 1;

  Index units() const { return std::max<Index>(1, ceil_div(size - least_last + 1, unit)); }
  Index longest() const { return std::min(size, ceil_div(units(), parts) * unit); }
  void limit_to(Index most) {
    parts = most >= size ? 1 : ceil_div(units(), std::max<Index>(1, most / unit));
  }
  // Adds a few parts, so that they divide among the usual numbers of threads.
  void even_out() {
    parts = std::min(units(), round_up(parts, parts > 16 ? 4 : parts > 2 ? 2 : 1));
  }
  Range operator[](Index part) const {
    if (parts == 1) return {0, size};
    const Index count = units();
    return {part * count / parts * unit,
            part + 1 == parts ? size : (part + 1) * count / parts * unit};
  }
};

}  // namespace fastdw::cpu
