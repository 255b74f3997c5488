// The passes of BatchNorm + residual + activation, straight from memory in any dtype.
// The clamps share one loop, and in the other the activation is a branch.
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
  using Quarter = float __attribute__((vector_size(16)));
  Quarter parts[kLanes / 4];
  __builtin_memcpy(parts, &values, sizeof values);
  FASTDW_UNROLL
  for (int half = kLanes / 8; half > 0; half /= 2) {
    FASTDW_UNROLL
    for (int i = 0; i < half; ++i) parts[i] += parts[i + half];
  }
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// Requires: a length of at least kLanes. The last vector of a row overlaps the one before it, and
// only its lanes in `fresh` count towards sums. With kClamps, the activation is a ReLU of some kind
// or none, and there is no residual.
template <NormPass kPass, class T, bool kPlanes, bool kClamps>
__attribute__((noinline)) void whole_vectors(const Stretch& arguments, const Words& last_lanes) {
  constexpr bool kMoments = kPass == NormPass::kMoments,
                 kAdds = kMoments || kPass == NormPass::kSums;
  constexpr Index kAhead = 1024 / sizeof(T);  // A hardware prefetcher stops at each page.
  const Stretch s = arguments;
  const Words fresh = last_lanes;
  const T *input = static_cast<const T*>(s.input), *grads = static_cast<const T*>(s.grad);
  const T* residual = kClamps ? nullptr : static_cast<const T*>(s.residual);
  T* result = static_cast<T*>(s.result);
  const Index last = s.length - kLanes;
  const bool is_silu = s.activation == Activation::kSilu && !residual;
  // No comparison with a NaN holds, so that stands for no bound.
  const Vector low = broadcast(s.activation == Activation::kIdentity ? __builtin_nanf("") : 0.0f);
  const Vector high = broadcast(s.activation == Activation::kRelu6 ? 6.0f : __builtin_nanf(""));

  // A pivot is the mean of a few values, so that one outlier moves it less.
  for (Index next = 0; kAdds && !kPlanes && next < s.length; next += kLanes) {
    const Index at = next < last ? next : last, apart = (s.rows - 1) / 3 * s.length;
    const auto pair = [&](const T* first) { return load(first) + load(first + apart); };
    store(s.sums + kPlain * s.step + at, Vector{});
    store(s.sums + kWeighted * s.step + at, Vector{});
    if constexpr (kMoments) {
      store(s.sums + kPivot * s.step + at, (pair(input + at) + pair(input + at + 2 * apart)) / 4);
    }
  }

  const float* own = kMoments ? s.sums + kPivot * s.step : s.coefficients;
  for (Index row = 0; row < s.rows; ++row) {
    Vector shared[kCoefficients] = {}, totals[2] = {};
    if constexpr (kPlanes && kMoments) {
      shared[kCentre] = broadcast(lane_sum(load(input + last / 2)) * (1.0f / kLanes));
    } else if constexpr (kPlanes) {
      FASTDW_UNROLL
      for (int i = 0; i < kCoefficients; ++i) shared[i] = broadcast(own[i * s.step + row]);
    }
    const auto coefficient = [&](int i, Index at) FASTDW_INLINE_LAMBDA {
      return kPlanes ? shared[i] : load(own + i * s.step + at);
    };
    // Gives the activation's result, or the gradient of its input. It stores nothing.
    const auto start = [&](Index at, Vector& gap, Activation activation) FASTDW_INLINE_LAMBDA {
      __builtin_prefetch(input + at + kAhead);
      gap = load(input + at) - coefficient(kCentre, at);
      if constexpr (kMoments) return gap;
      Vector z = multiply_add(gap, coefficient(kFactor, at), coefficient(kShift, at));
      if (!is_silu && residual) z += load(residual + at);
      if constexpr (kPass == NormPass::kForward) {
        if constexpr (!kClamps) return apply_activation<false>(activation, z, z);
        z = low > z ? low : z;
        return high < z ? high : z;
      }
      __builtin_prefetch(grads + at + kAhead);
      const Vector grad = load(grads + at);
      return kClamps ? (Vector)((Words)grad & ~(Words)((z <= low) | (z >= high)))
                     : apply_activation<true>(activation, z, grad);
    };
    const auto finish = [&](Index at, Vector gap, Vector grad, Words keep) FASTDW_INLINE_LAMBDA {
      if (kPass == NormPass::kForward || (kPass == NormPass::kSums && residual))
        store(result + at, grad);
      if constexpr (kPass == NormPass::kFrozenBackward)
        store(result + at, grad * coefficient(kFactor, at));
      if constexpr (kPass == NormPass::kBackward) {
        const Vector pull = multiply_add(gap, coefficient(kSlope, at), coefficient(kOffset, at));
        store(result + at, multiply_add(grad, coefficient(kFactor, at), -pull));
      }
      if constexpr (kAdds) {
        grad = (Vector)((Words)grad & keep);
        gap = (Vector)((Words)gap & keep);
        if constexpr (kPlanes) {
          totals[0] += grad;
          totals[1] += grad * gap;  // An addition waits less for the last than a multiply-add.
        } else {
          float *plain = s.sums + kPlain * s.step + at,
                *weighted = s.sums + kWeighted * s.step + at;
          store(plain, load(plain) + grad);
          store(weighted, multiply_add(grad, gap, load(weighted)));
        }
      }
    };
    Index at = 0;
    // SiLU's long chains of four vectors are interleaved.
    for (; !kClamps && is_silu && at + 3 * kLanes < last; at += 4 * kLanes) {
      Vector gaps[4], values[4];
      FASTDW_UNROLL
      for (int i = 0; i < 4; ++i) values[i] = start(at + i * kLanes, gaps[i], Activation::kSilu);
      FASTDW_UNROLL
      for (int i = 0; i < 4; ++i) finish(at + i * kLanes, gaps[i], values[i], ~Words{});
    }
    const auto step = [&](Index at, Words keep) FASTDW_INLINE_LAMBDA {
      Vector gap;
      const Vector value = start(at, gap, s.activation);
      finish(at, gap, value, keep);
    };
    for (; at < last; at += kLanes) step(at, ~Words{});
    step(last, fresh);
    if constexpr (kAdds && kPlanes) {
      s.sums[kPlain * s.step + row] = lane_sum(totals[0]);
      s.sums[kWeighted * s.step + row] = lane_sum(totals[1]);
      s.sums[kPivot * s.step + row] = shared[kCentre][0];
    }
    input += s.length;
    if (grads) grads += s.length;
    if (residual) residual += s.length;
    if (result) result += s.length;
  }
}

template <NormPass kPass, class T, bool kPlanes>
FASTDW_INLINE void any_activation(const Stretch& s, Words fresh) {
  if constexpr (kPass != NormPass::kMoments) {
    if (s.residual || s.activation > Activation::kRelu6) {
      return whole_vectors<kPass, T, kPlanes, false>(s, fresh);
    }
  }
  whole_vectors<kPass, T, kPlanes, true>(s, fresh);
}

// Requires: one row, if it is shorter than a vector. That goes through a padded copy.
template <NormPass kPass, class T, bool kPlanes>
void stretch(const Stretch& s) {
  Words lanes;
  FASTDW_UNROLL
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  if (s.length >= kLanes) {
    const std::uint32_t overlap = -s.length & (kLanes - 1);
    return any_activation<kPass, T, kPlanes>(s, (Words)(lanes >= overlap));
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
  any_activation<kPass, T, kPlanes>(wide, (Words)(lanes < std::uint32_t(s.length)));
  if (s.result) __builtin_memcpy(s.result, copies[3], s.length * sizeof(T));
}

}  // namespace fastdw::cpu::FASTDW_ISA
