// What is fused around a convolution, and the tensors of each pass. An absent tensor is null.
#pragma once

#include "cpu/kernels.h"

namespace fastdw::cpu {

// `Options` in problem.py. The *middle* is the result of a separable problem's depthwise step.
struct Fusion {
  Activation input{}, middle{}, output{};
  bool middle_bias = false, residual = false;
  bool composed = false;  // The filters come from W and D, and reach the kernels in fp32.
};

constexpr Dtype filter_dtype(const Geometry& g, const Fusion& fusion) {
  return fusion.composed ? Dtype::kFloat32 : g.dtype;
}

// Or their gradients.
struct Parameters {
  void *filters, *pointwise, *middle_bias, *D;
};

struct ForwardTensors {
  const void* input;
  Parameters weights;
  const void *residual, *bias;
  void *output, *preactivation;
};

struct BackwardTensors {
  const void *grad_output, *input;
  Parameters weights;
  void* grad_input;
  Parameters grads;
  void* grad_bias;
  const void* kept;  // Without it, `grad_output` has already passed the final activation.
  void* grad_residual;
};

}  // namespace fastdw::cpu
