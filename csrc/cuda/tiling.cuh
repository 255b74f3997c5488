// How the tiled kernels divide a problem. The planner fills in these structs.
//
//   slice  the channels that one block stays on
//   tile   what a block computes in one step: some images x its slice x some rows x some columns
//   patch  what one thread computes in one step: kVec channels x a few rows x a few columns
//   window the source elements that a patch or a tile reads
//   lane   a thread's place along the slice; threads at the same pixels form a group
#pragma once

#include "elements.cuh"

namespace fastdw {

// Divides numbers below 2^31 with one multiplication.
struct Divisor {
  int value;
  u32 magic;
  int shift;

  // Returns number % value and leaves number / value.
  FASTDW_INLINE int split(int& number) const {
    const int quotient = (multiply_high(number, magic) + number) >> shift;
    const int remainder = number - quotient * value;
    number = quotient;
    return remainder;
  }
};

// One spatial axis of a patch. Output o and input i meet at tap t where
// i = o * kStride + t * kDilation - kPadding. A forward patch owns outputs and reads a window of
// inputs; a backward patch owns inputs and reads a window of output gradients.
// The window of patch n starts at n * kStep + kOffset. Where one patch spans a whole short axis,
// the planner cuts the window to exactly that axis (kExact), so padding costs nothing.
template <bool kBackward, int kTaps_, int kStride, int kDilation, int kPadding, int kPatch_,
          int kOffset_, int kWindow_, bool kExact_>
struct Axis {
  static_assert(!kBackward || kPatch_ % kStride == 0);
  static constexpr int kTaps = kTaps_, kPatch = kPatch_, kOffset = kOffset_, kWindow = kWindow_;
  static constexpr int kStep = kBackward ? kPatch / kStride : kPatch * kStride;
  static constexpr int kReach = (kTaps - 1) * kDilation;
  static constexpr bool kExact = kExact_;

  // The patch position that a window position meets at a tap, or -1.
  // It has no branch: with one, a strided patch takes a minute to compile.
  static FASTDW_INLINE constexpr int owner(int position, int tap) {
    const int source = position + kOffset, shift = tap * kDilation - kPadding;
    const u32 at = kBackward ? source * kStride + shift : source - shift;
    constexpr u32 kUnit = kBackward ? 1 : kStride;
    return (at % kUnit == 0) & (at < kPatch * kUnit) ? int(at / kUnit) : -1;
  }

  // No window position before `first` or after `last` meets this patch position.
  static FASTDW_INLINE constexpr int first(int owned) {
    return bound(owned, !kBackward ? 0 : kReach);
  }
  static FASTDW_INLINE constexpr int last(int owned) {
    return bound(owned, !kBackward ? kReach : 0);
  }

 private:
  static FASTDW_INLINE constexpr int bound(int owned, int reach) {
    const int source =
        kBackward ? (owned + kPadding - reach) / kStride : owned * kStride + reach - kPadding;
    return most(0, least(source - kOffset, kWindow - 1));
  }
};

// A window that is the patch itself.
template <typename A>
using OwnAxis = Axis<false, 1, 1, 1, 0, A::kPatch, 0, A::kPatch, false>;

// A place in a tensor, or a distance between two.
struct Point {
  int image, channel, row, column;

  FASTDW_INLINE Point operator+(Point other) const {
    return {image + other.image, channel + other.channel, row + other.row, column + other.column};
  }

  // Modulo 2^32.
  FASTDW_INLINE u32 dot(Point steps) const {
    return u32(image) * steps.image + u32(channel) * steps.channel + u32(row) * steps.row +
           u32(column) * steps.column;
  }
};

// Tiles and threads count in patches and lanes. This turns those counts into elements.
template <int kVec, typename Rows, typename Columns>
FASTDW_INLINE Point elements(Point patches) {
  return {patches.image, patches.channel * kVec, patches.row * Rows::kStep,
          patches.column * Columns::kStep};
}

struct Tiling {
  // The whole problem, in images, lanes and patches.
  Point extent;
  // A tile. The thread index runs over inner lanes, columns, rows, images and then outer lanes.
  int lanes;
  Divisor inner_lanes, columns, rows, images;
  // The grid is slices x parts. Part n takes tiles n, n + parts and so on, of every slice's
  // `tiles`.
  Divisor slices, tiles_across, tiles_down;
  int parts, tiles;

  FASTDW_INLINE Point tile(int index, int slice) const {
    const int across = tiles_across.split(index), down = tiles_down.split(index);
    return {index * images.value, slice * lanes, down * rows.value, across * columns.value};
  }

  // This thread's patch within a tile. Spare threads get a lane past the slice.
  FASTDW_INLINE Point place() const {
    int rest = thread_index();
    const int inner = inner_lanes.split(rest), column = columns.split(rest);
    const int row = rows.split(rest), image = images.split(rest);
    return {image, rest * inner_lanes.value + inner, row, column};
  }

  FASTDW_INLINE int groups() const { return images.value * rows.value * columns.value; }

  FASTDW_INLINE int group(Point place) const {
    return (place.image * rows.value + place.row) * columns.value + place.column;
  }

  FASTDW_INLINE bool has_work(Point tile, Point place) const {
    const Point patch = tile + place;
    return place.channel < lanes && patch.image < extent.image && patch.channel < extent.channel &&
           patch.row < extent.row && patch.column < extent.column;
  }
};

// One tensor, and how a tile's part of it lies in shared memory.
// Requires: the tensor starts on a 16-byte boundary, and the box spans less than 2 GiB of it.
struct View {
  i64 bytes;            // From the tensor's first element to the end of its last.
  Point shape, stride;  // The tensor's; strides are in bytes.
  Point box, pitch;     // The tile's part, padding included; pitches are in bytes.
  int offset;           // Of the box, from the start of a stage.
  // Channels first only: the box moves as images x run_planes x run_rows contiguous runs, each by
  // one of `teams` teams. Rows or planes that lie end to end count as one.
  Divisor run_planes, run_rows, team;
  int teams;
  // Channels last only: box.column.
  Divisor columns;

  // Where a box's corner lies, or would lie if the padding were there. No other offset is wide.
  FASTDW_INLINE char* address(const void* tensor, Point at) const {
    const i64 bytes = i64(at.image) * stride.image + i64(at.channel) * stride.channel +
                      i64(at.row) * stride.row + i64(at.column) * stride.column;
    return opaque(reinterpret_cast<char*>(reinterpret_cast<i64>(tensor) + bytes));
  }
};

}  // namespace fastdw
