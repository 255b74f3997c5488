// How the large-filter kernels divide a problem, and move it through shared memory.
//
//   slab   a rectangle of one plane: all of it, where it is small
//   tile   the kSlabs slabs of one channel that a warp computes in one step
//   strip  kStripRows rows of a slab, which belong to one row of a matrix instruction, or one lane
//   box    what shared memory holds of a tile: its slabs, with or without their halos
//
// A block has kChannels warps, each with one channel and its own region of shared memory. Boxes
// are planar in both layouts: channels-last pixels are transposed in registers on their way.
#pragma once

#include "activation.cuh"
#include "tiling.cuh"

namespace fastdw {

// One tensor. Strides are in bytes.
struct Grid {
  i64 image_stride, channel_stride;
  int row_stride, column_stride;
  Point shape;

  FASTDW_INLINE char* address(const void* tensor, Point at) const {
    const i64 bytes = at.image * image_stride + at.channel * channel_stride +
                      i64(at.row) * row_stride + i64(at.column) * column_stride;
    return reinterpret_cast<char*>(reinterpret_cast<i64>(tensor) + bytes);
  }

  FASTDW_INLINE bool has(Point at) const {
    return at.image < shape.image && within(at.row, shape.row) && within(at.column, shape.column);
  }
};

struct SlabParams {
  Grid source, input, result;  // The backward alone reads `input`.
  // The grid is slices x parts. Part n takes tiles n, n + parts and so on.
  Divisor slices, slabs_across, slabs_down;
  int parts, tiles;
  int needs_bias;
};

// One thread's work on one tile.
struct Turn {
  int tile, first_channel, thread;

  // The thread index seems to depend on the tile. Otherwise the compiler would work out every
  // address before the loop over tiles, and run out of registers to keep them in.
  FASTDW_INLINE Turn(int tile, int first_channel)
      : tile(tile), first_channel(first_channel), thread((thread_index() + (tile >> 31)) & 1023) {}
};

// A box starts kTop rows above and kLeft columns before its slab. Rows that it lacks are zeros.
// Strips lie an odd number of 16-byte pieces apart, so that eight fall into different banks.
template <int kOffset_, int kTop_, int kLeft_, int kRows_, int kColumns_, int kPitch_,
          int kStripRows, int kStripPitch_, int kSlabPitch_, int kPieceBytes_, int kStage_>
struct Box {
  static constexpr int kOffset = kOffset_, kTop = kTop_, kLeft = kLeft_, kRows = kRows_;
  static constexpr int kColumns = kColumns_, kStripPitch = kStripPitch_, kSlabPitch = kSlabPitch_;
  static constexpr int kPieceBytes = kPieceBytes_;  // Of one access to global memory.
  static constexpr int kStage = kStage_;  // Where its pixels wait to be transposed, with kStaged.

  static FASTDW_INLINE constexpr int row_offset(int row) {
    return row * kPitch_ + floor_divide(row, kStripRows) * (kStripPitch - kStripRows * kPitch_);
  }
};

template <typename C>
FASTDW_INLINE Point slab_corner(const SlabParams& p, int slab, int channel) {
  if constexpr (C::kWholePlanes) return {slab, channel, 0, 0};
  const int across = p.slabs_across.split(slab), down = p.slabs_down.split(slab);
  return {slab, channel, down * C::kStrips * C::kStripRows, across * C::Owned::kColumns};
}

// A channel's shared memory, which starts with a row of zeros. The skew keeps the threads that
// transpose one pixel in different banks.
template <typename C>
FASTDW_INLINE Shared region(int channel) {
  return shared_memory() + channel * C::kRegionBytes + channel / 8 * 64;
}

// The rows of one strip, and those above and below it.
template <typename C, typename B>
class Strip {
 public:
  // `column` is in bytes. A strip past the tile has only zeros.
  FASTDW_INLINE Strip(Shared region, int index, int column) : zeros_(region + column) {
    const int slab = index / C::kStrips, strip = index % C::kStrips;
    first_ = zeros_ + B::kOffset + slab * B::kSlabPitch + strip * B::kStripPitch;
    top_ = slab < C::kSlabs ? strip * C::kStripRows : 1 << 20;
  }

  // Rows count from the strip's first.
  static FASTDW_INLINE constexpr bool any_has(int row) {
    return row + B::kTop < B::kRows && row + B::kTop + (C::kStrips - 1) * C::kStripRows >= 0;
  }
  FASTDW_INLINE bool has(int row) const { return within(top_ + row + B::kTop, B::kRows); }
  FASTDW_INLINE Shared operator[](int row) const {
    return opaque(has(row) ? first_ + B::row_offset(row + B::kTop) : zeros_);
  }

