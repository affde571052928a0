// The loops over a batch's ids and a gradient's entries. As row_loops.h, it has no inline functions.
#pragma once

#include <cstdint>

#include "row_loops.h"

namespace jembed {

// `Key` is unsigned.
template <class Key>
struct Keyed {
  Key key;
  int32_t payload;
};

// A row, counted from the first of a range, and an entry's source or position.
using Item = Keyed<uint32_t>;

// The lowest and the highest row of some entries. Without any, `low` is above `high`.
struct Span {
  int32_t low, high;
};
constexpr int64_t kEntriesInABlock = 512;

// Says which entries belong to a range of rows.
struct Picking {
  const int32_t *targets, *sources;
  uint32_t first_row, num_rows, num_values;
  bool wants_positions;
};

// One sum for each row of a range. The sums and the counts start at zero.
struct Accumulators {
  Matrix values;
  float* sums;
  int32_t* counts;
  // Takes a row's sum away whenever it has kLongBag terms.
  void (*spill)(void* context, uint32_t key);
  void* context;
};

// A loop that keeps some lanes of a vector writes up to this many numbers past them.
constexpr int64_t kSpareLanes = 16;

struct EntryLoops {
  // Writes each id's row, counted from `first_row`, or kNoRow. Returns whether it met an id that is
  // neither a row nor padding.
  bool (*write_rows)(const int32_t* ids, int64_t size, uint32_t num_rows, int64_t padding_id,
                     uint32_t first_row, int32_t* rows);

  // Writes the bag of each id of the bags from `first` to `last`.
  void (*write_bags)(const int32_t* offsets, int32_t first, int32_t last, int32_t* bags);

  Span (*span)(const int32_t* targets, int64_t size, uint32_t num_rows);

  // Picks from the entries of at most one block, in their order. Returns how many it has picked.
  int64_t (*pick)(const Picking& picking, int64_t first, int64_t last, Item* items);

  // Writes the row and the start of each run of sorted items, and all their payloads. Returns the
  // number of runs.
  int64_t (*split)(const Item* items, int64_t size, uint32_t first_row, int32_t* rows,
                   int32_t* starts, int32_t* payloads);

  // Adds each item's row of values, which its payload names, to the sum of its key.
  void (*accumulate)(const Accumulators& accumulators, const Item* items, int64_t size);
};

}  // namespace jembed
