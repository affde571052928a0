// Spreads work over XLA's own thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <new>
#include <thread>

#include "xla/ffi/api/ffi.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jembed {

// XLA flushes subnormals on some of its threads only. Flushing them on all keeps a result from
// depending on the thread that computed it.
class FlushSubnormals {
 public:
#if defined(__x86_64__)
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
  FlushSubnormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(saved_ | (1 << 24)));
  }
  ~FlushSubnormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#endif

 private:
  uint64_t saved_ = 0;
};

class Threads {
 public:
  explicit Threads(xla::ffi::ThreadPool pool)
      : pool_(pool), count_(std::max<int64_t>(1, pool.num_threads())) {}

  // How many tasks to cut `bytes` of row traffic into. Waking a thread costs about as much as the
  // smallest task, and several tasks for each thread even out a late start or a skewed batch.
  int64_t TasksFor(int64_t bytes) const {
    return count_ == 1 ? 1 : std::clamp<int64_t>(bytes / kSmallestTaskBytes, 1, count_ * 8);
  }

  int64_t count() const { return count_; }

  // Runs task(0) to task(num_tasks - 1). The caller works too and waits only for tasks that have
  // started, so a busy pool cannot block it.
  template <class Task>
  void Run(int64_t num_tasks, const Task& task) {
    if (num_tasks == 1) {
      FlushSubnormals flush;
      return task(0);
    }
    // A thread may wake after the call has returned, so it shares the ownership of what it reads.
    auto progress = std::make_shared<Progress>();
    auto work = [progress, num_tasks, task = &task] {
      FlushSubnormals flush;
      for (int64_t i; (i = progress->next.fetch_add(1)) < num_tasks; progress->done.fetch_add(1)) {
        try {
          (*task)(i);
        } catch (const std::bad_alloc&) {
          progress->out_of_memory = true;
        }
      }
    };
    for (int64_t i = 1; i < std::min(count_, num_tasks); ++i) pool_.Schedule(decltype(work)(work));
    work();
    while (progress->done.load() < num_tasks) std::this_thread::yield();
    if (progress->out_of_memory) throw std::bad_alloc();
  }

 private:
  static constexpr int64_t kSmallestTaskBytes = 256 << 10;

  struct Progress {
    std::atomic<int64_t> next{0}, done{0};
    std::atomic<bool> out_of_memory{false};
  };

  xla::ffi::ThreadPool pool_;
  int64_t count_;
};

// Where part `part` of `parts` equal ones of `size` things starts.
inline int64_t PartStart(int64_t size, int64_t part, int64_t parts) { return size * part / parts; }

// An array that is not filled first.
template <class T>
std::unique_ptr<T[]> Uninitialized(int64_t size) {
  return std::unique_ptr<T[]>(new T[size]);
}

}  // namespace jembed
