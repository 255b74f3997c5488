// The planar kernels for 3x3 filters with a padding of one. They keep the nine taps in registers
// and go through a plane in the order of memory.
//
// At a stride of one, a plane is one long row, so any width fills the lanes. The three rows under a
// vector are summed once for each filter column, and the outer sums then move over by a lane: 3
// loads for 9 multiply-adds. At a stride of two, each row is taken apart into even and odd columns.
#pragma once

#include "cpu/kernels/transpose.h"

namespace fastdw::cpu::FASTDW_ISA {

using Integers = std::int32_t __attribute__((vector_size(4 * kLanes)));

// Lane i of the result is lane kFirst + i * kStep of the two vectors side by side.
template <int kFirst, int kStep = 1, int... kLane>
FASTDW_INLINE Vector slice(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
  return pick<kFirst + kLane * kStep...>(a, b);
}

template <int kFirst, int... kLane>
FASTDW_INLINE Vector interleave(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
  return pick<kFirst + kLane / 2 + kLane % 2 * kLanes...>(a, b);
}

template <int... kLane>
FASTDW_INLINE Integers lane_numbers(std::integer_sequence<int, kLane...>) {
  return Integers{kLane...};
}

FASTDW_INLINE Integers lanes_below(Index count) {
  return lane_numbers(EachLane()) < static_cast<int>(count < 0        ? 0
                                                     : count < kLanes ? count
                                                                      : kLanes);
}

FASTDW_INLINE Vector where(Integers mask, Vector values) { return mask ? values : Vector{}; }

// Stores a vector at element `at`, but nothing from element `end` on.
template <class T>
FASTDW_INLINE void store_before(T* plane, Index at, Index end, Vector values) {
  if (__builtin_expect(at + kLanes <= end, 1)) return store(plane + at, values);
  if (at < end) store_first(plane + at, end - at, values);
}

// The column of each lane, as a vector moves through a plane.
struct Columns {
  Integers now;
  int width, step;

  FASTDW_INLINE Columns(Index first, Index count) : width(count), step(kLanes % width) {
    for (int lane = 0, column = first % count; lane < kLanes; ++lane, ++column)
      now[lane] = column = column == width ? 0 : column;
  }

  // What lies to the left of each lane of `here`, and to its right, or zero beyond the row.
  FASTDW_INLINE Vector left(Vector before, Vector here) const {
    return where(now != 0, slice<kLanes - 1>(before, here, EachLane()));
  }
  FASTDW_INLINE Vector right(Vector here, Vector after) const {
    return where(now != width - 1, slice<1>(here, after, EachLane()));
  }
  FASTDW_INLINE void advance() {
    const Words moved = (Words)now + step, wrapped = moved - width;
    now = (Integers)(wrapped < moved ? wrapped : moved);
  }
};

FASTDW_INLINE Ahead past(Ahead ahead, Index sources, Index targets) {
  return {ahead.source + sources * ahead.size, ahead.target + targets * ahead.size, ahead.size};
}

// Fetches some bytes, which are no more than so many vectors, and moves past them.
template <int kVectors>
FASTDW_INLINE void fetch(const char*& next, Index bytes) {
  constexpr int kLines = (kVectors * kLanes + kLineFloats - 1) / kLineFloats;
  FASTDW_UNROLL
  for (int line = 0; line < kLines; ++line) __builtin_prefetch(next + line * kLineBytes, 0, 3);
  next += bytes;
}

// The same for both operands of a kernel, at each of its steps.
template <int kSources, int kTargets>
struct Fetcher {
  Ahead ahead;
  Index sources, targets;  // For each step.