 private:
  Shared zeros_, first_;
  int top_;
};

// Moves a box between a tensor and shared memory. Channels first, each warp moves its own.
template <typename C, typename B>
class Mover {
 public:
  using T = typename C::T;

  // Channels last, one block may fill a processor. So that it does not idle, a tile's pixels can
  // be staged a step ahead. `load` then takes them from there, after `wait_for_copies`.
  static FASTDW_INLINE void stage(const SlabParams& p, const Grid& grid, const T* tensor,
                                  Turn turn) {
    if (is_spare(turn)) return;
    for_each<kPasses>([&](int pass) {
      const Item item = locate(p, grid, tensor, turn, pass);
      if (!item.exists) return;
      for_each<kPixels>([&](int i) {
        copy_or_zero<kPiece>(item.staged + i * kStagedBytes, item.global + i * grid.column_stride,
                             item.inside[i]);
      });
    });
  }

  // With zeros outside the tensor. It has landed after `wait_for_copies` and `synchronize`.
  static FASTDW_INLINE void load(const SlabParams& p, const Grid& grid, const T* tensor,
                                 Turn turn) {
    if (is_spare(turn)) return;
    for_each<ceil_divide(kPasses, kBatch)>([&](int batch) {
      Bits<kPiece> held[kBatch][kPixels];
      const auto for_each_item = [&](auto body) {
        for_each<kBatch>([&](int i) {
          const int pass = batch * kBatch + i;
          if (pass < kPasses) body(locate(p, grid, tensor, turn, pass), held[i]);
        });
      };
      for_each_item([&](const Item& item, auto& bits) {
        if constexpr (kAsync) {
          if (item.exists) copy_or_zero<kPiece>(item.shared, item.global, item.inside[0]);
        } else if constexpr (C::kStaged) {
          const Shared from = item.exists ? item.staged : shared_memory();
          for_each<kPixels>([&](int i) { bits[i] = load_bits<kPiece>(from + i * kStagedBytes); });
        } else {
          for_each<kPixels>([&](int i) {
            bits[i] = load_bits_if<kPiece>(item.inside[i], item.global + i * grid.column_stride);
          });
        }
      });
      if constexpr (!kAsync)
        for_each_item([&](const Item& item, auto& bits) { scatter(item, bits); });
    });
  }

  static FASTDW_INLINE void store(const SlabParams& p, const Grid& grid, T* tensor, Turn turn) {
    if (is_spare(turn)) return;
    for_each<kPasses>([&](int pass) {
      const Item item = locate(p, grid, tensor, turn, pass);
      Bits<kPiece> bits[kPixels];
      gather(item, bits);
      for_each<kPixels>([&](int i) {
        store_bits_if(item.inside[i], static_cast<void*>(item.global + i * grid.column_stride),
                      bits[i]);
      });
    });
  }

  static FASTDW_INLINE void synchronize() { C::kChannelsLast ? barrier() : warp_barrier(); }

 private:
  // An item is a piece of a row or, channels last, a piece of each pixel in a planar word.
  static constexpr int kPiece = B::kPieceBytes, kCount = kPiece / kSize<T>;
  static constexpr bool kAsync = !C::kChannelsLast && kPiece >= 4;
  static constexpr int kPixels = C::kChannelsLast ? 4 / kSize<T> : 1;
  static constexpr int kRun = C::kChannelsLast ? kPixels : kCount;

  // Threads lie along channels, columns, rows and slabs, and make passes over the rest.
  static constexpr int kDeep = C::kChannelsLast ? C::kChannels / kCount : 1;
  static constexpr int kTeam = C::kChannelsLast ? C::kChannels * 32 : 32;
  static constexpr int kItems = B::kColumns / kRun;
  static constexpr int kAcross = balanced(kItems, kTeam / kDeep);
  static constexpr int kDown = balanced(B::kRows, kTeam / kDeep / kAcross);
  static constexpr int kSlabs = balanced(C::kSlabs, kTeam / kDeep / kAcross / kDown);
  static constexpr int kPassesAcross = ceil_divide(kItems, kAcross);
  static constexpr int kPassesDown = ceil_divide(B::kRows, kDown);
  static constexpr int kPasses = kPassesAcross * kPassesDown * ceil_divide(C::kSlabs, kSlabs);
  // All the loads of a batch fly at once, in at most 48 registers.
  static constexpr int kBatch =
      balanced(kPasses, (C::kStaged ? 16 : 48) / (kPixels * ceil_divide(kPiece, 4)));

  // A stage is [pixel of an item][slab][row][item][channel]. Each thread reads what it copied.
  static constexpr int kStagedBytes = C::kSlabs * B::kRows * kItems * kDeep * kPiece;

