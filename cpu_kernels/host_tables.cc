// The host's side of offloaded tables, as plain C functions. ctypes calls them without the GIL.
// jembed/offload/_native.py is their only caller, and checks the arrays' types and sizes.
#include "key_index.h"
#include "record_map.h"

#define JEMBED_EXPORT extern "C" __attribute__((visibility("default")))

namespace jembed {
namespace {

// Returns whether there was memory enough.
template <typename Work>
bool Allocating(Work work) {
  try {
    work();
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

template <typename T>
T* New() {
  T* made = nullptr;
  Allocating([&] { made = new T; });
  return made;
}

}  // namespace

// Numbers the distinct keys in the order of their first appearance, and counts each.
// `table` is zeroed, and its size is a power of two that is larger than n.
JEMBED_EXPORT int64_t jembed_distinct(const int64_t* keys, int64_t n, int32_t* table, int64_t size,
                                      int64_t* distinct, uint32_t* counts, int32_t* numbers) {
  const uint64_t mask = size - 1;
  int32_t found = 0;
  for (int64_t i = 0; i < n; ++i) {
    if (i + kKeysAhead < n) __builtin_prefetch(&table[HashKey(keys[i + kKeysAhead]) & mask]);
    const int64_t key = keys[i];
    // Whether a key is new cannot be predicted, so an empty entry is made to look like a match.
    distinct[found] = key;
    counts[found] = 0;
    uint64_t at = HashKey(key) & mask;
    int32_t number;
    for (;; at = (at + 1) & mask) {
      number = table[at] - 1 + (-static_cast<int32_t>(table[at] == 0) & (found + 1));
      if (distinct[number] == key) break;
    }
    table[at] = number + 1;
    found += number == found;
    numbers[i] = number;
    ++counts[number];
  }
  return found;
}

JEMBED_EXPORT KeyIndex* jembed_index_new() { return New<KeyIndex>(); }
JEMBED_EXPORT void jembed_index_free(KeyIndex* index) { delete index; }
JEMBED_EXPORT int64_t jembed_index_size(KeyIndex* index) { return index->size(); }

JEMBED_EXPORT bool jembed_index_reserve(KeyIndex* index, int64_t size) {
  return Allocating([&] { index->Reserve(size); });
}

JEMBED_EXPORT void jembed_index_find(KeyIndex* index, const int64_t* keys, int64_t n,
                                     int64_t* values) {
  index->FindEach(keys, n, values);
}

// A negative value erases its key.
JEMBED_EXPORT bool jembed_index_set(KeyIndex* index, const int64_t* keys, int64_t n,
                                    const int64_t* values) {
  return Allocating([&] {
    for (int64_t i = 0; i < n; ++i) {
      if (i + kKeysAhead < n) index->PrefetchToChange(keys[i + kKeysAhead]);
      values[i] < 0 ? index->Erase(keys[i]) : index->Set(keys[i], values[i]);
    }
  });
}

// Gives `mark` to at most `limit` of the slots that lack it, and returns to how many.
// `marks` has one more entry, which stands for all that are not slots.
JEMBED_EXPORT int64_t jembed_mark_slots(uint8_t* marks, int64_t num_slots, uint8_t mark,
                                        const int64_t* slots, int64_t n, int64_t limit) {
  int64_t marked = 0;
  marks[num_slots] = mark;
  for (int64_t i = 0; i < n && marked < limit; ++i) {
    const uint64_t slot = std::min<uint64_t>(slots[i], num_slots);
    marked += marks[slot] != mark;
    marks[slot] = mark;
  }
  return marked;
}

// Generalized CLOCK: the hand lowers the scores that it passes, and takes the slots that have none
// left. At least n slots must lack `mark`. Returns where the hand stops.
JEMBED_EXPORT int64_t jembed_choose_slots(uint8_t* scores, uint8_t* marks, int64_t num_slots,
                                          uint8_t mark, int64_t hand, int64_t* chosen, int64_t n) {
  for (int64_t found = 0; found < n; hand = hand + 1 == num_slots ? 0 : hand + 1) {
    if (marks[hand] == mark) continue;
    if (scores[hand]) {
      --scores[hand];
    } else {
      marks[hand] = mark;
      chosen[found++] = hand;
    }
  }
  return hand;
}

JEMBED_EXPORT RecordMap* jembed_records_new() { return New<RecordMap>(); }
JEMBED_EXPORT void jembed_records_free(RecordMap* map) { delete map; }
JEMBED_EXPORT int64_t jembed_records_size(RecordMap* map) { return map->size(); }
JEMBED_EXPORT int64_t jembed_records_bytes(RecordMap* map) { return map->bytes(); }

JEMBED_EXPORT void jembed_records_get(RecordMap* map, const int64_t* keys, int64_t n, uint8_t* data,
                                      int64_t width, int32_t* lengths, bool is_use) {
  map->Get(keys, n, data, width, lengths, is_use);
}

JEMBED_EXPORT bool jembed_records_put(RecordMap* map, const int64_t* keys, int64_t n,
                                      const uint8_t* data, int64_t width, const int32_t* lengths,
                                      bool is_change) {
  return Allocating([&] { map->Put(keys, n, data, width, lengths, is_change); });
}

JEMBED_EXPORT int64_t jembed_records_keys(RecordMap* map, bool only_changed, int64_t* keys) {
  return map->Keys(only_changed, keys);
}

JEMBED_EXPORT int64_t jembed_records_coldest(RecordMap* map, int64_t bytes, int64_t limit,
                                             int64_t* keys, bool* is_changed) {
  return map->Coldest(bytes, limit, keys, is_changed);
}

}  // namespace jembed
