#include "cpu/dense_gradient.h"

#include "cpu/dense_sums.h"
#include "cpu/matrix.h"

namespace fastdw::cpu {
namespace {

// With `kDepth` rows, the right matrix then fills half of the second-level cache.
constexpr Index kColumns = 288;

// The outputs at which a tap reads the input, and not its padding. The range may be reversed.
Range reading(const Axis& axis, Index tap) {
  const Index first = tap * axis.dilation - axis.padding;
  return {ceil_div(-first, axis.stride), ceil_div(axis.size - first, axis.stride)};
}

}  // namespace

DenseGradient::DenseGradient(const Kernels& kernels, const Geometry& g, bool weight_channels_last)
    : kernels_(kernels),
      g_(g),
      weight_channels_last_(weight_channels_last),
      tiles_(g.batch, Stencil(kernels, g, false, false), {g.channels, 1, kLineFloats}) {
  tiles_.limit_pixels(kDepth, 2 * kDepth);
  tiles_.groups.limit_to(kColumns / taps(g));
}

// The view's `row` leads from one channel to the next.
View DenseGradient::stage_gradient(const void* grad_output, const Box& box, Buffer& buffer) const {
  const Index plane = g_.height.out * g_.width.out, run = std::min(plane, pixels(box));
  const Index pitch = matrix_pitch({0, 0, {}, {}, {0, pixels(box) + kernels_.lanes}});
  const Index first = box.rows.begin * g_.width.out + box.columns.begin;
  float* const matrix = buffer.reserve(g_.pointwise * pitch);
  // Pixels and channels change places.
  Image image =
      dense_image(kernels_, grad_output, g_.dtype, !g_.channels_last, plane, 1, 1, g_.pointwise);
  for (Index done = 0; done < pixels(box); done += run) {
    stage(kernels_, image,
          {box.sample + done / plane, 0, {0, 1}, {0, g_.pointwise}, {first, first + run}},
          {matrix + done, 0, pitch, kernels_.lanes});
  }
  return {matrix, pitch, 1, 0};
}

void DenseGradient::unfold(const void* input, const Box& box, Index tap, const View& view) const {
  const Axis &height = g_.height, &width = g_.width;
  const Index down = tap / width.taps, across = tap % width.taps;
  const Range rows = reading(height, down), inside = reading(width, across);
  const Index left = std::clamp(inside.begin, box.columns.begin, box.columns.end);
  const Index right = std::clamp(inside.end, left, box.columns.end);
  const Image whole = dense_image(kernels_, input, g_.dtype, g_.channels_last, g_.channels, 1,
                                  height.size, width.size);
  const Index lanes = round_up(length(box.channels), kernels_.lanes);
  for (Index y = box.rows.begin; y < box.rows.end; ++y) {
    const auto clear = [&](Index begin, Index end) {
      for (Index x = begin; x < end; ++x) std::fill_n(view.at(y, x), lanes, 0.0f);
    };
    const Index row = y % height.out;
    const bool reads = row >= rows.begin && row < rows.end && left < right;
    clear(box.columns.begin, reads ? left : right);
    clear(right, box.columns.end);
    if (!reads) continue;
    const Index pixel =
        (row * height.stride + down * height.dilation - height.padding) * width.size +
        left * width.stride + across * width.dilation - width.padding;
    const Index at = (box.sample + y / height.out) * whole.sample + pixel * whole.pixel +
                     box.channels.begin * whole.channel;
    kernels_.stage[static_cast<int>(g_.dtype)](
        {whole.data + at * element_size(g_.dtype), width.stride * whole.pixel, whole.channel,
         view.at(y, left), view.column, view.block, right - left, length(box.channels)});
  }
}

void DenseGradient::run(const void* grad_output, const void* input, void* grad_weight) const {
  const Index outputs = g_.pointwise, lanes = kernels_.lanes, groups = tiles_.groups.parts;
  // A slab has enough pixels that its partial sums are far smaller than its share of the tensors.
  const Index least = ceil_div(4 * taps(g_) * std::min(g_.channels, outputs), tiles_.tile_pixels());
  const Index even = std::max<Index>(1, tiles_.items() / 8);  // It leaves work for a few threads.
  const Split slabs = plan_slabs(tiles_.tiles(), groups, std::min(least, even), 64);
  const DenseSums partials(kernels_, g_,
                           dense_weight(kernels_, g_, grad_weight, weight_channels_last_),
                           tiles_.groups, slabs.parts);

  const double cycles = 0.5 * output_pixels(g_) * outputs * g_.channels * taps(g_) / lanes;
  parallel_take(slabs.parts * groups, threads_for(cycles), [&](Queue& items) {
    Buffer left_buffer, right_buffer, lone;
    Lookahead lookahead;
    for_slab_tiles(slabs, groups, items, [&](SlabTile now, const SlabTile* then) {
      const Box box = tiles_.box(now.tile, now.group);
      const View sums = partials.open(now.slab, now.group, {0, outputs}, lone);
      const View left = stage_gradient(grad_output, box, left_buffer);
      float* const right = right_buffer.reserve(pixels(box) * sums.row);
      for (Index tap = 0; tap < taps(g_); ++tap)
        unfold(input, box, tap, scratch_view(box, right + tap * sums.column, sums.row, lanes));
      multiply(kernels_,
               {left.origin, left.row, 1, sums.origin, sums.row, lanes, outputs, pixels(box),
                !now.first},
               {right, 0, sums.row, lanes},
               {0, 0, {0, 1}, {0, pixels(box)}, {0, taps(g_) * sums.column}}, lookahead);
      if (!then || then->first) partials.close(now.group, {0, outputs}, sums);
    });
  });
  partials.finish();
}

}  // namespace fastdw::cpu
