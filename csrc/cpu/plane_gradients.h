// The depthwise backward on planes, once the gradient of the filters' result is at hand.
#pragma once

#include "cpu/flat.h"
#include "cpu/fusion.h"

namespace fastdw::cpu {

// One thread's means to take it. A *partial* holds sums for the filters, and then for their bias.
class PlaneGradients {
 public:
  struct Tensors {
    const void* input;
    const float* filters;
    void *grad_input, *grad_filters, *grad_bias;
    bool raw = false;  // As for a `PlaneWindow`. Requires no activation and no `grad_bias`.
  };

  // Each call takes at most `planes` planes. The kernels fetch `lead` planes ahead, or with none
  // what follows in memory.
  PlaneGradients(const Kernels& kernels, const Geometry& geometry, const Fusion& fusion,
                 const PlaneFilter& filter, const Tensors& tensors, Index planes, Index lead = 0);

  void expect(const Span& span, Lookahead& lookahead) const;

  // `grad` holds the part's sources. `ahead` is what each of the two kernels fetches beside them.
  void add(const PlaneFilter::Part& part, Range planes, Planes grad, float* partial,
           Lookahead& lookahead, std::pair<const char*, const char*> ahead);

  static Index partial_size(const Kernels& kernels, const Geometry& g) {
    return round_up(g.channels * (taps(g) + 1), kernels.lanes);
  }

  // Adds up partials that lie `step` apart into the gradients. It reads a vector past the first.
  static void finish(const Kernels& kernels, const Geometry& geometry, const Fusion& fusion,
                     const Tensors& tensors, float* partials, Index step, Index count);

 private:
  const char* ahead_of(const PlaneWindow& window, const Span& span, bool whole) const;

  const Kernels& kernels_;
  const Geometry& g_;
  const Activation activation_;
  const PlaneFilter& filter_;
  const Tensors t_;
  const Index lead_;
  const bool gated_ = t_.grad_input && activation_ != Activation::kIdentity;
  PlaneWindow inputs_ = input_window(kernels_, g_, t_.input, t_.raw),
              values_ = input_window(kernels_, g_, t_.input),
              target_ = input_window(kernels_, g_, t_.grad_input, t_.raw);
  Buffer buffer_;
  float* sums_;
};

}  // namespace fastdw::cpu
