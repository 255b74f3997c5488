// The table of microkernels. CMake compiles this file once for each instruction set, and defines
// FASTDW_ISA (the namespace), FASTDW_LANES and FASTDW_REGISTERS.
// Nothing here may call an inline function from outside that namespace, std:: included: the linker
// could hand this build's copy to a processor that lacks its instructions.
#include "cpu/kernels/compose_3x3.h"
#include "cpu/kernels/lanewise.h"
#include "cpu/kernels/scan.h"
#include "cpu/kernels/stream.h"
#include "cpu/kernels/table.h"
#include "cpu/kernels/winograd.h"

namespace fastdw::cpu::FASTDW_ISA {
namespace {

template <int kTaps, int kLength>
constexpr void add_scans(Kernels& k) {
  if constexpr (kLength <= strip_length(kTaps)) {
    k.strip_length[kTaps - 1] = kLength;
    using S = Shape<kTaps, kLength>;
    k.convolve_planes[kTaps - 1][kLength - 1] = scan<Into::kTarget, S>;
    k.correlate_planes[kTaps - 1][kLength - 1] = scan<Into::kFilter, S>;
  }
}

template <int... kIndex>
constexpr Kernels table(std::integer_sequence<int, kIndex...>) {
  Kernels k = {};
  k.lanes = kLanes;
  k.panel_blocks = kPanelBlocks;
  add_transfers<Dtype::kFloat32, float>(k);
  add_transfers<Dtype::kFloat16, Float16>(k);
  add_transfers<Dtype::kBfloat16, Bfloat16>(k);
  add_typed<float>(k);
  (add_scans<kIndex / kMaxStripLength + 1, kIndex % kMaxStripLength + 1>(k), ...);
  k.multiply_lanes = multiply_lanes;
  k.compose_3x3 = compose_3x3;
  k.decompose_3x3 = decompose_3x3;
  k.add_lanes = add_lanes;
  add_streams<Dtype::kFloat32, float>(k);
  add_streams<Dtype::kFloat16, Float16>(k);
  add_streams<Dtype::kBfloat16, Bfloat16>(k);
  add_transforms(k);
  return k;
}

}  // namespace

extern constexpr Kernels kKernels = table(Strips());

}  // namespace fastdw::cpu::FASTDW_ISA
