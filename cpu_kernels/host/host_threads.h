// Spreads a store's work over threads. They last for one call, so a fork finds none of them.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

#if defined(__linux__)
#include <sched.h>
#endif

namespace jembed {

inline int64_t UsableCores() {
#if defined(__linux__)
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

// Calls work(start, end) on parts of [0, n) that have at least `least` things, which should take
// several times as long as starting a thread. `work` must not throw.
template <typename Work>
void InParts(int64_t n, int64_t least, const Work& work) {
  constexpr int64_t kMostThreads = 16, kPartsEach = 4;
  const int64_t count = n < 2 * least ? 1 : std::min({n / least, UsableCores(), kMostThreads});
  if (count == 1) return work(int64_t{0}, n);
  const int64_t parts = std::min(n / least, count * kPartsEach);
  std::atomic<int64_t> next{0};
  const auto take_parts = [&] {
    for (int64_t part; (part = next++) < parts;) work(n * part / parts, n * (part + 1) / parts);
  };
  std::vector<std::thread> threads;
  try {
    while (static_cast<int64_t>(threads.size()) + 1 < count) threads.emplace_back(take_parts);
  } catch (const std::exception&) {  // The threads that did start take the rest.
  }
  take_parts();
  for (std::thread& thread : threads) thread.join();
}

}  // namespace jembed
