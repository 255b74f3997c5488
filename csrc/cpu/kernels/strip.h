// The heart of both depthwise kernels. A *strip* of kLength target vectors stays in registers.
// For each line of the filter, kTaps filter vectors join it, and kLength + kTaps - 1 source vectors
// stream past, each loaded once: 13 loads for 24 multiply-adds at 3 taps and a length of 8, and 21
// for 56 at 7 taps. The weight gradient is the same loop with the sums in the filter's registers.
// Padding along the strip is skipped, never multiplied.
#pragma once

#include "cpu/kernels/vector.h"

namespace fastdw::cpu::FASTDW_ISA {

// Registers hold the strip, the taps and one source vector.
constexpr int strip_length(int taps) {
  const int room = kRegisters - taps - 1;
  return room < kMaxStripLength ? room : kMaxStripLength;
}

static_assert(strip_length(kMaxStripTaps) >= kShortStrip);

enum class Into { kTarget, kFilter };

// Where a strip's operands lie, and the steps along it and from one filter line to the next.
struct StripOperands {
  const float* source;
  float *target, *filter;
  Index source_step, target_step, filter_step;
  Index lines, source_line, filter_line;
  unsigned inside;  // Bit i says whether source i exists.
};

// Evenly spaced addresses, taken in order. An x86 operand adds one step for free, so the pointer
// itself moves only at every other. Both are hidden from the optimiser, as in `advance`.
template <class T>
struct Walk {
  T* pointer;
  Index step;

  FASTDW_INLINE T* operator[](int i) {
    asm("" : "+r"(pointer), "+r"(step));
    if (i > 0 && i % 2 == 0) advance(pointer, 2 * step);
    return pointer + i % 2 * step;
  }
};

// What is known of a strip ahead: the sources that exist, and its number of lines unless zero.
template <unsigned kSources, int kLineCount>
struct Known {
  static constexpr unsigned kInside = kSources;
  static constexpr int kLines = kLineCount;
};

// Calls body(Known). Short filters have too little arithmetic to hide a test for each load, and 3x3
// even a loop.
template <int kTaps, int kLength, class Body>
FASTDW_INLINE void with_known(unsigned inside, Index lines, Body body) {
  if constexpr (kTaps <= 3 && kLength > 3) {
    constexpr unsigned kMiddle = (1u << (kLength + kTaps - 2)) - 2;
    if (__builtin_expect((inside & kMiddle) == kMiddle, 1)) {
      if constexpr (kTaps < 3) {
        return body(Known<kMiddle, 0>{});
      } else if (lines == 3) {
        return body(Known<kMiddle, 3>{});
      }
    }
  }
  body(Known<0, 0>{});
}

// `Lanes` says what a lane is: how to load a tap, and which lanes of a line count.
template <Into kInto, int kTaps, unsigned kInside, int kLength, class Lanes>
FASTDW_INLINE void filter_line(Vector (&strip)[kLength], StripOperands& o, Lanes& lanes) {
  Walk<const float> source = {o.source, o.source_step};
  Walk<float> filter = {o.filter, o.filter_step};
  Vector taps[kTaps] = {};
  if constexpr (kInto == Into::kTarget) {
    FASTDW_UNROLL
    for (int t = 0; t < kTaps; ++t) taps[t] = Lanes::tap(filter[t]);
  }
  asm volatile("" : "+r"(o.inside));  // Keeps the tests from being hoisted into a register each.
  FASTDW_UNROLL
  for (int i = 0; i < kLength + kTaps - 1; ++i) {
    const float* const from = source[i];
    if (!(kInside >> i & 1) && __builtin_expect(!(o.inside & 1u << i), 0)) continue;
    const Vector value = kInto == Into::kTarget ? lanes.keep(load(from)) : load(from);
    FASTDW_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      if (i - t < 0 || i - t >= kLength) continue;
      if constexpr (kInto == Into::kTarget) {
        strip[i - t] = multiply_add(value, taps[t], strip[i - t]);
      } else {
        taps[t] = multiply_add(value, strip[i - t], taps[t]);
      }
    }
  }
  if constexpr (kInto == Into::kFilter) {
    FASTDW_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      float* const sum = filter[t];
      store(sum, load(sum) + lanes.keep(taps[t]));
    }
  }
  advance(o.source, o.source_line);
  advance(o.filter, o.filter_line);
  lanes.next_line();
}

// A target starts from its own values with `accumulate`, and otherwise from `start`.
template <Into kInto, int kTaps, int kLength, class Known, class Lanes>
FASTDW_INLINE void run_strip(Known, StripOperands o, Lanes lanes, bool accumulate, Vector start) {
  Vector strip[kLength];
  Walk<float> before = {o.target, o.target_step}, after = before;
  if (kInto == Into::kFilter || accumulate) {
    FASTDW_UNROLL
    for (int i = 0; i < kLength; ++i) strip[i] = load(before[i]);
  } else {
    FASTDW_UNROLL
    for (int i = 0; i < kLength; ++i) strip[i] = start;
  }
  if constexpr (Known::kLines > 0) {
    FASTDW_UNROLL
    for (int line = 0; line < Known::kLines; ++line)
      filter_line<kInto, kTaps, Known::kInside>(strip, o, lanes);
  } else {
    for (; o.lines > 0; --o.lines) filter_line<kInto, kTaps, Known::kInside>(strip, o, lanes);
  }
  if constexpr (kInto == Into::kTarget) {
    FASTDW_UNROLL
    for (int i = 0; i < kLength; ++i) store(after[i], strip[i]);
  }
}

}  // namespace fastdw::cpu::FASTDW_ISA
