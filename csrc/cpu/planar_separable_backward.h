// The separable backward on the planes of an fp32 NCHW tensor, for the streaming 3x3 kernels.
//
// Only the output gradient is transposed, as the right matrix of the pointwise weight's gradient.
// A tile is a few rows of a sample. Its input channels go by in *bands*, each of which passes
// through both products and the three depthwise kernels while it is in cache.
#pragma once

#include "cpu/fusion.h"
#include "cpu/plane_stream.h"

namespace fastdw::cpu {

class PlanarSeparableBackward {
 public:
  // Whether this class takes a geometry, and is likely to be faster on it than `Separable`.
  static bool suits(const Kernels& kernels, const Geometry& geometry);

  PlanarSeparableBackward(const Kernels& kernels, const Geometry& geometry, const Fusion& fusion);

  // Takes no `pull`.
  void run(const BackwardTensors& tensors, Index threads) const;

 private:
  class Worker;

  const Kernels& kernels_;
  const Geometry geometry_;
  const Fusion fusion_;
  const PlaneStream forward_, backward_;
  // A slab's partial sums are those of the depthwise step, then a row for the bias, and then a row
  // for each input channel of the pointwise weight.
  const Index row_, bias_at_, slab_size_;
};

}  // namespace fastdw::cpu
