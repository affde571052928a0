#include "threads.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>

#include "machine.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jembed {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to reach the next lookup of a loop, and short enough to cost an idle process nothing.
constexpr auto kAwakeFor = std::chrono::microseconds(400);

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

// Looks at `is_over` for about a microsecond.
template <class Condition>
bool Spin(Condition is_over) {
  for (int turn = 0; turn < 64; ++turn) {
    if (is_over()) return true;
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  return false;
}

struct Job {
  // Returns whether there was a task left.
  bool Work() {
    bool has_worked = false;
    for (int64_t i; next.load(std::memory_order_relaxed) < num_tasks && (i = next++) < num_tasks;) {
      has_worked = true;
      try {
        run(task, i);
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
    }
    return has_worked;
  }

  const int64_t num_tasks;
  void (*const run)(const void*, int64_t);
  const void* const task;
  std::atomic<int64_t> next{0};
  std::atomic<bool> out_of_memory{false};
};

// Where one caller shows its job, which lives on its stack until no visitor is left.
struct alignas(64) Board {
  std::atomic<bool> is_taken{false};
  std::atomic<Job*> job{nullptr};
  std::atomic<int> visitors{0};
};

class Workers {
 public:
  void Run(Job& job) {
    Board* board = std::find_if(boards_, boards_ + kBoards,
                                [](Board& each) { return !each.is_taken.exchange(true); });
    if (board == boards_ + kBoards) {  // So many callers keep the cores busy by themselves.
      job.Work();
      return;
    }
    board->job = &job;
    ++jobs_shown_;
    Wake(std::min(job.num_tasks, ThreadCount()) - 1);
    job.Work();
    board->job = nullptr;
    // A visitor may be waiting for this very core.
    while (!Spin([&] { return board->visitors == 0; })) std::this_thread::yield();
    board->is_taken = false;
  }

 private:
  static constexpr int kBoards = 16;

  void Wake(int64_t wanted) {
    if (awake_ >= wanted) return;
    const std::lock_guard lock(mutex_);
    for (; awake_ < wanted; ++awake_) {
      if (asleep_ > 0) {
        --asleep_, ++calls_;
        called_.notify_one();
        continue;
      }
      try {
        std::thread(&Workers::Serve, this).detach();
      } catch (const std::system_error&) {  // The threads that there are take all the tasks.
        return;
      }
    }
  }

  void Serve() {
    const FlushSubnormals flush;
    for (auto last_work = Clock::now();;) {
      const uint64_t seen = jobs_shown_;
      if (Visit()) last_work = Clock::now();
      const auto is_rested = [&] { return Clock::now() - last_work > kAwakeFor; };
      // A thread that yielded its core would often not have it back in time for the next job.
      while (!Spin([&] { return jobs_shown_ != seen; }) && !is_rested()) {}
      if (jobs_shown_ != seen && !is_rested()) continue;
      std::unique_lock lock(mutex_);
      --awake_, ++asleep_;
      called_.wait(lock, [&] { return calls_ > 0; });
      --calls_;
      last_work = Clock::now();
    }
  }

  bool Visit() {
    bool has_worked = false;
    for (Board& board : boards_) {
      if (board.job == nullptr) continue;
      ++board.visitors;
      if (Job* job = board.job) has_worked |= job->Work();
      --board.visitors;
    }
    return has_worked;
  }

  Board boards_[kBoards];
  alignas(64) std::atomic<uint64_t> jobs_shown_{0};
  std::atomic<int64_t> awake_{0};
  std::mutex mutex_;
  std::condition_variable called_;
  int64_t asleep_ = 0, calls_ = 0;
};

// It is never freed, since its threads outlive main. A forked child has none of them.
Workers* workers = new Workers;
[[maybe_unused]] const int kOnFork = pthread_atfork(nullptr, nullptr, [] { workers = new Workers; });

std::atomic<int64_t> thread_count{1};

thread_local const BorrowedThreads* borrowed = nullptr;

// A borrowed thread may start after the call has returned, so it shares the ownership of the board.
void RunOnBorrowed(Job& job) {
  const auto board = std::make_shared<Board>();
  board->job = &job;
  for (int64_t i = 1; i < std::min(job.num_tasks, ThreadCount()); ++i) {
    borrowed->schedule([board] {
      const FlushSubnormals flush;
      ++board->visitors;
      if (Job* job = board->job) job->Work();
      --board->visitors;
    });
  }
  job.Work();
  board->job = nullptr;
  while (!Spin([&] { return board->visitors == 0; })) std::this_thread::yield();
}

}  // namespace

BorrowedThreads::BorrowedThreads(Schedule given) : schedule(std::move(given)), outer(borrowed) {
  borrowed = this;
}

BorrowedThreads::~BorrowedThreads() { borrowed = outer; }

int64_t ThreadCount() { return thread_count.load(std::memory_order_relaxed); }

int64_t TasksFor(int64_t bytes) {
  constexpr int64_t kUsualBytes = 512 << 10, kMostForEachThread = 8;
  // A borrowed thread has to be woken first.
  const int64_t smallest_bytes = borrowed ? 256 << 10 : 48 << 10, count = ThreadCount();
  if (count == 1 || bytes < count * kUsualBytes) {
    return std::clamp<int64_t>(bytes / smallest_bytes, 1, count);
  }
  return count * std::min(bytes / (count * kUsualBytes), kMostForEachThread);
}

void RunTasks(int64_t num_tasks, void (*run)(const void*, int64_t), const void* task) {
  const FlushSubnormals flush;
  if (num_tasks == 0) return;
  if (num_tasks == 1) return run(task, 0);
  Job job = {num_tasks, run, task};
  if (borrowed) RunOnBorrowed(job);
  else workers->Run(job);
  if (job.out_of_memory) throw std::bad_alloc();
}

JEMBED_EXPORT void jembed_set_thread_count(int64_t count) { thread_count = std::max<int64_t>(count, 1); }

}  // namespace jembed
