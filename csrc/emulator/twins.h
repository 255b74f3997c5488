// Host twins of cuda/ptx.cuh, with the same names and the contracts written there.
// The rest of cuda/ compiles against them unchanged; machine.cpp runs the threads.
#pragma once

#include "../cuda/types.cuh"

namespace fastdw {

int thread_index();
int block_threads();
int block_index();
int grid_blocks();
void barrier();
Shared shared_memory();
void end_batch();
void show_to_warpgroups();
inline void follow_previous_launch() {}

namespace emulator {

// Where an access goes. These stop the launch unless it is aligned and within bounds.
void* locate(const void* global, int bytes, bool writing);
void* locate(Shared address, int bytes, bool writing);

void start_copy(Shared to, const void* from, int bytes, int valid);
void land_batches(int pending);

// Reads 16 bytes for a warpgroup's product. Their writers must have shown them, and they must stay
// the same until it has been waited for.
Bits<16> watch(Shared address);

// Adds a product's terms to its sums, which hold NaNs until it has been waited for.
struct PanelSums {
  float value[64];
};
void end_product(void* sums, const PanelSums& terms);
void finish_products(int pending);

// Offers `bytes` to the warp, waits for all 32 lanes, and returns their offers end to end.
void exchange(const void* mine, void* all, int bytes);

inline int lane() { return thread_index() % 32; }

}  // namespace emulator

template <int kBytes, typename Where>
Bits<kBytes> load_bits(Where from) {
  Bits<kBytes> bits{};
  __builtin_memcpy(&bits, emulator::locate(from, kBytes, false), kBytes);
  return bits;
}

template <int kBytes, typename Where>
void store_bits(Where to, Bits<kBytes> bits) {
  __builtin_memcpy(emulator::locate(to, kBytes, true), &bits, kBytes);
}

template <int kBytes, typename Where>
void store_bits_if(u32 wanted, Where to, Bits<kBytes> bits) {
  if (wanted) store_bits(to, bits);
}

template <int kBytes>
Bits<kBytes> load_bits_if(u32 wanted, const void* from) {
  return wanted ? load_bits<kBytes>(from) : Bits<kBytes>{};
}

template <int kBytes>
void copy_async(Shared to, const void* from, int valid) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  emulator::start_copy(to, from, kBytes, valid);
}

template <int kPending>
void wait_for_batches() {
  emulator::land_batches(kPending);
}

inline void wait_for_copies() {
  end_batch();
  wait_for_batches<0>();
}

template <typename T>
T opaque(T value) {
  return value;
}

inline float float_from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 bits_from_float(float value) { return __builtin_bit_cast(u32, value); }
inline u32 halves(u32 a, u32 b, bool high) {
  return high ? a >> 16 | (b & 0xffff0000u) : (a & 0xffffu) | b << 16;
}
inline u32 multiply_high(u32 a, u32 b) { return static_cast<unsigned long long>(a) * b >> 32; }
inline float multiply_add(float a, float b, float sum) { return __builtin_fmaf(a, b, sum); }

inline float multiply_add_if(u32 wanted, float a, float b, float sum) {
  return wanted ? multiply_add(a, b, sum) : sum;
}

inline float larger(float a, float b) { return a != a || a > b ? a : b; }
inline float smaller(float a, float b) { return a != a || a < b ? a : b; }
inline float power_of_two(float value) { return __builtin_exp2f(value); }
inline float reciprocal(float value) { return 1.0f / value; }
inline float square_root(float value) { return __builtin_sqrtf(value); }
inline float error_function(float value) { return __builtin_erff(value); }

inline float widen(f16 value) { return __builtin_bit_cast(_Float16, value.bits); }
inline float widen(bf16 value) { return float_from_bits(u32(value.bits) << 16); }