  FASTDW_INLINE void step() {
    fetch<kSources>(ahead.source, sources * ahead.size);
    fetch<kTargets>(ahead.target, targets * ahead.size);
  }
};

using Nine = Vector[3][3];

// Calls body(source, target, ahead, nine, bias) on each plane. The nine are its taps, or sums for
// them.
template <class T, bool kSums, class Body>
FASTDW_INLINE void for_planes(const Stream& s, Body body) {
  for (Index plane = 0; plane < s.planes; ++plane) {
    float* const filter = s.filter + plane * 9 * (kSums ? kLanes : 1);
    Nine nine = {};
    FASTDW_UNROLL
    for (int tap = 0; tap < 9 && !kSums; ++tap) nine[tap / 3][tap % 3] = broadcast(filter[tap]);
    const Index source = plane * s.source_plane, target = plane * s.target_plane;
    body(as<T>(s.source) + source, as<T>(s.target) + target, past(s.ahead, source, target), nine,
         broadcast(s.bias ? s.bias[plane] : 0.0f));
    FASTDW_UNROLL
    for (int tap = 0; tap < 9 && kSums; ++tap)
      store(filter + tap * kLanes, load(filter + tap * kLanes) + nine[tap / 3][tap % 3]);
  }
}

template <class T, bool kReversed>
void stream_convolve(const Stream& arguments) {
  const Stream s = arguments;
  const Index width = s.width, size = s.height * width, begin = s.targets.begin;
  const Columns first(begin, width);
  struct Sums {
    Vector of[3];
  };
  for_planes<T, false>(s, [&](const T* source, T* target, Ahead ahead, Nine& taps,
                              Vector bias) FASTDW_INLINE_LAMBDA {
    const auto sums_at = [&](Index at) FASTDW_INLINE_LAMBDA {
      Vector rows[3] = {{}, load(source + at), {}};
      if (__builtin_expect(at >= width, 1)) {
        rows[0] = load(source + at - width);
      } else if (at + kLanes > width) {
        rows[0] = where(~lanes_below(width - at), load(source + at - width));
      }
      if (__builtin_expect(at + width + kLanes <= size, 1)) {
        rows[2] = load(source + at + width);
      } else if (at + width < size) {
        rows[2] = where(lanes_below(size - width - at), load(source + at + width));
      }
      Sums sums = {{{}, bias, {}}};
      FASTDW_UNROLL
      for (int tap = 0; tap < 9; ++tap) {
        const int from = kReversed ? 8 - tap : tap;
        sums.of[tap % 3] =
            multiply_add(held(rows[tap / 3]), taps[from / 3][from % 3], sums.of[tap % 3]);
      }
      return sums;
    };
    Columns columns = first;
    Vector before = first.now[0] ? sums_at(begin - kLanes).of[0] : Vector{};
    Sums here = sums_at(begin);
    const auto result = [&](Vector after) FASTDW_INLINE_LAMBDA {
      return here.of[1] + (columns.left(before, here.of[0]) + columns.right(here.of[2], after));
    };
    Fetcher<1, 1> fetcher = {past(ahead, begin, begin), kLanes, kLanes};
    Index at = begin;
    for (; at + kLanes <= s.targets.end; at += kLanes, columns.advance()) {
      fetcher.step();
      const Sums next = sums_at(at + kLanes);
      store(target + at, result(next.of[2]));
      before = here.of[0], here = next;
    }
    fetcher.step();
    store_before(target, at, s.targets.end, result(Vector{}));
  });
}

// The source is the output gradient. The targets are whole rows of the input.
template <class T>
void stream_correlate(const Stream& arguments) {
  const Stream s = arguments;
  const Index width = s.width, size = s.height * width, end = s.targets.end;
  const Index inner_end = (end < size - width ? end : size - width) - kLanes;
  const Columns first(0, width);
  for_planes<T, true>(
      s, [&](const T* source, T* target, Ahead ahead, Nine& sums, Vector) FASTDW_INLINE_LAMBDA {
        Columns columns = first;
        Fetcher<1, 1> fetcher = {past(ahead, s.targets.begin, s.targets.begin), kLanes, kLanes};
        Vector before = {}, here = load(target + s.targets.begin);
        for (Index at = s.targets.begin; at < end; at += kLanes, columns.advance()) {
          fetcher.step();
          const Vector after = load(target + (at + kLanes < end ? at + kLanes : at));
          const Vector inputs[3] = {columns.left(before, here), here, columns.right(here, after)};
          before = here, here = after;
          // Lanes that do not count must be zero in both factors, either of which may hold a NaN.
          const auto add = [&](int row, auto keep) FASTDW_INLINE_LAMBDA {
            const Vector grad = held(keep(load(source + at + (1 - row) * width)));
            FASTDW_UNROLL
            for (int x = 0; x < 3; ++x)
              sums[row][x] = multiply_add(grad, keep(inputs[x]), sums[row][x]);
          };
          const auto add_lanes = [&](int row, Integers mask) FASTDW_INLINE_LAMBDA {
            add(row, [&](Vector values) FASTDW_INLINE_LAMBDA { return where(mask, values); });
          };
          if (__builtin_expect(at >= width && at <= inner_end, 1)) {
            FASTDW_UNROLL
            for (int row = 0; row < 3; ++row)
              add(row, [](Vector values) FASTDW_INLINE_LAMBDA { return values; });
          } else {
            const Integers own = lanes_below(end - at);
            if (at + width < size) add_lanes(0, lanes_below(inner_end + kLanes - at));
            add_lanes(1, own);
            if (at + kLanes > width) add_lanes(2, own & ~lanes_below(width - at));
          }
        }
      });
}

// At a stride of two, the targets are whole rows. Kernels go down one vector of outputs at a time.
// The last comes first, so that the others overwrite what it stores past the end of each row.
struct Column {
  Index x;
  Index second;       // Where the second vector of inputs lies, or the first if there is only one.
  Integers masks[3];  // The outputs whose left, middle and right inputs are in the row.
};

FASTDW_INLINE Index mean_column(Index outputs) {
  const Index columns = (outputs + kLanes - 1) / kLanes;
  return (outputs + columns - 1) / columns;
}

template <class Body>
FASTDW_INLINE void for_columns(Index width, Body body) {
  const Index outputs = (width + 1) / 2;
  for (Index x = (outputs - 1) / kLanes * kLanes; x >= 0; x -= kLanes) {
    const Integers own = lanes_below(outputs - x);
    body(Column{x,
                width - 2 * x > kLanes ? kLanes : 0,
                {own & ~lanes_below(1 - x), own, lanes_below(width / 2 - x)}});
  }
}

// A vector whose last lane is the element before `at`. A broadcast crosses no cache line.
FASTDW_INLINE Vector ending_before(const float* at) { return broadcast(at[-1]); }

template <class T>
FASTDW_INLINE Vector ending_before(const T* at) {
  return load(at - kLanes);
}

// The left, middle and right input of each output in a row.
struct Inputs {
  Vector at[3];
};

template <class T>
FASTDW_INLINE Inputs inputs_of(const Column& column, const T* row) {
  const Vector a = held(load(row)), b = held(load(row + column.second));
  const Vector odd = slice<1, 2>(a, b, EachLane());
  return {{where(column.masks[0], slice<kLanes - 1>(ending_before(row), odd, EachLane())),
           where(column.masks[1], slice<0, 2>(a, b, EachLane())), where(column.masks[2], odd)}};
}

template <class T>
void stream_convolve_down(const Stream& arguments) {
  const Stream s = arguments;
  const Index width = s.width, outputs = (width + 1) / 2, first = s.targets.begin / outputs * 2;
  const Index each = mean_column(outputs);
  for_planes<T, false>(s, [&](const T* source, T* target, Ahead ahead, Nine& taps,
                              Vector bias) FASTDW_INLINE_LAMBDA {
    Fetcher<sizeof(T), 1> fetcher = {past(ahead, first * width, s.targets.begin), 4 * each, each};
    for_columns(width, [&](const Column& column) FASTDW_INLINE_LAMBDA {
      const auto add = [&](int y, const Inputs& inputs, Vector sum) FASTDW_INLINE_LAMBDA {
        FASTDW_UNROLL
        for (int x = 0; x < 3; ++x) sum = multiply_add(inputs.at[x], taps[y][x], sum);
        return sum;
      };
      const T* row = source + first * width + 2 * column.x;
      Vector above = first > 0 ? add(0, inputs_of(column, row - width), bias) : bias;
      for (Index at = s.targets.begin + column.x, y = first + 1; at < s.targets.end;
           at += outputs, y += 2, row += 2 * width) {
        fetcher.step();
        Vector sum = add(1, inputs_of(column, row), above);
        if (__builtin_expect(y < s.height, 1)) {
          const Inputs below = inputs_of(column, row + width);
          sum = add(2, below, sum), above = add(0, below, bias);
        }
        store_before(target, at, s.targets.end, sum);
      }
    });
  });
}

// In the backward, each output row has an even input row and an odd one, which it shares with the
// next. The targets begin at an even row.
template <class T>
void stream_convolve_up(const Stream& arguments) {
  const Stream s = arguments;
  const Index width = s.width, outputs = (width + 1) / 2, end = s.targets.end;
  const Index first = s.targets.begin / width / 2 * outputs, last = (s.height - 1) * width;
  const Index each = mean_column(outputs);
  for_planes<T, false>(
      s, [&](const T* source, T* target, Ahead ahead, Nine& taps, Vector) FASTDW_INLINE_LAMBDA {
        Fetcher<1, sizeof(T)> fetcher = {past(ahead, first, s.targets.begin), each, 4 * each};
        for_columns(width, [&](const Column& column) FASTDW_INLINE_LAMBDA {
          const Integers has_next = lanes_below(outputs - 1 - column.x);
          struct Pair {
            Vector even, odd;
          };
          const Pair zeros = {Vector{}, Vector{}};
          const auto read = [&](const T* grad) FASTDW_INLINE_LAMBDA {
            return Pair{held(load(grad)), where(has_next, load(grad + 1))};
          };
          const auto add = [&](int y, Pair grad, Pair sums) FASTDW_INLINE_LAMBDA {
            return Pair{
                multiply_add(grad.even, taps[y][1], sums.even),
                multiply_add(grad.odd, taps[y][0], multiply_add(grad.even, taps[y][2], sums.odd))};
          };
          const auto write = [&](Index at, Pair sums) FASTDW_INLINE_LAMBDA {
            store_before(target, at, end, interleave<0>(sums.even, sums.odd, EachLane()));
            if (column.second)
              store_before(target, at + kLanes, end,
                           interleave<kLanes / 2>(sums.even, sums.odd, EachLane()));
          };
          const T* row = source + first + column.x;
          Pair grad = read(row);
          for (Index at = s.targets.begin + 2 * column.x; at < end; at += 2 * width) {
            fetcher.step();
            write(at, add(1, grad, zeros));
            Pair sums = add(2, grad, zeros);
            if (__builtin_expect(at + width < last, 1))
              sums = add(0, grad = read(row += outputs), sums);
            write(at + width, sums);
          }
        });
      });
}

template <class T>
void stream_correlate_up(const Stream& arguments) {
  const Stream s = arguments;
  const Index width = s.width, outputs = (width + 1) / 2, end = s.targets.end;
  const Index first = s.targets.begin / width / 2 * outputs, last = (s.height - 1) * width;
  const Index each = mean_column(outputs);
  for_planes<T, true>(
      s, [&](const T* source, T* target, Ahead ahead, Nine& sums, Vector) FASTDW_INLINE_LAMBDA {
        Fetcher<1, sizeof(T)> fetcher = {past(ahead, first, s.targets.begin), each, 4 * each};
        for_columns(width, [&](const Column& column) FASTDW_INLINE_LAMBDA {
          const auto add = [&](int y, const Inputs& inputs, Vector grad) FASTDW_INLINE_LAMBDA {
            FASTDW_UNROLL
            for (int x = 0; x < 3; ++x) sums[y][x] = multiply_add(inputs.at[x], grad, sums[y][x]);
          };
          const T* row = source + first + column.x;
          Vector grad = where(column.masks[1], load(row));
          for (Index at = s.targets.begin + 2 * column.x; at < end; at += 2 * width) {
            fetcher.step();
            add(1, inputs_of(column, target + at), grad);
            if (__builtin_expect(at + width >= end, 0)) break;
            const Inputs below = inputs_of(column, target + at + width);
            add(2, below, grad);
            if (__builtin_expect(at + width < last, 1))
              add(0, below, grad = where(column.masks[1], load(row += outputs)));
          }
        });
      });
}

// With fewer lanes, strips or blocks are faster.
template <Dtype kDtype, class T>
constexpr void add_streams(Kernels& k) {
  auto& streams = k.streams[static_cast<int>(kDtype)];
  if constexpr (kLanes >= 16)
    streams[0] = {{stream_convolve<T, false>, stream_convolve<T, true>}, stream_correlate<T>};
  if constexpr (kLanes >= 8)
    streams[1] = {{stream_convolve_down<T>, stream_convolve_up<T>}, stream_correlate_up<T>};
}

}  // namespace fastdw::cpu::FASTDW_ISA
