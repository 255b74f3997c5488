// Moves pixels between a tensor and fp32 blocks: the only code that knows dtypes and layouts.
// Adjacent channels cost a load and a store for each block. Adjacent pixels go through register
// transposes, about two cycles a block. Anything else moves one element at a time.
#pragma once

#include "cpu/kernels/transpose.h"

namespace fastdw::cpu::FASTDW_ISA {

template <bool kStage, class T>
FASTDW_INLINE void move_block(T* tensor, float* staged) {
  if constexpr (kStage) {
    store(staged, load(tensor));
  } else {
    store(tensor, load(staged));
  }
}

template <bool kStage, class T>
FASTDW_INLINE void move_elements(T* tensor, Index step, Index count, float* staged) {
  T elements[kLanes] = {};
  if constexpr (kStage) {
    FASTDW_UNROLL
    for (int i = 0; i < kLanes; ++i, advance(tensor, step)) {
      if (i < count) elements[i] = load_bits<T>(tensor);
    }
    move_block<true>(elements, staged);
  } else {
    move_block<false>(elements, staged);
    FASTDW_UNROLL
    for (int i = 0; i < kLanes; ++i, advance(tensor, step)) {
      if (i < count) *tensor = elements[i];
    }
  }
}

template <bool kStage, class T>
void move_adjacent_channels(const Transfer t) {
  const Index blocks = t.channels / kLanes, tail = t.channels % kLanes;
  for (Index pixel = 0; pixel < t.pixels; ++pixel) {
    T* tensor = static_cast<T*>(t.tensor) + pixel * t.tensor_pixel;
    float* staged = t.staged + pixel * t.staged_pixel;
    for (Index block = 0; block < blocks; ++block, tensor += kLanes, staged += t.staged_block) {
      move_block<kStage>(tensor, staged);
    }
    if (tail == 0) continue;
    // A whole vector will do if its spare lanes fall inside the run, and a store's are then
    // replaced.
    if ((kStage || t.tensor_pixel == t.channels) &&
        (t.pixels - 1 - pixel) * t.tensor_pixel >= kLanes) {
      move_block<kStage>(tensor, staged);
    } else if constexpr (kStage) {
      store(staged, load_first(tensor, tail));
    } else {
      store_first(tensor, tail, load(staged));
    }
  }
}

template <bool kStage, class T>
void move_scattered(const Transfer t) {
  const Index blocks = t.channels / kLanes, tail = t.channels % kLanes;
  for (Index pixel = 0; pixel < t.pixels; ++pixel) {
    T* tensor = static_cast<T*>(t.tensor) + pixel * t.tensor_pixel;
    float* staged = t.staged + pixel * t.staged_pixel;
    for (Index block = 0; block < blocks; ++block, staged += t.staged_block) {
      move_elements<kStage>(tensor, t.tensor_channel, kLanes, staged);
      tensor += kLanes * t.tensor_channel;
    }
    if (tail > 0) move_elements<kStage>(tensor, t.tensor_channel, tail, staged);
  }
}

// Takes `count` planes. The last square overlaps the one before it, unless they are too kShort.
template <bool kStage, bool kShort, class T>
FASTDW_INLINE void move_planes(const Transfer& t, T* planes, Index count, float* blocks) {
  for (Index next = 0; next < t.pixels; next += kLanes) {
    const Index pixel = kShort || next + kLanes <= t.pixels ? next : t.pixels - kLanes;
    T* plane = planes + pixel;
    float* block = blocks + pixel * t.staged_pixel;
    Vector square[kLanes] = {};
    FASTDW_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if constexpr (kStage) {
        if (i < count) square[i] = kShort ? load_first(plane, t.pixels) : load(plane);
        advance(plane, t.tensor_channel);
      } else {
        if (!kShort || i < t.pixels) square[i] = load(block);
        advance(block, t.staged_pixel);
      }
    }
    transpose(square);
    FASTDW_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const Vector values = square[transposed_row(i)];
      if constexpr (kStage) {
        if (!kShort || i < t.pixels) store(block, values);
        advance(block, t.staged_pixel);
      } else {
        if (i < count) kShort ? store_first(plane, t.pixels, values) : store(plane, values);
        advance(plane, t.tensor_channel);
      }
    }
  }
}

template <bool kStage, class T>
void transfer(const Transfer& arguments) {
  const Transfer t = arguments;
  if (t.tensor_channel == 1) return move_adjacent_channels<kStage, T>(t);
  constexpr bool kMasks = kLanes == 16;
  if (t.tensor_pixel != 1 || t.pixels < (kMasks ? 2 : kLanes)) return move_scattered<kStage, T>(t);
  for (Index channel = 0; channel < t.channels; channel += kLanes) {
    T* tensor = static_cast<T*>(t.tensor) + channel * t.tensor_channel;
    float* staged = t.staged + channel / kLanes * t.staged_block;
    const Index count = t.channels - channel < kLanes ? t.channels - channel : kLanes;
    if (kMasks && t.pixels < kLanes) {
      move_planes<kStage, true>(t, tensor, count, staged);
    } else if (count == kLanes) {
      move_planes<kStage, false>(t, tensor, kLanes, staged);
    } else {
      move_planes<kStage, false>(t, tensor, count, staged);
    }
  }
}

}  // namespace fastdw::cpu::FASTDW_ISA
