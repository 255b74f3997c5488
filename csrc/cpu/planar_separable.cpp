#include "cpu/planar_separable.h"

#include "cpu/matrix.h"
#include "cpu/planar.h"
#include "cpu/plane_middle.h"
#include "cpu/plane_stencil.h"
#include "cpu/plane_stream.h"
#include "cpu/threads.h"

namespace fastdw::cpu {
namespace {

// The intermediate of a part takes about half of the second-level cache.
constexpr Index kMiddleFloats = 64 << 10;

// Parts are fixed ahead, so there must be enough of them to divide among a few threads.
constexpr Index kLeastTiles = 12;

constexpr Index kBandRows = 48;  // Of the product of stacked samples, at a time.

// The output channels whose product takes as long as fetching and filtering one input plane.
constexpr Index kOutputsPerPlane = 32;

Index part_pixels(const Kernels& kernels, const Geometry& g) {
  if (!PlaneStream::covers(kernels, g))
    return std::min({kMiddleFloats / g.channels, output_pixels(g) / 16, Index{1024}});
  // Each part reads the whole weight, and starts on each plane anew.
  const Index fits = std::max(kMiddleFloats / g.channels, is_wide(kernels) ? Index{256} : 128);
  const Index shared = std::max(output_pixels(g) / 8, std::clamp<Index>(g.pointwise, 128, 256));
  return std::min({fits, shared, Index{1024}});
}

// Small planes go side by side, so that their ends fill vectors.
Split stacked_samples(const Kernels& kernels, const Geometry& g) {
  Split samples{g.batch, g.batch};
  const Index plane = g.height.out * g.width.out;
  if (!PlaneStream::covers(kernels, g) || slack(kernels, plane) < 1.05 || g.channels < 64 ||
      plane > part_pixels(kernels, g)) {
    return samples;
  }
  const Index shared = std::max(output_pixels(g) / 2, g.pointwise);
  samples.limit_to(std::min(std::clamp<Index>(g.pointwise, 256, 416), shared) / plane);
  samples.even_out();
  return samples;
}

// The bias is one more column of the weight, and meets a row of ones.
const float* with_bias(const Geometry& g, const ForwardTensors& t, Buffer& buffer) {
  const float* const weight = static_cast<const float*>(t.weights.pointwise);
  if (!t.bias) return weight;
  float* const joined = buffer.reserve(g.pointwise * (g.channels + 1));
  for (Index row = 0; row < g.pointwise; ++row) {
    *std::copy_n(weight + row * g.channels, g.channels, joined + row * (g.channels + 1)) =
        static_cast<const float*>(t.bias)[row];
  }
  return joined;
}

}  // namespace

// One thread's means to compute some output channels of one part of one sample.
class PlanarSeparable::Worker {
 public:
  struct Item {
    const PlaneFilter::Part& part;
    Index sample;
    Range outputs;
    Index samples = 1;  // More than one only if the part is a whole plane.

    Item of(Index index) const { return {part, sample + index, outputs}; }
  };

  Worker(const PlanarSeparable& separable, const ForwardTensors& t) : s_(separable), t_(t) {}

  void expect(const Item& item) {
    // A streaming filter fetches for itself what the product has had no time for.
    const Index outputs = length(item.outputs), area = g_.height.stride * g_.width.stride;
    const Index rest = s_.filter_->streams() ? kOutputsPerPlane * area : 0;
    const Index first = item.sample * g_.channels,
                inputs = g_.channels * outputs / (outputs + rest);
    input_window(kernels_, g_, t_.input)
        .expect({{first, first + inputs}, item.part.source}, lookahead_);
    const auto add = [&](const void* tensor) {
      const Span span = {{first_output(item), first_output(item) + outputs}, item.part.target};
      if (tensor) output_window(kernels_, g_, tensor).expect(span, lookahead_);
    };
    add(t_.residual);
    if (fetches_own_output(kernels_)) return;
    add(t_.preactivation);
    add(t_.output);
  }

  void run(const Item& item, const float* weight) {
    const Range pixels = item.part.target;
    const Index count = item.samples * length(pixels), depth = g_.channels + !!t_.bias;
    const Index lanes = kernels_.lanes, pitch = matrix_pitch({0, 0, {}, {}, {0, count}});
    float* const middle = middle_.reserve(depth * pitch);
    for (Index i = 0; i < item.samples; ++i)
      convolve(item.of(i), {middle + i * plane_ - pixels.begin, pitch});
    if (s_.fusion_.middle != Activation::kIdentity) {
      const Operand all = {middle, pitch, lanes, 0};
      kernels_.activate[0][static_cast<int>(s_.fusion_.middle)](
          {all, all, {}, g_.channels, ceil_div(count, lanes)});
    }
    if (t_.bias) std::fill_n(middle + g_.channels * pitch, count, 1.0f);

    const auto product = [&](Range rows, float* out, Index out_row) {
      multiply(kernels_,
               {weight + rows.begin * depth, depth, 1, out, out_row, lanes, length(rows), depth,
                false, false, false, nullptr, count % lanes},
               {middle, 0, pitch, lanes}, {0, 0, {0, 1}, {0, depth}, {0, count}}, lookahead_);
    };
    if (item.samples == 1) {
      product(item.outputs, sums(item).origin + pixels.begin, plane_);
      return finish(item);
    }
    for (Index first = item.outputs.begin; first < item.outputs.end; first += kBandRows) {
      const Item band = {item.part, item.sample, piece(item.outputs, first, kBandRows)};
      float* const stacked = stacked_.reserve(kBandRows * pitch);
      product(band.outputs, stacked, pitch);
      for (Index i = 0; i < item.samples; ++i) {
        kernels_.unstage[0]({sums(band.of(i)).origin, plane_, 1, stacked + i * plane_, pitch, lanes,
                             length(band.outputs), plane_});
        finish(band.of(i));
      }
    }
  }

