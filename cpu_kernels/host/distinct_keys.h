// Numbers a batch's distinct keys, and counts each.
#pragma once

#include <vector>

#include "host_threads.h"
#include "key_index.h"

namespace jembed {

inline int BitsOfTableFor(int64_t n) { return 64 - __builtin_clzll(n + n / 2 + 1); }

// In the order of their first appearance. `table` is zeroed. The keys' hashes have their first
// `shared_bits` in common.
inline int32_t NumberKeys(const int64_t* keys, int64_t n, int32_t* table, int shared_bits,
                          int64_t* distinct, uint32_t* counts, int32_t* numbers) {
  const int bits = BitsOfTableFor(n);
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  const auto home = [=](int64_t key) { return HashKey(key) << shared_bits >> (64 - bits); };
  // Each hash is computed once, when its entry is fetched ahead.
  constexpr int64_t kAhead = 16;
  uint64_t homes[kAhead];
  for (int64_t i = 0; i < std::min(n, kAhead); ++i) homes[i] = home(keys[i]);
  int32_t found = 0;
  for (int64_t i = 0; i < n; ++i) {
    uint64_t at = homes[i % kAhead];
    if (i + kAhead < n) __builtin_prefetch(&table[homes[i % kAhead] = home(keys[i + kAhead])]);
    const int64_t key = keys[i];
    // Whether a key is new cannot be predicted, so an empty entry is made to look like a match.
    distinct[found] = key;
    int32_t number;
    for (;; at = (at + 1) & mask) {
      number = table[at] - 1 + (-static_cast<int32_t>(table[at] == 0) & (found + 1));
      if (distinct[number] == key) break;
    }
    table[at] = number + 1;
    found += number == found;
    numbers[i] = number;
  }
  std::fill_n(counts, found, 0);
  for (int64_t i = 0; i < n; ++i) ++counts[numbers[i]];
  return found;
}

// A large batch is cut by its keys' hashes, and threads take the parts. The order of the result
// depends on the keys alone, so all processes agree on it.
inline int64_t Distinct(const int64_t* keys, int64_t n, int64_t* distinct, uint32_t* counts,
                        int32_t* numbers) {
  constexpr int kPartBits = 5, kParts = 1 << kPartBits;
  if (n < 1 << 18) {
    std::vector<int32_t> table(size_t{1} << BitsOfTableFor(n));
    return NumberKeys(keys, n, table.data(), 0, distinct, counts, numbers);
  }
  std::vector<uint8_t> parts(n);
  InParts(n, 1 << 16, [&](int64_t start, int64_t end) {
    for (int64_t i = start; i < end; ++i) parts[i] = HashKey(keys[i]) >> (64 - kPartBits);
  });
  int64_t starts[kParts + 1] = {}, tables[kParts + 1] = {}, next[kParts], found[kParts];
  for (const uint8_t part : parts) ++starts[part + 1];
  for (int part = 0; part < kParts; ++part) {
    tables[part + 1] = tables[part] + (int64_t{1} << BitsOfTableFor(starts[part + 1]));
    starts[part + 1] += next[part] = starts[part];
  }
  const Pages memory(n * 12 + tables[kParts] * 4);
  int64_t* sorted = reinterpret_cast<int64_t*>(memory.data());
  int32_t *own_numbers = reinterpret_cast<int32_t*>(sorted + n), *table = own_numbers + n;
  for (int64_t i = 0; i < n; ++i) sorted[numbers[i] = next[parts[i]]++] = keys[i];
  InParts(kParts, 1, [&](int64_t first, int64_t last) {
    for (int64_t part = first; part < last; ++part) {
      const int64_t start = starts[part];
      found[part] = NumberKeys(sorted + start, starts[part + 1] - start, table + tables[part],
                               kPartBits, distinct + start, counts + start, own_numbers + start);
    }
  });
  int64_t total = 0;
  for (int part = 0; part < kParts; total += found[part++]) {
    std::memmove(distinct + total, distinct + starts[part], found[part] * sizeof *distinct);
    std::memmove(counts + total, counts + starts[part], found[part] * sizeof *counts);
    next[part] = total;
  }
  InParts(n, 1 << 16, [&](int64_t start, int64_t end) {
    for (int64_t i = start; i < end; ++i) numbers[i] = own_numbers[numbers[i]] + next[parts[i]];
  });
  return total;
}

}  // namespace jembed
