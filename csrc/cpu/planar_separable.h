// The separable forward on the planes of an fp32 NCHW tensor, with nothing transposed.
//
// Lanes run along pixels in both steps. A few rows of every channel, or a few small samples, pass
// through a planar depthwise kernel and stay in cache as the right matrix of a product. Its left
// matrix is the pointwise weight, where it lies, so that no weight is packed.
#pragma once

#include "cpu/fusion.h"
#include "cpu/plane_filter.h"

namespace fastdw::cpu {

class PlanarSeparable {
 public:
  // Whether this class takes a geometry, and is likely to be faster on it than `Separable`.
  static bool suits(const Kernels& kernels, const Geometry& geometry);

  PlanarSeparable(const Kernels& kernels, const Geometry& geometry, const Fusion& fusion);

  void forward(const ForwardTensors& tensors, Index threads) const;

 private:
  class Worker;

  const Kernels& kernels_;
  const Geometry geometry_;
  const Fusion fusion_;
  const std::unique_ptr<const PlaneFilter> filter_;
  const Split samples_;
};

}  // namespace fastdw::cpu
