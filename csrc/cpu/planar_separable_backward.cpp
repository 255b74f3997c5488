#include "cpu/planar_separable_backward.h"

#include "cpu/matrix.h"
#include "cpu/plane_gradients.h"
#include "cpu/plane_middle.h"
#include "cpu/sums.h"

namespace fastdw::cpu {
namespace {

constexpr Index kBandChannels = 24;  // A multiple of every height of a product's tile.

// A tile's output gradient and its transpose take about a third of the second-level cache.
constexpr Index kGradientFloats = 48 << 10;
constexpr Index kLeastPixels = 256, kMostPixels = 1024;

// Of the input.
Index part_pixels(const Geometry& g) {
  return std::clamp(kGradientFloats / g.pointwise, kLeastPixels, kMostPixels) * g.height.stride *
         g.width.stride;
}

PlaneGradients::Tensors depthwise_tensors(const BackwardTensors& t) {
  return {t.input, static_cast<const float*>(t.weights.filters), t.grad_input, t.grads.filters,
          t.grads.middle_bias};
}

}  // namespace

class PlanarSeparableBackward::Worker {
 public:
  Worker(const PlanarSeparableBackward& pass, const BackwardTensors& t, const Split& groups,
         float* partials)
      : s_(pass), t_(t), groups_(groups), partials_(partials) {}

  void run(SlabTile now, const SlabTile* then) {
    const Tile tile = tile_at(now, last_);
    float* const partial = partials_ + now.slab * s_.slab_size_;
    if (now.first) clear(partial, tile.channels);
    read_gradient(tile, partial);
    const Tile next = then ? tile_at(*then, now) : tile;
    Split bands{length(tile.channels), 1, kBandChannels};
    bands.limit_to(kBandChannels);
    for (Index band = 0; band < bands.parts; ++band) {
      const auto channels_of = [&](const Tile& of, Range some) {
        return piece(of.channels, of.channels.begin + some.begin, length(some));
      };
      if (far_ && then) expect_gradient(next, Split{g_.pointwise, bands.parts}[band]);
      if (far_ && band + 1 < bands.parts) expect_input(tile, channels_of(tile, bands[band + 1]));
      if (far_ && band + 1 == bands.parts && then) expect_input(next, channels_of(next, bands[0]));
      pass_back(tile, channels_of(tile, bands[band]), partial);
    }
    last_ = now;
  }

 private:
  // Of the output pixels that a tile reads, it computes those that are not `kept` from the tile
  // above. It counts those that the tile above does not read towards the pointwise gradients.
  struct Tile {
    const PlaneFilter::Part& part;
    Index sample;
    Range channels, kept, computed, counted;
  };

  Tile tile_at(SlabTile at, SlabTile before) const {
    const auto& parts = s_.backward_.parts();
    const Index index = at.tile % parts.size();
    const Range read = parts[index].source,
                counted = {index ? parts[index - 1].source.end : 0, read.end};
    const bool follows = before.tile + 1 == at.tile && before.group == at.group;
    const Index first = follows ? counted.begin : read.begin;
    return {parts[index],      at.tile / Index(parts.size()),
            groups_[at.group], {read.begin, first},
            {first, read.end}, counted};
  }

  Range input_planes(const Tile& tile, Range channels) const {
    return {tile.sample * g_.channels + channels.begin, tile.sample * g_.channels + channels.end};
  }

  Planes outputs(const void* tensor, const Tile& tile) const {
    return Planes{static_cast<float*>(const_cast<void*>(tensor)), plane_}.from(tile.sample *
                                                                               g_.pointwise);
  }

  void expect_gradient(const Tile& tile, Range some) {
    const Index first = tile.sample * g_.pointwise;
    for (const void* tensor : {t_.grad_output, t_.kept}) {
      if (tensor)
        output_window(kernels_, g_, tensor)
            .expect({{first + some.begin, first + some.end}, tile.computed}, lookahead_);
    }
  }

  void expect_input(const Tile& tile, Range channels) {
    input_window(kernels_, g_, t_.input)
        .expect({input_planes(tile, channels), s_.forward_.part(tile.computed).source}, lookahead_);
  }

  float* weight_sums(float* partial, Index channel) const {
    return partial + s_.bias_at_ + (1 + channel) * s_.row_;
  }

  void clear(float* partial, Range channels) const {
    if (t_.grads.pointwise)
      std::fill(weight_sums(partial, channels.begin), weight_sums(partial, channels.end), 0.0f);
  }

