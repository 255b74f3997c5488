// Cuts planes into parts for the streaming kernels: 3x3 filters with a padding of one.
#pragma once

#include "cpu/plane_filter.h"
#include "cpu/stencil.h"

namespace fastdw::cpu {

class PlaneStream : public PlaneFilter {
 public:
  PlaneStream(const Kernels& kernels, const Geometry& geometry, bool backward, Index part_floats);

  Index steps(const Part&) const override { return 0; }
  bool overruns() const override { return false; }
  void convolve(const Part& part, Index planes, Planes source, Planes target, const float* filter,
                const float* bias, Prefetch& prefetch, Ahead ahead) const override;
  void correlate(const Part& part, Index planes, Planes source, Planes target, float* sums,
                 Prefetch& prefetch, Ahead ahead) const override;

  // Any whole rows make a part too, which has no share.
  Part part(Range target) const;

  static bool covers(const Kernels& kernels, const Geometry& geometry);

 private:
  const StreamKernels& for_dtype(Dtype dtype) const;

  const Kernels& kernels_;
  const Index stride_;
  const bool backward_;
  const Reach down_, across_;
};

}  // namespace fastdw::cpu
