// Matrix products of any size, cut into panels for the microkernel. Each takes a `Product` whose
// right matrix is left out, and ignores its bias when it accumulates.
#pragma once

#include "cpu/image.h"

namespace fastdw::cpu {

// A panel of this many rows stays in the first-level cache, in a build that is not wide.
constexpr Index kDepth = 256;

// Whether each tile of a product fetches its own part of `out` early enough. A lookahead then only
// costs time.
constexpr bool fetches_own_output(const Kernels& kernels) { return is_wide(kernels); }

// The fastest panel width for a right matrix with this many columns.
Index panel_width(const Kernels& kernels, Index columns);

// Multiplies by a box of a matrix view: a row for each pixel, and a column for each channel.
// Meanwhile it fetches this share of the lookahead.
void multiply(const Kernels& kernels, const Product& product, const View& right, const Box& box,
              Lookahead& lookahead, double share = 1);

// A tensor as a right matrix: an image of one row, with a matrix row for each pixel.
class Weights {
 public:
  // Weights that are `reused` are packed into panels of this `width` here. Others are staged a
  // panel at a time. With `pairs_rows`, each row of the matrix is two pixels of one bf16 copy.
  Weights(const Kernels& kernels, const Image& image, Index copies, Index columns, Index width,
          bool reused, bool pairs_rows = false);

  // Multiplies by a box, whose channels begin at a multiple of the panel width.
  void multiply(const Product& product, const Box& box, Lookahead& lookahead) const;

 private:
  float* packed(Index copy, Index row, Index column) const;
  Box in_image(Box box) const;
  void fill(const Box& box, const View& view) const;

  const Kernels& kernels_;
  const Image image_;
  const bool pairs_rows_;
  const Index copies_, rows_, width_;
  Buffer buffer_;
  float* panels_ = nullptr;
};

}  // namespace fastdw::cpu
