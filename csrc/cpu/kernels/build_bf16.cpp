// What AVX-512 BF16 adds to the table of the avx512 build. The rules of build.cpp hold here too.
#define FASTDW_BUILD_BF16

#include "cpu/kernels/pairs.h"
#include "cpu/kernels/stream.h"
#include "cpu/kernels/table.h"

namespace fastdw::cpu::FASTDW_ISA {

void add_bf16(Kernels& k) {
  add_typed<Bfloat16>(k);
  add_transfers<Dtype::kBfloat16, Bfloat16>(k);
  add_streams<Dtype::kBfloat16, Bfloat16>(k);
  k.stage_pairs[static_cast<int>(Dtype::kFloat32)] = stage_pairs<float>;
  k.stage_pairs[static_cast<int>(Dtype::kBfloat16)] = stage_pairs<Bfloat16>;
  k.has_bf16 = true;
}

}  // namespace fastdw::cpu::FASTDW_ISA
