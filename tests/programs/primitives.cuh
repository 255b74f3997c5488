// Applies each primitive of ptx.cuh to a warp's words, so that a GPU and the emulator can be
// compared.
#pragma once

#include "activation.cuh"
#include "reduce.cuh"

namespace fastdw {

// `input` holds 32 x 16 bytes of small integers in type T, then 32 x 4 floats of any kind.
// Row n of `exact` and of `close` gets result n of every lane.
template <typename C>
FASTDW_INLINE void primitives(const FinishParams&, const char* input, u32* exact, float* close) {
  using T = typename C::T;
  const int lane = thread_index();
  const auto put = [&](u32 word) { store_bits(exact + lane, Bits<4>{{word}}), exact += 32; };
  const auto put_float = [&](float value) { put(value == value ? bits_from_float(value) : ~0u); };
  const auto put_close = [&](float value) { store(close + lane, value), close += 32; };
  const auto put_all = [&](auto bits) {
    for (const u32 word : bits.word) put(word);
  };
  const Shared own = shared_memory() + lane * kLine, spare = own + 32 * kLine;

  copy_async<16>(own, input + lane * kLine, 16);
  end_batch();
  copy_async<16>(spare, input + lane * kLine, lane % 17);
  end_batch();
  wait_for_batches<1>();
  warp_barrier();
  const Bits<16> a = load_bits<16>(own);
  put_all(load_matrices<4, false>(own));
  put_all(load_matrices<4, true>(own));
  put_all(load_matrices<2, false>(own));
  put_all(load_matrices<2, true>(own));
  wait_for_copies();
  store_bits_if(lane % 3 == 0, spare, Bits<2>{{a.word[3]}});
  put_all(load_bits<16>(spare));
  put_all(load_bits_if<2>(lane % 2, input + lane * 2));
  put_all(load_bits_if<8>(lane % 3, input + lane * 8));

  float sums[4] = {1.0f, 2.0f, 3.0f, 4.0f};
  multiply_matrices<T>(sums, a, shuffle(a.word[1], lane * 7 + 3), shuffle(a.word[2], lane ^ 21));
  if constexpr (kSize<T> == 2) multiply_half_matrices<T>(sums, a.word[3], a.word[0], a.word[2]);
  for_each<4>([&](int i) { put_float(sums[i]); });
  put_float(fold_lanes<32>(sums));
  for_each<16 / kSize<T>>([&](int i) { put_float(element<T>(a, i)); });
  put(any_lane(lane == 17) + 2 * any_lane(lane == 32));

  const Bits<16> b = load_bits<16>(input + (32 + lane) * kLine);
  const float x = element<f32>(b, 0), y = element<f32>(b, 1), z = element<f32>(b, 2);
  put(halves(b.word[0], b.word[1], lane % 2));
  put(multiply_high(b.word[0], b.word[1]));
  put_float(float_from_bits(round_tf32(x) & 0xffffe000u));
  put_float(multiply_add_if(lane % 2, x, y, z));
  put_float(larger(x, y));
  put_float(smaller(x, y));
  put_float(square_root(x));
  if constexpr (kSize<T> == 2) put(round_pair<T>(x, y));
  put_close(power_of_two(x));
  put_close(reciprocal(x));
  put_close(error_function(x));
}

}  // namespace fastdw