 private:
  Index first_output(const Item& item) const {
    return item.sample * g_.pointwise + item.outputs.begin;
  }

  Planes outputs(const void* tensor, const Item& item) const {
    if (!tensor) return {};
    return {static_cast<float*>(const_cast<void*>(tensor)) + first_output(item) * plane_, plane_};
  }

  void convolve(const Item& item, Planes middle) {
    // The prefetches are shared with the product, in proportion to its cycles and these.
    const double share =
        s_.filter_->streams() ? 0 : taps(g_) / (taps(g_) + length(item.outputs) / 2.0);
    const Index first = item.sample * g_.channels;
    depthwise_.convolve(item.part, {first, first + g_.channels}, middle,
                        lookahead_.spread_over(g_.channels * s_.filter_->steps(item.part), share));
  }

  Planes sums(const Item& item) const {
    return outputs(t_.preactivation ? t_.preactivation : t_.output, item);
  }

  void finish(const Item& item) const {
    if (!t_.residual && s_.fusion_.output == Activation::kIdentity) return;
    const Planes sums = this->sums(item);
    const Planes result = outputs(t_.output, item), residual = outputs(t_.residual, item);
    const auto map = [&](Activation activation, Planes target, Planes more) {
      for (Index plane = 0; plane < length(item.outputs); ++plane) {
        map_flat(kernels_, kernels_.activate[0][static_cast<int>(activation)],
                 {{0, 1}, item.part.target}, target.from(plane), sums.from(plane),
                 more.from(plane));
      }
    };
    if (t_.preactivation && t_.residual) map(Activation::kIdentity, sums, residual);
    map(s_.fusion_.output, result, t_.preactivation ? Planes{} : residual);
  }

  const PlanarSeparable& s_;
  const ForwardTensors& t_;
  const Kernels& kernels_ = s_.kernels_;
  const Geometry& g_ = s_.geometry_;
  const Index plane_ = g_.height.out * g_.width.out;
  PlaneMiddle depthwise_{kernels_, g_, s_.fusion_, *s_.filter_, t_.input, t_.weights};
  Buffer middle_, stacked_;
  Lookahead lookahead_;
};

bool PlanarSeparable::suits(const Kernels& kernels, const Geometry& g) {
  if (g.dtype != Dtype::kFloat32 || g.channels_last || g.multiplier != 1) return false;
  if (PlaneStream::covers(kernels, g)) {
    // Measured cycles for a vector of pixels and one input channel.
    const double product = g.pointwise / 2.0, packing = 0.05 + 14.0 / output_pixels(g);
    const Index plane = g.height.out * g.width.out;
    const bool strided = g.width.stride > 1;
    const double filter = (strided ? 16 * slack(kernels, g.width.out) : 7) + 200.0 / plane;
    return slack(kernels, plane * stacked_samples(kernels, g).longest()) * product + filter <
           product * (slack(kernels, g.pointwise) + packing + 12.0 / g.channels) +
               (strided ? 40 : 14) * slack(kernels, g.channels);
  }
  Geometry depthwise = g;
  depthwise.pointwise = 0;
  if (g.width.out < kernels.lanes) return false;
  // Deeper products are 10 to 20% slower than on packed weights.
  if (g.channels > kDepth || !Planar::suits(kernels, depthwise)) return false;
  const Index band = is_one_row(g) ? 0 : PlaneStencil::kLeastRows * g.height.dilation * g.width.out;
  return 2 * band * g.channels <= 3 * kMiddleFloats &&
         output_pixels(g) >= kLeastTiles * std::max<Index>(band, 128);
}

PlanarSeparable::PlanarSeparable(const Kernels& kernels, const Geometry& g, const Fusion& fusion)
    : kernels_(kernels),
      geometry_(g),
      fusion_(fusion),
      filter_(plane_filter(kernels, g, false, part_pixels(kernels, g))),
      samples_(stacked_samples(kernels, g)) {}

void PlanarSeparable::forward(const ForwardTensors& t, Index threads) const {
  const Geometry& g = geometry_;
  const bool far = outgrows_cache(input_bytes(g) + output_bytes(g));
  Buffer buffer;
  const float* const weight = with_bias(g, t, buffer);
  // Groups are of output channels, and each repeats the depthwise step.
  const Index parts = filter_->parts().size(), tiles = samples_.parts * parts;
  Split groups{g.pointwise};
  spread(groups, tiles, threads, 2 * tiles <= threads ? 24 : 256);
  const auto item_of = [&](Index item) -> Worker::Item {
    const Index tile = item / groups.parts;
    const Range samples = samples_[tile / parts];
    return {filter_->parts()[tile % parts], samples.begin, groups[item % groups.parts],
            length(samples)};
  };
  parallel_take(tiles * groups.parts, threads, [&](Queue& items) {
    Worker worker(*this, t);
    items.for_each([&](Index item, Index next) {
      for (Index i = 0; far && next >= 0 && i < item_of(next).samples; ++i)
        worker.expect(item_of(next).of(i));
      worker.run(item_of(item), weight);
    });
  });
}

}  // namespace fastdw::cpu
