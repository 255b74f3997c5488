// One depthwise pass over the planes of a tensor, with lanes along their width. The backward is a
// convolution too, from the output gradient to the input's. Offsets count from a plane's start.
#pragma once

#include <memory>
#include <vector>

#include "cpu/lookahead.h"
#include "cpu/sizes.h"

namespace fastdw::cpu {

// What a thread takes at a time, of one plane or of several: the size of a first-level cache.
constexpr Index kPartFloats = 8 << 10;

// How far ahead streaming kernels fetch. From memory, half of this is a tenth slower.
constexpr Index kAheadFloats = 2 << 10;

// A few planes. `origin` is where element 0 of the first would lie. Only the streaming kernels take
// anything but floats.
struct Planes {
  float* origin;
  Index step;
  Dtype dtype = Dtype::kFloat32;

  Planes moved(Index elements) const {
    char* const address = reinterpret_cast<char*>(origin) + elements * element_size(dtype);
    return {reinterpret_cast<float*>(address), step, dtype};
  }
  Planes from(Index plane) const { return moved(plane * step); }
};

class PlaneFilter {
 public:
  // A cache-sized piece of a plane. Kernels read up to a vector beyond each end of both ranges.
  struct Part {
    Range target, source;
    Index share_end;  // The sources from `source.begin` to here belong to this part alone.
    Range runs;
  };

  virtual ~PlaneFilter() = default;

  const std::vector<Part>& parts() const { return parts_; }
  // How often the kernels fetch from a list, in this part of one plane. If never, they go in the
  // order of memory and fetch what lies `Ahead`.
  virtual Index steps(const Part& part) const = 0;
  bool streams() const { return steps(parts_[0]) == 0; }
  // Whether stores run past the end of a part.
  virtual bool overruns() const = 0;

  // target = bias + source * filter, where `filter` holds the taps of each plane.
  virtual void convolve(const Part& part, Index planes, Planes source, Planes target,
                        const float* filter, const float* bias, Prefetch& prefetch,
                        Ahead ahead) const = 0;
  // sums += source * target, where `sums` holds a vector for each tap of each plane. Backward only.
  virtual void correlate(const Part& part, Index planes, Planes source, Planes target, float* sums,
                         Prefetch& prefetch, Ahead ahead) const = 0;

 protected:
  // Ends the planning: the parts' shares then cover a source plane of this size.
  void share_out(Index size) {
    parts_.front().source.begin = 0;
    for (auto part = parts_.rbegin(); part != parts_.rend(); size = part++->source.begin) {
      part->share_end = size;
      part->source.end = std::max(part->source.end, size);
    }
  }

  std::vector<Part> parts_;
};

// The best one for a geometry that either covers. Parts hold about this many targets.
std::unique_ptr<const PlaneFilter> plane_filter(const Kernels& kernels, const Geometry& geometry,
                                                bool backward, Index part_floats);

}  // namespace fastdw::cpu
