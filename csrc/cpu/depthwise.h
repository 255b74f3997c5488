// Depthwise forward and backward with lanes along channels, for every geometry and both layouts.
//
// A block of outputs takes a little over taps / 2 cycles. With a small filter, an fp32 or bf16
// channels-last tensor is used where it lies. Any other passes through cache-sized windows of fp32
// blocks, which adds about four cycles a block on each side. The backward reads each tensor once: a
// window of the output gradient gives the input, weight and bias gradients of one tile of the
// input. Neighbouring layers are applied to a window or a tile while it is in cache.
#pragma once

#include <functional>

#include "cpu/neighbours.h"
#include "cpu/sums.h"
#include "cpu/tiling.h"

namespace fastdw::cpu {

class Depthwise {
 public:
  Depthwise(const Kernels& kernels, const Geometry& geometry, const Fusion& fusion);

  bool measures() const { return true; }
  void forward(const ForwardTensors& tensors) const;
  void backward(const BackwardTensors& tensors) const;

  // The rest serves the separable convolution.

  // One thread's means to compute boxes of the output.
  class Worker {
   public:
    // With `bf16`, which requires `passes_bf16`, the results are views of that type.
    Worker(const Depthwise& depthwise, const void* input, const Neighbour& before, float* filters,
           bool bf16);

    // Returns a box as a matrix, before any activation of the middle. Meanwhile it starts to fetch
    // the input of the `next`, if any.
    View convolve(const Box& box, const Box* next);
    Lookahead& lookahead() { return sweeps_.lookahead; }

   private:
    const Depthwise& depthwise_;
    const Neighbour& before_;
    float* const filters_;
    const Window::Layout layout_;
    Window source_;
    Sweeps sweeps_;
    Buffer scratch_;
  };

  // One thread's means to compute the gradients of tiles of the input.
  class Gradients {
   public:
    // `weight` and `bias` say which sums are wanted. `bf16` says whether the output gradient
    // comes in that type, where the convolution `reads_bf16`.
    Gradients(const Depthwise& depthwise, const void* input, const Neighbour& before,
              float* filters, void* grad_input, bool weight, bool bias, bool bf16);

    // Takes `most` channels at a time, and their output gradient from window_of(box). It adds to a
    // slab's `sums`, which its first tile clears.
    void add(const Box& tile, Index most, float* sums, SlabTile now,
             const std::function<View(const Box&)>& window_of);
    void expect(const Box& tile, bool input_too, Lookahead& lookahead) const;
    Lookahead& lookahead() { return sweeps_.lookahead; }

   private:
    const Depthwise& depthwise_;
    const Neighbour& before_;
    float* const filters_;
    const bool input_, weight_, bias_, reads_input_;
    Window inputs_, target_;
    Sweeps sweeps_;
    Buffer scratch_;
  };

  Side input_side(const Stencil& stencil) const {
    return {geometry_.channels, 1, in_place_, stencil.upright};
  }
  bool reads_bf16() const { return in_place_ && geometry_.dtype == Dtype::kBfloat16; }
  bool passes_bf16() const { return reads_bf16() && forward_.writes_once(); }
  const Filters& filters() const { return filters_; }
  const Stencil& forward_stencil() const { return forward_; }
  const Stencil& backward_stencil() const { return backward_; }
  Index chunk_channels(Index pixels, bool activated = false) const;
  double cycles() const;  // A rough cost of the forward.

 private:
  Side output_side(const Stencil& stencil) const {
    return {geometry_.channels, geometry_.multiplier, in_place_, stencil.upright};
  }
  // Unless `bf16` is allowed, its views are floats.
  Image as_seen_by(const Stencil& stencil, Image image, bool bf16) const;
  Image as_source_of(const Stencil& stencil, Image image, bool activated) const;
  Image input_image(const void* data) const;
  Image output_image(const void* data) const;
  bool has_long_filter() const;
  bool is_streamed() const;
  bool looks_ahead(const Stencil& stencil, Index bytes) const;
  Tiling tiling(const Stencil& stencil, bool far, bool activated) const;
  Split slabs_of(Tiling& tiles, Index threads) const;

  const Kernels& kernels_;
  const Geometry geometry_;
  const Fusion fusion_;
  const bool in_place_, pixelwise_;
  const Filters filters_;
  const Stencil forward_, backward_;
};

}  // namespace fastdw::cpu
