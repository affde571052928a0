// A hash index from any 64-bit key to a place of 40 bits, in 14 to 18 bytes for each key.
//
// A disk holds far more keys than KeyIndex could, at 26 to 51 bytes each. HashKey is a bijection, so
// the 8 bits of a hash that pick a shard need not be stored. Shards grow one by one and by a
// quarter, so that the index never needs much more memory than it keeps.
#pragma once

#include <array>

#include "key_index.h"

namespace jembed {

class PlaceIndex {
 public:
  // Linear probing at this load often goes on into the next line.
  [[gnu::always_inline]] void Prefetch(int64_t key) const {
    const uint64_t hash = HashKey(key);
    const Shard& shard = shards_[hash >> 56];
    const Entry* home = shard.entries() + shard.Home(hash << 8);
    __builtin_prefetch(home);
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(home) + 64));
  }

  int64_t Find(int64_t key) const {
    const uint64_t hash = HashKey(key);
    const Shard& shard = shards_[hash >> 56];
    return shard.entries()[shard.Search(hash << 8)].place();
  }

  // Returns the key's former place. A place of kAbsent erases it.
  int64_t Exchange(int64_t key, int64_t place) {
    const uint64_t hash = HashKey(key), name = hash << 8;
    Shard& shard = shards_[hash >> 56];
    uint64_t at = shard.Search(name);
    const int64_t former = shard.entries()[at].place();
    if (place == kAbsent) {
      if (former != kAbsent) shard.Erase(at);
      return former;
    }
    if (former == kAbsent) {
      if ((shard.size + 1) * 20 > shard.capacity * 17) {
        shard.Resize(shard.capacity + shard.capacity / 4);
        at = shard.Search(name);
      }
      ++shard.size;
    }
    shard.entries()[at] = {name | (place + 1) >> 32, static_cast<uint32_t>(place + 1)};
    return former;
  }

  void Reserve(int64_t size) {
    const uint64_t capacity = size / shards_.size() * 4 / 3;
    for (Shard& shard : shards_) {
      if (capacity > shard.capacity) shard.Resize(capacity);
    }
  }

 private:
  // It holds its place plus one, so that zeroed pages are empty.
  struct [[gnu::packed]] Entry {
    uint64_t name_and_high_bits;
    uint32_t low_bits;
    uint64_t name() const { return name_and_high_bits & ~uint64_t{255}; }
    int64_t place() const {
      return static_cast<int64_t>((name_and_high_bits & 255) << 32 | low_bits) - 1;
    }
  };

  struct Shard {
    uint64_t capacity = 8, size = 0;
    Pages pages{static_cast<int64_t>(capacity * sizeof(Entry))};

    Entry* entries() const { return reinterpret_cast<Entry*>(pages.data()); }
    uint64_t Home(uint64_t name) const { return (name >> 32) * capacity >> 32; }
    uint64_t After(uint64_t at) const { return at + 1 == capacity ? 0 : at + 1; }
    uint64_t Distance(uint64_t from, uint64_t to) const { return to - from + (to < from) * capacity; }

    // Where the name is, or else where it would go.
    uint64_t Search(uint64_t name) const {
      uint64_t at = Home(name);
      while (entries()[at].name() != name && entries()[at].place() != kAbsent) at = After(at);
      return at;
    }

    void Erase(uint64_t hole) {
      Entry* table = entries();
      for (uint64_t at = After(hole); table[at].place() != kAbsent; at = After(at)) {
        if (Distance(Home(table[at].name()), at) >= Distance(hole, at)) {
          table[hole] = table[at];
          hole = at;
        }
      }
      table[hole] = {};
      --size;
    }

    void Resize(uint64_t new_capacity) {
      // malloc would keep most of what the shards leave behind as they grow.
      Pages other(new_capacity * sizeof(Entry), /*mapped_from=*/64 << 10);
      std::swap(other, pages);
      const Entry* old = reinterpret_cast<Entry*>(other.data());
      const Entry* end = old + capacity;
      for (capacity = new_capacity; old != end; ++old) {
        if (old->place() != kAbsent) entries()[Search(old->name())] = *old;
      }
    }
  };

  std::array<Shard, 256> shards_;
};

}  // namespace jembed
