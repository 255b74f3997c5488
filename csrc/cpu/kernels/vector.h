// The vector of one build, and its loads and stores in each dtype.
// Every intrinsic is in this file. All but those of AVX-512 BF16 have a portable form beside them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "cpu/kernels.h"

#if FASTDW_LANES == 16 && defined(__AVX512F__)
#define FASTDW_AVX512
#include <immintrin.h>
#elif FASTDW_LANES == 8 && defined(__AVX2__)
#define FASTDW_AVX2
#include <immintrin.h>
#elif FASTDW_LANES == 4 && defined(__aarch64__)
#define FASTDW_NEON
#include <arm_neon.h>
#endif

#define FASTDW_INLINE inline __attribute__((always_inline))
#define FASTDW_INLINE_LAMBDA __attribute__((always_inline))
#define FASTDW_UNROLL _Pragma("GCC unroll 32")

namespace fastdw::cpu::FASTDW_ISA {

constexpr int kLanes = FASTDW_LANES;
constexpr int kRegisters = FASTDW_REGISTERS;

using Vector = float __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = std::uint16_t __attribute__((vector_size(2 * kLanes)));

enum class Float16 : std::uint16_t {};
enum class Bfloat16 : std::uint16_t {};

template <class T>
constexpr bool kIsBf16 = std::is_same_v<T, Bfloat16>;

// The elements of an operand, which is addressed as floats whatever it holds.
template <class T>
FASTDW_INLINE T* as(const float* address) {
  return reinterpret_cast<T*>(const_cast<float*>(address));
}

template <class V>
FASTDW_INLINE V load_bits(const void* from) {
  V bits;
  __builtin_memcpy(&bits, from, sizeof bits);
  return bits;
}

template <class V>
FASTDW_INLINE void store_bits(void* to, V bits) {
  __builtin_memcpy(to, &bits, sizeof bits);
}

// Subtracting zero changes no value, so the compiler drops it.
FASTDW_INLINE Vector broadcast(float value) { return value - Vector{}; }

// Some compilers unfuse a chain of a * b + c, and not alike in every loop.
FASTDW_INLINE Vector multiply_add(Vector a, Vector b, Vector c, float = 0) {
#if defined(FASTDW_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(FASTDW_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(FASTDW_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Both keep a NaN in `z`.
FASTDW_INLINE Vector at_least(Vector z, float least) {
#if defined(FASTDW_AVX512)
  return _mm512_maskz_max_ps(0xffff, broadcast(least), z);
#elif defined(FASTDW_AVX2)
  return _mm256_max_ps(broadcast(least), z);
#else
  return z < least ? broadcast(least) : z;
#endif
}

FASTDW_INLINE Vector at_most(Vector z, float most) {
#if defined(FASTDW_AVX512)
  return _mm512_maskz_min_ps(0xffff, broadcast(most), z);
#elif defined(FASTDW_AVX2)
  return _mm256_min_ps(broadcast(most), z);
#else
  return z > most ? broadcast(most) : z;
#endif
}

// Zeroes the lanes in which the mask is zero.
FASTDW_INLINE Vector only(Words mask, Vector values) { return (Vector)((Words)values & mask); }

// Hides the sum from the optimiser, which would keep every multiple of `step` and run out of
// registers.
template <class T>
FASTDW_INLINE void advance(T*& pointer, Index step) {
  pointer += step;
  asm("" : "+r"(pointer));
}

// Keeps a loaded value in a register. A compiler would load it again for each of two uses.
FASTDW_INLINE Vector held(Vector values) {
#if defined(FASTDW_AVX512) || defined(FASTDW_AVX2)
  asm("" : "+v"(values));
#endif
  return values;
}

FASTDW_INLINE Words widen(Shorts shorts) {
#if defined(FASTDW_AVX512)
  return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)shorts);
#elif defined(FASTDW_AVX2)
  return (Words)_mm256_cvtepu16_epi32((__m128i)shorts);
#else
  return __builtin_convertvector(shorts, Words);
#endif
}

// Requires: every word is below 2^16.
FASTDW_INLINE Shorts narrow(Words words) {
#if defined(FASTDW_AVX2)
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)words),
                                  _mm256_extracti128_si256((__m256i)words, 1));
#else
  return __builtin_convertvector(words, Shorts);
#endif
}

FASTDW_INLINE Vector load(const float* from) { return load_bits<Vector>(from); }

FASTDW_INLINE void store(float* to, Vector values) { store_bits(to, values); }

