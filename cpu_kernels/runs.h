// Sorts a gradient's entries by row, and sums each run of one row in the entries' own order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "row_loops.h"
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
  Runs(const Entries& entries, int64_t num_rows, Threads& threads) : entries_(entries) {
    Sort(num_rows, threads);
    const int64_t parts = threads.TasksFor(size_ * std::max<int64_t>(entries.values.width, 16) * 4);
    // Each part has whole runs, so that neither atomics nor the number of threads touch a result.
    starts_.push_back(0);
    for (int64_t part = 1; part < parts; ++part) {
      const Item* at = items_.get() + std::max(PartStart(size_, part, parts), starts_.back());
      const Item* end = items_.get() + size_;
      if (at < end) at = std::partition_point(at, end, [&](Item i) { return i.row == at->row; });
      starts_.push_back(at - items_.get());
    }
    starts_.push_back(size_);
  }

  int64_t num_parts() const { return starts_.size() - 1; }

  int64_t CountRuns(int64_t part) const {
    int64_t count = starts_[part] < starts_[part + 1];
    for (int64_t i = starts_[part] + 1; i < starts_[part + 1]; ++i) {
      count += items_[i].row != items_[i - 1].row;
    }
    return count;
  }

  // Calls visit(rows, count, runs, scratch) with the part's distinct rows. The bags of the job
  // `runs` are their gradients, and `scratch` is as RowLoops::update needs it.
  template <class Visit>
  void With(int64_t part, Visit visit) const {
    const Item* items = items_.get() + starts_[part];
    const int64_t size = starts_[part + 1] - starts_[part];
    const int64_t width = entries_.values.width;
    if (size == 0) return;

    const auto integers = Uninitialized<int32_t>(4 * size + 1);
    int32_t *rows = integers.get(), *sources = rows + size, *positions = sources + size;
    int32_t* offsets = positions + size;
    int64_t num_runs = 0;
    int32_t previous = kNoRow;
    for (int64_t i = 0; i < size; ++i) {
      rows[num_runs] = items[i].row;
      offsets[num_runs] = i;
      num_runs += items[i].row != previous;
      previous = items[i].row;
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
  struct Item {
    int32_t row;
    int32_t payload;  // the entry's position if that is needed, or else its source
  };

  static constexpr int kMostDigitBits = 12;
  static constexpr int64_t kSmallestSortTask = 1 << 15;

  static float* AlignToCacheLine(float* at) {
    return at + (-reinterpret_cast<uintptr_t>(at) % 64) / sizeof(float);
  }

  bool NeedsPositions() const { return entries_.weights || entries_.winners; }

  // A stable radix sort, from the lowest digit up, of only the bits that rows can have.
  void Sort(int64_t num_rows, Threads& threads) {
    // Its first pass reads the entries themselves, and drops those that take no part.
    const auto read_entry = [entries = entries_, num_rows, positions = NeedsPositions()](
                                int64_t position, Item& item) {
      const int32_t row = entries.targets[position], source = entries.sources[position];
      item = {row, positions ? static_cast<int32_t>(position) : source};
      return static_cast<uint32_t>(row) < num_rows &&
             static_cast<uint32_t>(source) < entries.values.rows;
    };
    items_ = Uninitialized<Item>(entries_.size);
    if (CopyIfSorted(read_entry)) return;

    // A digit with more values than there are items would cost more to count than to move.
    const int bits = BitsFor(num_rows);
    const int widest_digit = std::clamp(BitsFor(entries_.size), 4, kMostDigitBits);
    const int passes = (bits + widest_digit - 1) / widest_digit;
    const int digit_bits = (bits + passes - 1) / passes;
    size_ = SortByDigit(read_entry, entries_.size, items_.get(), 0, digit_bits, threads);
    auto spare = Uninitialized<Item>(size_);
    for (int shift = digit_bits; shift < bits; shift += digit_bits) {
      const auto read_item = [from = items_.get()](int64_t position, Item& item) {
        item = from[position];
        return true;
      };
      SortByDigit(read_item, size_, spare.get(), shift, digit_bits, threads);
      items_.swap(spare);
    }
  }

  // A coalesced gradient is in order already, and any other is soon seen not to be.
  template <class Read>
  bool CopyIfSorted(Read read) {
    Item item, *items = items_.get();
    int64_t size = 0;
    for (int64_t position = 0; position < entries_.size; ++position) {
      if (!read(position, item)) continue;
      if (size > 0 && item.row < items[size - 1].row) return false;
      items[size++] = item;
    }
    size_ = size;
    return true;
  }

  // Returns how many of the `size` items `read` accepted.
  template <class Read>
  static int64_t SortByDigit(Read read, int64_t size, Item* to, int shift, int bits,
                             Threads& threads) {
    const int64_t digits = int64_t{1} << bits;
    const int64_t tasks = std::clamp<int64_t>(size / kSmallestSortTask, 1, threads.count());
    std::vector<uint32_t> places(tasks * digits);
    auto for_each_item = [&](auto visit) {
      threads.Run(tasks, [&](int64_t task) {
        // Local copies stay in registers, since the stores below cannot change them.
        const auto [own_read, own_visit, own_shift] = std::tuple(read, visit, shift);
        const int32_t mask = digits - 1;
        uint32_t* own_places = places.data() + task * digits;
        const int64_t end = PartStart(size, task + 1, tasks);
        for (int64_t position = PartStart(size, task, tasks); position < end; ++position) {
          Item item;
          if (own_read(position, item)) own_visit(item, own_places[(item.row >> own_shift) & mask]);
        }
      });
    };
    for_each_item([](Item, uint32_t& count) { ++count; });
    uint32_t total = 0;
    for (int64_t digit = 0; digit < digits; ++digit) {
      for (int64_t task = 0; task < tasks; ++task) {
        total += std::exchange(places[task * digits + digit], total);
      }
    }
    for_each_item([to](Item item, uint32_t& place) { to[place++] = item; });
    return total;
  }

  static int BitsFor(int64_t count) {
    int bits = 1;
    while ((int64_t{1} << bits) < count) ++bits;
    return bits;
  }

  Entries entries_;
  std::unique_ptr<Item[]> items_;
  int64_t size_ = 0;
  std::vector<int64_t> starts_;
};

}  // namespace jembed
