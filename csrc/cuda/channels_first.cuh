// How tiles of a channels-first tensor are read and written.
// Global memory moves in aligned 16-byte pieces at any width. To that end each pitch in shared
// memory equals the tensor's stride modulo 16 bytes, and a box starts at its corner's phase.
// Padding is not stored: rows outside read a row of zeros, and columns outside are masked.
// Results are gathered in shared memory and leave the same way.
#pragma once

#include "tiling.cuh"

namespace fastdw {

template <typename T>
struct ChannelsFirst {
  static constexpr bool kChannelsLast = false;

  // Writes the row of zeros, which leads shared memory.
  static FASTDW_INLINE void clear(int bytes) {
    fill_zeros(shared_memory(), bytes, Team{thread_index(), block_threads()});
  }

  // Starts copying what the tensor has of the box at `corner`. Runs have no batches of rows.
  template <int kRowBatch = 1>
  static FASTDW_INLINE void fetch(const View& view, Shared stage, const T* tensor, Point corner) {
    const char* limit = reinterpret_cast<const char*>(tensor) + view.bytes;
    for_each_run(view, stage, tensor, corner, [&](auto... run) { copy_run(limit, run...); });
  }

  // One thread's window, `offset` elements into the box.
  class Reader {
   public:
    FASTDW_INLINE Reader(const View& view, Shared stage, Point corner, Point offset)
        : first_(start(view, stage, corner) + offset.dot(view.pitch)), pitch_(view.pitch) {}

    template <int kCount>
    FASTDW_INLINE void read(int row, int column, bool row_inside, bool column_inside,
                            float (&values)[kCount]) const {
      for_each<kCount>([&](int i) {
        const Shared from = row_inside ? first_ + Point{0, i, row, 0}.dot(pitch_) : shared_memory();
        values[i] = load_masked<T>(opaque(from) + column * kSize<T>, column_inside ? ~0u : 0u);
      });
    }

   private:
    Shared first_;
    Point pitch_;
  };

  class Writer {
   public:
    FASTDW_INLINE Writer(const View& view, T*, Point corner, Point offset)
        : first_(start(view, shared_memory(), corner) + offset.dot(view.pitch)),
          pitch_(view.pitch) {}

    template <int kCount>
    FASTDW_INLINE void write_if(u32 wanted, int channel, int row, int column,
                                const float (&values)[kCount]) const {
      for_each<kCount>([&](int i) {
        const Shared to = opaque(first_ + Point{0, channel + i, row, 0}.dot(pitch_));
        store_bits_if(wanted, to + column * kSize<T>, narrow<T>({values[i]}));
      });
    }

   private:
    Shared first_;
    Point pitch_;
  };

  // Stores what the block's writers gathered. A barrier must follow before they write again.
  static FASTDW_INLINE void flush(const View& view, T* tensor, Point corner) {
    barrier();
    for_each_run(view, shared_memory(), tensor, corner, [](auto... run) { store_run<T>(run...); });
  }

 private:
  static FASTDW_INLINE Shared start(const View& view, Shared stage, Point corner) {
    return stage + view.offset + corner.dot(view.stride) % kLine;
  }

  template <typename Move>
  static FASTDW_INLINE void for_each_run(const View& view, Shared stage, const T* tensor,
                                         Point corner, Move move) {
    // The part of the box that is in the tensor.
    const int top = most(0, -corner.row), left = most(0, -corner.column);
    const int images = least(view.box.image, view.shape.image - corner.image);
    const int planes = least(view.box.channel, view.shape.channel - corner.channel);
    const int rows = least(view.box.row, view.shape.row - corner.row) - top;
    const int columns = least(view.box.column, view.shape.column - corner.column) - left;
    if (rows <= 0 || columns <= 0) return;
    int bytes = columns * kSize<T>;
    if (view.run_rows.value == 1) bytes += (rows - 1) * view.pitch.row;
    if (view.run_planes.value == 1) bytes += (planes - 1) * view.pitch.channel;

    const Point first{0, 0, top, left};
    const Shared shared = opaque(start(view, stage, corner) + first.dot(view.pitch));
    char* global = view.address(tensor, corner + first);
    int run = thread_index();
    const Team team{view.team.split(run), view.team.value};
    if (run >= view.teams) return;
#pragma unroll 1
    for (; run < images * view.run_planes.value * view.run_rows.value; run += view.teams) {
      int image = run;
      const int row = view.run_rows.split(image), plane = view.run_planes.split(image);
      if (row >= rows || plane >= planes) continue;
      const Point at{image, plane, row, 0};
      move(shared + at.dot(view.pitch), global + at.dot(view.stride), bytes, team);
    }
  }
};

}  // namespace fastdw