  struct Item {
    Shared shared, staged;
    char* global;
    bool exists, inside[kPixels];
  };

  static FASTDW_INLINE bool is_spare(Turn turn) {
    return u32(turn.thread) % kTeam >= kDeep * kAcross * kDown * kSlabs;
  }

  static FASTDW_INLINE Item locate(const SlabParams& p, const Grid& grid, const T* tensor,
                                   Turn turn, int pass) {
    const u32 thread = turn.thread, member = thread % kTeam, place = member / kDeep;
    const int channel = C::kChannelsLast ? member % kDeep * kCount : thread / 32;
    const int across = place % kAcross * kRun, down = place / kAcross % kDown;
    const int own_slab = place / kAcross / kDown;
    const int more_columns = pass % kPassesAcross * kAcross * kRun;
    const int more_rows = pass / kPassesAcross % kPassesDown * kDown;
    const int more_slabs = pass / kPassesAcross / kPassesDown * kSlabs;
    const int slab = kSlabs > 1 ? own_slab : 0;

    // The opaque values are shared by all the passes down a column.
    Item item;
    item.exists =
        (more_slabs + kSlabs <= C::kSlabs || more_slabs + slab < C::kSlabs) &&
        (more_rows + kDown <= B::kRows || more_rows + down < B::kRows) &&
        (more_columns + kAcross * kRun <= B::kColumns || more_columns + across < B::kColumns);
    const auto index = [](int slab, int row, int column) {
      return ((slab * B::kRows + row) * kItems + column / kRun) * kDeep * kPiece;
    };
    item.staged = opaque(shared_memory() + index(slab, down, across) + member % kDeep * kPiece) +
                  (B::kStage + index(more_slabs, more_rows, more_columns));
    const int odd_rows = more_rows % C::kStripRows;
    item.shared = opaque(region<C>(channel) + slab * B::kSlabPitch +
                         B::row_offset(down + odd_rows) + across * kSize<T>) +
                  (B::kOffset + more_slabs * B::kSlabPitch + B::row_offset(more_rows - odd_rows) +
                   more_columns * kSize<T>);
    const Point first =
        slab_corner<C>(p, turn.tile * C::kSlabs + slab + more_slabs, turn.first_channel + channel) +
        Point{0, 0, down - B::kTop, across - B::kLeft};
    const Point origin = C::kWholePlanes ? first + Point{-more_slabs} : first;
    item.global = opaque(grid.address(tensor, origin)) +
                  (first.image - origin.image) * grid.image_stride +
                  i64(u32(grid.row_stride)) * more_rows +
                  more_columns * (C::kChannelsLast ? i64(u32(grid.column_stride)) : kSize<T>);
    const bool is_plane = first.image < grid.shape.image && first.channel < grid.shape.channel;
    for_each<kPixels>([&](int i) {
      const bool is_column = is_plane && within(first.column + more_columns + i, grid.shape.column);
      const int height = opaque(u32(is_column ? grid.shape.row : 0));
      item.inside[i] = item.exists && within(first.row + more_rows, height);
    });
    return item;
  }

  // An item's channels lie in one group of eight, so their regions are evenly spaced.
  static FASTDW_INLINE void scatter(const Item& item, const Bits<kPiece> (&bits)[kPixels]) {
    if constexpr (C::kChannelsLast) {
      for_each<kCount>([&](int c) {
        const int word = c / kPixels;
        const u32 planar = kPixels == 1
                               ? bits[0].word[word]
                               : halves(bits[0].word[word], bits[kPixels - 1].word[word], c % 2);
        store_bits_if(item.exists, item.shared + c * C::kRegionBytes, Bits<4>{{planar}});
      });
    } else {
      store_bits_if(item.exists, item.shared, bits[0]);
    }
  }

  static FASTDW_INLINE void gather(const Item& item, Bits<kPiece> (&bits)[kPixels]) {
    const Shared from = item.exists ? item.shared : shared_memory();
    if constexpr (C::kChannelsLast) {
      u32 planar[kCount];
      for_each<kCount>(
          [&](int c) { planar[c] = load_bits<4>(from + c * C::kRegionBytes).word[0]; });
      for_each<kPixels>([&](int i) {
        for_each<ceil_divide(kPiece, 4)>([&](int word) {
          const u32 first = planar[word * kPixels];
          bits[i].word[word] =
              kPixels == 1 ? first : halves(first, planar[(word * 2 + 1) % kCount], i);
        });
      });
    } else {
      bits[0] = load_bits<kPiece>(from);
    }
  }
};

}  // namespace fastdw
