#include "cpu/plane_stream.h"

namespace fastdw::cpu {

bool PlaneStream::covers(const Kernels& kernels, const Geometry& g) {
  const auto fits = [&](const Axis& a) {
    return a.taps == 3 && a.dilation == 1 && a.padding == 1 && a.stride == g.width.stride &&
           a.out == ceil_div(a.size, a.stride);
  };
  return fits(g.height) && fits(g.width) && g.width.size < 1 << 30 && g.width.stride <= 2 &&
         kernels.streams[0][g.width.stride - 1].correlate;
}

PlaneStream::PlaneStream(const Kernels& kernels, const Geometry& g, bool backward,
                         Index part_floats)
    : kernels_(kernels),
      stride_(g.width.stride),
      backward_(backward),
      down_{g.height, backward},
      across_{g.width, backward} {
  const Index row = across_.targets();
  // Only the forward at a stride of one can start inside a row. Long parts of it are whole panels
  // of a product.
  const bool by_rows = backward || stride_ > 1;
  const Index panel = kernels.panel_blocks * kernels.lanes;
  Split parts{down_.targets() * row, 1, part_floats < 4 * panel ? kernels.lanes : panel,
              kernels.lanes};
  if (by_rows) parts = {parts.size, 1, backward ? stride_ * row : row};
  parts.limit_to(part_floats);
  for (Index index = 0; index < parts.parts; ++index) parts_.push_back(part(parts[index]));
  share_out(down_.sources() * across_.sources());
}

PlaneFilter::Part PlaneStream::part(Range target) const {
  const Index row = across_.targets();
  const Range rows = down_.window({target.begin / row, ceil_div(target.end, row)});
  Range source = {rows.begin * across_.sources(), rows.end * across_.sources()};
  if (stride_ == 1)
    source = {std::max(source.begin, target.begin - row - 1),
              std::min(source.end, target.end + row + 1)};
  return {target, source, 0, {}};
}

const StreamKernels& PlaneStream::for_dtype(Dtype dtype) const {
  return kernels_.streams[static_cast<int>(dtype)][stride_ - 1];
}

void PlaneStream::convolve(const Part& part, Index planes, Planes source, Planes target,
                           const float* filter, const float* bias, Prefetch&, Ahead ahead) const {
  for_dtype(source.dtype)
      .convolve[backward_]({source.origin, target.origin, source.step, target.step, planes,
                            const_cast<float*>(filter), bias, down_.axis.size, across_.axis.size,
                            part.target, ahead});
}

void PlaneStream::correlate(const Part& part, Index planes, Planes source, Planes target,
                            float* sums, Prefetch&, Ahead ahead) const {
  for_dtype(source.dtype)
      .correlate({source.origin, target.origin, source.step, target.step, planes, sums, nullptr,
                  down_.axis.size, across_.axis.size, part.target, ahead});
}

}  // namespace fastdw::cpu
