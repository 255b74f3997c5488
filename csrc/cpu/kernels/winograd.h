// The small linear maps of Winograd's F(2, 3), which gives two outputs of three taps from four
// products. In two dimensions each map runs along the rows and then down the columns.
#pragma once

#include "cpu/kernels/vector.h"

namespace fastdw::cpu::FASTDW_ISA {

// One axis. With a single tap, every map is the identity.
template <Transform kKind, bool kHasThreeTaps>
struct Line {
  static constexpr bool kToPoints = kKind <= Transform::kOutputGradient;
  static constexpr int kPoints = kHasThreeTaps ? 4 : 1;
  static constexpr int kPixels = kHasThreeTaps ? kPatchLengths[static_cast<int>(kKind)] : 1;
  static constexpr int kFrom = kToPoints ? kPixels : kPoints, kTo = kToPoints ? kPoints : kPixels;

  static FASTDW_INLINE void apply(Vector (&v)[4]) {
    const Vector a = v[0], b = v[1], c = v[2], d = v[3];
    if constexpr (!kHasThreeTaps) {
    } else if constexpr (kKind == Transform::kInput) {
      v[0] = a - c, v[1] = b + c, v[2] = c - b, v[3] = d - b;
    } else if constexpr (kKind == Transform::kFilter) {
      v[1] = 0.5f * (a + c + b), v[2] = 0.5f * (a + c - b), v[3] = c;
    } else if constexpr (kKind == Transform::kOutputGradient) {
      v[1] = a + b, v[2] = a - b, v[3] = b;
    } else if constexpr (kKind == Transform::kOutput) {
      v[0] = a + (b + c), v[1] = b - c + d;
    } else {
      v[0] = a + 0.5f * (b + c), v[1] = 0.5f * (b - c), v[2] = d + 0.5f * (b + c);
    }
  }
};

// exists(y, x) says whether a pixel of the patch is in the image.
template <class Down, class Across, class Exists>
FASTDW_INLINE void transform_patch(const Patches& p, float* pixels, float* points, Exists exists) {
  constexpr bool kToPoints = Down::kToPoints;
  Vector rows[4][4] = {};
  FASTDW_UNROLL
  for (int y = 0; y < Down::kFrom; ++y) {
    FASTDW_UNROLL
    for (int x = 0; x < Across::kFrom; ++x) {
      if constexpr (kToPoints) {
        if (exists(y, x)) rows[y][x] = load(pixels + x * p.pixels.step);
      } else {
        rows[y][x] = load(points);
        advance(points, p.points.row);
      }
    }
    if constexpr (kToPoints) advance(pixels, p.pixels.row);
    Across::apply(rows[y]);
  }
  FASTDW_UNROLL
  for (int x = 0; x < Across::kTo; ++x) {
    Vector column[4] = {rows[0][x], rows[1][x], rows[2][x], rows[3][x]};
    Down::apply(column);
    FASTDW_UNROLL
    for (int y = 0; y < Down::kTo; ++y) rows[y][x] = column[y];
  }
  FASTDW_UNROLL
  for (int y = 0; y < Down::kTo; ++y) {
    FASTDW_UNROLL
    for (int x = 0; x < Across::kTo; ++x) {
      if constexpr (kToPoints) {
        store(points, rows[y][x]);
        advance(points, p.points.row);
      } else {
        if (exists(y, x)) store(pixels + x * p.pixels.step, rows[y][x]);
      }
    }
    if constexpr (!kToPoints) advance(pixels, p.pixels.row);
  }
}

template <Transform kKind, bool kTall, bool kWide>
void transform(const Patches& arguments) {
  using Down = Line<kKind, kTall>;
  using Across = Line<kKind, kWide>;
  const Patches p = arguments;
  for (Index patch = 0; patch < p.count; ++patch) {
    const Index left = patch * Across::kPixels / (kKind == Transform::kInput && kWide ? 2 : 1);
    const Range rows = p.rows, columns = {p.columns.begin - left, p.columns.end - left};
    const auto run = [&](auto exists) FASTDW_INLINE_LAMBDA {
      float* pixels = p.pixels.data + patch * p.next;
      float* points = p.points.data + patch * p.points.step;
      for (Index block = p.blocks; block > 0; --block) {
        transform_patch<Down, Across>(p, pixels, points, exists);
        pixels += p.pixels.block, points += kLanes;
      }
    };
    const auto exists = [&](int y, int x) FASTDW_INLINE_LAMBDA {
      return y >= rows.begin && y < rows.end && x >= columns.begin && x < columns.end;
    };
    if (exists(0, 0) && exists(Down::kPixels - 1, Across::kPixels - 1)) {
      run([](int, int) FASTDW_INLINE_LAMBDA { return true; });
    } else {
      run(exists);
    }
  }
}

template <int kCode = 0>
constexpr void add_transforms(Kernels& k) {
  k.transform[kCode][0] = transform<Transform{kCode}, false, true>;
  k.transform[kCode][1] = transform<Transform{kCode}, true, false>;
  k.transform[kCode][2] = transform<Transform{kCode}, true, true>;
  if constexpr (kCode + 1 < kTransforms) add_transforms<kCode + 1>(k);
}

}  // namespace fastdw::cpu::FASTDW_ISA