  // Copies the output gradient through its activation, and then transposes what is counted.
  void read_gradient(const Tile& tile, float* partial) {
    const Range computed = tile.computed, counted = tile.counted;
    const Index lanes = kernels_.lanes, pitch = matrix_pitch({0, 0, {}, {}, computed});
    grad_ = {grad_buffer_.reserve(g_.pointwise * pitch) - computed.begin, pitch};
    const Planes given = outputs(t_.grad_output, tile);
    if (!t_.kept) {
      kernels_.stage[0]({given.origin + computed.begin, plane_, 1, grad_.origin + computed.begin,
                         pitch, lanes, g_.pointwise, length(computed)});
    }
    for (Index i = 0; t_.kept && i < g_.pointwise; ++i) {
      map_flat(kernels_, kernels_.pass_back[0][static_cast<int>(s_.fusion_.output)],
               {{0, 1}, computed}, grad_.from(i), outputs(t_.kept, tile).from(i), given.from(i));
    }
    const bool leads = tile.channels.begin == 0;
    if (leads && t_.grad_residual) {
      kernels_.unstage[0]({outputs(t_.grad_residual, tile).origin + counted.begin, plane_, 1,
                           grad_.origin + counted.begin, pitch, lanes, g_.pointwise,
                           length(counted)});
    }
    if (!t_.grads.pointwise && !t_.grad_bias) return;
    const Box box = {0, 0, {0, 1}, counted, {0, g_.pointwise}};
    transposed_ = matrix_view(kernels_, box, transposed_buffer_);
    kernels_.stage[0]({grad_.origin + counted.begin, 1, pitch, transposed_.corner(box),
                       transposed_.column, lanes, length(counted), g_.pointwise});
    if (leads && t_.grad_bias) add_pixels(kernels_, box, transposed_, partial + s_.bias_at_, lanes);
  }

  void pass_back(const Tile& tile, Range channels, float* partial) {
    const Range computed = tile.computed, counted = tile.counted,
                planes = input_planes(tile, channels);
    const Index lanes = kernels_.lanes, count = length(channels);
    const int activation = static_cast<int>(s_.fusion_.middle);
    const bool passes = t_.passes();
    const bool gated = passes && activation;
    // A band's row has room for what is kept, and a vector's slack at each end.
    const Index front = round_up(halo_, lanes) + lanes;
    const Index pitch = matrix_pitch({0, 0, {}, {}, {0, front + length(computed) + lanes}});
    float* const first = bands_.reserve(2 * count * pitch) + front;
    const Operand middle = {first, pitch, lanes, 0},
                  grad = {first + count * pitch, pitch, lanes, 0};
    const auto map = [&](MapKernel kernel, Operand target, Operand other) {
      kernel({target, middle, other, count, ceil_div(length(computed), lanes)});
    };
    const bool computes = length(computed) > 0;

    if (computes && passes) {
      multiply(kernels_,
               {static_cast<const float*>(t_.weights.pointwise) + channels.begin, 1, g_.channels,
                grad.data, pitch, lanes, count, g_.pointwise, false},
               {grad_.origin + computed.begin, 0, grad_.step, lanes},
               {0, 0, {0, 1}, {0, g_.pointwise}, {0, length(computed)}}, lookahead_,
               t_.grads.pointwise ? 0.5 : 1);
    }
    if (computes && (gated || t_.grads.pointwise)) {
      Prefetch none{};
      middle_.convolve(s_.forward_.part(computed), planes, {first - computed.begin, pitch}, none);
      if (gated) map(kernels_.pass_back[0][activation], grad, grad);
      if (activation) map(kernels_.activate[0][activation], middle, {});
    }
    if (passes) pass_filters(tile, channels, {grad.data - computed.begin, pitch}, partial);
    if (t_.grads.pointwise && length(counted) > 0) {
      multiply(kernels_,
               {first + counted.begin - computed.begin, pitch, 1,
                weight_sums(partial, channels.begin), s_.row_, lanes, count, length(counted), true},
               transposed_, {0, 0, {0, 1}, counted, {0, g_.pointwise}}, lookahead_);
    }
  }

  void pass_filters(const Tile& tile, Range channels, Planes grad, float* partial) {
    const Range planes = input_planes(tile, channels),
                shared = {tile.part.share_end, tile.part.source.end};
    for (Index i = 0; i < length(channels); ++i) {
      float* const halo = halos_ + (channels.begin - tile.channels.begin + i) * halo_;
      std::copy_n(halo, length(tile.kept), grad.from(i).origin + tile.kept.begin);
      std::copy_n(grad.from(i).origin + shared.begin, length(shared), halo);
    }
    for_plane_runs(g_, s_.fusion_, planes, [&](Range run) {
      const Planes some = grad.from(run.begin - planes.begin);
      const char* const own = reinterpret_cast<const char*>(some.origin);
      gradients_.add(tile.part, run, some, partial, idle_, {own, own});
    });
  }

