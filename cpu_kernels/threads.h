// Spreads work over threads that stay awake for a moment after it.
//
// XLA's own threads go to sleep between the kernels of a step, and waking one takes as long as a
// small kernel does. A lookup that does not go through XLA has none of them anyway.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

namespace jembed {

// How many threads a call may use, with its own.
int64_t ThreadCount();

// How many tasks to cut `bytes` of row traffic into. Each thread gets one as soon as that pays, and
// then several, which even out a late start or a skewed batch.
inline int64_t TasksFor(int64_t bytes) {
  constexpr int64_t kSmallestBytes = 48 << 10, kUsualBytes = 512 << 10, kMostForEachThread = 8;
  const int64_t count = ThreadCount();
  if (count == 1 || bytes < count * kUsualBytes) {
    return std::clamp<int64_t>(bytes / kSmallestBytes, 1, count);
  }
  return count * std::min(bytes / (count * kUsualBytes), kMostForEachThread);
}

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

}  // namespace jembed
