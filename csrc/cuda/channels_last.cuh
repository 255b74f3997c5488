// How tiles of a channels-last tensor are read and written.
// Lanes run along channels, so shared-memory reads and global stores are contiguous across a warp.
// Padding is stored as zeros, which the copy engine writes for free.
// Requires: kCopyBytes, for reading at least 4, divides the bytes of a pixel and of a slice.
#pragma once

#include "tiling.cuh"

namespace fastdw {

template <typename T, int kSlice, int kCopyBytes, int kPixelPitch = kSlice * kSize<T>>
struct ChannelsLast {
  static constexpr bool kChannelsLast = true;

  static FASTDW_INLINE void clear(int) {}

  // Starts copying the box at `corner`. A thread takes one piece of a pixel, down all rows.
  // Each turn of that loop takes a warp about 50 cycles, whether it starts one copy or kRowBatch.
  template <int kRowBatch = 1>
  static FASTDW_INLINE void fetch(const View& view, Shared stage, const T* tensor, Point corner) {
    constexpr int kPieces = kPixelBytes / kCopyBytes;
    static_assert(kPixelBytes % kCopyBytes == 0);
    const char* origin = view.address(tensor, corner);
    const int items = view.box.image * view.box.column * kPieces;
#pragma unroll 1
    for (int item = thread_index(); item < items; item += block_threads()) {
      int image = u32(item) / kPieces;
      const int channel = (item - image * kPieces) * (kCopyBytes / kSize<T>);
      const int column = view.columns.split(image);
      const Point offset{image, channel, 0, column}, at = corner + offset;
      const bool inside = at.image < view.shape.image && at.channel < view.shape.channel &&
                          within(at.column, view.shape.column);
      const int height = opaque(u32(inside ? view.shape.row : 0));
      const char* from = opaque(origin + offset.dot(view.stride));
      Shared to = stage + view.offset + offset.dot(view.pitch);
      const int end = at.row + view.box.row;
#pragma unroll 1
      for (int row = at.row; kRowBatch == 1 ? row != end : row < end; row += kRowBatch) {
        for_each<kRowBatch>([&](int i) {
          if (i == 0 || row + i < end)
            copy_async<kCopyBytes>(to, from, within(row + i, height) ? kCopyBytes : 0);
          from += u32(view.stride.row);
          to += view.pitch.row;
        });
      }
    }
  }

  // One thread's window, `offset` elements into the box.
  class Reader {
   public:
    FASTDW_INLINE Reader(const View& view, Shared stage, Point, Point offset)
        : first_(stage + view.offset + offset.dot(view.pitch)), row_pitch_(view.pitch.row) {}

    template <int kCount>
    FASTDW_INLINE void read(int row, int column, bool, bool, float (&values)[kCount]) const {
      load<T>(opaque(first_ + row * row_pitch_) + column * kPixelPitch, values);
    }

   private:
    Shared first_;
    int row_pitch_;
  };

  // Stores straight to global memory.
  class Writer {
   public:
    FASTDW_INLINE Writer(const View& view, T* tensor, Point corner, Point offset)
        : first_(view.address(tensor, corner) + offset.dot(view.stride)), stride_(view.stride) {}

    template <int kCount>
    FASTDW_INLINE void write_if(u32 wanted, int channel, int row, int column,
                                const float (&values)[kCount]) const {
      char* pixel = opaque(first_ + u32(row * stride_.row)) + i64(column) * stride_.column;
      store_bits_if(wanted, pixel + channel * kSize<T>, narrow<T>(values));
    }

   private:
    char* first_;
    Point stride_;
  };

  static FASTDW_INLINE void flush(const View&, T*, Point) {}

 private:
  static constexpr int kPixelBytes = kSlice * kSize<T>;
};

}  // namespace fastdw
