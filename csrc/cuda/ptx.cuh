// Everything that only a GPU can do. emulator/twins.h defines the same functions for the host.
#pragma once

#include "types.cuh"

#ifdef __CUDACC__
namespace fastdw {

FASTDW_INLINE int thread_index() { return threadIdx.x; }
FASTDW_INLINE int block_threads() { return blockDim.x; }
FASTDW_INLINE int block_index() { return blockIdx.x; }
FASTDW_INLINE int grid_blocks() { return gridDim.x; }
FASTDW_INLINE void barrier() { __syncthreads(); }

// Begins every kernel. From sm_90 a launch starts while the one before it still runs, which hides
// its latency: this waits until that one's writes are visible, and lets the next one start.
FASTDW_INLINE void follow_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

FASTDW_INLINE Shared shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return __cvta_generic_to_shared(dynamic_shared);
}

// Loads and stores. The address is aligned to kBytes.

template <int kBytes>
FASTDW_INLINE Bits<kBytes> load_bits(const void* from) {
  if constexpr (kBytes == 2) {
    return {{*static_cast<const u16*>(from)}};
  } else {
    return *static_cast<const Bits<kBytes>*>(from);
  }
}

template <int kBytes>
FASTDW_INLINE void store_bits(void* to, Bits<kBytes> bits) {
  if constexpr (kBytes == 2) {
    *static_cast<u16*>(to) = static_cast<u16>(bits.word[0]);
  } else {
    *static_cast<Bits<kBytes>*>(to) = bits;
  }
}

template <int kBytes>
FASTDW_INLINE Bits<kBytes> load_bits(Shared from) {
  return load_bits<kBytes>(__cvta_shared_to_generic(from));
}

template <int kBytes>
FASTDW_INLINE void store_bits(Shared to, Bits<kBytes> bits) {
  store_bits(__cvta_shared_to_generic(to), bits);
}

// Predicated stores. Behind an `if`, the compiler would move the arithmetic that leads to a store
// into a branch of its own, and undo the interleaving of an unrolled patch.
#define FASTDW_STORE(operation, ...)                                                         \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st." operation "; }" ::"r"(wanted), \
               __VA_ARGS__                                                                   \
               : "memory")
#define FASTDW_STORE_IF(space, address)                                                          \
  if constexpr (kBytes == 2) {                                                                   \
    FASTDW_STORE(space ".u16 [%1], %2", address, "r"(bits.word[0]));                             \
  } else if constexpr (kBytes == 4) {                                                            \
    FASTDW_STORE(space ".u32 [%1], %2", address, "r"(bits.word[0]));                             \
  } else if constexpr (kBytes == 8) {                                                            \
    FASTDW_STORE(space ".v2.u32 [%1], {%2, %3}", address, "r"(bits.word[0]), "r"(bits.word[1])); \
  } else {                                                                                       \
    FASTDW_STORE(space ".v4.u32 [%1], {%2, %3, %4, %5}", address, "r"(bits.word[0]),             \
                 "r"(bits.word[1]), "r"(bits.word[2]), "r"(bits.word[3]));                       \
  }

template <int kBytes>
FASTDW_INLINE void store_bits_if(u32 wanted, void* to, Bits<kBytes> bits) {
  FASTDW_STORE_IF("global", "l"(__cvta_generic_to_global(to)))
}

template <int kBytes>
FASTDW_INLINE void store_bits_if(u32 wanted, Shared to, Bits<kBytes> bits) {
  FASTDW_STORE_IF("shared", "r"(to))
}
#undef FASTDW_STORE_IF
#undef FASTDW_STORE

// A predicated load from global memory, or else zeros.
template <int kBytes>
FASTDW_INLINE Bits<kBytes> load_bits_if(u32 wanted, const void* from) {
  Bits<kBytes> bits{};
  u32* word = bits.word;
#define FASTDW_LOAD(condition, operation, ...)                                                 \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " condition ", 0; @p ld.global" operation "; }" \
               : __VA_ARGS__                                                                   \
               : "r"(wanted), "l"(__cvta_generic_to_global(from)))
  if constexpr (kBytes == 2) {
    FASTDW_LOAD("%1", ".u16 %0, [%2]", "+r"(word[0]));
  } else if constexpr (kBytes == 4) {
    FASTDW_LOAD("%1", ".u32 %0, [%2]", "+r"(word[0]));
  } else if constexpr (kBytes == 8) {
    FASTDW_LOAD("%2", ".v2.u32 {%0, %1}, [%3]", "+r"(word[0]), "+r"(word[1]));
  } else {
    FASTDW_LOAD("%4", ".v4.u32 {%0, %1, %2, %3}, [%5]", "+r"(word[0]), "+r"(word[1]), "+r"(word[2]),
                "+r"(word[3]));
  }
