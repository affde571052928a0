// A stable radix sort, from the lowest digit up, of only the bits that the keys can have.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "threads.h"

namespace jembed {

template <class Key>
struct Keyed {
  Key key;
  int32_t payload;
};

// `Key` is unsigned.
template <class Key>
class RadixSort {
 public:
  using Item = Keyed<Key>;

  // Sorts those of `count` items for which read(position, item) is true. No key is above `largest`.
  template <class Read>
  RadixSort(Read read, int64_t count, Key largest) : items_(Uninitialized<Item>(count)) {
    if (CopyIfSorted(read, count)) return;
    // A digit with more values than there are items would cost more to count than to move.
    if (largest < std::min<uint64_t>(count, kMostKeysToCount)) {
      size_ = SortByDigit(read, count, items_.get(), 0, ~Key{0}, largest + 1);
      return;
    }
    const int bits = BitsOf(largest), widest = std::clamp(BitsOf(count), 4, kMostDigitBits);
    const int passes = (bits + widest - 1) / widest, digit_bits = (bits + passes - 1) / passes;
    const Key mask = (Key{1} << digit_bits) - 1;
    size_ = SortByDigit(read, count, items_.get(), 0, mask, mask + 1);
    auto spare = Uninitialized<Item>(size_);
    for (int shift = digit_bits; shift < bits; shift += digit_bits) {
      const auto read_item = [from = items_.get()](int64_t position, Item& item) {
        item = from[position];
        return true;
      };
      SortByDigit(read_item, size_, spare.get(), shift, mask, mask + 1);
      items_.swap(spare);
    }
  }

  const Item* items() const { return items_.get(); }
  int64_t size() const { return size_; }

 private:
  static constexpr int kMostDigitBits = 12;
  static constexpr uint64_t kMostKeysToCount = 1 << 16;  // Their counts stay in a core's cache.
  static constexpr int64_t kSmallestTask = 1 << 12;

  // A coalesced gradient is in order already, and any other is soon seen not to be.
  template <class Read>
  bool CopyIfSorted(Read read, int64_t count) {
    Item item, *items = items_.get();
    int64_t size = 0;
    for (int64_t position = 0; position < count; ++position) {
      if (!read(position, item)) continue;
      if (size > 0 && item.key < items[size - 1].key) return false;
      items[size++] = item;
    }
    size_ = size;
    return true;
  }

  // Returns how many of the `size` items `read` accepted.
  template <class Read>
  static int64_t SortByDigit(Read read, int64_t size, Item* to, int shift, Key mask, int64_t digits) {
    // One thread adds up all the tasks' counts, which must not take longer than a task.
    int64_t tasks = std::clamp<int64_t>(size / kSmallestTask, 1, ThreadCount());
    while (tasks > 1 && tasks * tasks * digits > 4 * size) --tasks;
    const auto places = Uninitialized<uint32_t>(tasks * digits);
    const auto for_each_item = [&](bool counts, auto visit) {
      RunTasks(tasks, [&](int64_t task) {
        // Local copies stay in registers, since the stores below cannot change them.
        const auto [own_read, own_visit, own_shift, own_mask] = std::tuple(read, visit, shift, mask);
        uint32_t* own_places = places.get() + task * digits;
        if (counts) std::fill_n(own_places, digits, 0);
        const int64_t end = PartStart(size, task + 1, tasks);
        for (int64_t position = PartStart(size, task, tasks); position < end; ++position) {
          Item item;
          if (own_read(position, item)) own_visit(item, own_places[(item.key >> own_shift) & own_mask]);
        }
      });
    };
    for_each_item(true, [](Item, uint32_t& count) { ++count; });
    uint32_t total = 0;
    for (int64_t digit = 0; digit < digits; ++digit) {
      for (int64_t task = 0; task < tasks; ++task) {
        total += std::exchange(places[task * digits + digit], total);
      }
    }
    for_each_item(false, [to](Item item, uint32_t& place) {
      // No hardware foresees so many streams of writes. This is the line after the item's own.
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(to + place) + 64), 1);
      to[place++] = item;
    });
    return total;
  }

  static int BitsOf(uint64_t number) { return 64 - __builtin_clzll(number | 1); }

  std::unique_ptr<Item[]> items_;
  int64_t size_ = 0;
};

}  // namespace jembed
