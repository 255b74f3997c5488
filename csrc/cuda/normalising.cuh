// The BatchNorms on either side of a tiled kernel, applied as it reads and writes its patches.
// Each does nothing unless its flag in C is set.
#pragma once

#include "moments.cuh"
#include "patch.cuh"

namespace fastdw {

// A lane's kCount entries of one row of a table. `lane` counts along the tensor, which has `lanes`.
template <int kCount>
FASTDW_INLINE void read_row(const void* table, int row, int lane, int lanes,
                            float (&entries)[kCount]) {
  const float* own =
      static_cast<const float*>(table) + (row * lanes + least(lane, lanes - 1)) * kCount;
  for_each<kCount>([&](int i) { entries[i] = load(own + i); });
}

// A lane's columns of a BatchNorm's table.
template <int kCount>
struct LaneTable {
  float means[kCount], scales[kCount], biases[kCount];

  FASTDW_INLINE void read(const void* table, int lane, int lanes) {
    read_row(table, kMean, lane, lanes, means);
    read_row(table, kScale, lane, lanes, scales);
    read_row(table, kBias, lane, lanes, biases);
  }

  // The mean goes first, so that a large one cancels.
  FASTDW_INLINE float gap(int i, float value) const { return value - means[i]; }

  FASTDW_INLINE float normalised(int i, float value) const {
    return multiply_add(gap(i, value), scales[i], biases[i]);
  }
};

// The BatchNorm and the activation before the convolution.
// kNormalises: the input's values become those that norm.cuh would have written. They are made
// again at each read: once an element backward, and forward as often as the windows overlap.
// kGates: the input's gradient passes the activation, and leaves the sums of `norm_sums`.
template <typename C>
class Normaliser {
 public:
  FASTDW_INLINE Normaliser(const void* table, int lane, int lanes) {
    if constexpr (C::kNormalises) table_.read(table, lane, lanes);
  }

  template <typename Source>
  struct Reader {
    Source source;
    const Normaliser& norm;

    FASTDW_INLINE void read(int row, int column, float (&values)[C::kVec]) const {
      source.read(row, column, values);
      const u32 exists = source.has(row, column);
      for_each<C::kVec>([&](int i) {
        const float z = norm.table_.normalised(i, values[i]);  // Padding stays zero.
        values[i] = as_stored<typename C::T>(activate<C::kNormActivation>(exists ? z : 0.0f));
      });
    }
  };

  template <typename Source, typename Sink>
  struct Gate {
    Source input;
    Sink sink;
    Normaliser& norm;

    FASTDW_INLINE void write(int row, int column, const float (&grads)[C::kVec]) const {
      float values[C::kVec], gated[C::kVec];
      input.read(row, column, values);
      const u32 exists = sink.has(row, column);
      for_each<C::kVec>([&](int i) {
        const float z = norm.table_.normalised(i, values[i]), gap = norm.table_.gap(i, values[i]);
        gated[i] = activation_gradient<C::kNormActivation>(z, grads[i]);
        norm.sums_[i][0] = multiply_add_if(exists, gated[i], 1.0f, norm.sums_[i][0]);
        norm.sums_[i][1] = multiply_add_if(exists, gated[i], gap, norm.sums_[i][1]);
      });
      sink.write(row, column, gated);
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

  template <typename Source, typename Sink>
  FASTDW_INLINE auto writing(const Source& input, const Sink& sink) {
    if constexpr (C::kGates) {
      return Gate<Source, Sink>{input, sink, *this};
    } else {
      return sink;
    }
  }

  // Adds up the block's into sums[channel][part][2]. Overwrites the start of shared memory.
  FASTDW_INLINE void store_sums(const Tiling& tiling, float* sums) const {
    sum_over_block<2 * C::kVec>(
        tiling, [&](int i) { return sums_[i / 2][i % 2]; },
        [&](int part, int lane, int i, float total) {
          store(sums + (i64(lane * C::kVec + i / 2) * tiling.parts + part) * 2 + i % 2, total);
        });
  }

 private:
  LaneTable<C::kVec> table_;
  float sums_[C::kVec][2] = {};
};

// The BatchNorm and the activation after the convolution.
// kPulls: the gradient of their output becomes that of the convolution's at each read, as in
// `norm_backward` but unrounded. That takes the convolution's output too.
template <typename C>
class Puller {
 public:
  static constexpr int kCount = C::kVec * C::kMultiplier;

  // `slopes` is from `finish_sums`.
  FASTDW_INLINE Puller(const float* table, const float* slopes, int lane, int lanes) {
    if constexpr (C::kPulls) {
      table_.read(table, lane, lanes);
      read_row(slopes, 0, lane, lanes, offsets_);
      read_row(slopes, 1, lane, lanes, slopes_);
    }
  }

  template <typename Source>
  struct Reader {
    Source grad, output;
    const Puller& norm;

    FASTDW_INLINE bool has_row(int row) const { return grad.has_row(row); }
    FASTDW_INLINE u32 has(int row, int column) const { return grad.has(row, column); }

    FASTDW_INLINE void read(int row, int column, float (&grads)[kCount]) const {
      float values[kCount];
      grad.read(row, column, grads);
      output.read(row, column, values);
      const u32 exists = has(row, column);
      for_each<kCount>([&](int i) {
        const float z = norm.table_.normalised(i, values[i]), gap = norm.table_.gap(i, values[i]);
        const float gated = activation_gradient<C::kPulledActivation>(z, grads[i]);
        const float pull = multiply_add(gap, norm.slopes_[i], norm.offsets_[i]);
        // Padding keeps the zero that was read.
        grads[i] = exists ? multiply_add(gated, norm.table_.scales[i], -pull) : grads[i];
      });
    }
  };

  template <typename Source>
  FASTDW_INLINE auto reading(const Source& grad, const Source& output) const {
    if constexpr (C::kPulls) {
      return Reader<Source>{grad, output, *this};
    } else {
      return grad;
    }
  }

 private:
  LaneTable<kCount> table_;
  float offsets_[kCount], slopes_[kCount];
};

}  // namespace fastdw
