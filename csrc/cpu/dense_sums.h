// The partial sums of a dense weight's gradient, by slab and by group of input channels.
#pragma once

#include "cpu/sums.h"
#include "cpu/threads.h"

namespace fastdw::cpu {

// A dense weight, with a sample for each output and a pixel for each tap.
inline Image dense_weight(const Kernels& kernels, const Geometry& g, const void* data,
                          bool channels_last) {
  return dense_image(kernels, data, g.dtype, channels_last, g.channels, 1, 1, taps(g));
}

class DenseSums {
 public:
  DenseSums(const Kernels& kernels, const Geometry& g, const Image& weight, Split groups,
            Index slabs)
      : kernels_(kernels),
        weight_(weight),
        groups_(groups),
        slabs_(slabs),
        outputs_(g.pointwise),
        pitch_(
            matrix_pitch({0, 0, {}, {}, {0, taps(g) * round_up(groups.longest(), kLineFloats)}})),
        partials_(buffer_.reserve(slabs > 1 ? slabs * slab_size() : 0)) {
    advise_huge_pages(weight.data, outputs_ * weight.sample * element_size(weight.dtype));
  }

  // A row for each of some outputs, and a column for each tap. A lone slab is kept in `scratch`.
  View open(Index slab, Index group, Range outputs, Buffer& scratch) const {
    float* const origin = slabs_ > 1
                              ? partials_ + slab * slab_size() + group * outputs_ * pitch_
                              : scratch.reserve(length(outputs) * pitch_) - outputs.begin * pitch_;
    return {origin, pitch_, round_up(length(groups_[group]), kernels_.lanes), kernels_.lanes};
  }

  // Follows the last tile of a slab.
  void close(Index group, Range outputs, const View& sums) const {
    if (slabs_ == 1) write(group, outputs, sums);
  }

  void finish() const {
    if (slabs_ == 1) return;
    parallel_for(outputs_, threads_for(0.25 * slabs_ * slab_size()), [&](Range rows) {
      Buffer unused;
      for (Index group = 0; group < groups_.parts; ++group) {
        const View sums = open(0, group, rows, unused);
        for (Index row = rows.begin; row < rows.end; ++row)
          add_slabs(kernels_, sums.at(row, 0), weight_.width * sums.column, slab_size(), slabs_);
        write(group, rows, sums);
      }
    });
  }

 private:
  Index slab_size() const { return groups_.parts * outputs_ * pitch_; }

  void write(Index group, Range outputs, const View& sums) const {
    for (Index row = outputs.begin; row < outputs.end; ++row) {
      unstage(kernels_, weight_, {row, 0, {0, 1}, {0, weight_.width}, groups_[group]},
              {sums.at(row, 0), 0, sums.column, sums.block});
    }
  }

  const Kernels& kernels_;
  const Image weight_;
  const Split groups_;
  const Index slabs_, outputs_, pitch_;
  Buffer buffer_;
  float* const partials_;
};

}  // namespace fastdw::cpu