FASTDW_INLINE Vector load(const Bfloat16* from) {
  return (Vector)(widen(load_bits<Shorts>(from)) << 16);
}

#ifdef FASTDW_BUILD_BF16

// The instructions that round and multiply bf16 take subnormal numbers for zero.

FASTDW_INLINE void store(Bfloat16* to, Vector values) {
  store_bits(to, _mm512_cvtneps_pbh(values));
}

// Both read `count` elements, and give zeros after them.
FASTDW_INLINE Shorts load_bf16(const Bfloat16* from, Index count) {
  return (Shorts)_mm256_maskz_loadu_epi16((1 << count) - 1, from);
}

FASTDW_INLINE Shorts load_bf16(const float* from, Index count) {
  return (Shorts)_mm512_cvtneps_pbh(_mm512_maskz_loadu_ps((1 << count) - 1, from));
}

// As `multiply_add`, with a pair of bf16 terms in each lane of `a` and `b`.
FASTDW_INLINE Vector multiply_add(Vector a, Vector b, Vector c, Bfloat16) {
  return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}

#else

// Rounds to nearest even. A NaN is set aside, because rounding could carry out of it.
FASTDW_INLINE void store(Bfloat16* to, Vector values) {
  const Words bits = (Words)values;
  const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) | (Words)(values != values);
  store_bits(to, narrow(rounded >> 16));
}

#endif

FASTDW_INLINE Vector load(const Float16* from) {
  const Shorts halves = load_bits<Shorts>(from);
#if defined(FASTDW_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#elif defined(FASTDW_AVX2)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(FASTDW_NEON)
  return vcvt_f32_f16((float16x4_t)halves);
#else
  const Words bits = widen(halves), magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + (112 << 23);
  const Words subnormal = (Words)((Vector)(magnitude | 0x3f000000) - 0.5f);
  const Words finite = magnitude < 0x400 ? subnormal : normal;
  return (Vector)((magnitude < 0x7c00 ? finite : normal | 0x7f800000) | (bits & 0x8000) << 16);
#endif
}

FASTDW_INLINE void store(Float16* to, Vector values) {
#if defined(FASTDW_AVX512)
  store_bits(to, _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(FASTDW_AVX2)
  store_bits(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(FASTDW_NEON)
  store_bits(to, vcvt_f16_f32(values));
#else
  // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so that sum rounds for us.
  const Words bits = (Words)values, magnitude = bits & 0x7fffffff;
  const Words normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = (Words)((Vector)magnitude + 0.5f) - 0x3f000000;
  const Words finite = magnitude < 113 << 23 ? subnormal : normal;
  const Words special = 0x7c00 | ((Words)(magnitude > 0x7f800000) & 0x200);
  store_bits(to, narrow((magnitude < 143 << 23 ? finite : special) | (bits >> 16 & 0x8000)));
#endif
}

// Copies fewer than 2 * kPiece elements with moves of fixed sizes.
template <int kPiece, class T>
FASTDW_INLINE void copy_few(T* to, const T* from, Index count) {
  if constexpr (kPiece > 0) {
    const Index done = count & kPiece;
    if (done) __builtin_memcpy(to, from, kPiece * sizeof(T));
    copy_few<kPiece / 2>(to + done, from + done, count);
  }
}

// Both touch only the first `count` elements, which are fewer than kLanes.
template <class T>
FASTDW_INLINE Vector load_first(const T* from, Index count) {
  T elements[kLanes] = {};
#if defined(FASTDW_AVX512)
  if constexpr (sizeof(T) == 4) {
    store_bits(elements, _mm512_maskz_loadu_ps((1 << count) - 1, from));
  } else {
    store_bits(elements, _mm256_maskz_loadu_epi16((1 << count) - 1, from));
  }
#else
  copy_few<kLanes / 2>(elements, from, count);
#endif
  return load(elements);
}

template <class T>
FASTDW_INLINE void store_first(T* to, Index count, Vector values) {
  T elements[kLanes];
  store(elements, values);
#if defined(FASTDW_AVX512)
  if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_ps(to, (1 << count) - 1, load_bits<__m512>(elements));
  } else {
    _mm256_mask_storeu_epi16(to, (1 << count) - 1, load_bits<__m256i>(elements));
  }
#else
  copy_few<kLanes / 2>(to, elements, count);
#endif
}

}  // namespace fastdw::cpu::FASTDW_ISA