  const PlanarSeparableBackward& s_;
  const BackwardTensors& t_;
  const Split& groups_;
  float* const partials_;
  const Kernels& kernels_ = s_.kernels_;
  const Geometry& g_ = s_.geometry_;
  const Index plane_ = g_.height.out * g_.width.out;
  const Index halo_ = 2 * g_.width.out;  // The most that two tiles share.
  const bool far_ = outgrows_cache(2 * input_bytes(g_) + output_bytes(g_));
  PlaneMiddle middle_{kernels_, g_, s_.fusion_, s_.forward_, t_.input, t_.weights};
  PlaneGradients gradients_{kernels_,
                            g_,
                            s_.fusion_,
                            s_.backward_,
                            depthwise_tensors(t_),
                            kBandChannels,
                            planes_ahead(s_.backward_.parts()[0].target)};
  Buffer grad_buffer_, transposed_buffer_, bands_, halo_buffer_;
  float* const halos_ = halo_buffer_.reserve(groups_.longest() * halo_);
  Planes grad_{};
  View transposed_{};
  SlabTile last_{0, -1, 0, false};
  Lookahead lookahead_, idle_;
};

bool PlanarSeparableBackward::suits(const Kernels& kernels, const Geometry& g) {
  if (g.dtype != Dtype::kFloat32 || g.channels_last || g.multiplier != 1) return false;
  if (!PlaneStream::covers(kernels, g)) return false;
  // Wide layers gain more from packed weights, and small planes from going side by side.
  const bool narrow = std::min(g.channels, g.pointwise) <= 256;
  const bool fills = g.height.out * g.width.out >= 64 || g.channels <= 128;
  const bool row_fits =
      g.width.out <= kMostPixels && g.width.out * g.pointwise <= 2 * kGradientFloats;
  return narrow && fills && row_fits;
}

PlanarSeparableBackward::PlanarSeparableBackward(const Kernels& kernels, const Geometry& g,
                                                 const Fusion& fusion)
    : kernels_(kernels),
      geometry_(g),
      fusion_(fusion),
      forward_(kernels, g, false, g.height.out * g.width.out),
      backward_(kernels, g, true, part_pixels(g)),
      row_(round_up(g.pointwise, kernels.lanes)),
      bias_at_(PlaneGradients::partial_size(kernels, g)),
      slab_size_(bias_at_ + (1 + g.channels) * row_) {}

void PlanarSeparableBackward::run(const BackwardTensors& t, Index threads) const {
  const Geometry& g = geometry_;
  const Index tiles = g.batch * backward_.parts().size(),
              pixels = ceil_div(output_pixels(g), tiles);
  const Split slabs = plan_product_slabs(tiles, 1, pixels, std::min(g.channels, g.pointwise));
  // Groups are of input channels, and each reads the output gradient again.
  Split groups{g.channels, 1, kBandChannels};
  spread(groups, slabs.parts, threads, kBandChannels);
  Buffer buffer;
  float* const partials = buffer.reserve(slabs.parts * slab_size_);
  for (Index slab = 0; slab < slabs.parts; ++slab)
    std::fill_n(partials + slab * slab_size_, bias_at_ + row_, 0.0f);

  parallel_take(slabs.parts * groups.parts, threads, [&](Queue& items) {
    Worker worker(*this, t, groups, partials);
    for_slab_tiles(slabs, groups.parts, items,
                   [&](SlabTile now, const SlabTile* then) { worker.run(now, then); });
  });

  PlaneGradients::finish(kernels_, g, fusion_, depthwise_tensors(t), partials, slab_size_,
                         slabs.parts);
  float* const bias = partials + bias_at_;
  if (t.grad_bias) {
    add_slabs(kernels_, bias, row_, slab_size_, slabs.parts);
    std::copy_n(bias, g.pointwise, static_cast<float*>(t.grad_bias));
  }
  if (!t.grads.pointwise) return;
  const Index lanes = kernels_.lanes;
  parallel_for(
      ceil_div(g.channels, lanes), threads_for(0.25 * slabs.parts * slab_size_), [&](Range blocks) {
        const Range rows = piece({0, g.channels}, blocks.begin * lanes, length(blocks) * lanes);
        float* const sums = bias + (1 + rows.begin) * row_;
        add_slabs(kernels_, sums, length(rows) * row_, slab_size_, slabs.parts);
        kernels_.unstage[0]({static_cast<float*>(t.grads.pointwise) + rows.begin, 1, g.channels,
                             sums, row_, lanes, length(rows), g.pointwise});
      });
}

}  // namespace fastdw::cpu
