// What BatchNorm does once for each channel. Sums over a channel are doubles, in which a large mean
// costs no accuracy that fp32 data has.
#pragma once

#include <string>
#include <vector>

#include "cpu/norm_kernels.h"

namespace fastdw::cpu {

struct Totals {
  double plain = 0, weighted = 0;

  // Adds `count` values and their squares, given the sums of their distances from a pivot.
  void add_moments(double count, double pivot, double gaps, double squares) {
    plain += gaps + count * pivot;
    weighted += squares + pivot * (2 * gaps + count * pivot);
  }

  Totals& operator+=(const Totals& other) {
    plain += other.plain;
    weighted += other.weighted;
    return *this;
  }
};

// Adds every later part of `size` totals to the first, in order.
template <class Total>
void add_parts(std::vector<Total>& totals, Index size) {
  for (Index first = size; first < Index(totals.size()); first += size) {
    for (Index i = 0; i < size; ++i) totals[i] += totals[first + i];
  }
}

// One BatchNorm's tensors. Any may be null.
struct NormTensors {
  const void *weight, *bias;
  void *mean, *variance;
  std::int64_t* batches;
};

struct Statistics {
  // A negative momentum is a cumulative average.
  Statistics(const std::string& instruction_set, Dtype parameters, Index channels, Index count,
             double momentum, double eps);

  // A tensor as floats, or `otherwise` for a null one.
  std::vector<float> read(const void* tensor, Index size, float otherwise = 0) const;
  std::vector<float> read(const void* tensor, Index size, Dtype dtype) const;
  // Does nothing to a null tensor.
  void write(void* tensor, std::vector<float> values, Dtype dtype) const;

  // Fills the table from each channel's totals, and updates the running statistics. Without totals
  // it takes those statistics as they are.
  void finish(const Totals* totals, const NormTensors& tensors, float* table) const;

  // Folds the running statistics into a convolution that has `count` weights for each channel.
  // Its bias may be null.
  void fold(const void* weight, const void* bias, Dtype given, const NormTensors& tensors,
            void* folded_weight, void* folded_bias, Dtype wanted) const;

  // Given the totals of g and g * (x - mean), fills in the coefficients that the backward adds,
  // which are `step` apart, and returns the weight's gradient.
  float pull(const float* table, Index channel, Totals totals, float* own, Index step) const;

  const Kernels& kernels;
  const NormKernels& norm_kernels;
  Dtype parameters;
  Index channels, count;
  double momentum, eps;
};

}  // namespace fastdw::cpu
