// The types that the kernels, the PTX wrappers and their host twins share.
// NVRTC has no standard library, so nothing here or in the kernels includes one.
#pragma once

#ifdef __CUDACC__
#define FASTDW_INLINE __device__ __forceinline__
#define FASTDW_KERNEL(registers) extern "C" __global__ void __maxnreg__(registers)
#else
#define FASTDW_KERNEL(registers) static void
#define FASTDW_INLINE inline
#endif

namespace fastdw {

using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

// A byte address in shared memory. As a 32-bit integer it costs half the arithmetic of a pointer.
using Shared = u32;

// A panel is a matrix in shared memory whose rows have 64 bytes, for a warpgroup's products. It
// starts on a multiple of 512 bytes, and its 16-byte pieces are permuted to spread the banks.
inline constexpr int kPanelRow = 64;
FASTDW_INLINE Shared swizzled(Shared address) { return address ^ (address >> 3 & 0x30); }

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
using f32 = float;

template <typename A, typename B>
inline constexpr bool kSame = false;
template <typename A>
inline constexpr bool kSame<A, A> = true;

// The registers of one memory access. A two-byte access fills the low half of a word.
template <int kBytes>
struct alignas(kBytes < 4 ? 4 : kBytes) Bits {
  static_assert(kBytes == 2 || kBytes == 4 || kBytes == 8 || kBytes == 16);
  u32 word[(kBytes + 3) / 4];
};

// Tensors in the dtype of a kernel's configuration.
template <typename C>
using In = const typename C::T*;
template <typename C>
using Out = typename C::T*;

// An untyped kernel argument, which converts to whatever pointer the kernel asks for.
struct Address {
  void* value;
  template <typename T>
  FASTDW_INLINE operator T*() const {
    return static_cast<T*>(value);
  }
};

template <typename T>
FASTDW_INLINE constexpr T least(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
FASTDW_INLINE constexpr T most(T a, T b) {
  return a < b ? b : a;
}

FASTDW_INLINE constexpr int ceil_divide(int a, int b) { return (a + b - 1) / b; }
FASTDW_INLINE constexpr int floor_divide(int a, int b) { return (a < 0 ? a - b + 1 : a) / b; }

// The smallest piece that covers `total` in as few pieces as one of size `limit` does.
FASTDW_INLINE constexpr int balanced(int total, int limit) {
  return ceil_divide(total, ceil_divide(total, limit));
}

// An unrolled loop, so that register arrays see constant indices.
template <int kCount, typename Body>
FASTDW_INLINE void for_each(Body body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

template <int kNumber>
struct Constant {
  static constexpr int kValue = kNumber;
};

// The same with each index as a type, which unrolls however long the body is.
template <int kCount, int kFirst = 0, typename Body>
FASTDW_INLINE void for_each_constant(Body body) {
  if constexpr (kFirst < kCount) {
    body(Constant<kFirst>{});
    for_each_constant<kCount, kFirst + 1>(body);
  }
}

FASTDW_INLINE bool is_finite(float value) { return value - value == 0.0f; }

// Whether 0 <= position < size, in one comparison.
FASTDW_INLINE bool within(int position, int size) { return u32(position) < u32(size); }
FASTDW_INLINE bool within(i64 position, i64 size) {
  return static_cast<unsigned long long>(position) < static_cast<unsigned long long>(size);
}

}  // namespace fastdw
