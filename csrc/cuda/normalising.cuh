// A BatchNorm and its activation, applied as a tiled kernel reads its input from shared memory.
// The values are those that norm.cuh would have written. They are made again at each read: once
// an element backward, and forward as often as the patches' windows overlap.
#pragma once

#include "activation.cuh"
#include "moments.cuh"

namespace fastdw {

// A lane's columns of the BatchNorm's table. Without C::kNormalises it changes nothing.
template <typename C>
class Normaliser {
 public:
  // `lane` counts along the whole tensor, which has `lanes`.
  FASTDW_INLINE Normaliser(const void* table, int lane, int lanes) {
    if constexpr (C::kNormalises) {
      const float* own = static_cast<const float*>(table) + least(lane, lanes - 1) * C::kVec;
      const int channels = lanes * C::kVec;
      for_each<C::kVec>([&](int i) {
        means_[i] = load(own + kMean * channels + i);
        scales_[i] = load(own + kScale * channels + i);
        biases_[i] = load(own + kBias * channels + i);
      });
    }
  }

  template <typename Source>
  struct Reader {
    Source source;
    const Normaliser& norm;

    FASTDW_INLINE void read(int row, int column, float (&values)[C::kVec]) const {
      source.read(row, column, values);
      const u32 exists = source.has(row, column);
      for_each<C::kVec>([&](int i) {
        // The mean goes first, so that a large one cancels. Padding stays zero.
        const float z = multiply_add(values[i] - norm.means_[i], norm.scales_[i], norm.biases_[i]);
        values[i] = as_stored<typename C::T>(activate<C::kNormActivation>(exists ? z : 0.0f));
      });
    }
  };

  template <typename Source>
  FASTDW_INLINE auto reading(const Source& source) const {
    if constexpr (C::kNormalises) {
      return Reader<Source>{source, *this};
    } else {
      return source;
    }
  }

 private:
  float means_[C::kVec], scales_[C::kVec], biases_[C::kVec];
};

}  // namespace fastdw
