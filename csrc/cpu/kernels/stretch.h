// The passes of BatchNorm + residual + activation, straight from memory in any dtype.
// Each is bound by memory, so the activation is a branch and not a further specialisation.
#pragma once

#include "cpu/kernels/activation.h"
#include "cpu/norm_kernels.h"

namespace fastdw::cpu::FASTDW_ISA {

template <bool kGradient, int kFirst = 0>
FASTDW_INLINE Vector apply_activation(Activation activation, Vector z, Vector grad) {
  constexpr Activation kThis = static_cast<Activation>(kFirst);
  if constexpr (kFirst + 1 < kActivations) {
    if (activation != kThis) return apply_activation<kGradient, kFirst + 1>(activation, z, grad);
  }
  return kGradient ? activation_gradient<kThis>(z, grad) : activate<kThis>(z);
}

FASTDW_INLINE float lane_sum(Vector values) {
  float lanes[kLanes];
  store(lanes, values);
  FASTDW_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    FASTDW_UNROLL
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

// Requires: a length of at least kLanes. The last vector of a row overlaps the one before it, and
// only its lanes in `fresh` count towards sums. If the lengths divide, those are all.
template <NormPass kPass, class T, bool kPlane>
__attribute__((noinline)) void whole_vectors(const Stretch& arguments, const Words& fresh) {
  constexpr bool kAdds = kPass == NormPass::kMoments || kPass == NormPass::kSums;
  const Stretch s = arguments;
  const T *input = static_cast<const T*>(s.input), *grads = static_cast<const T*>(s.grad);
  const T* residual = static_cast<const T*>(s.residual);
  T* result = static_cast<T*>(s.result);
  const Index last = s.length - kLanes;

  Vector shared[kCoefficients] = {}, totals[2] = {};
  if constexpr (kPass == NormPass::kMoments) {
    // A pivot is the mean of a few values, so that one outlier moves it less.
    if (kPlane) shared[kCentre] = broadcast(lane_sum(load(input + last / 2)) * (1.0f / kLanes));
    const Index apart = (s.rows - 1) / 3 * s.length;
    for (Index next = 0; !kPlane && next < s.length; next += kLanes) {
      const Index at = next < last ? next : last;
      const auto pair = [&](const T* first) { return load(first) + load(first + apart); };
      store(s.sums + kPivot * s.step + at, (pair(input + at) + pair(input + at + 2 * apart)) / 4);
    }
  } else if constexpr (kPlane) {
    FASTDW_UNROLL
    for (int i = 0; i < kCoefficients; ++i) shared[i] = broadcast(s.coefficients[i * s.step]);
  }
  for (Index at = 0; kAdds && !kPlane && at < s.length; at += kLanes) {
    store(s.sums + kPlain * s.step + at, Vector{});
    store(s.sums + kWeighted * s.step + at, Vector{});
  }

  const float* own = kPass == NormPass::kMoments ? s.sums + kPivot * s.step : s.coefficients;
  const auto step = [&](Index row, Index at, Words keep) __attribute__((always_inline)) {
    const auto coefficient = [&](int i) {
      return kPlane ? shared[i] : load(own + i * s.step + at);
    };
    Vector gap = load(input + row + at) - coefficient(kCentre), grad = gap;
    if constexpr (kPass != NormPass::kMoments) {
      const Vector factor = coefficient(kFactor);
      Vector z = multiply_add(gap, factor, coefficient(kShift));
      if (residual) z += load(residual + row + at);
      if constexpr (kPass == NormPass::kForward) {
        store(result + row + at, apply_activation<false>(s.activation, z, z));
      } else {
        grad = apply_activation<true>(s.activation, z, load(grads + row + at));
      }
      if (kPass == NormPass::kSums && residual) store(result + row + at, grad);
      if constexpr (kPass == NormPass::kFrozenBackward) store(result + row + at, grad * factor);
      if constexpr (kPass == NormPass::kBackward) {
        const Vector pull = multiply_add(gap, coefficient(kSlope), coefficient(kOffset));
        store(result + row + at, multiply_add(grad, factor, -pull));
      }
    }
    if constexpr (kAdds) {
      grad = (Vector)((Words)grad & keep);
      gap = (Vector)((Words)gap & keep);
      if constexpr (kPlane) {
        totals[0] += grad;
        totals[1] += grad * gap;  // An addition waits less for the last than a multiply-add.
      } else {
        float *plain = s.sums + kPlain * s.step + at, *weighted = s.sums + kWeighted * s.step + at;
        store(plain, load(plain) + grad);
        store(weighted, multiply_add(grad, gap, load(weighted)));
      }
    }
  };
  for (Index row = 0; row < s.rows * s.length; row += s.length) {
    for (Index at = 0; at < last; at += kLanes) step(row, at, ~Words{});
    step(row, last, fresh);
  }
  if constexpr (kAdds && kPlane) {
    s.sums[kPlain * s.step] = lane_sum(totals[0]);
    s.sums[kWeighted * s.step] = lane_sum(totals[1]);
    s.sums[kPivot * s.step] = shared[kCentre][0];
  }
}

// Requires: one row, if it is shorter than a vector. That goes through a padded copy.
template <NormPass kPass, class T, bool kPlane>
void stretch(const Stretch& s) {
  Words lanes;
  FASTDW_UNROLL
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  if (s.length >= kLanes) {
    const std::uint32_t overlap = -s.length & (kLanes - 1);
    return whole_vectors<kPass, T, kPlane>(s, (Words)(lanes >= overlap));
  }
  T copies[4][kLanes];
  const auto padded = [&](int i, const void* data) {
    for (int j = 0; data && j < kLanes; ++j) {
      copies[i][j] = static_cast<const T*>(data)[j < s.length ? j : 0];
    }
    return data ? copies[i] : nullptr;
  };
  Stretch wide = s;
  wide.input = padded(0, s.input);
  wide.residual = padded(1, s.residual);
  wide.grad = padded(2, s.grad);
  wide.result = copies[3];
  wide.length = kLanes;
  whole_vectors<kPass, T, kPlane>(wide, (Words)(lanes < std::uint32_t(s.length)));
  if (s.result) __builtin_memcpy(s.result, copies[3], s.length * sizeof(T));
}

}  // namespace fastdw::cpu::FASTDW_ISA
