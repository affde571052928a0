// Finds the distinct rows of one range of a gradient, and what to add up for each.
//
// A range with few rows for its entries is not sorted: each entry is added to its row's sum as it
// comes. Any other is sorted by row. Both add a row's entries in their own order, and a long run in
// the same chunks, so neither that choice nor the number of threads changes a bit.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <numeric>
#include <unordered_map>
#include <utility>
#include <vector>

#include "machine.h"
#include "radix_sort.h"
#include "row_ranges.h"
#include "threads.h"

namespace jembed {

class Runs {
 public:
  Runs(const Entries& entries, const RowRanges& ranges, int64_t part) {
    const RowRange& range = ranges[part];
    const int64_t num_rows = range.end - range.first, width = entries.values.width;
    const bool needs_positions = entries.weights || entries.argmax;
    const Picking picking = {entries.targets, entries.sources, static_cast<uint32_t>(range.first),
                             static_cast<uint32_t>(num_rows), static_cast<uint32_t>(entries.values.rows),
                             needs_positions};
    job_.table = entries.values;
    job_.padding_id = kNoPadding;
    const bool is_hot = num_rows * kEntriesForAHotRow <= range.entries && num_rows * width * 4 <= kHotBytes;
    if (is_hot && !needs_positions) Accumulate(ranges, range, picking);
    else Sort(ranges, range, picking);
    if (needs_positions) FollowPositions(entries);
    job_.out = {nullptr, Dtype::kFloat32, count_, width};
  }

  int64_t count() const { return count_; }
  const int32_t* rows() const { return integers_.get(); }

  // Its bags are the gradients of the rows.
  const PoolJob& job() const { return job_; }

 private:
  // A sorted run is summed in registers, which is quicker than a sum in memory unless that stays in
  // a core's cache and is used often.
  static constexpr int64_t kEntriesForAHotRow = 32, kHotBytes = 768 << 10;

  void Accumulate(const RowRanges& ranges, const RowRange& range, const Picking& picking) {
    const int64_t num_rows = picking.num_rows, width = job_.table.width;
    integers_ = Uninitialized<int32_t>(4 * num_rows + 1);
    int32_t *rows = integers_.get(), *keys = rows + num_rows, *counts = keys + num_rows;
    std::fill_n(counts, num_rows, 0);
    floats_ = AlignedFloats(num_rows * width);
    float* sums = floats_.data();
    std::fill_n(sums, num_rows * width, 0.0f);

    // As SumLongBag does.
    std::unordered_map<uint32_t, std::vector<double>> long_sums;
    auto spill = [&](uint32_t key) {
      std::vector<double>& totals = long_sums.try_emplace(key, width).first->second;
      float* sum = sums + key * width;
      for (int64_t column = 0; column < width; ++column) totals[column] += std::exchange(sum[column], 0);
    };
    const auto call_spill = [](void* own, uint32_t key) { (*static_cast<decltype(spill)*>(own))(key); };
    const Accumulators accumulators = {job_.table, sums, counts, call_spill, &spill};
    const EntryLoops& loops = Loops().entries;
    Item items[kEntriesInABlock];
    ranges.ForEachBlock(range, [&](int64_t first, int64_t last) {
      loops.accumulate(accumulators, items, loops.pick(picking, first, last, items));
    });
    for (const auto& [key, totals] : long_sums) {
      spill(key);
      std::copy(totals.begin(), totals.end(), sums + key * width);
    }

    for (int32_t key = 0; key < num_rows; ++key) {
      rows[count_] = range.first + key, keys[count_] = key;
      count_ += counts[key] > 0;
    }
    int32_t* offsets = counts + num_rows;
    std::iota(offsets, offsets + count_ + 1, 0);
    job_.table = {sums, Dtype::kFloat32, num_rows, width};
    job_.ids = keys, job_.num_ids = count_, job_.offsets = offsets;
  }

  void Sort(const RowRanges& ranges, const RowRange& range, const Picking& picking) {
    const EntryLoops& loops = Loops().entries;
    int64_t size = 0, capacity = range.entries + range.entries / 2 + kEntriesInABlock;
    auto items = Uninitialized<Item>(capacity);
    ranges.ForEachBlock(range, [&](int64_t first, int64_t last) {
      if (size + last - first > capacity) {
        auto more = Uninitialized<Item>(capacity *= 2);
        std::copy_n(items.get(), size, more.get());
        items.swap(more);
      }
      size += loops.pick(picking, first, last, items.get() + size);
    });
    RadixSort(items, size, picking.num_rows - 1);

    const int64_t most_runs = std::min<int64_t>(size, picking.num_rows) + kSpareLanes;
    integers_ = Uninitialized<int32_t>(2 * most_runs + (1 + picking.wants_positions) * size);
    int32_t *offsets = integers_.get() + most_runs, *payloads = offsets + most_runs;
    count_ = loops.split(items.get(), size, range.first, integers_.get(), offsets, payloads);
    offsets[count_] = size;
    job_.ids = payloads, job_.num_ids = size, job_.offsets = offsets;
  }

  // The payloads were positions. The sources go after them.
  void FollowPositions(const Entries& entries) {
    const int32_t* positions = job_.positions = job_.ids;
    int32_t* sources = integers_.get() + (positions - integers_.get()) + job_.num_ids;
    floats_ = AlignedFloats(entries.weights ? job_.num_ids : 0);
    float* weights = floats_.data();
    for (int64_t i = 0; i < job_.num_ids; ++i) {
      sources[i] = entries.sources[positions[i]];
      if (entries.weights) weights[i] = entries.weights[positions[i]];
    }
    job_.ids = sources;
    job_.weights = entries.weights ? weights : nullptr;
    job_.mask = entries.argmax;
  }

  PoolJob job_ = {};
  int64_t count_ = 0;
  std::unique_ptr<int32_t[]> integers_;  // It starts with the rows.
  AlignedFloats floats_;
};

}  // namespace jembed
