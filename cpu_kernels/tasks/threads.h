// Spreads work over threads.
//
// A kernel that XLA calls borrows XLA's threads, since others would compete with them for the cores.
// A lookup that does not go through XLA gets threads that stay awake for a moment after it, since
// waking one takes as long as a small lookup does.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>

namespace jembed {

// While one of these lives, the calls of its thread get their help from another pool.
struct BorrowedThreads {
  using Schedule = std::function<void(std::function<void()>)>;

  explicit BorrowedThreads(Schedule schedule);
  BorrowedThreads(const BorrowedThreads&) = delete;
  ~BorrowedThreads();

  const Schedule schedule;
  const BorrowedThreads* const outer;
};

// How many threads a call may use, with its own.
int64_t ThreadCount();

// How many tasks to cut `bytes` of row traffic into. Each thread gets one as soon as that pays, and
// then several, which even out a late start or a skewed batch.
int64_t TasksFor(int64_t bytes);

void RunTasks(int64_t num_tasks, void (*run)(const void* task, int64_t index), const void* task);

// Runs task(0) to task(num_tasks - 1), which may throw only bad_alloc. The caller works too and
// waits only for tasks that have started, so busy or sleeping threads cannot hold it up.
template <class Task>
void RunTasks(int64_t num_tasks, const Task& task) {
  RunTasks(num_tasks, [](const void* own, int64_t i) { (*static_cast<const Task*>(own))(i); }, &task);
}

// Where part `part` of `parts` equal ones of `size` things starts.
inline int64_t PartStart(int64_t size, int64_t part, int64_t parts) { return size * part / parts; }

// An array that is not filled first.
template <class T>
std::unique_ptr<T[]> Uninitialized(int64_t size) {
  return std::unique_ptr<T[]>(new T[size]);
}

// The same, from the start of a cache line.
class AlignedFloats {
 public:
  AlignedFloats() = default;
  explicit AlignedFloats(int64_t size) : room_(Uninitialized<float>(size + 64 / sizeof(float))) {}
  float* data() const { return room_.get() + (-reinterpret_cast<uintptr_t>(room_.get()) % 64) / sizeof(float); }

 private:
  std::unique_ptr<float[]> room_;
};

}  // namespace jembed
