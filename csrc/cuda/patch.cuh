// One thread's share of a depthwise convolution, fully unrolled, in either layout.
// The thread keeps its filters in registers and walks down its window. Each source element is
// read and widened once and then meets every tap. A row of sums is live only from its first
// source row to its last, so the compiler keeps a ring of kTaps rows, however tall the patch.
#pragma once

#include "activation.cuh"
#include "channels_first.cuh"
#include "channels_last.cuh"
#include "compose.cuh"
#include "reduce.cuh"

namespace fastdw {

// One tensor as a tiled kernel sees it: kVec channels to a lane, and these windows.
template <typename Layout, int kVec, typename Rows, typename Columns>
struct Operand {
  static FASTDW_INLINE Point corner(Point tile) {
    return elements<kVec, Rows, Columns>(tile) + Point{0, 0, Rows::kOffset, Columns::kOffset};
  }

  template <int kRowBatch = 1, typename T>
  static FASTDW_INLINE void fetch(const View& view, Shared stage, const T* tensor, Point tile) {
    Layout::template fetch<kRowBatch>(view, stage, tensor, corner(tile));
  }

  template <typename T>
  static FASTDW_INLINE void flush(const View& view, T* tensor, Point tile) {
    Layout::flush(view, tensor, corner(tile));
  }

  // Which positions of a thread's window lie in the tensor. The columns are bits of a mask, so
  // that a position costs one instruction and no predicate register stays live.
  class Bounds {
   public:
    FASTDW_INLINE Bounds(const View& view, Point tile, Point place) : height_(view.shape.row) {
      const Point first = corner(tile + place);
      top_ = first.row;
      for_each<kWords>([&](int word) {
        const int left = first.column + word * kBits;
        columns_[word] = below(view.shape.column - left) & ~below(-left);
      });
    }

    FASTDW_INLINE bool has_row(int row) const {
      return Rows::kExact || within(top_ + row, height_);
    }

    FASTDW_INLINE u32 has_column(int column) const {
      return Columns::kExact ? 1 : columns_[column / kBits] & 1u << column % kBits;
    }

    FASTDW_INLINE u32 has(int row, int column) const {
      if (Rows::kExact) return has_column(column);
      if (Columns::kExact) return has_row(row);
      return opaque(has_row(row) ? columns_[column / kBits] : 0) & 1u << column % kBits;
    }

   private:
    static constexpr int kBits = 31, kWords = (Columns::kWindow + kBits - 1) / kBits;

    static FASTDW_INLINE u32 below(int bit) { return (1u << most(0, least(bit, kBits))) - 1; }

    int top_, height_;
    u32 columns_[kWords];
  };

  // Reads a thread's window from shared memory, with zeros outside the tensor.
  class Source : public Bounds {
   public:
    FASTDW_INLINE Source(const View& view, Shared stage, Point tile, Point place)
        : Bounds(view, tile, place),
          reader_(view, stage, corner(tile), elements<kVec, Rows, Columns>(place)) {}

    FASTDW_INLINE void read(int row, int column, float (&values)[kVec]) const {
      reader_.read(row, column, this->has_row(row), this->has_column(column), values);
    }

   private:
    typename Layout::Reader reader_;
  };

  // Takes a thread's results, and drops those outside the tensor.
  class Sink : public Bounds {
   public:
    template <typename T>
    FASTDW_INLINE Sink(const View& view, T* tensor, Point tile, Point place)
        : Bounds(view, tile, place),
          writer_(view, tensor, corner(tile), elements<kVec, Rows, Columns>(place)) {}

    FASTDW_INLINE void write(int row, int column, const float (&values)[kVec]) const {
      writer_.write_if(this->has(row, column), 0, row, column, values);
    }

   private:
    typename Layout::Writer writer_;
  };
};

// C gives T, kVec, kMultiplier, kInputActivation, Rows and Columns.
// A lane has kVec inputs and kOutputs filters.
template <typename C>
class Patch {
 public:
  using T = typename C::T;
  using Rows = typename C::Rows;
  using Columns = typename C::Columns;
  static constexpr int kTaps = Rows::kTaps * Columns::kTaps;
  static constexpr int kOutputs = C::kVec * C::kMultiplier;
  static constexpr int kWeights = kOutputs * kTaps;

