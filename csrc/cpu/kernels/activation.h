// The activations and their gradients on vectors. NaNs and the kinks are treated as torch does.
// Values are within 2.3 ulp above zero, and within 1.5e-7 times their input everywhere.
// SiLU takes about 20 instructions and a division, and GELU 35 and a division.
#pragma once

#include "cpu/kernels/vector.h"

namespace fastdw::cpu::FASTDW_ISA {

// Both keep a NaN in `z`.
FASTDW_INLINE Vector at_least(Vector z, float least) { return z < least ? broadcast(least) : z; }
FASTDW_INLINE Vector at_most(Vector z, float most) { return z > most ? broadcast(most) : z; }

FASTDW_INLINE Vector magnitude(Vector z) { return (Vector)((Words)z & 0x7fffffff); }

// Coefficients go from the highest power down.
template <int kCount>
FASTDW_INLINE Vector polynomial(Vector x, const float (&coefficients)[kCount]) {
  Vector sum = broadcast(coefficients[0]);
  FASTDW_UNROLL
  for (int i = 1; i < kCount; ++i) sum = multiply_add(sum, x, broadcast(coefficients[i]));
  return sum;
}

// e^x for x <= 0, or zero where that is too small to be a normal float.
FASTDW_INLINE Vector decay(Vector x) {
  // Floats next to 1.5 * 2^23 are integers, and this one also holds the bias of an exponent.
  constexpr float kRound = 12582912.0f + 127;
  const Vector shifted = multiply_add(x, broadcast(1.44269504f), broadcast(kRound));
  const Vector whole = shifted - kRound;
  Vector rest = multiply_add(whole, broadcast(-0.693359375f), x);
  rest = multiply_add(whole, broadcast(2.12194440e-4f), rest);
  const Vector near = polynomial(
      rest, {0.0013843672f, 0.008374197f, 0.041668005f, 0.1666643f, 0.49999994f, 1.0f, 1.0f});
  return x < -87.0f ? Vector{} : near * (Vector)((Words)shifted << 23);
}

FASTDW_INLINE Vector sigmoid(Vector z) {
  const Vector small = decay(-magnitude(z));
  return (z < 0.0f ? small : broadcast(1.0f)) / (1.0f + small);
}

FASTDW_INLINE Vector bell(Vector z) { return decay(-0.5f * z * z); }

// The normal distribution function. Its tail over the bell is a polynomial in 1 / (1 + |z| / 4).
FASTDW_INLINE Vector normal_below(Vector z, Vector bell) {
  const Vector far = magnitude(z), u = at_most(far, 16.0f) / (4.0f + at_most(far, 16.0f));
  const Vector tail =
      bell * polynomial(u, {-0.03489954f, 0.11284696f, -0.053102054f, -0.20527326f, 0.10759525f,
                            0.87065774f, -2.106291f, 2.4042096f, -1.5957685f, 0.5f});
  return z < 0.0f ? tail : 1.0f - tail;
}

// Each maps zero to zero, so padding stays padding.
template <Activation kActivation>
FASTDW_INLINE Vector activate(Vector z) {
  if constexpr (kActivation == Activation::kRelu) return at_least(z, 0.0f);
  if constexpr (kActivation == Activation::kRelu6) return at_most(at_least(z, 0.0f), 6.0f);
  if constexpr (kActivation == Activation::kSilu) return z * sigmoid(z);
  if constexpr (kActivation == Activation::kHardswish)
    return z * (at_most(at_least(z + 3.0f, 0.0f), 6.0f) * (1.0f / 6));
  if constexpr (kActivation == Activation::kGelu) return z * normal_below(z, bell(z));
  return z;
}

// The gradient of z, given that of activate(z).
template <Activation kActivation>
FASTDW_INLINE Vector activation_gradient(Vector z, Vector grad) {
  if constexpr (kActivation == Activation::kRelu) return z <= 0.0f ? Vector{} : grad;
  if constexpr (kActivation == Activation::kRelu6)
    return ((z <= 0.0f) | (z >= 6.0f)) ? Vector{} : grad;
  if constexpr (kActivation == Activation::kSilu) {
    const Vector gate = sigmoid(z);
    return grad * gate * multiply_add(z, 1.0f - gate, broadcast(1.0f));
  }
  if constexpr (kActivation == Activation::kHardswish) {
    const Vector slope = multiply_add(z, broadcast(1.0f / 3), broadcast(0.5f));
    return z <= -3.0f ? Vector{} : z < 3.0f ? grad * slope : grad;
  }
  if constexpr (kActivation == Activation::kGelu) {
    const Vector height = bell(z);
    return grad * multiply_add(z, 0.39894228f * height, normal_below(z, height));
  }
  return grad;
}

}  // namespace fastdw::cpu::FASTDW_ISA
