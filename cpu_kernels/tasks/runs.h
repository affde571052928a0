// Sorts a gradient's entries by row, and sums each run of one row in the entries' own order.
//
// Each task has a range of rows, and picks its entries from all of them. That costs a little more
// than one shared sort, but no cache line then passes between cores and no thread waits for another.
// Neither atomics nor the number of threads touch a result.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include "matrices.h"
#include "radix_sort.h"
#include "threads.h"

namespace jembed {

// As Entries in jembed/_core/_kernel_types.py.
struct Entries {
  const int32_t* targets;
  const int32_t* sources;
  int64_t size;
  Matrix values;
  const float* weights;    // may be null
  const int32_t* argmax;  // may be null
};

// Calls visit(i) for each i below `count` that passes the test, which cannot be predicted. The tests
// are made a block at a time, so that they take no branch and no address waits for them.
template <class Test, class Visit>
inline void ForEachThatPasses(int64_t count, Test test, Visit visit) {
  for (int64_t first = 0; first < count; first += 64) {
    uint8_t passes[64] = {};
    const int64_t size = std::min<int64_t>(64, count - first);
    for (int64_t i = 0; i < size; ++i) passes[i] = test(first + i);
    uint64_t bits = 0, bytes;
    for (int at = 0; at < 64; at += 8) {
      std::memcpy(&bytes, passes + at, 8);
      bits |= (bytes * 0x0102040810204080 >> 56) << at;  // It gathers the lowest bit of each byte.
    }
    for (; bits; bits &= bits - 1) visit(first + __builtin_ctzll(bits));
  }
}

// The first row of each task's range, and the end. The ranges have about as many entries each.
inline std::vector<int64_t> CutRows(const Entries& entries, int64_t num_rows) {
  constexpr int64_t kMostForEachThread = 4, kEntriesForEachSample = 32, kMostSamplesEach = 64;
  constexpr int64_t kCachedBytes = 16 << 20;
  // Wide rows that are not in the cache take long enough to make up for more looks at the entries.
  const int64_t row_bytes = std::max(4 * entries.values.width, kLeastRowBytes);
  const int64_t each = num_rows * row_bytes < kCachedBytes ? 1 : row_bytes / kLeastRowBytes;
  const int64_t most = ThreadCount() * std::min(each, kMostForEachThread);
  const int64_t parts = std::min(TasksFor(entries.size * row_bytes), most);
  const int64_t count = std::min(entries.size / kEntriesForEachSample, parts * kMostSamplesEach);
  std::vector<int64_t> samples, firsts = {0};
  for (int64_t i = 0; parts > 1 && i < count; ++i) {
    // Even steps could meet the same feature every time.
    const int64_t jitter = (i * 0x9E3779B9 >> 16) % kEntriesForEachSample;
    const int64_t row = entries.targets[PartStart(entries.size, i, count) + jitter];
    if (row >= 0 && row < num_rows) samples.push_back(row);
  }
  std::sort(samples.begin(), samples.end());
  for (int64_t part = 1; part < parts && !samples.empty(); ++part) {
    const int64_t row = samples[PartStart(samples.size(), part, parts)];
    if (row > firsts.back()) firsts.push_back(row);
  }
  firsts.push_back(num_rows);
  return firsts;
}

// The runs of the rows from `first_row` up to `end_row`.
class Runs {
 public:
  Runs(const Entries& entries, int64_t first_row, int64_t end_row)
      : entries_(entries), first_row_(first_row) {
    const int32_t *const targets = entries.targets, *const sources = entries.sources;
    const uint32_t first = first_row, num_rows = end_row - first_row, num_values = entries.values.rows;
    const int32_t count = entries.size;
    int32_t most = 0, size = 0;
    for (int32_t i = 0; i < count; ++i) most += targets[i] - first < num_rows;
    items_ = Uninitialized<Item>(most);
    Item* const items = items_.get();
    const bool needs_positions = NeedsPositions();
    const auto takes_part = [=](int64_t i) {
      return (targets[i] - first < num_rows) & (static_cast<uint32_t>(sources[i]) < num_values);
    };
    ForEachThatPasses(count, takes_part, [&](int32_t i) {
      items[size++] = {targets[i] - first, needs_positions ? i : sources[i]};
    });
    RadixSort(items_, size_ = size, num_rows - 1);
  }

  int64_t Count() const {
    int64_t count = size_ > 0;
    for (int64_t i = 1; i < size_; ++i) count += items_[i].key != items_[i - 1].key;
    return count;
  }

  // Calls visit(rows, count, runs, scratch) with the distinct rows. The bags of the job
  // `runs` are their gradients, and `scratch` is as RowLoops::update needs it.
  template <class Visit>
  void With(Visit visit) const {
    const Item* items = items_.get();
    const int64_t size = size_, width = entries_.values.width;
    const int32_t first_row = first_row_;
    if (size == 0) return;

    const auto integers = Uninitialized<int32_t>(4 * size + 1);
    int32_t *rows = integers.get(), *sources = rows + size, *positions = sources + size;
    int32_t* offsets = positions + size;
    int64_t num_runs = 0;
    const auto start_run = [&](int64_t i) {
      rows[num_runs] = first_row + items[i].key;
      offsets[num_runs++] = i;
    };
    start_run(0);
    const auto ends_run = [=](int64_t i) { return items[i].key != items[i + 1].key; };
    ForEachThatPasses(size - 1, ends_run, [&](int64_t i) { start_run(i + 1); });
    for (int64_t i = 0; i < size; ++i) sources[i] = items[i].payload;
    offsets[num_runs] = size;

    const int64_t scratch_size = 3 * (width + kScratchStep);
    const auto floats = Uninitialized<float>(scratch_size + kScratchStep + size);
    float *scratch = AlignToCacheLine(floats.get()), *weights = scratch + scratch_size;
    if (NeedsPositions()) {
      for (int64_t i = 0; i < size; ++i) {
        positions[i] = items[i].payload;
        sources[i] = entries_.sources[positions[i]];
        if (entries_.weights) weights[i] = entries_.weights[positions[i]];
      }
    }

    PoolJob job = {};
    job.table = entries_.values;
    job.ids = sources;
    job.num_ids = size;
    job.padding_id = kNoPadding;
    job.weights = entries_.weights ? weights : nullptr;
    job.offsets = offsets;
    job.out = {nullptr, Dtype::kFloat32, num_runs, width};
    job.mask = entries_.argmax;
    job.positions = positions;
    visit(rows, num_runs, job, scratch);
  }

 private:
  // A row of the range, and the entry's position if that is needed, or else its source.
  using Item = Keyed<uint32_t>;

  static float* AlignToCacheLine(float* at) {
    return at + (-reinterpret_cast<uintptr_t>(at) % 64) / sizeof(float);
  }

  bool NeedsPositions() const { return entries_.weights || entries_.argmax; }

  const Entries entries_;
  const int64_t first_row_;
  std::unique_ptr<Item[]> items_;
  int64_t size_;
};

}  // namespace jembed
