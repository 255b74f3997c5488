// Depthwise then pointwise, fused. The time is that of the matrix products, one forward and two
// backward, unless the pointwise step has fewer than about 64 outputs.
//
// Forward, the depthwise result of a tile stays in cache as the left matrix of the
// product. Backward, that tile is computed again for the pointwise weight's gradient, and its own
// gradient goes straight to the depthwise backward. Neither reaches memory.
#pragma once

#include <optional>

#include "cpu/depthwise.h"
#include "cpu/planar_separable.h"
#include "cpu/planar_separable_backward.h"

namespace fastdw::cpu {

class Separable {
 public:
  Separable(const Kernels& kernels, const Geometry& geometry, const Fusion& fusion);

  // Whether the products are in bf16, to which the intermediate is then rounded.
  static bool pairs(const Kernels& kernels, const Geometry& geometry);

  bool measures() const { return !planar_; }
  void forward(const ForwardTensors& tensors) const;
  void backward(const BackwardTensors& tensors) const;

 private:
  class Sums;
  class Backward;

  // Small samples go together, up to this many pixels: 5 to 10% faster than singly at 7x7 and
  // 10x10.
  static constexpr Index kStackedPixels = 416;

  Tiling backward_tiling() const;
  Side output_side() const { return {geometry_.pointwise, 1, false}; }
  bool outputs_in_place(bool tails = false) const;
  bool has_bf16_middle() const { return paired_ && depthwise_.passes_bf16(); }
  Image output_image(const void* data, bool in_place) const;
  Image weight_image(const void* data) const;
  void move_bias(decltype(stage) direction, const void* bias, float* blocks) const;
  Index tile_pixels(Index channels) const;
  Index stacked_pixels() const { return std::min(kStackedPixels, geometry_.pointwise / 2); }
  Index inputs_per_output() const;
  double cycles() const;  // A rough cost of the forward.

  const Kernels& kernels_;
  const Geometry geometry_;
  const Fusion fusion_;
  const bool paired_;
  const Depthwise depthwise_;
  // Each takes its pass, where it suits.
  std::optional<PlanarSeparable> planar_;
  std::optional<PlanarSeparableBackward> planar_backward_;
};

}  // namespace fastdw::cpu
