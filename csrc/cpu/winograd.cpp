#include "cpu/winograd.h"

#include "cpu/dense_sums.h"
#include "cpu/matrix.h"

namespace fastdw::cpu {
namespace {

// A tile's points share the second-level cache with those of its results and of the filters.
constexpr Index kTileFloats = 64 << 10;
// Filters with more points than this would come from memory, and are mapped again for each tile.
constexpr Index kMostPackedFloats = 2 << 20;
// The patches that pay for reading the filters' points, and the most for which they are mapped.
constexpr Index kPackedPatches = 96, kMappedPatches = 160;
constexpr Index kMappedDepth = 32;
// The weight gradient sums a square of this many channels at a time, over this many points.
constexpr Index kSquareSide = 128, kGradientPoints = 1024;
constexpr Index kLeastSlabPatches = 512;

// The input gradient is a convolution of the output gradient with the reversed filter.
Axis reversed(const Axis& axis) {
  return {axis.out, axis.size, axis.taps, 1, 1, axis.taps - 1 - axis.padding};
}

}  // namespace

// The points of a weight, a panel at a time: those of some inputs, by those of a few outputs. The
// weight is an image with a sample for each input, a pixel for each tap and a channel for each
// output.
class Winograd::Filters {
 public:
  struct Scratch {
    Buffer taps, points;
  };

  // Filters that are `reused` are all mapped here. Others are mapped when they are asked for.
  Filters(const Winograd& w, const Image& weight, bool reversed, bool reused)
      : w_(w), weight_(weight), reversed_(reversed), width_(w.width_) {
    if (!reused) return;
    const Index panels = ceil_div(w.g_.pointwise, width_), inputs = w.g_.channels;
    packed_ = w.reserve(inputs, {0, width_}, buffer_, panels);
    const Split parts{inputs, ceil_div(inputs, kLineFloats), kLineFloats};
    const Index threads = threads_for(3.0 * panels * width_ * inputs);
    parallel_for(panels * parts.parts, threads, [&](Range items) {
      Buffer taps;
      for (Index item = items.begin; item < items.end; ++item) {
        const Range outputs = piece({0, w.g_.pointwise}, item / parts.parts * width_, width_);
        const Range rows = parts[item % parts.parts];
        fill(rows, outputs, packed(rows, outputs), taps);
      }
    });
  }

  // The inputs to take at a time.
  Index depth() const { return packed_.data ? kDepth : kMappedDepth * 16 / w_.points_; }

  Points panel(Range inputs, Range outputs, Scratch& scratch) const {
    if (packed_.data) return packed(inputs, outputs);
    const Points points = w_.reserve(length(inputs), {0, width_}, scratch.points);
    for (Index first = inputs.begin; first < inputs.end; first += kLineFloats) {
      fill(piece(inputs, first, kLineFloats), outputs,
           {points.data + (first - inputs.begin) * points.row, points.point, points.row},
           scratch.taps);
    }
    return points;
  }

 private:
  Points packed(Range inputs, Range outputs) const {
    return {packed_.at(outputs.begin / width_ * w_.points_) + inputs.begin * packed_.row,
            packed_.point, packed_.row};
  }

  void fill(Range inputs, Range outputs, Points points, Buffer& buffer) const {
    const Index count = length(inputs), taps = weight_.width, lanes = w_.kernels_.lanes;
    Operand staged = {buffer.reserve(count * taps * width_), taps * width_, width_, lanes};
    const auto move = [&](Index input, Index tap, Index step, Index pixels, Index staged_step) {
      const Index at = (inputs.begin + input) * weight_.sample + tap * weight_.pixel +
                       outputs.begin * weight_.channel;
      w_.kernels_.stage[0]({weight_.data + at * sizeof(float), step, weight_.channel,
                            staged.data + input * staged.row + tap * staged.step, staged_step,
                            lanes, pixels, length(outputs)});
    };
    // Transposes want the longest runs of adjacent elements.
    if (weight_.sample == taps * weight_.pixel) {
      move(0, 0, weight_.pixel, count * taps, staged.step);
    } else if (weight_.sample == 1) {
      for (Index tap = 0; tap < taps; ++tap) move(0, tap, 1, count, staged.row);
    } else {
      for (Index input = 0; input < count; ++input) move(input, 0, weight_.pixel, taps, width_);
    }
    if (reversed_) staged = {staged.data + (taps - 1) * width_, staged.row, -width_, lanes};
    w_.map_filters(Transform::kFilter, staged, count, outputs, points);
  }

