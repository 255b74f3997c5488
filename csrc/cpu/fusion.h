// What is fused around a convolution, and the tensors of each pass. An absent tensor is null.
#pragma once

#include "cpu/kernels.h"

namespace fastdw::cpu {

// `Options` in problem.py. The *middle* is the result of a separable problem's depthwise step.
struct Fusion {
  Activation input{}, middle{}, output{};
  bool middle_bias = false, residual = false;
  bool bare = false;        // There is a pointwise step alone, and no filters.
  bool composed = false;    // The filters come from W and D, and reach the kernels in fp32.
  bool normalises = false;  // A BatchNorm comes before the input's activation.
  Activation pulled{};  // That of the BatchNorm after the output, if a backward starts from there.

  constexpr bool maps_input() const { return normalises || input != Activation::kIdentity; }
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
  const void* table;  // Where the problem `normalises`.
  void* moments;      // Of the output.
};

struct BackwardTensors {
  const void *grad_output, *input;
  Parameters weights;
  void* grad_input;
  Parameters grads;
  void* grad_bias;
  const void* kept;  // Without it, `grad_output` has already passed the final activation.
  void* grad_residual;
  // Where the problem `normalises`, the input's gradient is that of the BatchNorm's output, and the
  // sums are those that its backward takes.
  const void* table;
  void* sums;
  const void* pull;  // Of the BatchNorm after the output, which is then what is `kept`.

  // Whether any gradient lies behind the pointwise step.
  bool passes() const { return grad_input || grads.filters || grads.middle_bias; }
};

}  // namespace fastdw::cpu
