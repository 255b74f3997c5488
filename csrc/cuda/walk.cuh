// Walks a dense tensor 16 bytes at a time, with each thread staying on the same channels.
//
// By columns: the tensor is a matrix whose rows are the fewest pixels (channels last) or images
// (NCHW) that make whole vectors. A block takes a slice of whole planes of the row, and a thread
// one vector of it, so odd channel counts and 7x7 planes move at full width.
// By planes, for large NCHW planes: a block takes one channel, and its threads the aligned vectors
// that cover each of its planes.
//
// Either way a slice is a list of items, which the threads of its `parts` blocks take in turn. So
// the grid crosses memory once, from the front or from the back.
#pragma once

#include "moments.cuh"
#include "tiling.cuh"

namespace fastdw {

struct WalkParams {
  i64 elements;
  Divisor channels;
  Divisor plane;  // One for channels last.
  Divisor slices;
  int parts, items, reversed;
  Divisor lanes;  // Vectors across a slice. The threads at one item form a group.
  int groups;
  Divisor vectors;   // By planes: the items of one plane.
  int row;           // By columns: its elements.
  int copies;        // How often a row holds each channel.
  int slice_planes;  // The planes of a slice.
  int pitch;         // Floats from one group's totals to the next's, in shared memory.
  int team;          // The lanes that merge one plane's totals.
  float eps;
};

// C gives T, kByPlanes, kRagged (some vectors are only partly there) and kDepth (the loads that a
// thread has in flight for each tensor).
template <typename C>
struct Walk {
  using T = typename C::T;
  static constexpr int kVec = kLine / kSize<T>, kDepth = C::kDepth;
  static constexpr u32 kWhole = (1u << kVec) - 1;

  // A vector, and a bit for each of its elements that is this thread's.
  struct Spot {
    i64 at;
    u32 mask;

    FASTDW_INLINE bool has(int i) const { return !C::kRagged || mask >> i & 1; }
  };

  const WalkParams& p;
  int part, slice, group, lane;

  FASTDW_INLINE explicit Walk(const WalkParams& params)
      : p(params), part(block_index()), group(thread_index()) {
    slice = p.slices.split(part);
    lane = C::kByPlanes ? 0 : p.lanes.split(group);
  }

  FASTDW_INLINE int width() const { return p.lanes.value * kVec; }
  FASTDW_INLINE int column() const { return slice * width() + lane * kVec; }

  // A bit for each of a vector's elements before `end`.
  static FASTDW_INLINE u32 before(i64 end) {
    return (1u << int(least<i64>(most<i64>(end, 0), kVec))) - 1;
  }

  FASTDW_INLINE Spot locate(int item) const {
    const u32 exists = item < p.items ? kWhole : 0;
    if (p.reversed) item = p.items - 1 - item;
    if constexpr (C::kByPlanes) {
      const int inside = p.vectors.split(item) * kVec;
      const i64 start = (i64(item) * p.channels.value + slice) * p.plane.value;
      if constexpr (!C::kRagged) return {start + inside, exists};
      const int offset = inside - int(start & (kVec - 1));
      return {start + offset, exists & before(p.plane.value - offset) & ~before(-offset)};
    } else {
      const i64 at = i64(item) * p.row + column();
      return {at, C::kRagged ? exists & before(p.elements - at) : exists};
    }
  }

  FASTDW_INLINE Bits<kLine> read(const T* tensor, Spot spot) const {
    if (!C::kRagged || spot.at + kVec <= p.elements) return load_bits<kLine>(tensor + spot.at);
    Bits<kLine> bits = {};
    for_each<kVec>([&](int i) {
      if (spot.has(i)) {
        bits.word[i * kSize<T> / 4] |= load_bits<kSize<T>>(tensor + spot.at + i).word[0]
                                       << i * kSize<T> % 4 * 8;
      }
    });
    return bits;
  }

  static FASTDW_INLINE void write(T* tensor, Spot spot, const float (&values)[kVec]) {
    const Bits<kLine> bits = narrow<T>(values);
    if (!C::kRagged || spot.mask == kWhole) return store_bits_if(true, tensor + spot.at, bits);
    for_each<kVec>([&](int i) {
      const u32 word = bits.word[i * kSize<T> / 4] >> i * kSize<T> % 4 * 8;
      store_bits_if(spot.has(i), tensor + spot.at + i, Bits<kSize<T>>{{word}});
    });
  }

