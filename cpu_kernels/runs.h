// Sorts a gradient's entries by row, and sums each run of one row in the entries' own order.
#pragma once

#include <algorithm>
#include <cstdint>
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
  const int32_t* winners;  // may be null
};

class Runs {
 public:
  Runs(const Entries& entries, int64_t num_rows)
      : entries_(entries), sorted_(Sort(num_rows)), items_(sorted_.items()) {
    const int64_t size = sorted_.size(), row_bytes = std::max(4 * entries.values.width, kLeastRowBytes);
    const int64_t parts = TasksFor(size * row_bytes);
    // Each part has whole runs, so that neither atomics nor the number of threads touch a result.
    starts_.push_back(0);
    for (int64_t part = 1; part < parts; ++part) {
      const Item *at = items_ + std::max(PartStart(size, part, parts), starts_.back()), *end = items_ + size;
      if (at < end) at = std::partition_point(at, end, [&](Item i) { return i.key == at->key; });
      starts_.push_back(at - items_);
    }
    starts_.push_back(size);
  }

  int64_t num_parts() const { return starts_.size() - 1; }

  int64_t CountRuns(int64_t part) const {
    int64_t count = starts_[part] < starts_[part + 1];
    for (int64_t i = starts_[part] + 1; i < starts_[part + 1]; ++i) {
      count += items_[i].key != items_[i - 1].key;
    }
    return count;
  }

  // Calls visit(rows, count, runs, scratch) with the part's distinct rows. The bags of the job
  // `runs` are their gradients, and `scratch` is as RowLoops::update needs it.
  template <class Visit>
  void With(int64_t part, Visit visit) const {
    const Item* items = items_ + starts_[part];
    const int64_t size = starts_[part + 1] - starts_[part];
    const int64_t width = entries_.values.width;
    if (size == 0) return;

    const auto integers = Uninitialized<int32_t>(4 * size + 1);
    int32_t *rows = integers.get(), *sources = rows + size, *positions = sources + size;
    int32_t* offsets = positions + size;
    int64_t num_runs = 0;
    uint32_t previous = kNoRow;
    for (int64_t i = 0; i < size; ++i) {
      rows[num_runs] = items[i].key;
      offsets[num_runs] = i;
      num_runs += items[i].key != previous;
      previous = items[i].key;
      sources[i] = items[i].payload;
    }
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
    job.mask = entries_.winners;
    job.positions = positions;
    visit(rows, num_runs, job, scratch);
  }

 private:
  // A row, and the entry's position if that is needed, or else its source.
  using Item = Keyed<uint32_t>;

  static float* AlignToCacheLine(float* at) {
    return at + (-reinterpret_cast<uintptr_t>(at) % 64) / sizeof(float);
  }

  bool NeedsPositions() const { return entries_.weights || entries_.winners; }

  // The sort's first pass reads the entries themselves, and drops those that take no part.
  RadixSort<uint32_t> Sort(int64_t num_rows) const {
    const auto read = [entries = entries_, num_rows, positions = NeedsPositions()](int64_t position,
                                                                                   Item& item) {
      const int32_t source = entries.sources[position];
      item.key = entries.targets[position];
      item.payload = positions ? static_cast<int32_t>(position) : source;
      return item.key < num_rows && static_cast<uint32_t>(source) < entries.values.rows;
    };
    return RadixSort<uint32_t>(read, entries_.size, num_rows - 1);
  }

  const Entries entries_;
  const RadixSort<uint32_t> sorted_;
  const Item* const items_;
  std::vector<int64_t> starts_;
};

}  // namespace jembed
