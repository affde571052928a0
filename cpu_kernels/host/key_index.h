// A hash index from any 64-bit key to a number that is not negative.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>

namespace jembed {

constexpr int64_t kAbsent = -1;
constexpr int64_t kKeysAhead = 24;
constexpr int64_t kKeysForAThread = 1 << 16;

inline uint64_t HashKey(int64_t key) {
  uint64_t bits = static_cast<uint64_t>(key);
  bits = (bits ^ (bits >> 32)) * 0xD6E8FEB86659FD93ull;
  bits = (bits ^ (bits >> 32)) * 0xD6E8FEB86659FD93ull;
  return bits ^ (bits >> 32);
}

// Zeroed memory, in whole cache lines. A large piece goes back to the system when it is freed,
// which malloc does not promise. A small one is reused, which spares the page faults.
class Pages {
 public:
  explicit Pages(int64_t bytes, int64_t mapped_from = 4 << 20)
      : data_(nullptr, Free{bytes < mapped_from ? 0 : bytes}) {
    void* data;
    if (bytes < mapped_from) {
      if (posix_memalign(&data, 64, bytes) != 0) throw std::bad_alloc();
      std::memset(data, 0, bytes);
    } else {
      data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (data == MAP_FAILED) throw std::bad_alloc();
#if defined(__linux__)
      madvise(data, bytes, MADV_HUGEPAGE);
#endif
    }
    data_.reset(static_cast<uint8_t*>(data));
  }
  uint8_t* data() const { return data_.get(); }

 private:
  struct Free {
    int64_t mapped_bytes;
    void operator()(uint8_t* data) const {
      mapped_bytes ? static_cast<void>(munmap(data, mapped_bytes)) : std::free(data);
    }
  };
  std::unique_ptr<uint8_t, Free> data_;
};

// Linear probing. Erasing shifts entries back, so a cache's endless turnover leaves no tombstones.
// A search starts at a cache line's first entry, so it nearly always ends within the one line that
// was fetched ahead, and takes no branch that is hard to predict.
class KeyIndex {
 public:
  int64_t size() const { return size_; }
  int64_t bytes() const { return (mask_ + 1) * sizeof(Entry); }

  // GCC drops a call to a function that only prefetches, unless it is inlined first.
  [[gnu::always_inline]] void Prefetch(int64_t key) const {
    __builtin_prefetch(&entries()[Home(key)]);
  }

  // A change of a full line goes on into the next one.
  [[gnu::always_inline]] void PrefetchToChange(int64_t key) const {
    __builtin_prefetch(&entries()[Home(key)], 1);
    __builtin_prefetch(&entries()[(Home(key) + kLine) & mask_], 1);
  }

  int64_t Find(int64_t key) const { return entries()[Place(key)].value_plus_one - 1; }

  void FindEach(const int64_t* keys, int64_t n, int64_t* values) const {
    for (int64_t i = 0; i < n; ++i) {
      if (i + kKeysAhead < n) Prefetch(keys[i + kKeysAhead]);
      values[i] = Find(keys[i]);
    }
  }

  // After this, Set does not allocate until there are more than `size` keys.
  void Reserve(int64_t size) {
    uint64_t capacity = mask_ + 1;
    while (capacity * 5 < static_cast<uint64_t>(size) * 8) capacity *= 2;
    Resize(capacity);
  }

  void Shrink() {
    uint64_t capacity = mask_ + 1;
    while (capacity > kFirstCapacity && capacity > static_cast<uint64_t>(size_) * 4) capacity /= 2;
    Resize(capacity);
  }

  void Set(int64_t key, int64_t value) {
    uint64_t place = Place(key);
    if (!entries()[place].value_plus_one) {
      Reserve(size_ + 1);
      place = Place(key);
      ++size_;
    }
    entries()[place] = {key, value + 1};
  }

  void Erase(int64_t key) {
    Entry* table = entries();
    uint64_t hole = Place(key);
    if (!table[hole].value_plus_one) return;
    for (uint64_t at = (hole + 1) & mask_; table[at].value_plus_one; at = (at + 1) & mask_) {
      if (((at - Home(table[at].key)) & mask_) >= ((at - hole) & mask_)) {
        table[hole] = table[at];
        hole = at;
      }
    }
    table[hole] = {};
    --size_;
  }

 private:
  struct Entry {
    int64_t key;
    int64_t value_plus_one;  // So that zeroed pages are empty, and no key is reserved.
  };
  static constexpr uint64_t kLine = 64 / sizeof(Entry);
  static constexpr uint64_t kFirstCapacity = 256;

  Entry* entries() const { return reinterpret_cast<Entry*>(pages_.data()); }
  uint64_t Home(int64_t key) const { return HashKey(key) & mask_ & ~(kLine - 1); }

  // Where the key is, or else where it would go.
  uint64_t Place(int64_t key) const {
    const Entry* table = entries();
    for (uint64_t line = Home(key);; line = (line + kLine) & mask_) {
      unsigned ends = 0;
      for (uint64_t i = 0; i < kLine; ++i) {
        ends |= ((table[line + i].key == key) | (table[line + i].value_plus_one == 0)) << i;
      }
      if (ends) return line + __builtin_ctz(ends);
    }
  }

  void Resize(uint64_t capacity) {
    if (capacity == mask_ + 1) return;
    Pages other(capacity * sizeof(Entry));
    std::swap(other, pages_);
    const Entry* old = reinterpret_cast<Entry*>(other.data());
    const Entry* end = old + mask_ + 1;
    mask_ = capacity - 1;
    for (; old != end; ++old) {
      if (old->value_plus_one) entries()[Place(old->key)] = *old;
    }
  }

  Pages pages_{kFirstCapacity * sizeof(Entry)};
  uint64_t mask_ = kFirstCapacity - 1;
  int64_t size_ = 0;
};

}  // namespace jembed
