// Each thread fetches its neighbour's value through shared memory. kFault plants one mistake.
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
};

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

}  // namespace fastdw
