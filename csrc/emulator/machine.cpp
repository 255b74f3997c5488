// Runs a kernel on the host: one block at a time, one fiber for each thread.
//
// It is stricter than a GPU, so that a fault shows on every run:
// - Shared memory starts as NaNs. So does an async copy's target, until its thread waits.
// - A warp runs as far as it can before the next one starts, in the order that the caller picks.
// - Every access is checked for alignment and against the bounds of the launch's tensors.
// - A barrier or a warp instruction that some thread never reaches is an error.
#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "twins.h"

#if __has_include(<sanitizer/common_interface_defs.h>) && defined(FASTDW_SANITIZE)
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#define ASAN_UNPOISON_MEMORY_REGION(...)
#endif

namespace fastdw {
namespace {

constexpr int kWarp = 32, kMaxOffer = 32, kPiece = 16, kPoison = 0xff;
constexpr Shared kFirstShared = 1024;  // As on a GPU, whose driver keeps what lies before.
constexpr std::size_t kStackBytes = 256 << 10;

struct Buffer {
  char* start;
  std::int64_t bytes;
  std::int64_t writable;

  bool holds(const void* address, int count) const {
    const std::uintptr_t offset = std::uintptr_t(address) - std::uintptr_t(start);
    return offset <= std::uintptr_t(bytes) && count <= bytes - std::int64_t(offset);
  }
};

// Launch in emulator.py.
struct Launch {
  void (*entry)(const void* params, void* const* addresses);
  const void* params;
  const Buffer* tensors;
  std::int64_t tensor_count, blocks, threads, shared_bytes, reversed;
};

struct Copy {
  void* to;
  const void* from;
  int bytes, valid, batch;
};

struct Watched {
  const void* address;
  Bits<16> bits;
  int product;
};

struct HeldSums {
  void* to;
  emulator::PanelSums sums;
  int product;
};

enum class State { kNew, kAtWarp, kAtBarrier, kDone };

struct Thread {
  ucontext_t context;
  jmp_buf resumption;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  State state;
  std::vector<Copy> copies;
  std::vector<Watched> watched;
  std::vector<HeldSums> held;
  std::vector<int> unshown;  // The pieces that it has written since `show_to_warpgroups`.
  // Two offers take turns, because a lane may make its next before others have read its last.
  char offers[2][kMaxOffer];
  int turn, batches, products;
};

struct Machine {
  Launch launch;
  std::vector<void*> addresses;
  std::vector<Thread> threads;
  std::vector<char> shared;
  std::vector<int> unshown;  // For each piece of `shared`, how often the threads' lists have it.
  int block, current;
  jmp_buf scheduler;
  const void* scheduler_stack;
  std::size_t scheduler_stack_bytes;
  std::string fault;
} machine;

Thread& self() { return machine.threads[machine.current]; }

// Jumps switch fibers, because the context functions make a system call each time.
[[gnu::noinline]] void suspend(State state) {
  [[maybe_unused]] void* saved = nullptr;
  self().state = state;
  __sanitizer_start_switch_fiber(state == State::kDone ? nullptr : &saved, machine.scheduler_stack,
                                 machine.scheduler_stack_bytes);
  if (!_setjmp(self().resumption)) _longjmp(machine.scheduler, 1);
  __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
}

[[gnu::noinline]] void resume(int index) {
  [[maybe_unused]] void* saved = nullptr;
  machine.current = index;
  __sanitizer_start_switch_fiber(&saved, self().stack.get(), kStackBytes);
  if (!_setjmp(machine.scheduler)) {
    if (self().state == State::kNew) setcontext(&self().context);
    _longjmp(self().resumption, 1);
  }
  __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
}

// Ends the launch. The fiber is never resumed.
void fail(const char* what) {
  machine.fault = std::string(what) + " in thread " + std::to_string(machine.current) +
                  " of block " + std::to_string(machine.block);
  suspend(State::kDone);
}

void run_thread() {
  __sanitizer_finish_switch_fiber(nullptr, &machine.scheduler_stack,
                                  &machine.scheduler_stack_bytes);
  machine.launch.entry(machine.launch.params, machine.addresses.data());
  if (!self().copies.empty()) fail("an async copy was never waited for");
  suspend(State::kDone);
}

int in_order(int step, int count) { return machine.launch.reversed ? count - 1 - step : step; }

// Whether the threads are all in this state. If only some are, they wait for ever.
bool all_in(State state, int first, int count, const char* fault) {
  const auto begin = machine.threads.begin() + first;
  const auto found = std::count_if(begin, begin + count, [&](auto& t) { return t.state == state; });
  if (found != 0 && found != count) machine.fault = fault;
  return found == count;
}

void run_block() {
  const int count = machine.launch.threads;
  machine.shared.assign(machine.launch.shared_bytes, char(kPoison));
  machine.unshown.assign(ceil_divide(machine.shared.size(), kPiece), 0);
  for (int i = 0; i < count; ++i) {
    Thread& thread = machine.threads[i];
    thread.state = State::kNew;
    thread.copies.clear();
    thread.watched.clear();
    thread.held.clear();
    thread.unshown.clear();
    thread.turn = thread.batches = thread.products = 0;
    ASAN_UNPOISON_MEMORY_REGION(thread.stack.get(), kStackBytes);
    getcontext(&thread.context);
    thread.context.uc_stack = {.ss_sp = thread.stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
    makecontext(&thread.context, run_thread, 0);
  }
  do {
    for (int step = 0; step < count / kWarp; ++step) {
      const int first = in_order(step, count / kWarp) * kWarp;
      do {
        for (int lane = 0; lane < kWarp; ++lane) {
          if (!machine.fault.empty()) return;
          resume(first + in_order(lane, kWarp));
        }
      } while (machine.fault.empty() &&
               all_in(State::kAtWarp, first, kWarp, "some lanes miss a warp instruction"));
    }
  } while (machine.fault.empty() &&
           all_in(State::kAtBarrier, 0, count, "some threads miss a barrier"));
}

void check_aligned(std::uintptr_t address, int bytes) {
  if (address & (bytes - 1)) fail("a misaligned access");
}

void check_in_tensor(const void* address, int bytes, bool writing) {
  const Buffer* tensors = machine.launch.tensors;
  const bool allowed = std::any_of(tensors, tensors + machine.launch.tensor_count, [&](auto& t) {
    return t.holds(address, bytes) && (t.writable || !writing);
  });
  if (!allowed) fail(writing ? "a write out of bounds" : "a read out of bounds");
}

void note_written(const void* shared) {
  const int piece = (static_cast<const char*>(shared) - machine.shared.data()) / kPiece;
  self().unshown.push_back(piece);
  ++machine.unshown[piece];
}

}  // namespace

int thread_index() { return machine.current; }
int block_threads() { return machine.launch.threads; }
int block_index() { return machine.block; }
int grid_blocks() { return machine.launch.blocks; }
void barrier() { suspend(State::kAtBarrier); }
Shared shared_memory() { return kFirstShared; }
void end_batch() { ++self().batches; }

void show_to_warpgroups() {
  for (const int piece : self().unshown) --machine.unshown[piece];
  self().unshown.clear();
}

namespace emulator {

void land_batches(int pending) {
  std::erase_if(self().copies, [&](const Copy& copy) {
    if (copy.batch >= self().batches - pending) return false;
    std::memset(copy.to, 0, copy.bytes);
    if (copy.valid) std::memcpy(copy.to, copy.from, copy.valid);
    note_written(copy.to);
    return true;
  });
}

void* locate(const void* global, int bytes, bool writing) {
  check_aligned(std::uintptr_t(global), bytes);
  check_in_tensor(global, bytes, writing);
  return const_cast<void*>(global);
}

void* locate(Shared address, int bytes, bool writing) {
  check_aligned(address, bytes);
  const std::size_t offset = address - kFirstShared;
  if (offset + bytes > machine.shared.size()) fail("a shared-memory access out of bounds");
  if (writing) note_written(machine.shared.data() + offset);
  return machine.shared.data() + offset;
}

void start_copy(Shared to, const void* from, int bytes, int valid) {
  void* target = locate(to, bytes, true);
  check_aligned(std::uintptr_t(from), bytes);
  if (valid < 0 || valid > bytes) fail("an async copy with a wrong source size");
  if (valid) check_in_tensor(from, bytes, false);  // A GPU reads the whole piece.
  std::memset(target, kPoison, bytes);
  self().copies.push_back({target, from, bytes, valid, self().batches});
}

Bits<16> watch(Shared address) {
  const Bits<16> bits = load_bits<16>(address);
  if (machine.unshown[(address - kFirstShared) / kPiece]) fail("a panel was not shown");
  self().watched.push_back({locate(address, 16, false), bits, self().products});
  return bits;
}

void end_product(void* sums, const PanelSums& terms) {
  auto held = std::ranges::find(self().held, sums, &HeldSums::to);
  if (held == self().held.end()) {
    held = self().held.insert(held, {sums, {}, 0});
    std::memcpy(&held->sums, sums, sizeof terms);
    std::memset(sums, kPoison, sizeof terms);
  }
  for_each<64>([&](int i) { held->sums.value[i] += terms.value[i]; });
  held->product = self().products++;
}

void finish_products(int pending) {
  std::erase_if(self().watched, [&](const Watched& piece) {
    if (piece.product >= self().products - pending) return false;
    if (std::memcmp(piece.address, &piece.bits, 16)) fail("a panel changed during its product");
    return true;
  });
  std::erase_if(self().held, [&](const HeldSums& held) {
    if (held.product >= self().products - pending) return false;
    std::memcpy(held.to, &held.sums, sizeof held.sums);
    return true;
  });
}

void exchange(const void* mine, void* all, int bytes) {
  const int turn = self().turn ^= 1;
  std::memcpy(self().offers[turn], mine, bytes);
  suspend(State::kAtWarp);
  const Thread* warp = &self() - lane();
  for (int i = 0; i < kWarp; ++i) {
    std::memcpy(static_cast<char*>(all) + i * bytes, warp[i].offers[turn], bytes);
  }
}

}  // namespace emulator
}  // namespace fastdw

// Returns the fault, or an empty string. One launch at a time.
extern "C" const char* fastdw_emulate(const void* description) {
  using namespace fastdw;
  const Launch& launch = machine.launch = *static_cast<const Launch*>(description);
  machine.fault.clear();
  machine.addresses.clear();
  for (int i = 0; i < launch.tensor_count; ++i)
    machine.addresses.push_back(launch.tensors[i].start);
  if (std::int64_t(machine.threads.size()) < launch.threads) machine.threads.resize(launch.threads);
  for (int step = 0; step < launch.blocks && machine.fault.empty(); ++step) {
    machine.block = in_order(step, launch.blocks);
    run_block();
  }
  return machine.fault.c_str();
}
