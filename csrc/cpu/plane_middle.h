// The depthwise step of a separable layer, on the same part of many fp32 planes.
#pragma once

#include "cpu/flat.h"
#include "cpu/fusion.h"

namespace fastdw::cpu {

// How many planes ahead a streaming kernel fetches, if it takes these elements of each.
inline Index planes_ahead(Range elements) {
  return ceil_div(kAheadFloats, std::max<Index>(1, length(elements)));
}

// Calls body(Range) on runs of the input's planes. A window's copy takes whole planes but the last,
// so those that may need one go alone: at the ends of the tensor, or under an activation.
template <class Body>
void for_plane_runs(const Geometry& g, const Fusion& fusion, Range planes, Body body) {
  for (Index begin = planes.begin, end; begin < planes.end; begin = end) {
    const bool alone = begin == 0 || fusion.input != Activation::kIdentity;
    end = alone ? begin + 1 : std::clamp(g.batch * g.channels - 1, begin + 1, planes.end);
    body(Range{begin, end});
  }
}

// One thread's means to compute it.
class PlaneMiddle {
 public:
  PlaneMiddle(const Kernels& kernels, const Geometry& geometry, const Fusion& fusion,
              const PlaneFilter& filter, const void* input, const Parameters& weights)
      : kernels_(kernels),
        g_(geometry),
        fusion_(fusion),
        filter_(filter),
        filters_(static_cast<const float*>(weights.filters)),
        biases_(static_cast<const float*>(weights.middle_bias)),
        source_(input_window(kernels, geometry, input)),
        scratch_(input_window(kernels, geometry, input)) {}

  // Of one sample, and before the middle's activation.
  void convolve(const PlaneFilter::Part& part, Range planes, Planes middle, Prefetch& prefetch) {
    for_plane_runs(g_, fusion_, planes, [&](Range run) {
      const Span span = {run, part.source};
      const Index channel = run.begin % g_.channels;
      const Planes target = middle.from(run.begin - planes.begin);
      filter_.convolve(
          part, length(run), activated(kernels_, fusion_.input, span, source_.read(span), scratch_),
          target, filters_ + channel * taps(g_), biases_ ? biases_ + channel : nullptr, prefetch,
          {source_.address(run.begin + planes_ahead(part.source)),
           reinterpret_cast<const char*>(target.origin), sizeof(float)});
    });
  }

 private:
  const Kernels& kernels_;
  const Geometry& g_;
  const Fusion& fusion_;
  const PlaneFilter& filter_;
  const float *const filters_, *const biases_;
  PlaneWindow source_, scratch_;
};

}  // namespace fastdw::cpu
