// BatchNorm + residual + activation. Every pass streams through memory in order.
//
// NCHW planes of 16 elements or more are taken a few at a time. Any other tensor is a matrix whose
// rows are a few pixels or images, with coefficients and sums for each column. Sums are fp32 over
// short stretches only, and their order depends on the problem alone.
#pragma once

#include "cpu/range.h"
#include "cpu/statistics.h"

namespace fastdw::cpu {

class Norm {
 public:
  // `plane` elements of a channel are adjacent.
  Norm(const Statistics& statistics, Dtype dtype, Index plane, bool training,
       Activation activation);

  // `moments` is null, or [channel][parts][count, mean, M2]. `table` or `output` may be null.
  void forward(const void* input, const void* residual, const NormTensors& tensors,
               const float* moments, Index parts, void* output, float* table) const;

  // `grad_residual` comes with `residual`. The other gradients may be null.
  // With `sums`, `grad_output` has already passed the activation. `pull` may be null.
  void backward(const void* grad_output, const void* input, const void* residual,
                const float* table, void* grad_input, void* grad_residual, void* grad_weight,
                void* grad_bias, const float* sums, float* pull) const;

 private:
  // Runs a pass on the tensors of `whole`. Returns each channel's totals, if the pass has any.
  std::vector<Totals> run(NormPass pass, Stretch whole, const std::vector<float>& by_channel) const;
  std::vector<float> coefficients(const float* table) const;

  Statistics statistics_;
  Dtype dtype_;
  Index plane_;
  bool training_;
  Activation activation_;
  bool by_planes_;
  Index elements_;
  Index row_;      // Elements in a row, or in a plane.
  Index stretch_;  // The most elements that one call takes.
  Split parts_;    // Of the elements. Each has its own totals.
};

}  // namespace fastdw::cpu
