// Loops on torch's thread pool, which is reached through two functions of its stable C interface.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "cpu/range.h"

namespace fastdw::cpu {

// The addresses of `torch_parallel_for` and `torch_get_num_threads`. Call this before any other.
void use_thread_pool(std::uintptr_t parallel_for, std::uintptr_t get_num_threads);

// How many threads a job of about this many cycles is worth.
Index threads_for(double cycles);

// Whether equal items keep this many threads busy for most of the time.
bool divides_well(Index items, Index threads);

// Adds parts of at least `least` indices, until `runs` items for each part divide well.
void spread(Split& split, Index runs, Index threads, Index least);

void run_on_pool(Index items, Index threads, void (*body)(Index, Index, void*), void* context);

// Calls body(Range) once on each of up to `threads` threads, with equal shares of the items.
template <class Body>
void parallel_for(Index items, Index threads, Body body) {
  if (items <= 1 || threads <= 1) return body(Range{0, items});
  const auto call = [](Index begin, Index end, void* context) {
    (*static_cast<Body*>(context))(Range{begin, end});
  };
  run_on_pool(items, threads, call, &body);
}

// One thread's items: its own share in order, and then what its neighbours have not yet reached.
// Cores differ in speed, by design or because other programs share them.
class Queue {
 public:
  struct alignas(kLineBytes) Share {
    std::atomic<Index> next;
    Index end;
  };

  Queue(Share* shares, Index count, Index own)
      : shares_(shares), count_(count), share_(own), left_(std::min(count, kMostShares)) {}

  // Negative after the last.
  Index take() {
    Index item = take_ahead();
    for (; item < 0 && left_ > 1; item = take_ahead()) --left_, share_ = (share_ + 1) % count_;
    return item;
  }

  // The same, while an item is still to be done. It does not move on to another share.
  Index take_ahead() {
    const Index item = shares_[share_].next.fetch_add(1, std::memory_order_relaxed);
    return item < shares_[share_].end ? item : -1;
  }

  // Calls body(item, next) on each. `next` is negative where it is not known.
  template <class Body>
  void for_each(Body body) {
    for (Index item = take(), next; item >= 0; item = next >= 0 ? next : take())
      body(item, next = take_ahead());
  }

 private:
  static constexpr Index kMostShares = 4;

  Share* const shares_;
  const Index count_;
  Index share_, left_;
};

// Calls body(Queue&) on up to `threads` threads, which between them take each item once.
template <class Body>
void parallel_take(Index items, Index threads, Body body) {
  const Split split{items, std::max<Index>(1, std::min(items, threads))};
  std::vector<Queue::Share> shares(split.parts);
  for (Index i = 0; i < split.parts; ++i)
    shares[i].next = split[i].begin, shares[i].end = split[i].end;
  parallel_for(split.parts, threads, [&](Range own) {
    for (Index share = own.begin; share < own.end; ++share) {
      Queue queue(shares.data(), split.parts, share);
      body(queue);
    }
  });
}

// Measured multiply-adds per second over all threads, in bf16 if asked for and possible.
double multiply_add_peak(const Kernels& kernels, bool bf16);

}  // namespace fastdw::cpu
