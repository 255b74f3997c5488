// Small kernels, in which kFault plants one mistake.
#include "reduce.cuh"

namespace fastdw {

enum Fault {
  kNone,
  kMissingBarrier,
  kMissingReuseBarrier,
  kMissingWait,
  kReadPastTensor,
  kPartialCopy,
  kWritePastTensor,
  kWriteToInput,
  kPastSharedMemory,
  kMisaligned,
  kDivergentBarrier,
  kDivergentMatrixLoad,
  kUncheckedRead,
  kMissingShow,
  kShownBeforeLanding,
  kShownAfterBarrier,
  kChangedPanel,
  kEarlySums,
};

// Each thread fetches its neighbour's value through shared memory.
template <typename C>
FASTDW_INLINE void rotate(const FinishParams&, const float* input, float* output) {
  const int thread = thread_index(), neighbour = (thread + 1) % block_threads();
  const auto planted = [](Fault fault) { return C::kFault == fault; };
  const Shared slots = shared_memory() + planted(kPastSharedMemory) * 4;

  copy_async<4>(slots + thread * 4, input + thread + planted(kReadPastTensor),
                planted(kPartialCopy) ? 2 : 4);
  if (!planted(kMissingWait)) wait_for_copies();
  if (!planted(kMissingBarrier) && !(planted(kDivergentBarrier) && thread >= 32)) barrier();
  float value = element<f32>(load_bits<4>(slots + neighbour * 4), 0);
  if (planted(kMisaligned)) load_bits<8>(slots + 4);
  if (planted(kDivergentMatrixLoad) && thread % 2) load_matrices(slots);
  if (planted(kUncheckedRead)) value += input[thread + 1];
  if (planted(kMissingReuseBarrier)) store_bits(slots + thread * 4, Bits<4>{});
  float* to = planted(kWriteToInput) ? const_cast<float*>(input) : output;
  store(to + thread + planted(kWritePastTensor), value);
  wait_for_copies();
}

// A warpgroup multiplies a panel, whose rows are the threads', by its transpose.
template <typename C>
FASTDW_INLINE void square(const FinishParams&, const bf16* input, float* output) {
  const int thread = thread_index();
  const auto planted = [](Fault fault) { return C::kFault == fault; };
  const Shared panel = shared_memory(), row = panel + thread * kPanelRow;

  for_each<4>([&](int i) { copy_async<16>(row + i * 16, input + thread * 32 + i * 8, 16); });
  if (planted(kShownBeforeLanding)) show_to_warpgroups();
  wait_for_copies();
  if (!planted(kMissingShow) && !planted(kShownBeforeLanding) && !planted(kShownAfterBarrier))
    show_to_warpgroups();
  barrier();
  if (planted(kShownAfterBarrier)) show_to_warpgroups();
  float sums[8][2][4] = {};
  for_each<2>([&](int) { multiply_panels<bf16>(sums, panel, panel); });
  barrier();
  if (planted(kChangedPanel)) store_bits(row, Bits<4>{});
  planted(kEarlySums) ? wait_for_panels<1>(sums) : wait_for_panels<0>(sums);
  store(output + thread, sums[0][0][0]);
}

}  // namespace fastdw
