// BatchNorm's steps on a tile that a convolution has in cache. A few pixels share each load of a
// block's coefficients and each update of its sums, and hide the latency of a smooth activation.
#pragma once

#include "cpu/kernels/activation.h"
#include "cpu/norm_kernels.h"

namespace fastdw::cpu::FASTDW_ISA {

enum class TileStep { kNormalise, kGate, kPull, kMeasure };

template <TileStep kStep, Activation kActivation, int kPixels>
FASTDW_INLINE void channelwise_pixels(const Channelwise& c, Index pixel) {
  float* target = c.target.data + pixel * c.target.step;
  const float* source = c.source.data + pixel * c.source.step;
  const float* grad = c.grad.data + pixel * c.grad.step;
  const float* own = c.table;
  float* sums = c.sums;
  // A hardware prefetcher stops at each page.
  const Index ahead = c.ahead * c.source.step;
  for (Index block = 0; block < c.blocks; ++block) {
    const auto row = [&](int i) FASTDW_INLINE_LAMBDA { return load(own + i * kLanes); };
    const Vector centre =
        kStep == TileStep::kMeasure ? load(sums + kPivot * kLanes) : row(kMeanRow);
    Vector results[kPixels], plain = {}, weighted = {};
    FASTDW_UNROLL
    for (int i = 0; i < kPixels; ++i) {
      if constexpr (kStep == TileStep::kNormalise || kStep == TileStep::kPull)
        __builtin_prefetch(source + i * c.source.step + ahead);
      if constexpr (kStep == TileStep::kPull) __builtin_prefetch(grad + i * c.grad.step + ahead);
      const Vector gap = load(source + i * c.source.step) - centre;
      Vector value = gap;
      if constexpr (kStep != TileStep::kMeasure) {
        const Vector z = multiply_add(gap, row(kScaleRow), row(kBiasRow));
        value = kStep == TileStep::kNormalise
                    ? activate<kActivation>(z)
                    : activation_gradient<kActivation>(z, load(grad + i * c.grad.step));
      }
      if constexpr (kStep == TileStep::kPull) {
        const Vector pull = multiply_add(gap, row(kSlopeRow), row(kOffsetRow));
        value = multiply_add(value, row(kScaleRow), -pull);
      }
      results[i] = value;
      plain = i ? plain + value : value;
      weighted = i ? multiply_add(value, gap, weighted) : value * gap;
    }
    if constexpr (kStep != TileStep::kMeasure) {
      FASTDW_UNROLL
      for (int i = 0; i < kPixels; ++i) store(target + i * c.target.step, results[i]);
    }
    if constexpr (kStep == TileStep::kGate || kStep == TileStep::kMeasure) {
      store(sums + kPlain * kLanes, load(sums + kPlain * kLanes) + plain);
      store(sums + kWeighted * kLanes, load(sums + kWeighted * kLanes) + weighted);
    }
    target += c.target.block;
    source += c.source.block;
    grad += c.grad.block;
    own += c.table_block;
    sums += c.sums_block;
  }
}

template <TileStep kStep, Activation kActivation = Activation::kIdentity>
void channelwise(const Channelwise& arguments) {
  const Channelwise c = arguments;
  Index pixel = 0;
  for (; pixel + 4 <= c.pixels; pixel += 4) channelwise_pixels<kStep, kActivation, 4>(c, pixel);
  for (; pixel < c.pixels; ++pixel) channelwise_pixels<kStep, kActivation, 1>(c, pixel);
}

}  // namespace fastdw::cpu::FASTDW_ISA
