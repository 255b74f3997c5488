// Depthwise forward and backward on the planes of an NCHW tensor, for a multiplier of 1.
//
// Lanes run along the width, so nothing is transposed and no lane waits for a channel. fp32 is used
// where it lies, and so are other dtypes under a bare streaming filter. Otherwise they pass through
// cache-sized runs of fp32.
#pragma once

#include "cpu/fusion.h"
#include "cpu/plane_filter.h"

namespace fastdw::cpu {

class Planar {
 public:
  // Whether this class takes a geometry, and is likely to be faster on it than `Depthwise`.
  static bool suits(const Kernels& kernels, const Geometry& geometry);

  Planar(const Kernels& kernels, const Geometry& geometry, const Fusion& fusion);

  bool measures() const { return false; }
  void forward(const ForwardTensors& tensors) const;
  void backward(const BackwardTensors& tensors) const;

 private:
  const Kernels& kernels_;
  const Geometry geometry_;
  const Fusion fusion_;
  const Index taps_;
  const double cycles_;  // A rough cost of the forward.
  const std::unique_ptr<const PlaneFilter> forward_, backward_;
  const bool raw_;  // Whether the kernels can take 16-bit tensors as they are.
};

}  // namespace fastdw::cpu
