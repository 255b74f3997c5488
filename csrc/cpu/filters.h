// Depthwise filters, or partial sums of their gradients, as blocks: for each copy and each block of
// channels, its taps and then its bias.
#pragma once

#include "cpu/image.h"

namespace fastdw::cpu {

// The filters of a box's blocks, `block` floats apart.
struct FilterView {
  float* data;
  Index block;
};

class Filters {
 public:
  // With `overlap`, a last partial block is moved back until it is whole, over channels that are
  // then computed twice. It requires at least one whole block.
  Filters(const Kernels& kernels, const Geometry& geometry, Dtype weight_dtype, bool overlap);

  // The same layout for an fp32 matrix with a column for each channel. Its rows are the taps.
  static Filters of_rows(const Kernels& kernels, Index channels, Index copies, Index rows,
                         bool overlap);

  Index size() const { return geometry_.multiplier * copy_; }
  FilterView view(float* filters, const Box& box) const;

  // The weight and the bias may be null.
  float* pack(const void* weight, const void* bias, Buffer& buffer) const;
  // Adds up some slabs of partial sums, each `size()` long.
  void unpack(float* partials, Index slabs, void* weight, void* bias) const;

  // Calls body(box) on runs of at most `most` channels. An overlapping block goes last, alone.
  template <class Body>
  void for_chunks(Box box, Index most, Body body) const {
    const Range all = box.channels;
    const Range whole = {all.begin, overlap_ ? all.end - length(all) % kernels_.lanes : all.end};
    for (Index begin = whole.begin; begin < whole.end; begin += most) {
      box.channels = piece(whole, begin, most);
      body(box);
    }
    box.channels = {all.end - kernels_.lanes, all.end};
    if (whole.end < all.end) body(box);
  }

 private:
  void move(decltype(stage) direction, float* filters, Index slabs, const void* weight,
            const void* bias) const;

  const Kernels& kernels_;
  const Geometry geometry_;
  const Dtype weight_dtype_;
  const bool overlap_;
  const Index taps_, copy_;
  bool by_rows_ = false;
};

// Channels, cut so that a last partial block stays with the whole one that it may overlap.
inline Split channel_split(const Kernels& kernels, Index channels, Index unit) {
  return {channels, 1, unit, kernels.lanes};
}

}  // namespace fastdw::cpu
