// Runs a task on the CPU's threads.
#pragma once

#include "core/base.h"

namespace moekern::cpu {

int thread_count();
void set_thread_count(int threads);  // 0: the default

// Calls task(context) on at most `threads` threads, the caller among them, and returns when all
// calls have. A thread that is late may be left out, so tasks claim work and are not dealt it.
void run_on_threads(int threads, void (*task)(void*), void* context);

struct Range {
  i64 begin, end;

  MOEKERN_INLINE explicit operator bool() const { return begin < end; }
};

// Hands out [0, size) in ranges that shrink towards the end, so that threads finish together.
class WorkQueue {
 public:
  MOEKERN_INLINE WorkQueue(i64 size, i64 grain, int threads)
      : size_(size), grain_(grain), shares_(threads > 1 ? 4 * threads : 1) {}

  MOEKERN_INLINE Range claim() {
    const i64 left = size_ - __atomic_load_n(&next_, __ATOMIC_RELAXED);
    const i64 count = greater(grain_, left / shares_);
    const i64 begin = __atomic_fetch_add(&next_, count, __ATOMIC_RELAXED);
    return {begin, lesser(begin + count, size_)};
  }

 private:
  i64 size_, grain_, shares_;
  alignas(64) i64 next_ = 0;
};

// Calls worker(queue) on as many threads as there are grains to share.
template <class Worker>
void share_work(int threads, i64 size, i64 grain, Worker worker) {
  threads = lesser<i64>(threads, ceil_div(size, grain));
  WorkQueue queue(size, grain, threads);
  auto task = [&] { worker(queue); };
  run_on_threads(threads, [](void* context) { (*static_cast<decltype(task)*>(context))(); }, &task);
}

template <class Body>
void parallel_for(int threads, i64 size, i64 grain, Body body) {
  share_work(threads, size, grain, [&](WorkQueue& queue) {
    while (const Range range = queue.claim()) body(range);
  });
}

}  // namespace moekern::cpu