#undef FASTDW_LOAD
  return bits;
}

// Starts a copy of `valid` bytes from global to shared memory, filled up to kBytes with zeros.
// With `valid` zero, `from` is not read.
template <int kBytes>
FASTDW_INLINE void copy_async(Shared to, const void* from, int valid) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to),
                 "l"(__cvta_generic_to_global(from)), "r"(valid));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to),
                 "l"(__cvta_generic_to_global(from)), "n"(kBytes), "r"(valid));
  }
}

// Waits for this thread's copies. Other threads see them after the next barrier.
FASTDW_INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Makes a batch of the copies that this thread has started since the last.
FASTDW_INLINE void end_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the newest kPending of this thread's batches.
template <int kPending>
FASTDW_INLINE void wait_for_batches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Arithmetic.

// The same value, which the compiler then keeps in a register and does not take apart.
FASTDW_INLINE u32 opaque(u32 value) {
  asm("" : "+r"(value));
  return value;
}

FASTDW_INLINE float opaque(float value) {
  asm("" : "+f"(value));
  return value;
}

template <typename T>
FASTDW_INLINE T* opaque(T* global) {
  asm("" : "+l"(global));
  return global;
}

FASTDW_INLINE float float_from_bits(u32 bits) { return __uint_as_float(bits); }
FASTDW_INLINE u32 bits_from_float(float value) { return __float_as_uint(value); }
// The low, or else the high, halves of two words, in that order.
FASTDW_INLINE u32 halves(u32 a, u32 b, bool high) {
  return __byte_perm(a, b, high ? 0x7632 : 0x5410);
}
FASTDW_INLINE u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }
FASTDW_INLINE float multiply_add(float a, float b, float sum) { return __fmaf_rn(a, b, sum); }

// One predicated instruction, where an `if` could become a branch or a select.
FASTDW_INLINE float multiply_add_if(u32 wanted, float a, float b, float sum) {
  asm("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p fma.rn.f32 %0, %1, %2, %0; }"
      : "+f"(sum)
      : "f"(a), "f"(b), "r"(wanted));
  return sum;
}

