// Cuts a table's rows into the ranges of a gradient's tasks.
//
// Each task picks its entries from the gradient. That costs a little more than one shared sort, but
// no cache line then passes between cores and no thread waits for another. A task passes over the
// blocks of entries that cannot be its own. So it takes a few tables of a collection at no cost to
// the others, and keeps them in its cache.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "machine.h"
#include "matrices.h"
#include "threads.h"

namespace jembed {

// As Entries in jembed/_core/_kernel_types.py.
struct Entries {
  const int32_t* targets;
  const int32_t* sources;
  int64_t size;
  Matrix values;
  const float* weights;   // may be null
  const int32_t* argmax;  // may be null
};

struct RowRange {
  int64_t first, end;
  int64_t entries;  // about how many it has
};

class RowRanges {
 public:
  RowRanges(const Entries& entries, int64_t num_rows) : entries_(entries) {
    Span all = {INT32_MAX, kNoRow};
    for (int64_t first = 0; first < entries.size; first += kEntriesInABlock) {
      const int64_t size = std::min(kEntriesInABlock, entries.size - first);
      spans_.push_back(Loops().entries.span(entries.targets + first, size, num_rows));
      all = {std::min(all.low, spans_.back().low), std::max(all.high, spans_.back().high)};
    }
    if (all.low <= all.high) Cut({all.low, all.high + 1, entries.size});
  }

  int64_t size() const { return ranges_.size(); }
  const RowRange& operator[](int64_t part) const { return ranges_[part]; }

  // Calls visit(first, last) for each block of entries that may have rows of the range.
  template <class Visit>
  void ForEachBlock(const RowRange& range, Visit visit) const {
    for (int64_t block = 0, count = spans_.size(); block < count; ++block) {
      if (spans_[block].high < range.first || spans_[block].low >= range.end) continue;
      visit(block * kEntriesInABlock, std::min((block + 1) * kEntriesInABlock, entries_.size));
    }
  }

 private:
  void Cut(const RowRange& all) {
    constexpr int64_t kMostForEachThread = 4, kCachedBytes = 16 << 20, kFewestEntries = 16384;
    const int64_t row_bytes = std::max(4 * entries_.values.width, kLeastRowBytes);
    // Wide rows that are not in the cache take long enough to make up for more looks at the entries.
    const int64_t each = (all.end - all.first) * row_bytes < kCachedBytes ? 1 : row_bytes / kLeastRowBytes;
    const int64_t most = ThreadCount() * std::min(each, kMostForEachThread);
    const int64_t looks = std::min(TasksFor(entries_.size * row_bytes), most);
    // Where a cut makes few entries be looked at twice, a range need only be worth its task.
    const int64_t worthwhile = std::max(kFewestEntries, entries_.size / (32 * ThreadCount()));
    const int64_t steps = looks * std::max<int64_t>(entries_.size / looks / worthwhile * 2, 1);
    const std::vector<int64_t> samples = Samples(all, steps);
    int64_t first = all.first, taken = 0;
    for (int64_t step = 1; step < steps && !samples.empty(); ++step) {
      const int64_t row = samples[PartStart(samples.size(), step, steps)];
      const int64_t size = PartStart(entries_.size, step - taken, steps);
      if (row == first) continue;
      if ((step - taken) * looks < steps && (size < worthwhile || size * looks < Across(row))) continue;
      ranges_.push_back({first, row, size});
      first = row, taken = step;
    }
    ranges_.push_back({first, all.end, PartStart(entries_.size, steps - taken, steps)});
  }

  // Some entries' rows, in order.
  std::vector<int64_t> Samples(const RowRange& all, int64_t steps) const {
    constexpr int64_t kEntriesForEach = 32, kMostForAStep = 64, kUsualMost = 512;
    const int64_t wanted = std::min(steps * kMostForAStep, std::max(kUsualMost, 8 * steps));
    const int64_t count = steps > 1 ? std::min(entries_.size / kEntriesForEach, wanted) : 0;
    std::vector<int64_t> samples;
    for (int64_t i = 0; i < count; ++i) {
      // Even steps could meet the same feature every time.
      const int64_t jitter = (i * 0x9E3779B9 >> 16) % kEntriesForEach;
      const int64_t row = entries_.targets[PartStart(entries_.size, i, count) + jitter];
      if (row >= all.first && row < all.end) samples.push_back(row);
    }
    std::sort(samples.begin(), samples.end());
    return samples;
  }

  // How many entries are in blocks that have rows on both sides of a cut before `row`.
  int64_t Across(int64_t row) const {
    const int32_t cut = row;
    int32_t blocks = 0;
    for (const Span& span : spans_) blocks += (span.low < cut) & (span.high >= cut);
    return blocks * kEntriesInABlock;
  }

  const Entries entries_;
  std::vector<Span> spans_;
  std::vector<RowRange> ranges_;
};

}  // namespace jembed