  const Winograd& w_;
  const Image weight_;
  const bool reversed_;
  const Index width_;
  Buffer buffer_;
  Points packed_{};
};

Winograd::Winograd(const Kernels& kernels, const Geometry& g, bool weight_channels_last)
    : kernels_(kernels),
      g_(g),
      weight_channels_last_(weight_channels_last),
      down_(1 + g.height.taps / 2),
      across_(1 + g.width.taps / 2),
      points_(down_ * down_ * across_ * across_),
      width_(panel_width(kernels, g.pointwise)) {}

Tiling Winograd::tiling(Index patches, Split groups) const {
  Tiling tiles(g_.batch, Stencil(kernels_, g_, false, false), groups);
  tiles.most_stacked = g_.batch;
  tiles.rows.unit = down_, tiles.columns.unit = across_;
  tiles.limit_pixels(patches * down_ * across_, 0);
  return tiles;
}

Index Winograd::patches(const Box& tile) const {
  const Index samples = ceil_div(tile.rows.end, g_.height.out);
  return samples * ceil_div(length(tile.rows) / samples, down_) *
         ceil_div(length(tile.columns), across_);
}

Box Winograd::inputs_under(Box tile, Range channels) const {
  return {tile.sample, 0, Reach{g_.height, false}.window(tile.rows),
          Reach{g_.width, false}.window(tile.columns), channels};
}

Winograd::Points Winograd::reserve(Index rows, Range channels, Buffer& buffer, Index sets) const {
  const Index row = length(channels) <= kMaxPanelBlocks * kLineFloats
                        ? round_up(length(channels), kLineFloats)
                        : matrix_pitch({0, 0, {}, {}, channels});
  const Index point = (rows * row / kLineFloats | 1) * kLineFloats;
  return {buffer.reserve(sets * points_ * point), point, row};
}

Window Winograd::input_window(const void* data) const {
  const bool in_place = g_.channels_last && g_.channels % kernels_.lanes == 0;
  return {kernels_, dense_image(kernels_, data, g_.dtype, g_.channels_last, g_.channels, 1,
                                g_.height.size, g_.width.size, in_place)};
}

Window Winograd::output_window(const void* data) const {
  const bool in_place = g_.channels_last && g_.pointwise % kernels_.lanes == 0;
  return {kernels_, dense_image(kernels_, data, g_.dtype, g_.channels_last, g_.pointwise, 1,
                                g_.height.out, g_.width.out, in_place)};
}

void Winograd::run(Transform kind, const Patches& patches) const {
  kernels_.transform[static_cast<int>(kind)][2 * down_ + across_ - 4](patches);
}

void Winograd::map_image(Transform kind, Window& window, Box tile, Range channels,
                         Points points) const {
  const bool is_input = kind == Transform::kInput;
  const Index samples = ceil_div(tile.rows.end, g_.height.out);
  const Index count = ceil_div(length(tile.columns), across_);
  const Index left = tile.columns.begin - (is_input ? g_.width.padding : 0);
  tile.rows.end /= samples;
  tile.channels = channels;
  Box box = is_input ? inputs_under(tile, channels) : tile;
  for (; box.sample < tile.sample + samples; ++box.sample) {
    const View& view = kind == Transform::kOutput ? window.open(box) : window.read(box);
    for (Index y = tile.rows.begin; y < tile.rows.end; y += down_) {
      const Index top = y - (is_input ? g_.height.padding : 0);
      run(kind, {{view.at(top, left), view.row, view.column, view.block},
                 across_ * view.column,
                 {points.data, points.point, points.row, 0},
                 count,
                 blocks(kernels_, box),
                 {box.rows.begin - top, box.rows.end - top},
                 {box.columns.begin - left, box.columns.end - left}});
      points.data += count * points.row;
    }
    if (kind == Transform::kOutput) window.write();
  }
}

void Winograd::map_filters(Transform kind, Operand taps, Index count, Range channels,
                           Points points) const {
  run(kind, {{taps.data, g_.width.taps * taps.step, taps.step, taps.block},
             taps.row,
             {points.data, points.point, points.row, 0},
             count,
             ceil_div(length(channels), kernels_.lanes),
             {0, g_.height.taps},
             {0, count * g_.width.taps}});
}

void Winograd::forward(const void* input, const void* weight, const void* bias,
                       void* output) const {
  Image transposed = dense_weight(kernels_, g_, weight, weight_channels_last_);
  std::swap(transposed.sample, transposed.channel);
  convolve(input, transposed, false, bias, output);
}

void Winograd::input_gradient(const void* grad_output, const void* weight, void* grad_input) const {
  Geometry g = g_;
  std::swap(g.channels, g.pointwise);
  g.height = reversed(g.height), g.width = reversed(g.width);
  Winograd(kernels_, g, weight_channels_last_)
      .convolve(grad_output, dense_weight(kernels_, g_, weight, weight_channels_last_), true,
                nullptr, grad_input);
}

void Winograd::convolve(const void* input, const Image& weight, bool reversed, const void* bias,
                        void* output) const {
  const Index lanes = kernels_.lanes, floats = points_ * g_.channels * g_.pointwise;
  const Range all_inputs = {0, g_.channels};
  const Index total = g_.batch * patches({0, 0, {0, g_.height.out}, {0, g_.width.out}, {}});
  const Index threads = threads_for(0.5 * total * floats / lanes);
  advise_huge_pages(output, output_bytes(g_));

  // Each sum has the same terms in the same order, however the tiles are cut after this.
  const Index mapped = kMappedPatches * 16 / points_;
  const bool packs = floats <= kMostPackedFloats && total > std::min(mapped, g_.pointwise / 2);
  const Index packed =
      std::max(kTileFloats / (points_ * g_.channels), std::min(kPackedPatches, g_.pointwise / 2));
  Tiling tiles = tiling(packs ? packed : mapped, {g_.pointwise, 1, width_});
  if (!packs) spread(tiles.groups, tiles.tiles(), threads, 1);
  tiles.spread(threads, 12 * down_ * across_, width_);
  const Index groups = tiles.groups.parts;

  const Filters filters(*this, weight, reversed, packs);
  Buffer bias_buffer;
  float* const biases = bias_buffer.reserve(round_up(g_.pointwise, lanes));
  if (bias) kernels_.stage[0]({const_cast<void*>(bias), 0, 1, biases, 0, lanes, 1, g_.pointwise});
  const Index middle = (down_ - 1) * across_ * across_ + across_ - 1;  // It reaches every output.

  parallel_take(tiles.items(), threads, [&](Queue& items) {
    Window source = input_window(input), target = output_window(output);
    Buffer left_buffer, sum_buffer;
    Filters::Scratch scratch;
    Lookahead lookahead;
    Index mapped_tile = -1;
    items.for_each([&](Index item, Index next) {
      const Box tile = tiles.box(item / groups, item % groups);
      const Index rows = patches(tile);
      const Points left = reserve(rows, all_inputs, left_buffer);
      if (std::exchange(mapped_tile, item / groups) != item / groups)
        map_image(Transform::kInput, source, tile, all_inputs, left);
      target.expect(tile, lookahead);
      if (next >= 0 && next / groups != mapped_tile)
        source.expect(inputs_under(tiles.box(next / groups, 0), all_inputs), lookahead);
      for (Index column = tile.channels.begin; column < tile.channels.end; column += width_) {
        const Range outputs = piece(tile.channels, column, width_);
        const Points sums = reserve(rows, outputs, sum_buffer);
        for (Index first = 0; first < g_.channels; first += filters.depth()) {
          const Range inputs = piece(all_inputs, first, filters.depth());
          const Points right = filters.panel(inputs, outputs, scratch);
          for (Index point = 0; point < points_; ++point) {
            multiply(kernels_,
                     {left.at(point) + first, left.row, 1, sums.at(point), sums.row, lanes, rows,
                      length(inputs), first > 0, false, false,
                      bias && point == middle ? biases + column : nullptr},
                     {right.at(point), 0, right.row, lanes},
                     {0, 0, {0, 1}, {0, length(inputs)}, {0, length(outputs)}}, lookahead,
                     1.0 / (points_ - point));
          }
        }
        map_image(Transform::kOutput, target, tile, outputs, sums);
      }
    });
  });
}

// A group of the slabs is a group of the inputs within a band of the outputs.
void Winograd::weight_gradient(const void* grad_output, const void* input,
                               void* grad_weight) const {
  const Index lanes = kernels_.lanes;
  Tiling tiles =
      tiling(kGradientPoints / points_, {g_.channels, 1, panel_width(kernels_, g_.channels)});
  Split bands{g_.pointwise, 1, kLineFloats};
  tiles.groups.limit_to(kSquareSide);
  bands.limit_to(kSquareSide);
  const Index across = tiles.groups.parts, groups = across * bands.parts;
  const Index each = ceil_div(tiles.tile_pixels(), down_ * across_);
  const Index even = ceil_div(tiles.tiles() * groups, 8);  // It leaves work for a few threads.
  const Split slabs =
      plan_slabs(tiles.tiles(), groups, std::min(ceil_div(kLeastSlabPatches, each), even),
                 kMostSlabPixels / each);
  const DenseSums partials(kernels_, g_,
                           dense_weight(kernels_, g_, grad_weight, weight_channels_last_),
                           tiles.groups, slabs.parts);
  const double cycles = 0.5 * tiles.tiles() * each * points_ * g_.channels * g_.pointwise / lanes;

  parallel_take(slabs.parts * groups, threads_for(cycles), [&](Queue& items) {
    Window source = input_window(input), grads = output_window(grad_output);
    Buffer left_buffer, right_buffer, sum_buffer, lone;
    Lookahead lookahead;
    for_slab_tiles(slabs, groups, items, [&](SlabTile now, const SlabTile* then) {
      const Box tile = tiles.box(now.tile, now.group % across);
      const Range outputs = bands[now.group / across];
      const Index depth = patches(tile);
      const Points left = reserve(depth, outputs, left_buffer),
                   right = reserve(depth, tile.channels, right_buffer),
                   sums = reserve(length(outputs), tile.channels, sum_buffer);
      map_image(Transform::kOutputGradient, grads, tile, outputs, left);
      map_image(Transform::kInput, source, tile, tile.channels, right);
      if (then) {
        Box next = tiles.box(then->tile, then->group % across);
        source.expect(inputs_under(next, next.channels), lookahead);
        next.channels = bands[then->group / across];
        grads.expect(next, lookahead);
      }
      for (Index point = 0; point < points_; ++point) {
        multiply(kernels_,
                 {left.at(point), 1, left.row, sums.at(point), sums.row, lanes, length(outputs),
                  depth, !now.first},
                 {right.at(point), 0, right.row, lanes},
                 {0, 0, {0, 1}, {0, depth}, {0, length(tile.channels)}}, lookahead,
                 1.0 / (points_ - point));
      }
      if (then && !then->first) return;
      const View taps = partials.open(now.slab, now.group % across, outputs, lone);
      map_filters(Transform::kFilterGradient,
                  {taps.at(outputs.begin, 0), taps.row, taps.column, lanes}, length(outputs),
                  tile.channels, sums);
      partials.close(now.group % across, outputs, taps);
    });
  });
  partials.finish();
}

}  // namespace fastdw::cpu
