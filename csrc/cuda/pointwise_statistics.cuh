// BatchNorm's statistics, taken by the fused separable forward from the results in its registers.
// A thread has too many channels to keep a tally for each. So for each tile a warp finds a
// channel's mean and then the squares around it, and one lane keeps that channel's moments.
#pragma once

#include "moments.cuh"
#include "pointwise.cuh"

namespace fastdw {

template <typename C>
class PointwiseStatistics {
 public:
  // Takes the products that have just been written.
  FASTDW_INLINE void add(Products<C>& products) {
    float counts[1] = {};
    for_each<kPixels>([&](int pixel) { counts[0] += products.has(pixel) ? 1.0f : 0.0f; });
    const float count = fold_lanes<kTeam, 4>(counts), share = reciprocal(larger(count, 1.0f));
    for_each<kGroups>([&](int group) {
      // Sums over the warp's pixels, and returns that of the output which this lane keeps.
      const auto total = [&](auto term) {
        float sums[kTeam] = {};
        for_each<kPixels * kTeam>([&](int at) {
          const int pixel = at / kTeam, i = at % kTeam;
          if (group * kTeam + i >= kOutputs) return;
          sums[i] = term(products.has(pixel), i, products.sum(pixel, group * kTeam + i), sums[i]);
        });
        return fold_lanes<kTeam, 4>(sums);
      };
      const float mean = share * total([](u32 exists, int, float value, float sum) {
                           return multiply_add_if(exists, value, 1.0f, sum);
                         });
      float means[kTeam];
      for_each<kTeam>([&](int i) { means[i] = shuffle(mean, i * 4 + thread_index() % 4); });
      const float squares = total([&](u32 exists, int i, float value, float sum) {
        return multiply_add_if(exists, value - means[i], value - means[i], sum);
      });
      kept_[group].merge({{count, mean, squares}});
    });
  }

  // Merges the block's into moments[output][block]. Overwrites the start of shared memory.
  FASTDW_INLINE void write(float* moments, int outputs) const {
    const auto address = [](int warp, int output) {
      return shared_memory() + (warp * Products<C>::kOutputs + output) * kLine;
    };
    barrier();
    for_each<kGroups>([&](int group) {
      const int i = group * kTeam + thread_index() % 32 / 4;
      const float* field = kept_[group].field;
      store_bits_if(i < kOutputs, address(Products<C>::warp_down(), Products<C>::output_of(i)),
                    narrow<f32>({field[0], field[1], field[2], 0.0f}));
    });
    barrier();
#pragma unroll 1
    for (int output = thread_index(); output < outputs; output += block_threads()) {
      Moments total = {};
      for_each<C::kWarpsDown>([&](int warp) {
        float field[4];
        load<f32>(address(warp, output), field);
        total.merge({{field[0], field[1], field[2]}});
      });
      store_total(moments, i64(output) * grid_blocks() + block_index(), total);
    }
  }

 private:
  static constexpr int kPixels = Products<C>::kOwnPixels, kOutputs = Products<C>::kOwnOutputs;
  // Eight lanes have the same outputs, and each keeps one of every eight.
  static constexpr int kTeam = 8, kGroups = ceil_divide(kOutputs, kTeam);

  Moments kept_[kGroups] = {};
};

}  // namespace fastdw
