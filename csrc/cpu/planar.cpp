#include "cpu/planar.h"

#include "cpu/plane_gradients.h"
#include "cpu/plane_stencil.h"
#include "cpu/plane_stream.h"
#include "cpu/sums.h"
#include "cpu/threads.h"

namespace fastdw::cpu {
namespace {

// Streams gain from longer runs, as they need no cache.
Index part_floats(const Kernels& kernels, const Geometry& g) {
  return kPartFloats << PlaneStream::covers(kernels, g);
}

// Groups of channels whose planes fit the cache together. A plane in several parts goes alone.
Split channel_groups(const Kernels& kernels, const Geometry& g, const PlaneFilter& filter) {
  Split groups{g.channels};
  const Index plane = std::max(g.height.size * g.width.size, g.height.out * g.width.out);
  groups.limit_to(filter.parts().size() > 1 ? 1 : part_floats(kernels, g) / plane);
  return groups;
}

const float* widened(const Kernels& kernels, Dtype dtype, const void* data, Index count,
                     Buffer& buffer) {
  if (dtype == Dtype::kFloat32 || data == nullptr) return static_cast<const float*>(data);
  float* const floats = buffer.reserve(count + kernels.lanes);
  move_flat(kernels, kernels.stage, dtype, data, 0, count, floats);
  return floats;
}

// One part of the planes of one group of one sample.
struct Step {
  const PlaneFilter::Part& part;
  Range channels;
  Span source, target;
};

Step step_at(const PlaneFilter& filter, const Split& groups, Index tile, Index group) {
  const Index parts = filter.parts().size(), first = tile / parts * groups.size;
  const PlaneFilter::Part& part = filter.parts()[tile % parts];
  const Range channels = groups[group], planes = {first + channels.begin, first + channels.end};
  return {part, channels, {planes, part.source}, {planes, part.target}};
}

}  // namespace

bool Planar::suits(const Kernels& kernels, const Geometry& g) {
  const bool planes = (!g.channels_last || g.channels == 1) && g.multiplier == 1 && !g.pointwise;
  if (!planes) return false;
  const double idle = slack(kernels, g.channels);
  if (PlaneStream::covers(kernels, g)) {  // It starts on each plane, and on each row of a stride.
    const double least = g.dtype == Dtype::kFloat32 ? 7 : 8;
    if (g.width.stride > 1) return 16 * g.width.out * idle >= least * kernels.lanes;
    return g.height.out * g.width.out * idle >= least * least;
  }
  if (!PlaneStencil::covers(kernels, g)) return false;
  // Measured cycles for a vector of outputs. In a filter of one row, no load serves more than one
  // tap.
  const double each_tap = g.height.taps == 1 && is_wide(kernels) ? 1 : 0.6;
  return (0.52 * taps(g) + 9) * idle > (each_tap * taps(g) + 2.5) * slack(kernels, g.width.out);
}

Planar::Planar(const Kernels& kernels, const Geometry& g, const Fusion& fusion)
    : kernels_(kernels),
      geometry_(g),
      fusion_(fusion),
      taps_(taps(g)),
      cycles_(double(g.batch) * g.channels * g.height.out * ceil_div(g.width.out, kernels.lanes) *
              (3 + taps_ / 2.0) * g.height.stride),
      forward_(plane_filter(kernels, g, false,
                            part_floats(kernels, g) / (g.height.stride * g.width.stride))),
      backward_(plane_filter(kernels, g, true, part_floats(kernels, g))),
      raw_(forward_->streams() && fusion.input == Activation::kIdentity &&
           fusion.output == Activation::kIdentity) {}

void Planar::forward(const ForwardTensors& t) const {
  const Geometry& g = geometry_;
  advise_huge_pages(t.output, output_bytes(g));
  advise_huge_pages(t.preactivation, output_bytes(g));
  const bool far = outgrows_cache(input_bytes(g) + output_bytes(g));
  const bool raw = raw_ && !t.preactivation;
  Buffer filter_buffer, bias_buffer;
  const float* filters = widened(kernels_, filter_dtype(g, fusion_), t.weights.filters,
                                 g.channels * taps_, filter_buffer);
  const float* biases = widened(kernels_, g.dtype, t.bias, g.channels, bias_buffer);
  const Index parts = forward_->parts().size(), threads = threads_for(cycles_);
  Split groups = channel_groups(kernels_, g, *forward_);
  spread(groups, g.batch * parts, threads, 1);
  const auto step_of = [&](Index item) {
    const Index run = item / parts;
    return step_at(*forward_, groups, run / groups.parts * parts + item % parts,
                   run % groups.parts);
  };

  parallel_take(g.batch * groups.parts * parts, threads, [&](Queue& items) {
    PlaneWindow source = input_window(kernels_, g, t.input, raw),
                scratch = input_window(kernels_, g, t.input),
                target = output_window(kernels_, g, t.output, raw),
                kept = output_window(kernels_, g, t.preactivation);
    Lookahead lookahead;
    items.for_each([&](Index item, Index then) {
      const Step step = step_of(item);
      if (far && !forward_->streams() && then >= 0) {
        const Step next = step_of(then);
        source.expect(next.source, lookahead);
        // One row is written in the order of memory, where prefetching only costs time.
        if (!is_one_row(g)) target.expect(next.target, lookahead);
        if (t.preactivation) kept.expect(next.target, lookahead);
      }
      const Index planes = length(step.channels);
      const Planes result = target.open(step.target, forward_->overruns());
      const Planes sums = t.preactivation ? kept.open(step.target, forward_->overruns()) : result;
      forward_->convolve(
          step.part, planes,
          activated(kernels_, fusion_.input, step.source, source.read(step.source), scratch), sums,
          filters + step.channels.begin * taps_, t.bias ? biases + step.channels.begin : nullptr,
          lookahead.spread_over(planes * forward_->steps(step.part)),
          {source.ahead(step.source, fusion_.input != Activation::kIdentity),
           target.ahead(step.target, false), element_size(g.dtype)});
      if (fusion_.output != Activation::kIdentity)
        map_flat(kernels_, kernels_.activate[0][static_cast<int>(fusion_.output)], step.target,
                 result, sums);
      kept.write();
      target.write();
    });
  });
}

void Planar::backward(const BackwardTensors& t) const {
  const Geometry& g = geometry_;
  advise_huge_pages(t.grad_input, input_bytes(g));
  const bool far = outgrows_cache(2 * input_bytes(g) + output_bytes(g));
  Buffer filter_buffer, partial_buffer;
  const PlaneGradients::Tensors tensors = {
      t.input,
      widened(kernels_, filter_dtype(g, fusion_), t.weights.filters, g.channels * taps_,
              filter_buffer),
      t.grad_input,
      t.grads.filters,
      t.grad_bias,
      raw_ && !t.grad_bias && !t.kept};
  const Index parts = backward_->parts().size(), threads = threads_for(2 * cycles_);
  Split groups = channel_groups(kernels_, g, *backward_);
  // Each part is summed on its own first, so a slab can hold many.
  const Index pixels = length(backward_->parts()[0].target);
  const Split slabs = plan_slabs(g.batch * parts, groups.parts, ceil_div(1024, pixels), 256);
  spread(groups, slabs.parts, threads, 1);
  const Index slab_size = PlaneGradients::partial_size(kernels_, g);
  const Index floats = slabs.parts * slab_size + kernels_.lanes;
  float* const partials = partial_buffer.reserve(floats);
  std::fill_n(partials, floats, 0.0f);

  parallel_take(slabs.parts * groups.parts, threads, [&](Queue& items) {
    PlaneWindow source = output_window(kernels_, g, t.grad_output, tensors.raw),
                kept = output_window(kernels_, g, t.kept),
                passed = output_window(kernels_, g, t.kept);
    PlaneGradients gradients(kernels_, g, fusion_, *backward_, tensors, groups.longest());
    Lookahead lookahead;
    for_slab_tiles(slabs, groups.parts, items, [&](SlabTile now, const SlabTile* then) {
      const Step step = step_at(*backward_, groups, now.tile, now.group);
      if (far && !backward_->streams() && then) {
        const Step next = step_at(*backward_, groups, then->tile, then->group);
        source.expect(next.source, lookahead);
        if (t.kept) kept.expect(next.source, lookahead);
        gradients.expect(next.target, lookahead);
      }
      Planes window = source.read(step.source);
      if (t.kept) {
        const Planes grad = std::exchange(window, passed.scratch(step.source));
        map_flat(kernels_, kernels_.pass_back[0][static_cast<int>(fusion_.output)], step.source,
                 window, kept.read(step.source), grad);
      }
      gradients.add(
          step.part, step.target.planes, window, partials + now.slab * slab_size, lookahead,
          {source.ahead(step.source, t.kept), (t.kept ? kept : source).ahead(step.source, t.kept)});
    });
  });
  PlaneGradients::finish(kernels_, g, fusion_, tensors, partials, slab_size, slabs.parts);
}

}  // namespace fastdw::cpu