  // Starts copying the filters of a tile's slice. They pass through shared memory because, in
  // the weight tensor, each lane's load would touch a cache line of its own.
  // With kComposed, `weight` is DO-Conv's W, of that depth and of type P, and they are made here.
  static FASTDW_INLINE void fetch_filters(const Tiling& tiling, Shared shared, const T* weight,
                                          const T* D, Point tile) {
    const int lanes = least(tiling.lanes, tiling.extent.channel - tile.channel);
    if constexpr (C::kComposed == 0) {
      const char* from = reinterpret_cast<const char*>(weight) + i64(tile.channel) * kLaneBytes;
      copy_run(weight + i64(tiling.extent.channel) * kWeights, filters(shared, tile), from,
               lanes * kLaneBytes, Team{thread_index(), block_threads()});
    } else {
      using Factor = const typename C::P*;
#pragma unroll 1
      for (int item = thread_index(); item < lanes * kWeights; item += block_threads()) {
        const i64 filter = tile.channel * kOutputs + u32(item) / kTaps;
        const Factor row = reinterpret_cast<Factor>(weight) + filter * C::kComposed;
        const Factor matrix =
            reinterpret_cast<Factor>(D) + filter / C::kMultiplier * (kTaps * C::kComposed);
        float sum = 0.0f;
        for_each<C::kComposed>([&](int i) {
          const float entry = with_identity<kTaps, C::kComposed>(matrix, u32(item) % kTaps, i);
          sum = multiply_add(entry, load(row + i), sum);
        });
        store_bits(filters(shared, tile) + item * kSize<T>, narrow<T>({sum}));
      }
    }
  }

  FASTDW_INLINE void read_filters(Shared shared, Point tile, Point place) {
    const Shared from = filters(shared, tile) + place.channel * kLaneBytes;
    // The widest read that every lane's filters are aligned to.
    constexpr int kCount = least(kWeights & -kWeights, kLine / kSize<T>);
#pragma unroll
    for (int at = 0; at < kWeights; at += kCount) {
      float values[kCount];
      load<T>(from + at * kSize<T>, values);
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        weights_[(at + i) / kTaps][(at + i) % kTaps] = opaque(values[i]);
    }
  }

  template <int kActivation, typename Down = Rows, typename Across = Columns, typename Source,
            typename Sink>
  FASTDW_INLINE void forward(const Source& input, const float (&bias)[kOutputs],
                             const Sink& output) const {
    float sums[Down::kPatch][Across::kPatch][kOutputs];
    for_each_owned<Down, Across>(
        [&](int y, int x) { for_each<kOutputs>([&](int o) { sums[y][x][o] = bias[o]; }); });
    for_each<Down::kWindow>([&](int row) {
      for_each<Across::kWindow>([&](int column) {
        float values[C::kVec];
        input.read(row, column, values);
        activate<C::kInputActivation>(values);
        for_each_meeting<Down, Across>(row, column, [&](int y, int x, int tap, int o) {
          sums[y][x][o] = multiply_add(values[o / C::kMultiplier], weights_[o][tap], sums[y][x][o]);
        });
      });
      for_each_owned<Down, Across>([&](int y, int x) {
        if (Down::last(y) != row) return;
        activate<kActivation>(sums[y][x]);
        output.write(y, x, sums[y][x]);
      });
    });
  }

