// The activations and their derivatives, in fp32. NaNs and the kinks are treated as torch does.
#pragma once

#include "ptx.cuh"

namespace fastdw {

// CODES in activations.py.
enum : int { kIdentity, kRelu, kRelu6, kSilu, kHardswish, kGelu };

FASTDW_INLINE float sigmoid(float z) { return reciprocal(1.0f + power_of_two(-1.44269504f * z)); }
FASTDW_INLINE float normal_below(float z) { return 0.5f + 0.5f * error_function(0.70710678f * z); }

// Each maps zero to zero, so padding stays padding.
template <int kActivation>
FASTDW_INLINE float activate(float z) {
  if constexpr (kActivation == kRelu) return larger(z, 0.0f);
  if constexpr (kActivation == kRelu6) return smaller(larger(z, 0.0f), 6.0f);
  if constexpr (kActivation == kSilu) return z * sigmoid(z);
  if constexpr (kActivation == kHardswish)
    return z * smaller(larger(z + 3.0f, 0.0f), 6.0f) * (1.0f / 6);
  if constexpr (kActivation == kGelu) return z * normal_below(z);
  return z;
}

template <int kActivation, int kCount>
FASTDW_INLINE void activate(float (&values)[kCount]) {
  for_each<kCount>([&](int i) { values[i] = activate<kActivation>(values[i]); });
}

// The gradient of z, given that of activate(z).
template <int kActivation>
FASTDW_INLINE float activation_gradient(float z, float grad) {
  if constexpr (kActivation == kRelu) return z <= 0.0f ? 0.0f : grad;
  if constexpr (kActivation == kRelu6) return z <= 0.0f || z >= 6.0f ? 0.0f : grad;
  if constexpr (kActivation == kSilu) {
    const float gate = sigmoid(z);
    return grad * gate * multiply_add(z, 1.0f - gate, 1.0f);
  }
  if constexpr (kActivation == kHardswish) {
    // Nested in one expression, the choices become branches that cut up an unrolled patch.
    const float sloped = opaque(grad * multiply_add(z, 1.0f / 3, 0.5f));
    const float passed = opaque(z < 3.0f ? sloped : grad);
    return z <= -3.0f ? 0.0f : passed;
  }
  if constexpr (kActivation == kGelu) {
    const float density = 0.39894228f * power_of_two(-0.72134752f * z * z);
    return grad * multiply_add(z, density, normal_below(z));
  }
  return grad;
}

}  // namespace fastdw
