// A stable radix sort, from the lowest digit up, of only the bits that the keys can have.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "threads.h"

namespace jembed {

// `Key` is unsigned.
template <class Key>
struct Keyed {
  Key key;
  int32_t payload;
};

inline int BitsOf(uint64_t number) { return 64 - __builtin_clzll(number | 1); }

// Moves the items to the order of a digit, given how many have each of its values.
template <class Key>
void MoveByDigit(const Keyed<Key>* from, int64_t size, Keyed<Key>* to, int shift, Key mask,
                 uint32_t* counts, int64_t digits) {
  uint32_t total = 0;
  for (int64_t digit = 0; digit < digits; ++digit) total += std::exchange(counts[digit], total);
  for (int64_t i = 0; i < size; ++i) {
    const Keyed<Key> item = from[i];
    Keyed<Key>* place = to + counts[(item.key >> shift) & mask]++;
    // No hardware foresees so many streams of writes. This is the line after the item's own.
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(place) + 64), 1);
    *place = item;
  }
}

// No key is above `largest`.
template <class Key>
void RadixSort(std::unique_ptr<Keyed<Key>[]>& items, int64_t size, Key largest) {
  constexpr int kMostDigitBits = 12;
  constexpr uint64_t kMostKeysToCount = 1 << 16;  // Their counts stay in a core's cache.
  // A coalesced gradient is in order already, and any other is soon seen not to be.
  const auto is_less = [](Keyed<Key> a, Keyed<Key> b) { return a.key < b.key; };
  if (std::is_sorted(items.get(), items.get() + size, is_less)) return;

  // A digit with more values than there are items would cost more to count than to move.
  const int bits = BitsOf(largest), widest = std::clamp(BitsOf(size), 4, kMostDigitBits);
  const bool is_dense = largest < std::min<uint64_t>(2 * size, kMostKeysToCount);
  const int passes = is_dense ? 1 : (bits + widest - 1) / widest;
  const int digit_bits = (bits + passes - 1) / passes;
  const Key mask = (Key{1} << digit_bits) - 1;
  const int64_t digits = std::min(mask, largest) + 1;
  auto spare = Uninitialized<Keyed<Key>>(size);
  std::vector<uint32_t> counts(digits);
  for (int shift = 0; shift < bits; shift += digit_bits) {
    if (shift > 0) std::fill(counts.begin(), counts.end(), 0);
    for (int64_t i = 0; i < size; ++i) ++counts[(items[i].key >> shift) & mask];
    MoveByDigit(items.get(), size, spare.get(), shift, mask, counts.data(), digits);
    items.swap(spare);
  }
}

}  // namespace jembed
