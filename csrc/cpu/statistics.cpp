#include "cpu/statistics.h"

#include <algorithm>
#include <cmath>

#include "cpu/isa.h"
#include "cpu/range.h"

namespace fastdw::cpu {

Statistics::Statistics(const std::string& instruction_set, Dtype parameters, Index channels,
                       Index count, double momentum, double eps)
    : kernels(kernels_for(instruction_set)),
      norm_kernels(norm_kernels_beside(kernels)),
      parameters(parameters),
      channels(channels),
      count(count),
      momentum(momentum),
      eps(eps) {}

std::vector<float> Statistics::read(const void* tensor, Index size, float otherwise) const {
  return tensor ? read(tensor, size, parameters) : std::vector<float>(size, otherwise);
}

std::vector<float> Statistics::read(const void* tensor, Index size, Dtype dtype) const {
  std::vector<float> values(round_up(size, kernels.lanes));
  kernels.stage[static_cast<int>(dtype)](
      {const_cast<void*>(tensor), size, 1, values.data(), 0, kernels.lanes, 1, size});
  values.resize(size);
  return values;
}

void Statistics::write(void* tensor, std::vector<float> values, Dtype dtype) const {
  if (!tensor) return;
  const Index size = values.size();
  values.resize(round_up(size, kernels.lanes));
  kernels.unstage[static_cast<int>(dtype)](
      {tensor, size, 1, values.data(), 0, kernels.lanes, 1, size});
}

void Statistics::finish(const Totals* totals, const NormTensors& tensors, float* table) const {
  const std::vector<float> gains = read(tensors.weight, channels, 1);
  const std::vector<float> shifts = read(tensors.bias, channels);
  std::vector<float> means = read(tensors.mean, channels);
  std::vector<float> variances = read(tensors.variance, channels);
  if (totals && tensors.batches) ++*tensors.batches;
  const double share = momentum < 0 && tensors.batches ? 1.0 / *tensors.batches : momentum;
  const double each = 1.0 / count, unbias = count / (count - 1.0);
  for (Index c = 0; c < channels; ++c) {
    double mean = means[c], variance = variances[c];
    if (totals) {
      mean = totals[c].plain * each;
      variance = std::max(totals[c].weighted * each - mean * mean, 0.0);  // It keeps a NaN.
      means[c] = (1 - share) * means[c] + share * mean;
      variances[c] = (1 - share) * variances[c] + share * variance * unbias;
    }
    table[kMeanRow * channels + c] = mean;
    table[kVarianceRow * channels + c] = variance;
    table[kScaleRow * channels + c] = gains[c] / std::sqrt(variance + eps);
    table[kBiasRow * channels + c] = shifts[c];
  }
  if (!totals) return;
  write(tensors.mean, std::move(means), parameters);
  write(tensors.variance, std::move(variances), parameters);
}

void Statistics::fold(const void* weight, const void* bias, Dtype given, const NormTensors& tensors,
                      void* folded_weight, void* folded_bias, Dtype wanted) const {
  std::vector<float> table(kTableRows * channels), weights = read(weight, channels * count, given);
  std::vector<float> biases = bias ? read(bias, channels, given) : std::vector<float>(channels);
  finish(nullptr, tensors, table.data());
  for (Index c = 0; c < channels; ++c) {
    const float scale = table[kScaleRow * channels + c];
    float *tap = &weights[c * count], *end = tap + count;
    for (; tap + 4 <= end; tap += 4) {  // A length that the compiler turns into one instruction.
      for (int i = 0; i < 4; ++i) tap[i] *= scale;
    }
    for (; tap < end; ++tap) *tap *= scale;
    biases[c] =
        (biases[c] - table[kMeanRow * channels + c]) * scale + table[kBiasRow * channels + c];
  }
  write(folded_weight, std::move(weights), wanted);
  write(folded_bias, std::move(biases), wanted);
}

float Statistics::pull(const float* table, Index channel, Totals totals, float* own,
                       Index step) const {
  const double inverse = 1 / std::sqrt(table[kVarianceRow * channels + channel] + eps);
  const double share = double(table[kScaleRow * channels + channel]) / count;
  own[kOffset * step] = share * totals.plain;
  own[kSlope * step] = share * inverse * inverse * totals.weighted;
  return inverse * totals.weighted;
}

}  // namespace fastdw::cpu
