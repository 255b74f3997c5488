#include "cpu/matrix.h"

#include "cpu/threads.h"

namespace fastdw::cpu {
namespace {

// The part of the left matrix that every panel reads stays in the second-level cache.
constexpr Index kLeftFloats = 48 << 10;

// Some rows of one panel of the right matrix.
struct Panel {
  const float* data;
  Index row;
  bool urgent = false;  // Whether the lookahead holds the very next panel.
};

// Runs a product with the panels that panel_of(rows, columns) gives.
template <class PanelOf>
void multiply_panels(const Kernels& kernels, const Product& product, Range columns, Index width,
                     Index most_depth, Lookahead& lookahead, double share, PanelOf panel_of) {
  Split depths{product.depth};
  if (!product.bf16_out) depths.limit_to(most_depth);
  Split bands{product.rows, 1, 24};  // A multiple of every tile's height.
  bands.limit_to(kLeftFloats / depths.longest());
  Index remaining = depths.parts * bands.parts * ceil_div(length(columns), width);
  for (Index part = 0; part < depths.parts * bands.parts; ++part) {
    const Range depth = depths[part / bands.parts], rows = bands[part % bands.parts];
    Product p = product;
    p.left += rows.begin * p.left_row + depth.begin * p.left_depth;
    p.out += rows.begin * p.out_row;
    p.rows = length(rows);
    p.depth = length(depth);
    p.accumulate |= depth.begin > 0;
    if (p.accumulate) p.bias = nullptr;
    for (Index column = columns.begin; column < columns.end; column += width, --remaining) {
      const Range some = piece(columns, column, width);
      const Panel panel = panel_of(depth, some);
      const Index blocks = ceil_div(length(some), kernels.lanes);
      p.tail = some.end == columns.end ? product.tail : 0;
      p.right = panel.data;
      p.right_depth = panel.row;
      kernels.multiply[p.bf16][blocks - 1](
          p, lookahead.spread_over(p.rows / 8, panel.urgent ? 1 : share / remaining));
      p.out += blocks * p.out_block;
      if (p.bias) p.bias += width;
    }
  }
}

}  // namespace

Index panel_width(const Kernels& kernels, Index columns) {
  const Index blocks = ceil_div(columns, kernels.lanes);
  return (blocks <= 3 ? blocks : kernels.panel_blocks) * kernels.lanes;
}

void multiply(const Kernels& kernels, const Product& product, const View& right, const Box& box,
              Lookahead& lookahead, double share) {
  const Index count = length(box.channels);
  // A wide panel comes from the second-level cache in any case.
  multiply_panels(kernels, product, {0, count}, panel_width(kernels, count),
                  is_wide(kernels) ? 8 * kDepth : kDepth, lookahead, share,
                  [&](Range rows, Range columns) -> Panel {
                    return {right.corner(box) + rows.begin * right.column + columns.begin,
                            right.column};
                  });
}

Weights::Weights(const Kernels& kernels, const Image& image, Index copies, Index columns,
                 Index width, bool reused, bool pairs_rows)
    : kernels_(kernels),
      image_(image),
      pairs_rows_(pairs_rows),
      copies_(copies),
      rows_(image.width >> pairs_rows),
      width_(width) {
  if (!reused) return;
  const Index size = copies * rows_ * round_up(columns, width_);
  panels_ = buffer_.reserve(size);
  parallel_for(ceil_div(columns, width_), threads_for(0.5 * size), [&](Range panels) {
    for (Index column = panels.begin * width_; column < panels.end * width_; column += width_) {
      for (Index copy = 0; copy < copies; ++copy) {
        const Box box = {0, copy, {0, 1}, {0, rows_}, piece({0, columns}, column, width_)};
        fill(box, {packed(copy, 0, column), 0, width_, kernels.lanes});
      }
    }
  });
}

float* Weights::packed(Index copy, Index row, Index column) const {
  return panels_ + (column * copies_ + copy * width_) * rows_ + row * width_;
}

Box Weights::in_image(Box box) const {
  box.columns = {box.columns.begin << pairs_rows_, box.columns.end << pairs_rows_};
  return box;
}

void Weights::fill(const Box& box, const View& view) const {
  if (!pairs_rows_) return stage(kernels_, image_, box, view);
  const Range rows = in_image(box).columns;
  const Index first = rows.begin * image_.pixel + box.channels.begin;
  kernels_.stage_pairs[static_cast<int>(image_.dtype)](
      {image_.data + first * element_size(image_.dtype), image_.pixel, 1, view.corner(box),
       view.column, view.block, length(rows), length(box.channels)});
}

void Weights::multiply(const Product& product, const Box& box, Lookahead& lookahead) const {
  Window window(kernels_, image_);
  multiply_panels(kernels_, product, box.channels, width_, kDepth, lookahead, 1,
                  [&](Range rows, Range columns) -> Panel {
                    const Index first = box.columns.begin + rows.begin;
                    if (panels_) return {packed(box.copy, first, columns.begin), width_};
                    Box panel = {0, box.copy, {0, 1}, {first, first + length(rows)}, columns};
                    const View& view = window.open(panel, matrix_view);
                    fill(panel, view);
                    panel.channels = piece(box.channels, columns.end, width_);
                    window.expect(in_image(panel), lookahead);
                    return {view.corner(panel), view.column, true};
                  });
}

}  // namespace fastdw::cpu