// These two return a NaN if either argument is one.
FASTDW_INLINE float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FASTDW_INLINE float smaller(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// These two are within two units in the last place, and flush subnormals to zero.
FASTDW_INLINE float power_of_two(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

FASTDW_INLINE float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

FASTDW_INLINE float square_root(float value) { return __fsqrt_rn(value); }
FASTDW_INLINE float error_function(float value) { return erff(value); }

FASTDW_INLINE float widen(f16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

// Rounds two values to nearest even, into the low and the high half of a word.
template <typename T>
FASTDW_INLINE u32 round_pair(float low, float high) {
  u32 pair;
  if constexpr (kSame<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Rounds to nearest, ties away from zero.
FASTDW_INLINE u32 round_tf32(float value) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// Instructions that a whole warp executes together.

// The value that lane `from` passes.
FASTDW_INLINE u32 shuffle(u32 value, int from) { return __shfl_sync(~0u, value, from); }

FASTDW_INLINE float shuffle(float value, int from) { return __shfl_sync(~0u, value, from); }

FASTDW_INLINE bool any_lane(bool condition) { return __any_sync(~0u, condition); }

// Orders the warp's own accesses to shared memory.
FASTDW_INLINE void warp_barrier() { __syncwarp(); }

// Loads two or four matrices of 8 x 8 two-byte elements. Lane l names row l % 8 of matrix l / 8,
// and receives from each matrix word l % 4 of row l / 4, or with kTransposed of column l / 4.
template <int kCount = 4, bool kTransposed = false>
FASTDW_INLINE Bits<4 * kCount> load_matrices(Shared row) {
  Bits<4 * kCount> bits;
  u32* word = bits.word;
#define FASTDW_LOAD(order)                                                                   \
  if constexpr (kCount == 2) {                                                               \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" order ".shared.b16 {%0, %1}, [%2];"         \
                 : "=r"(word[0]), "=r"(word[1])                                              \
                 : "r"(row)                                                                  \
                 : "memory");                                                                \
  } else {                                                                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])                \
                 : "r"(row)                                                                  \
                 : "memory");                                                                \
  }
  if constexpr (kTransposed) {
    FASTDW_LOAD(".trans")
  } else {
    FASTDW_LOAD("")
  }
#undef FASTDW_LOAD
  return bits;
}

// sum (16 x 8) += a (16 rows of 32 bytes) x b (8 columns of 32 bytes); f32 means TF32.
// With g = lane / 4 and t = lane % 4, a lane holds:
//   a:   word t of rows g and g + 8, then word t + 4 of the same rows
//   b:   words t and t + 4 of column g
//   sum: columns 2t and 2t + 1 of row g, then of row g + 8
template <typename T>
FASTDW_INLINE void multiply_matrices(float (&sum)[4], Bits<16> a, u32 b0, u32 b1) {
#define FASTDW_MMA(shape, type)                                                       \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
               : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<T, f16>) {
    FASTDW_MMA("m16n8k16", "f16");
  } else if constexpr (kSame<T, bf16>) {
    FASTDW_MMA("m16n8k16", "bf16");
  } else {
    FASTDW_MMA("m16n8k8", "tf32");
  }
#undef FASTDW_MMA
}

// The same over the first 16 bytes of each row and column, for the 16-bit types.
template <typename T>
FASTDW_INLINE void multiply_half_matrices(float (&sum)[4], u32 a0, u32 a1, u32 b) {
#define FASTDW_MMA(type)                                                  \
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32." type "." type      \
               ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])   \
               : "r"(a0), "r"(a1), "r"(b))
  if constexpr (kSame<T, f16>) {
    FASTDW_MMA("f16");
  } else {
    FASTDW_MMA("bf16");
  }
#undef FASTDW_MMA
}

// Instructions that four warps, a warpgroup, execute together. They need sm_90a.

// Lets them read what this thread has written to shared memory, after the next barrier.
FASTDW_INLINE void show_to_warpgroups() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

#define FASTDW_FOUR(sum) "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
#define FASTDW_EIGHT(n) FASTDW_FOUR(sums[n][0]), FASTDW_FOUR(sums[n][1])
#define FASTDW_SUMS                                                                    \
  FASTDW_EIGHT(0), FASTDW_EIGHT(1), FASTDW_EIGHT(2), FASTDW_EIGHT(3), FASTDW_EIGHT(4), \
      FASTDW_EIGHT(5), FASTDW_EIGHT(6), FASTDW_EIGHT(7)
#define FASTDW_REGISTERS                                                                  \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, " \
  "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, " \
  "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63 "
#define FASTDW_PRODUCT(type, a, b)                                                           \
  "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" FASTDW_REGISTERS "}, " a \
  ", " b ", p, 1, 1, 0, 0;"
#define FASTDW_PRODUCTS(type)                                                                     \
  asm volatile("{ .reg .pred p; setp.eq.u32 p, 0, 0; wgmma.fence.sync.aligned;" FASTDW_PRODUCT(   \
                   type, "%64", "%65")                                                            \
                   FASTDW_PRODUCT(type, "%66", "%67") "wgmma.commit_group.sync.aligned; }"        \
               : FASTDW_SUMS                                                                      \
               : "l"(describe(a)), "l"(describe(b)), "l"(describe(a + 32)), "l"(describe(b + 32)) \
               : "memory")

// Starts sums (64 x 128) += a (a panel of 64 rows) x b (a panel of 128 rows), transposed.
// Warp w holds rows 16 w onwards, as sixteen sums of `multiply_matrices` side by side.
template <typename T>
FASTDW_INLINE void multiply_panels(float (&sums)[8][2][4], Shared a, Shared b) {
  // The address, an unused offset, the distance between groups of eight rows, and the swizzle.
  const auto describe = [](Shared panel) {
    return (panel & 0x3ffff) >> 4 | 1ull << 16 | (8ull * kPanelRow >> 4) << 32 | 2ull << 62;
  };
  if constexpr (kSame<T, f16>) {
    FASTDW_PRODUCTS("f16");
  } else {
    FASTDW_PRODUCTS("bf16");
  }
}

// Waits for all but the newest kPending of those. Until then, sums and panels must be left alone.
template <int kPending>
FASTDW_INLINE void wait_for_panels(float (&sums)[8][2][4]) {
  if constexpr (kPending) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  } else {
    asm volatile("wgmma.wait_group.sync.aligned 0;" : FASTDW_SUMS::"memory");
  }
}
#undef FASTDW_PRODUCTS
#undef FASTDW_PRODUCT
#undef FASTDW_REGISTERS
#undef FASTDW_SUMS
#undef FASTDW_EIGHT
#undef FASTDW_FOUR

}  // namespace fastdw
#endif
