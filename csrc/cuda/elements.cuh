// Moves elements between memory and fp32 registers, and from global to shared memory.
#pragma once

#include "ptx.cuh"

namespace fastdw {

template <typename T>
inline constexpr int kSize = sizeof(T);

// Bytes of the widest access.
inline constexpr int kLine = 16;

// Element `index` of an access, as fp32.
template <typename T, int kBytes>
FASTDW_INLINE float element(Bits<kBytes> bits, int index) {
  const u32 word = bits.word[index * kSize<T> / 4];
  if constexpr (kSame<T, f16>) {
    return widen(f16{static_cast<u16>(index % 2 ? word >> 16 : word)});
  } else if constexpr (kSame<T, bf16>) {
    return float_from_bits(index % 2 ? word & 0xffff0000u : word << 16);
  } else {
    return float_from_bits(word);
  }
}

template <typename T>
FASTDW_INLINE float load(const T* from) {
  return element<T>(load_bits<kSize<T>>(from), 0);
}

template <typename T, int kCount>
FASTDW_INLINE void load(Shared from, float (&values)[kCount]) {
  const auto bits = load_bits<kCount * kSize<T>>(from);
  for_each<kCount>([&](int i) { values[i] = element<T>(bits, i); });
}

// Zero unless `keep` is all ones, whatever bits lie at the address.
template <typename T>
FASTDW_INLINE float load_masked(Shared from, u32 keep) {
  const u32 bits = load_bits<kSize<T>>(from).word[0];
  if constexpr (kSame<T, bf16>) {
    return float_from_bits(bits * opaque(keep & 0x10000u));  // Masks and widens in one instruction.
  } else {
    return element<T>(Bits<4>{{bits & keep}}, 0);
  }
}

// Rounds values to the elements of one access.
template <typename T, int kCount>
FASTDW_INLINE Bits<kCount * kSize<T>> narrow(const float (&values)[kCount]) {
  Bits<kCount * kSize<T>> bits;
#pragma unroll
  for (int i = 0; i < kCount; i += 4 / kSize<T>) {
    if constexpr (kSame<T, f32>) {
      bits.word[i] = bits_from_float(values[i]);
    } else {
      bits.word[i / 2] = round_pair<T>(values[i], kCount > 1 ? values[(i + 1) % kCount] : 0.0f);
    }
  }
  return bits;
}

// The value that storing and loading would give. For bf16 it takes one instruction.
template <typename T>
FASTDW_INLINE float as_stored(float value) {
  if constexpr (kSame<T, bf16>) return float_from_bits(round_pair<T>(0.0f, value));
  return element<T>(narrow<T>({value}), 0);
}

template <typename T>
FASTDW_INLINE void store(T* to, float value) {
  store_bits(to, narrow<T>({value}));
}

// Copies to shared memory, or writes zeros there. The hardware has no two-byte async copy.
template <int kBytes>
FASTDW_INLINE void copy_or_zero(Shared to, const void* from, bool valid) {
  if constexpr (kBytes == 2) {
    store_bits(to, valid ? load_bits<2>(from) : Bits<2>{});
  } else {
    copy_async<kBytes>(to, from, valid ? kBytes : 0);
  }
}

// Threads that share a run of elements. A thread is `member` of `size`.
struct Team {
  int member, size;
};

// Overwrites up to 15 bytes after the run.
FASTDW_INLINE void fill_zeros(Shared to, int bytes, Team team) {
#pragma unroll 1
  for (int at = team.member * kLine; at < bytes; at += team.size * kLine) {
    store_bits(to + at, Bits<kLine>{});
  }
}

// Copies a run in aligned 16-byte pieces, however it is aligned. `to` equals `from` modulo 16.
// Reads from the boundary before the run, and overwrites up to 15 bytes on either side of it.
// The hardware reads whole pieces, so one that passes the tensor's `limit` moves in small steps.
FASTDW_INLINE void copy_run(const void* limit, Shared to, const char* from, int bytes, Team team) {
  const Shared end = to + bytes;
  const int first = team.member * kLine - int(to % kLine), step = team.size * kLine;
  from = opaque(from + first);
#pragma unroll 1
  for (to += first; to + kLine <= end; to += step, from += u32(step))
    copy_async<kLine>(to, from, kLine);
  if (to >= end) return;
  if (from + kLine <= limit) return copy_async<kLine>(to, from, end - to);
#pragma unroll 1
  for (; to < end; to += 2, from += 2) store_bits(to, load_bits<2>(static_cast<const void*>(from)));
}

// The reverse of copy_run, which writes nothing outside the run.
template <typename T>
FASTDW_INLINE void store_run(Shared from, char* to, int bytes, Team team) {
  const u32 head = least(int(-from % kLine), bytes), body = (bytes - head) & -kLine;
#pragma unroll 1
  for (u32 at = head + team.member * kLine; at < head + body; at += team.size * kLine) {
    store_bits_if(true, to + at, load_bits<kLine>(from + at));
  }
#pragma unroll 1
  for (u32 i = team.member * kSize<T>; i < bytes - body; i += team.size * kSize<T>) {
    const u32 at = i < head ? i : i + body;
    store_bits_if(true, to + at, load_bits<kSize<T>>(from + at));
  }
}

}  // namespace fastdw
