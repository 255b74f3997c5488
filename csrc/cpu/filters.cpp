#include "cpu/filters.h"

#include "cpu/sums.h"
#include "cpu/threads.h"

namespace fastdw::cpu {

Filters::Filters(const Kernels& kernels, const Geometry& g, Dtype weight_dtype, bool overlap)
    : kernels_(kernels),
      geometry_(g),
      weight_dtype_(weight_dtype),
      overlap_(overlap),
      taps_(taps(g)),
      copy_(round_up(g.channels, kernels.lanes) * (taps_ + 1)) {}

Filters Filters::of_rows(const Kernels& kernels, Index channels, Index copies, Index rows,
                         bool overlap) {
  Geometry g = {Dtype::kFloat32, true, 1, channels, copies, 0, {}, {}};
  g.height.taps = 1;
  g.width.taps = rows;
  Filters filters(kernels, g, g.dtype, overlap);
  filters.by_rows_ = true;
  return filters;
}

FilterView Filters::view(float* filters, const Box& box) const {
  const Index first = round_up(box.channels.begin, kernels_.lanes);
  return {filters + box.copy * copy_ + first * (taps_ + 1), kernels_.lanes * (taps_ + 1)};
}

float* Filters::pack(const void* weight, const void* bias, Buffer& buffer) const {
  float* const filters = buffer.reserve(size());
  move(stage, filters, 1, weight, bias);
  return filters;
}

void Filters::unpack(float* partials, Index slabs, void* weight, void* bias) const {
  move(unstage, partials, slabs, weight, bias);
}

void Filters::move(decltype(stage) direction, float* filters, Index slabs, const void* weight,
                   const void* bias) const {
  const Geometry& g = geometry_;
  const Index lanes = kernels_.lanes;
  const auto move_taps = [&](const void* data, Dtype dtype, Box box, float* first, Index count) {
    box.columns = {0, count};
    direction(kernels_,
              dense_image(kernels_, data, dtype, by_rows_, g.channels, g.multiplier, 1, count), box,
              {first, 0, lanes, lanes * (taps_ + 1)});
  };
  Split shares = channel_split(kernels_, g.channels, lanes);
  shares.parts = shares.units();
  parallel_for(shares.parts, threads_for((3.0 + 2 * slabs) * size() / lanes), [&](Range some) {
    const Range channels = {shares[some.begin].begin, shares[some.end - 1].end};
    for_chunks({0, 0, {0, 1}, {}, channels}, length(channels), [&](Box box) {
      for (; box.copy < g.multiplier; ++box.copy) {
        const FilterView filter = view(filters, box);
        add_slabs(kernels_, filter.data, blocks(kernels_, box) * filter.block, size(), slabs);
        if (weight) move_taps(weight, weight_dtype_, box, filter.data, taps_);
        if (bias) move_taps(bias, g.dtype, box, filter.data + taps_ * lanes, 1);
      }
    });
  });
}

}  // namespace fastdw::cpu