  // Calls body(spot, values) on this thread's vectors, where values[s] are those of sources[s].
  // `prepare` runs once, while the first loads are in flight.
  template <int kSources, typename Prepare, typename Body>
  FASTDW_INLINE void run(const T* const* sources, Prepare prepare, Body body) const {
    const bool works = C::kByPlanes || (group < p.groups && column() < p.row);
    const int stride = p.parts * p.groups;
    int item = works ? part * p.groups + group : p.items;
    Spot spots[kDepth];
    Bits<kLine> bits[kDepth][kSources] = {};
    const auto fetch = [&] {
      for_each<kDepth>([&](int d) {
        spots[d] = locate(item + d * stride);
        for_each<kSources>([&](int s) {
          if (spots[d].mask) bits[d][s] = read(sources[s], spots[d]);
        });
      });
    };
    fetch();
    prepare();
#pragma unroll 1
    while (item < p.items) {
      for_each<kDepth>([&](int d) {
        float values[kSources][kVec];
        for_each<kSources * kVec>(
            [&](int i) { values[i / kVec][i % kVec] = element<T>(bits[d][i / kVec], i % kVec); });
        if (spots[d].mask) body(spots[d], values);
      });
      item += kDepth * stride;
      fetch();
    }
  }

  // Gives each of this thread's elements what describe(channel, values) gives its channel.
  template <int kCount, typename Describe>
  FASTDW_INLINE void spread(float (&values)[kCount][kVec], Describe describe) const {
    float found[kCount];
    if constexpr (C::kByPlanes) {
      describe(slice, found);
      for_each<kCount * kVec>([&](int i) { values[i / kVec][i % kVec] = found[i / kVec]; });
    } else {
      const auto address = [&](int k, int at) { return shared_memory() + (k * width() + at) * 4; };
#pragma unroll 2
      for (int at = thread_index(); at < width(); at += block_threads()) {
        int plane = slice * width() + at;
        p.plane.split(plane);
        describe(p.channels.split(plane), found);
        for_each<kCount>([&](int k) { store_bits(address(k, at), narrow<f32>({found[k]})); });
      }
      barrier();
      for_each<kCount * kVec / 4>([&](int i) {
        const int k = i * 4 / kVec, first = i * 4 % kVec;
        const Bits<16> bits = load_bits<16>(address(k, lane * kVec + first));
        for_each<4>([&](int j) { values[k][first + j] = element<f32>(bits, j); });
      });
    }
  }

  // Merges the block's totals by channel, into totals[channel][copies x parts].
  template <typename Total>
  FASTDW_INLINE void collect(Total (&mine)[kVec], float* totals) const {
    const auto address = [&](int field, int row, int at) {
      return shared_memory() + ((field * p.groups + row) * p.pitch + at) * 4;
    };
    barrier();
    if constexpr (C::kByPlanes) {
      for_each<kVec - 1>([&](int i) { mine[0].merge(mine[i + 1]); });
      for_each<Total::kFields>(
          [&](int f) { store_bits(address(f, group, 0), narrow<f32>({mine[0].field[f]})); });
    } else if (group < p.groups) {
      for_each<Total::kFields * kVec / 4>([&](int i) {
        const int f = i * 4 / kVec, first = i * 4 % kVec;
        float values[4];
        for_each<4>([&](int j) { values[j] = mine[first + j].field[f]; });
        store_bits(address(f, group, lane * kVec + first), narrow<f32>(values));
      });
    }
    barrier();
    const int run = C::kByPlanes ? 1 : p.plane.value, first_plane = slice * p.slice_planes;
    const int planes = least(p.slice_planes, p.copies * p.channels.value - first_plane);
#pragma unroll 1
    for (int first = 0; first < planes; first += block_threads() / p.team) {
      if (first + (thread_index() & -32) / p.team >= planes) break;
      const int plane = first + thread_index() / p.team;
      const Total total =
          team_total<Total>(p.team, plane < planes ? p.groups * run : 0, [&](int row) {
            const int at = C::kByPlanes ? 0 : plane * run + p.plane.split(row);
            Total term;
            for_each<Total::kFields>(
                [&](int f) { term.field[f] = element<f32>(load_bits<4>(address(f, row, at)), 0); });
            return term;
          });
      if (plane < planes && thread_index() % p.team == 0) {
        int copy = first_plane + plane;
        const int channel = p.channels.split(copy);
        store_total(totals, (i64(channel) * p.copies + copy) * p.parts + part, total);
      }
    }
  }
};

}  // namespace fastdw