template <typename T>
u32 round_pair(float low, float high) {
  const auto round = [](float value) -> u32 {
    if (value != value) return 0x7fff;
    if (kSame<T, f16>) return __builtin_bit_cast(u16, static_cast<_Float16>(value));
    const u32 bits = bits_from_float(value);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

inline u32 round_tf32(float value) {
  return value != value ? 0x7fffe000u : (bits_from_float(value) + 0x1000) & 0xffffe000u;
}

template <typename T>
T shuffle(T value, int from) {
  static_assert(sizeof value == 4);
  T all[32];
  emulator::exchange(&value, all, sizeof value);
  return all[from & 31];
}

inline bool any_lane(bool condition) {
  bool all[32], any = false;
  emulator::exchange(&condition, all, sizeof condition);
  for (const bool one : all) any |= one;
  return any;
}

inline void warp_barrier() { any_lane(false); }

template <int kCount = 4, bool kTransposed = false>
Bits<4 * kCount> load_matrices(Shared row) {
  const int lane = emulator::lane();
  const Bits<16> mine = lane < 8 * kCount ? load_bits<16>(row) : Bits<16>{};
  Bits<16> rows[32];
  Bits<4 * kCount> bits;
  emulator::exchange(&mine, rows, sizeof mine);
  for (int i = 0; i < kCount; ++i) {
    const Bits<16>* pair = rows + i * 8 + lane % 4 * 2;
    bits.word[i] = kTransposed
                       ? halves(pair[0].word[lane / 8], pair[1].word[lane / 8], lane / 4 % 2)
                       : rows[i * 8 + lane / 4].word[lane % 4];
  }
  return bits;
}

// Fragment layouts follow the PTX manual's for mma.m16n8k16 and, with TF32, mma.m16n8k8.
template <typename T>
void multiply_matrices(float (&sum)[4], Bits<16> a, u32 b0, u32 b1) {
  struct Fragments {
    u32 a[4], b[2];
  } mine{{a.word[0], a.word[1], a.word[2], a.word[3]}, {b0, b1}}, all[32];
  emulator::exchange(&mine, all, sizeof mine);
  const int lane = emulator::lane();
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int word = 0; word < 8; ++word) {
      const u32 left = all[row % 8 * 4 + word % 4].a[row / 8 + word / 4 * 2];
      const u32 right = all[column * 4 + word % 4].b[word / 4];
      if constexpr (kSame<T, f32>) {
        sum[i] += float_from_bits(left & 0xffffe000u) * float_from_bits(right & 0xffffe000u);
      } else {
        sum[i] += widen(T{u16(left)}) * widen(T{u16(right)});
        sum[i] += widen(T{u16(left >> 16)}) * widen(T{u16(right >> 16)});
      }
    }
  }
}

template <typename T>
void multiply_half_matrices(float (&sum)[4], u32 a0, u32 a1, u32 b) {
  multiply_matrices<T>(sum, {{a0, a1, 0, 0}}, b, 0);
}

template <typename T>
void multiply_panels(float (&sums)[8][2][4], Shared a, Shared b) {
  const auto read = [](Shared panel, int row, float (&values)[32]) {
    for (int piece = 0; piece < 4; ++piece) {
      const Bits<16> bits = emulator::watch(swizzled(panel + row * kPanelRow + piece * 16));
      for (int i = 0; i < 8; ++i)
        values[piece * 8 + i] = widen(T{u16(bits.word[i / 2] >> i % 2 * 16)});
    }
  };
  const int lane = emulator::lane();
  float left[2][32], right[32];
  emulator::PanelSums terms{};
  for (int half = 0; half < 2; ++half)
    read(a, thread_index() / 32 % 4 * 16 + half * 8 + lane / 4, left[half]);
  for (int n = 0; n < 32; ++n) {
    read(b, n / 2 * 8 + lane % 4 * 2 + n % 2, right);
    for (int i = 0; i < 64; ++i)
      terms.value[n / 2 * 4 + i / 32 * 2 + n % 2] += left[i / 32][i % 32] * right[i % 32];
  }
  emulator::end_product(sums, terms);
}

template <int kPending>
void wait_for_panels(float (&)[8][2][4]) {
  emulator::finish_products(kPending);
}

}  // namespace fastdw
