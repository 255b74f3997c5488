#include "cpu/separable.h"

#include "cpu/matrix.h"
#include "cpu/pairs.h"
#include "cpu/sums.h"

namespace fastdw::cpu {
namespace {

// A tile's input, intermediate and output share the second-level cache with the next one's input.
constexpr Index kTileFloats = 32 << 10;
constexpr Index kUprightRows = 6;

}  // namespace

Separable::Separable(const Kernels& kernels, const Geometry& geometry, const Fusion& fusion)
    : kernels_(kernels),
      geometry_(geometry),
      fusion_(fusion),
      paired_(pairs(kernels, geometry)),
      depthwise_(kernels, geometry, fusion) {
  if (fusion.bare || fusion.normalises) return;
  if (PlanarSeparable::suits(kernels, geometry)) planar_.emplace(kernels, geometry, fusion);
  if (PlanarSeparableBackward::suits(kernels, geometry))
    planar_backward_.emplace(kernels, geometry, fusion);
}

bool Separable::pairs(const Kernels& kernels, const Geometry& g) {
  return kernels.has_bf16 && g.dtype == Dtype::kBfloat16 && g.multiplier == 1 &&
         g.channels % 2 == 0 && g.pointwise % 2 == 0;
}

double Separable::cycles() const {
  const Geometry& g = geometry_;
  const double outputs = output_pixels(g) * ceil_div(g.pointwise, kernels_.lanes);
  return depthwise_.cycles() + outputs * (2 + g.channels * g.multiplier / 2.0);
}

Index Separable::inputs_per_output() const {
  const Geometry& g = geometry_;
  return std::min(g.height.stride, g.height.size) * std::min(g.width.stride, g.width.size);
}

bool Separable::outputs_in_place(bool tails) const {
  const Geometry& g = geometry_;
  return (g.dtype == Dtype::kFloat32 || paired_) && g.channels_last &&
         (tails || g.pointwise % kernels_.lanes == 0);
}

Index Separable::tile_pixels(Index channels) const {
  const Geometry& g = geometry_;
  const Index least = std::min(kWeightPixels, g.pointwise);
  if (depthwise_.forward_stencil().upright) return std::max(least, kUprightRows * g.width.out);
  // Planes are staged with their halo, which larger tiles repeat less.
  const Index room = kTileFloats * (g.channels_last ? 1 : 4);
  return std::max(least, ceil_div(room, channels * (1 + inputs_per_output()) + g.pointwise));
}

Image Separable::output_image(const void* data, bool in_place) const {
  const Geometry& g = geometry_;
  return dense_image(kernels_, data, g.dtype, g.channels_last, g.pointwise, 1, g.height.out,
                     g.width.out, in_place);
}

// The pointwise weight, with a pixel for each output channel.
Image Separable::weight_image(const void* data) const {
  const Geometry& g = geometry_;
  return dense_image(kernels_, data, g.dtype, true, g.channels, g.multiplier, 1, g.pointwise);
}

void Separable::move_bias(decltype(stage) direction, const void* bias, float* blocks) const {
  const Index channels = geometry_.pointwise;
  direction(kernels_, dense_image(kernels_, bias, geometry_.dtype, true, channels, 1, 1, 1),
            {0, 0, {0, 1}, {0, 1}, {0, channels}}, {blocks, 0, 0, kernels_.lanes});
}

void Separable::forward(const ForwardTensors& t) const {
  const Geometry& g = geometry_;
  const Index lanes = kernels_.lanes, threads = threads_for(cycles());
  advise_huge_pages(t.output, output_bytes(g));
  advise_huge_pages(t.preactivation, output_bytes(g));
  if (planar_) return planar_->forward(t, threads);

  // A *step* adds one chunk of one copy of the intermediate's channels to a tile. Groups are of
  // output channels: each repeats the depthwise step, where each tile would reread the weight.
  Split chunks = channel_split(kernels_, g.channels, lanes);
  chunks.limit_to(paired_ ? 4 * kDepth : kDepth);
  Tiling tiles(g.batch, depthwise_.forward_stencil(),
               {g.pointwise, 1, panel_width(kernels_, g.pointwise)});
  tiles.limit_pixels(tile_pixels(chunks.longest()), stacked_pixels());
  Split slabs = plan_slabs(tiles.tiles(), 1, 1, kMostSlabPixels / tiles.tile_pixels());
  std::optional<Measure> measure;
  if (t.moments) {  // Tiles then fix the order of sums, and cannot follow the thread count.
    spread(tiles.groups, slabs.parts, threads, 64);
    measure.emplace(kernels_, output_side(), slabs.parts);
  } else {
    tiles.spread(threads, kWeightPixels / 2, 128);
    tiles.spread(threads, 12, 64);
    slabs = single_slabs(tiles.tiles());
  }
  const Neighbour before = Neighbour::before(
      kernels_, depthwise_.input_side(depthwise_.forward_stencil()), fusion_, t.table);
  const Index groups = tiles.groups.parts, steps = g.multiplier * chunks.parts;
  const auto chunk_of = [&](Box box, Index step) {
    box.copy = step / chunks.parts;
    box.channels = chunks[step % chunks.parts];
    return box;
  };

  Buffer filter_buffer, bias_buffer;
  float* const filters =
      depthwise_.filters().pack(t.weights.filters, t.weights.middle_bias, filter_buffer);
  float* const biases = t.bias ? bias_buffer.reserve(round_up(g.pointwise, lanes)) : nullptr;
  if (t.bias) move_bias(stage, t.bias, biases);
  Image transposed = weight_image(t.weights.pointwise);
  if (paired_) transposed.dtype = Dtype::kFloat32, transposed.pixel /= 2;  // Pairs move whole.
  std::swap(transposed.pixel, transposed.channel);
  transposed.width = g.channels >> paired_;
  transposed.block = transposed.channel * lanes;
  const Weights weights(kernels_, transposed, g.multiplier, g.pointwise, tiles.groups.unit,
                        tiles.tiles() > 1);

  // The product can stop inside a block, but the steps after it cannot.
  const bool ends = !t.residual && !t.moments && fusion_.output == Activation::kIdentity;
  const bool in_place = outputs_in_place(ends);
  // Sums that take several steps stay in fp32.
  const auto image_of = [&](const void* data) {
    const Image image = output_image(data, in_place);
    return steps == 1 ? image : as_floats(image);
  };

  parallel_take(slabs.parts * groups, threads, [&](Queue& items) {
    Depthwise::Worker worker(depthwise_, t.input, before, filters, has_bf16_middle());
    Pairing pairing(kernels_, paired_);
    Window target(kernels_, image_of(t.output)), kept(kernels_, image_of(t.preactivation)),
        residuals(kernels_, image_of(t.residual));
    for_slab_tiles(slabs, groups, items, [&](SlabTile now, const SlabTile* then) {
      const Box box = tiles.box(now.tile, now.group);
      const View& result = target.open(box, matrix_view);
      const View& out = t.preactivation ? kept.open(box, matrix_view) : result;
      for (Index step = 0; step < steps; ++step) {
        const bool last = step + 1 == steps;
        const Box next = last && then ? tiles.box(then->tile, then->group) : box;
        if (last && t.residual) residuals.expect(box, worker.lookahead());
        if (last && then && !(in_place && fetches_own_output(kernels_))) {
          target.expect(next, worker.lookahead());
          if (t.preactivation) kept.expect(next, worker.lookahead());
        }
        const Box chunk = chunk_of(box, step), next_chunk = chunk_of(next, (step + 1) % steps);
        const View middle = worker.convolve(chunk, !last || then ? &next_chunk : nullptr);
        activate(kernels_, fusion_.middle, chunk, middle, middle);
        const auto [left, depth] = pairing.across(middle, chunk);
        weights.multiply(
            {left.corner(box), left.column, 1, out.corner(box), out.column, out.block, pixels(box),
             depth, step > 0, paired_, out.bf16, t.bias ? biases + box.channels.begin : nullptr,
             in_place ? length(box.channels) % lanes : 0},
            {0,
             chunk.copy,
             {0, 1},
             {chunk.channels.begin >> paired_, chunk.channels.end >> paired_},
             box.channels},
            worker.lookahead());
      }
      View residual = t.residual ? residuals.read(box, matrix_view) : View{};
      if (t.preactivation) {
        activate(kernels_, Activation::kIdentity, box, out, out, std::exchange(residual, {}));
        kept.write();
      }
      activate(kernels_, fusion_.output, box, result, out, residual);
      target.write();
      if (measure) measure->add(target, box, now.slab, now.first);
    });
  });
  if (measure) measure->finish(t.moments);
}

}  // namespace fastdw::cpu
