// A stable radix sort, from the lowest digit up, of only the bits that the keys can have.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "loops/entry_loops.h"
#include "threads.h"

namespace jembed {

inline int BitsOf(uint64_t number) { return 64 - __builtin_clzll(number | 1); }

// Calls visit(first, size) for groups of items, whose size is a constant. A load must wait for the
// addresses of earlier stores, so a group makes all its loads first.
template <class Visit>
inline void InGroups(int64_t size, Visit visit) {
  constexpr int kGroup = 8;
  int64_t first = 0;
  for (; first + kGroup <= size; first += kGroup) visit(first, std::integral_constant<int, kGroup>());
  for (; first < size; ++first) visit(first, std::integral_constant<int, 1>());
}

// `counts` are zero, and there is one for each value of the digit.
template <class Key>
void MoveByDigit(const Keyed<Key>* from, int64_t size, Keyed<Key>* to, int shift, Key mask,
                 uint32_t* counts, int64_t digits) {
  InGroups(size, [=](int64_t first, auto group) {
    uint32_t own[group];
    for (int i = 0; i < group; ++i) own[i] = (from[first + i].key >> shift) & mask;
    for (int i = 0; i < group; ++i) ++counts[own[i]];
  });
  uint32_t total = 0;
  for (int64_t digit = 0; digit < digits; ++digit) total += std::exchange(counts[digit], total);
  InGroups(size, [=](int64_t first, auto group) {
    uint32_t own[group];
    for (int i = 0; i < group; ++i) own[i] = (from[first + i].key >> shift) & mask;
    for (int i = 0; i < group; ++i) own[i] = counts[own[i]]++;
    for (int i = 0; i < group; ++i) to[own[i]] = from[first + i];
  });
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
    MoveByDigit(items.get(), size, spare.get(), shift, mask, counts.data(), digits);
    items.swap(spare);
  }
}

}  // namespace jembed
