#include "cpu/plane_stencil.h"
#include "cpu/plane_stream.h"

namespace fastdw::cpu {

std::unique_ptr<const PlaneFilter> plane_filter(const Kernels& kernels, const Geometry& g,
                                                bool backward, Index part_floats) {
  if (PlaneStream::covers(kernels, g))
    return std::make_unique<PlaneStream>(kernels, g, backward, part_floats);
  return std::make_unique<PlaneStencil>(kernels, g, backward, part_floats);
}

}  // namespace fastdw::cpu
