// The host's side of offloaded tables, as plain C functions. ctypes calls them without the GIL.
// Their callers in jembed/offload check the arrays' types and sizes.
#include "distinct_keys.h"
#include "host_exports.h"
#include "key_index.h"
#include "record_map.h"

namespace jembed {

// Compilers make a branch of std::min here, and whether a key is cached cannot be predicted.
inline uint64_t SlotOrLast(uint64_t slot, uint64_t num_slots) {
  return slot ^ ((slot ^ num_slots) & -static_cast<uint64_t>(slot > num_slots));
}

// Returns how many there are, or -1 if memory ran out.
JEMBED_EXPORT int64_t jembed_distinct(const int64_t* keys, int64_t n, int64_t* distinct,
                                      uint32_t* counts, int32_t* numbers) {
  int64_t found = -1;
  Allocating([&] { found = Distinct(keys, n, distinct, counts, numbers); });
  return found;
}

// A number that is out of range takes the value -1.
JEMBED_EXPORT void jembed_take(const int32_t* values, int64_t size, const int32_t* numbers,
                               int64_t n, int32_t* taken) {
  InParts(n, 4 * kKeysForAThread, [=](int64_t start, int64_t end) {
    for (int64_t i = start; i < end; ++i) {
      taken[i] = static_cast<uint32_t>(numbers[i]) < size ? values[numbers[i]] : -1;
    }
  });
}

JEMBED_EXPORT KeyIndex* jembed_index_new() { return New<KeyIndex>(); }
JEMBED_EXPORT void jembed_index_free(KeyIndex* index) { delete index; }
JEMBED_EXPORT int64_t jembed_index_size(KeyIndex* index) { return index->size(); }

JEMBED_EXPORT bool jembed_index_reserve(KeyIndex* index, int64_t size) {
  return Allocating([&] { index->Reserve(size); });
}

JEMBED_EXPORT void jembed_index_find(KeyIndex* index, const int64_t* keys, int64_t n,
                                     int64_t* values) {
  InParts(n, kKeysForAThread, [=](int64_t start, int64_t end) {
    index->FindEach(keys + start, end - start, values + start);
  });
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

// The index of keys below `size` can be an array. Its entries are the values plus one.
JEMBED_EXPORT void jembed_array_find(const uint32_t* entries, uint64_t size, const uint64_t* keys,
                                     int64_t n, int64_t* values) {
  InParts(n, kKeysForAThread, [=](int64_t start, int64_t end) {
    for (int64_t i = start; i < end; ++i) {
      if (i + 2 * kKeysAhead < end) {
        __builtin_prefetch(entries + std::min(keys[i + 2 * kKeysAhead], size));
      }
      values[i] = keys[i] < size ? int64_t{entries[keys[i]]} - 1 : kAbsent;
    }
  });
}

// Returns by how much the number of keys has grown.
JEMBED_EXPORT int64_t jembed_array_set(uint32_t* entries, uint64_t size, const uint64_t* keys,
                                       int64_t n, const int64_t* values) {
  int64_t growth = 0;
  for (int64_t i = 0; i < n; ++i) {
    if (i + kKeysAhead < n && keys[i + kKeysAhead] < size) {
      __builtin_prefetch(entries + keys[i + kKeysAhead], 1);
    }
    if (keys[i] >= size) continue;
    growth += (values[i] >= 0) - (entries[keys[i]] != 0);
    entries[keys[i]] = std::max(values[i], kAbsent) + 1;
  }
  return growth;
}

// Notes that a training batch has the keys in `slots`, each `counts` times. `headers` has a count
// and a batch for each slot. Returns how many keys that gives a row.
JEMBED_EXPORT int64_t jembed_count_slots(uint32_t* headers, bool* has_row, bool* is_changed,
                                         uint64_t num_slots, const uint64_t* slots,
                                         const uint32_t* counts, int64_t n, int64_t batch,
                                         int64_t admit_after) {
  int64_t admitted = 0;
  for (int64_t i = 0; i < n; ++i) {
    if (i + kKeysAhead < n && slots[i + kKeysAhead] < num_slots) {
      __builtin_prefetch(headers + 2 * slots[i + kKeysAhead], 1);
    }
    const uint64_t slot = slots[i];
    if (slot >= num_slots) continue;
    const int64_t total = std::min<int64_t>(int64_t{headers[2 * slot]} + counts[i], UINT32_MAX);
    headers[2 * slot] = total;
    headers[2 * slot + 1] = batch;
    is_changed[slot] = true;
    const bool is_admitted = !has_row[slot] & (total >= admit_after);
    has_row[slot] |= is_admitted;
    admitted += is_admitted;
  }
  return admitted;
}

// Writes the ids of rows that are not taken, as often as they come. Returns how many it has written.
JEMBED_EXPORT int64_t jembed_missing_ids(const bool* is_taken, uint64_t num_rows, const uint32_t* ids,
                                         int64_t n, int64_t* missing) {
  constexpr int64_t kBlock = 256;
  int64_t count = 0;
  for (int64_t first = 0; first < n; first += kBlock) {
    // In a loop of their own, the reads of many rows are under way at once.
    bool is_missing[kBlock];
    const int64_t size = std::min(kBlock, n - first);
    for (int64_t i = 0; i < size; ++i) is_missing[i] = ids[first + i] < num_rows && !is_taken[ids[first + i]];
    for (int64_t i = 0; i < size; ++i) missing[count] = ids[first + i], count += is_missing[i];
  }
  return count;
}

// Returns how many of the rows had not been seen in this batch.
JEMBED_EXPORT int64_t jembed_count_ids(uint32_t* headers, uint64_t num_rows, const uint32_t* ids,
                                       int64_t n, int64_t batch) {
  constexpr int64_t kIdsAhead = 64;  // Most ids repeat, and their lines are there already.
  int64_t distinct = 0;
  for (int64_t i = 0; i < n; ++i) {
    if (i + kIdsAhead < n && ids[i + kIdsAhead] < num_rows) {
      __builtin_prefetch(headers + 2 * uint64_t{ids[i + kIdsAhead]}, 1);
    }
    if (ids[i] >= num_rows) continue;
    uint32_t* header = headers + 2 * uint64_t{ids[i]};
    distinct += header[1] != batch;
    header[0] += header[0] != UINT32_MAX;
    header[1] = batch;
  }
  return distinct;
}

// `scores` has one more entry, which stands for all that are not slots.
JEMBED_EXPORT void jembed_use_slots(uint8_t* scores, int64_t num_slots, uint8_t highest,
                                    const int64_t* slots, int64_t n) {
  if (highest == 1) {
    for (int64_t i = 0; i < n; ++i) scores[SlotOrLast(slots[i], num_slots)] = 1;
    return;
  }
  for (int64_t i = 0; i < n; ++i) {
    uint8_t& score = scores[SlotOrLast(slots[i], num_slots)];
    score += score < highest;
  }
}

// Gives `mark` to at most `limit` of the slots that lack it, and returns to how many.
// `marks` has one more entry, which stands for all that are not slots.
JEMBED_EXPORT int64_t jembed_mark_slots(uint8_t* marks, int64_t num_slots, uint8_t mark,
                                        const int64_t* slots, int64_t n, int64_t limit) {
  int64_t marked = 0;
  marks[num_slots] = mark;
  for (int64_t i = 0; i < n && marked < limit; ++i) {
    const uint64_t slot = SlotOrLast(slots[i], num_slots);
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
    // Without branches, since none of this can be predicted.
    const uint8_t score = scores[hand], own = marks[hand];
    const bool is_free = own != mark, is_chosen = is_free & (score == 0);
    scores[hand] = score - (is_free & (score != 0));
    marks[hand] = own ^ ((own ^ mark) & -is_chosen);
    chosen[found] = hand;
    found += is_chosen;
  }
  return hand;
}

JEMBED_EXPORT RecordMap* jembed_records_new() { return New<RecordMap>(); }
JEMBED_EXPORT void jembed_records_free(RecordMap* map) { delete map; }
JEMBED_EXPORT int64_t jembed_records_size(RecordMap* map) { return map->size(); }
JEMBED_EXPORT int64_t jembed_records_bytes(RecordMap* map) { return map->bytes(); }

JEMBED_EXPORT int64_t jembed_records_count(RecordMap* map, int64_t longer_than) {
  return map->Count(longer_than);
}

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
