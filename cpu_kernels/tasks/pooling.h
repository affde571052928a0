// One lookup in one table, cut into tasks of equal cost. It knows nothing of XLA.
#pragma once

#include <atomic>
#include <utility>

#include "ids.h"
#include "machine.h"
#include "matrices.h"
#include "threads.h"

namespace jembed {

class Pooling {
 public:
  Pooling(const Matrix& table, Lookup screened, const Matrix& out) : lookup(std::move(screened)) {
    job.table = table;
    job.out = out;
    job.ids = lookup.ids();
    job.num_ids = lookup.num_ids_in_bags();
    job.padding_id = lookup.padding_id();
    job.offsets = lookup.offsets();
    Require(table.rows == lookup.num_rows() && out.rows == lookup.num_bags(),
            "one output row for each bag");
  }

  int64_t Bytes() const {
    return (job.num_ids + job.out.rows) * std::max<int64_t>(RowBytes(job.table), kLeastRowBytes);
  }

  void RunTask(int64_t task, int64_t tasks) {
    const auto scratch = Uninitialized<float>(job.table.width + kScratchStep);
    const int64_t first = FirstBag(task, tasks), last = FirstBag(task + 1, tasks);
    if (Loops().rows.pool(job, first, last, scratch.get())) met_stray_id = true;
  }

  void Run() {
    PrepareToWrite(job.out.data, job.out.rows * RowBytes(job.out));
    const int64_t tasks = TasksFor(Bytes());
    RunTasks(tasks, [&](int64_t task) { RunTask(task, tasks); });
  }

  const Lookup lookup;
  PoolJob job = {};
  std::atomic<bool> met_stray_id{false};

 private:
  // The first bag of a task, such that all tasks read and write about as many rows.
  int64_t FirstBag(int64_t task, int64_t tasks) const {
    const int64_t rows_before = PartStart(job.num_ids + lookup.num_bags(), task, tasks);
    int64_t low = 0, high = lookup.num_bags();
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (lookup.BagStart(middle) + middle < rows_before) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

}  // namespace jembed
