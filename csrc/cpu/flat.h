// A tensor as one run of elements, and windows onto its planes.
#pragma once

#include <cstring>

#include "cpu/memory.h"
#include "cpu/plane_filter.h"
#include "cpu/sizes.h"

namespace fastdw::cpu {

// Converts `count` elements, from element `first` of a tensor on, to floats or from them. The
// floats need room for a whole number of vectors.
inline void move_flat(const Kernels& kernels, const TransferKernels& move, Dtype dtype,
                      const void* tensor, Index first, Index count, float* floats) {
  char* const data = static_cast<char*>(const_cast<void*>(tensor)) + first * element_size(dtype);
  move[static_cast<int>(dtype)]({data, 0, 1, floats, 0, kernels.lanes, 1, count});
}

// The same elements of some consecutive planes.
struct Span {
  Range planes, elements;
};

// Runs an elementwise kernel on a span, and touches nothing past its end.
inline void map_flat(const Kernels& kernels, MapKernel kernel, const Span& span, Planes target,
                     Planes source, Planes other = {}) {
  const Index lanes = kernels.lanes, first = span.elements.begin;
  const Index count = (length(span.planes) - 1) * target.step + length(span.elements);
  const Index tail = count % lanes, whole = count - tail;
  const auto run = [&](float* to, float* from, float* with, Index vectors) {
    kernel({{to, 0, lanes, 0},
            {from, 0, lanes, 0},
            {other.origin ? with : nullptr, 0, other.origin ? lanes : 0, 0},
            1,
            vectors});
  };
  float *const to = target.origin + first, *const from = source.origin + first;
  float* const with = other.origin ? other.origin + first : from;
  run(to, from, with, whole / lanes);
  if (tail == 0) return;
  float last[2][kLineFloats] = {};
  std::copy_n(from + whole, tail, last[0]);
  std::copy_n(with + whole, tail, last[1]);
  run(last[0], last[0], last[1], 1);
  std::copy_n(last[0], tail, to + whole);
}

// A span as floats, or if `raw` in its own dtype, with a vector of readable slack at each end: the
// tensor's own memory where that will do, and scratch otherwise. A raw one is written in place.
class PlaneWindow {
 public:
  PlaneWindow(const Kernels& kernels, Dtype dtype, const void* data, Index planes, Index plane,
              bool raw)
      : kernels_(kernels),
        dtype_(dtype),
        seen_(raw ? dtype : Dtype::kFloat32),
        data_(data),
        size_(planes * plane),
        plane_(plane) {}

  Planes read(const Span& span) {
    const Range range = flatten(span);
    const Planes planes =
        open(span, range.begin < kernels_.lanes || range.end + kernels_.lanes > size_);
    if (seen_ != dtype_) {
      move(kernels_.stage);
    } else if (staged_) {
      std::memcpy(staged_, address(0, range.begin), length(range) * element_size(dtype_));
    }
    return planes;
  }

  // Opens a span for writing. With `overruns`, its slack will be written too.
  Planes open(const Span& span, bool overruns) {
    range_ = flatten(span);
    staged_ = nullptr;
    float* begin = reinterpret_cast<float*>(const_cast<char*>(address(0, range_.begin)));
    if (overruns || seen_ != dtype_) {
      begin = staged_ = scratch_.reserve(length(range_) + 2 * kernels_.lanes) + kernels_.lanes;
    }
    return Planes{begin, plane_, seen_}.moved(-span.elements.begin);
  }

  // Room for a span that will never be written to the tensor.
  Planes scratch(const Span& span) { return open(span, true); }

  void write() { move(kernels_.unstage); }

  void expect(const Span& span, Lookahead& lookahead) const {
    const Index size = element_size(dtype_);
    lookahead.add({address(span.planes.begin, span.elements.begin), length(span.elements) * size,
                   plane_ * size, length(span.planes)});
  }

  const char* address(Index plane, Index element = 0) const {
    return static_cast<const char*>(data_) + (plane * plane_ + element) * element_size(dtype_);
  }

  // What a kernel should fetch while at the origin of a span. One that is taken `whole`, ahead of
  // the kernel, needs all of the next.
  const char* ahead(const Span& span, bool whole) const {
    const Index lead = kAheadFloats * Index{sizeof(float)} / element_size(dtype_);
    return address(span.planes.begin, whole || seen_ != dtype_ ? length(flatten(span)) : lead);
  }

 private:
  Range flatten(const Span& span) const {
    return {span.planes.begin * plane_ + span.elements.begin,
            (span.planes.end - 1) * plane_ + span.elements.end};
  }

  void move(const TransferKernels& direction) {
    if (staged_)
      move_flat(kernels_, direction, dtype_, data_, range_.begin, length(range_), staged_);
  }

  const Kernels& kernels_;
  const Dtype dtype_, seen_;
  const void* const data_;
  const Index size_, plane_;
  Buffer scratch_;
  Range range_{};
  float* staged_ = nullptr;
};

inline PlaneWindow input_window(const Kernels& kernels, const Geometry& g, const void* data,
                                bool raw = false) {
  return {kernels, g.dtype, data, g.batch * g.channels, g.height.size * g.width.size, raw};
}

inline PlaneWindow output_window(const Kernels& kernels, const Geometry& g, const void* data,
                                 bool raw = false) {
  return {kernels, g.dtype, data, g.batch * g.channels, g.height.out * g.width.out, raw};
}

// Some planes after an activation: in the window's scratch, unless there is none.
inline Planes activated(const Kernels& kernels, Activation activation, const Span& span,
                        Planes values, PlaneWindow& window) {
  if (activation == Activation::kIdentity) return values;
  const Planes result = window.scratch(span);
  map_flat(kernels, kernels.activate[0][static_cast<int>(activation)], span, result, values);
  return result;
}

}  // namespace fastdw::cpu