  // The patch is of inputs. One window of the output gradient gives the input gradient, against
  // the filters, and the filters' gradient, against the input. `totals` ends with the bias's.
  template <typename GradSource, typename Source, typename Sink>
  FASTDW_INLINE void backward(const GradSource& grad_output, const Source& input,
                              const Sink& grad_input, float (&totals)[kOutputs][kTaps + 1]) const {
    float sums[Rows::kPatch][Columns::kPatch][C::kVec] = {};
    float inputs[Rows::kPatch][Columns::kPatch][C::kVec];
    for_each<Rows::kWindow>([&](int row) {
      for_each_owned([&](int y, int x) {
        if (!C::kNeedsWeight || Rows::first(y) != row) return;
        input.read(y, x, inputs[y][x]);
        activate<C::kInputActivation>(inputs[y][x]);
      });
      // With a large filter, a branch for each row skips the padding, and it keeps the compiler
      // from loading rows so far ahead that it runs out of registers.
      if (kTaps < 25 || grad_output.has_row(row)) {
        for_each<Columns::kWindow>([&](int column) {
          float grads[kOutputs];
          grad_output.read(row, column, grads);
          // A zero that stands for no output must not meet an input, which may be a NaN.
          const u32 exists = grad_output.has(row, column);
          for_each_meeting(row, column, [&](int y, int x, int tap, int o) {
            const int i = o / C::kMultiplier;
            if constexpr (C::kNeedsInput) {
              sums[y][x][i] = multiply_add(grads[o], weights_[o][tap], sums[y][x][i]);
            }
            if constexpr (C::kNeedsWeight) {
              totals[o][tap] = multiply_add_if(exists, grads[o], inputs[y][x][i], totals[o][tap]);
            }
          });
          // Windows overlap; each output counts in the patch that it lies over.
          if (C::kNeedsWeight && within(row + Rows::kOffset, Rows::kStep) &&
              within(column + Columns::kOffset, Columns::kStep)) {
            for_each<kOutputs>([&](int o) { totals[o][kTaps] += grads[o]; });
          }
        });
      }
      for_each_owned([&](int y, int x) {
        if (!C::kNeedsInput || Rows::last(y) != row) return;
        if constexpr (C::kInputActivation != kIdentity) {
          input.read(y, x, inputs[y][x]);
          for_each<C::kVec>([&](int i) {
            sums[y][x][i] =
                activation_gradient<C::kInputActivation>(inputs[y][x][i], sums[y][x][i]);
          });
        }
        grad_input.write(y, x, sums[y][x]);
      });
    });
  }

 private:
  static constexpr int kLaneBytes = kWeights * kSize<T>;

  static FASTDW_INLINE Shared filters(Shared shared, Point tile) {
    return shared + u32(tile.channel) * kLaneBytes % kLine;
  }

  template <typename Down = Rows, typename Across = Columns, typename Body>
  static FASTDW_INLINE void for_each_owned(Body body) {
    for_each<Down::kPatch>([&](int y) { for_each<Across::kPatch>([&](int x) { body(y, x); }); });
  }

  // Every patch position, tap and filter that one window position meets.
  template <typename Down = Rows, typename Across = Columns, typename Body>
  static FASTDW_INLINE void for_each_meeting(int row, int column, Body body) {
    for_each<Down::kTaps>([&](int down) {
      const int y = Down::owner(row, down);
      if (y < 0) return;
      for_each<Across::kTaps>([&](int across) {
        const int x = Across::owner(column, across);
        if (x < 0) return;
        for_each<kOutputs>([&](int o) { body(y, x, down * Across::kTaps + across, o); });
      });
    });
  }

  float weights_[kOutputs][kTaps];
};

// Adds each lane's value(i) over the block, and calls finish(part, lane, i, total), where the lane
// counts along the whole tensor. Overwrites the start of shared memory.
template <int kCount, typename Value, typename Finish>
FASTDW_INLINE void sum_over_block(const Tiling& tiling, Value value, Finish finish) {
  int part = block_index();
  const int first = tiling.slices.split(part) * tiling.lanes;
  const Point place = tiling.place();
  sum_over_groups<kCount>(
      place.channel, least(tiling.lanes, tiling.extent.channel - first), tiling.group(place),
      tiling.groups(), value,
      [&](int lane, int i, float total) { finish(part, first + lane, i, total); });
}

// Adds up the block's totals, and leaves partial[part][filter][taps + 1] for finish_gradients.
template <int kFilters, int kSums>
FASTDW_INLINE void store_totals(const Tiling& tiling, const float (&totals)[kFilters][kSums],
                                float* partial) {
  sum_over_block<kFilters * kSums>(
      tiling, [&](int i) { return totals[i / kSums][i % kSums]; },
      [&](int part, int lane, int i, float total) {
        store(partial + (i64(part) * tiling.extent.channel + lane) * (kFilters * kSums) + i, total);
      });
}

}  // namespace fastdw
