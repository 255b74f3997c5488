// A dense fp32 convolution of 3x3, 3x1 or 1x3 taps at stride 1, by Winograd's F(2, 3).
//
// A *patch* is two outputs along each axis of three taps. Its input and each filter are mapped to
// four *points* along such an axis. Each point is then one matrix product over the channels, so 3x3
// takes 16 multiply-adds where the direct sum takes 36, and 3x1 takes 4 for 6.
#pragma once

#include "cpu/tiling.h"

namespace fastdw::cpu {

class Winograd {
 public:
  // The geometry's `pointwise` is the number of outputs.
  Winograd(const Kernels& kernels, const Geometry& geometry, bool weight_channels_last);

  void forward(const void* input, const void* weight, const void* bias, void* output) const;
  void input_gradient(const void* grad_output, const void* weight, void* grad_input) const;
  void weight_gradient(const void* grad_output, const void* input, void* grad_weight) const;

 private:
  class Filters;

  // For each point, a matrix with a row for each patch and a column for each channel.
  struct Points {
    float* data;
    Index point, row;

    float* at(Index index) const { return data + index * point; }
  };

  void convolve(const void* input, const Image& weight, bool reversed, const void* bias,
                void* output) const;
  Tiling tiling(Index patches, Split groups) const;
  Index patches(const Box& tile) const;
  Box inputs_under(Box tile, Range channels) const;
  Points reserve(Index rows, Range channels, Buffer& buffer, Index sets = 1) const;
  Window input_window(const void* data) const;
  Window output_window(const void* data) const;
  // Maps between some channels of the pixels under a tile of outputs, and their points.
  void map_image(Transform kind, Window& window, Box tile, Range channels, Points points) const;
  // The same for `count` filters. The step of `taps` leads along a row, and on into the next.
  void map_filters(Transform kind, Operand taps, Index count, Range channels, Points points) const;
  void run(Transform kind, const Patches& patches) const;

  const Kernels& kernels_;
  const Geometry g_;
  const bool weight_channels_last_;
  const Index down_, across_;  // The outputs of a patch.
  const Index points_;
  const Index width_;  // Of a panel of outputs.
};

}  // namespace fastdw::cpu
