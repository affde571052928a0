// Compiled once for each instruction set, which JEMBED_ISA names.
#include "entry_loops.h"

#include "vectors.h"

namespace jembed {
namespace {

// A load may have to wait for the addresses of all earlier stores. So where those depend on loads,
// a loop makes the loads of this many turns first.
constexpr int kGroup = kLanes == 16 ? 8 : 4;

#if !defined(__AVX512F__)
// For each mask, the numbers of its lanes, in four bits each.
struct LaneLists {
  constexpr LaneLists() {
    for (int mask = 0; mask < 256; ++mask) {
      for (int lane = 7; lane >= 0; --lane) {
        if (mask >> lane & 1) of[mask] = of[mask] << 4 | lane;
      }
    }
  }
  uint32_t of[256] = {};
};
constexpr LaneLists kLaneLists;
#endif

// Moves the lanes that `mask` has a bit for to the front.
JEMBED_INLINE Bits Packed(uint32_t mask, Bits vector) {
#if defined(__AVX512F__)
  return (Bits)_mm512_mask_compress_epi32((__m512i)vector, mask, (__m512i)vector);
#elif defined(__AVX2__)
  const Bits lanes = (Bits{} + kLaneLists.of[mask]) >> (Bits)(4 * LaneNumbers());
  return (Bits)_mm256_permutevar8x32_epi32((__m256i)vector, (__m256i)lanes);
#else
  const uint32_t lanes = kLaneLists.of[mask];
  return Bits{vector[lanes & 3], vector[lanes >> 4 & 3], vector[lanes >> 8 & 3], vector[lanes >> 12 & 3]};
#endif
}

struct Candidates {
  Ints are_kept;
  Bits ones, others;
};

// Appends to two arrays what is kept of read(at, lanes), for `size` numbers. Returns how many are.
template <class Read>
JEMBED_INLINE int64_t Keep(int64_t size, Read read, int32_t* ones, int32_t* others) {
  int64_t count = 0, at = 0;
  const auto append = [&](const Candidates& own) JEMBED_LAMBDA {
    const uint32_t mask = BitsOfMask(own.are_kept);
    StoreLanes(ones + count, Packed(mask, own.ones), kLanes);
    StoreLanes(others + count, Packed(mask, own.others), kLanes);
    count += __builtin_popcount(mask);
  };
  for (; at + kGroup * kLanes <= size; at += kGroup * kLanes) {
    Candidates group[kGroup];
#pragma GCC unroll 8
    for (int i = 0; i < kGroup; ++i) group[i] = read(at + i * kLanes, kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < kGroup; ++i) append(group[i]);
  }
  ForEachVector(size - at, [&](int64_t later, int lanes) JEMBED_LAMBDA {
    Candidates own = read(at + later, lanes);
    own.are_kept &= LaneNumbers() < lanes;
    append(own);
  });
  return count;
}

bool WriteRows(const int32_t* ids, int64_t size, uint32_t num_rows, int64_t padding_id,
               uint32_t first_row, int32_t* rows) {
  const int32_t narrow_padding = padding_id, has_padding = -(narrow_padding == padding_id);
  Ints strays = {};
  ForEachVector(size, [&](int64_t at, int lanes) JEMBED_LAMBDA {
    const Bits own = LoadLanes<Bits>(ids + at, lanes);
    const Ints is_wanted = ~(((Ints)own == narrow_padding) & has_padding), in_range = own < num_rows;
    StoreLanes(rows + at, Select(is_wanted & in_range, (Ints)(own + first_row), Ints{} + kNoRow), lanes);
    strays |= is_wanted & ~in_range & (LaneNumbers() < lanes);
  });
  return BitsOfMask(strays);
}

void WriteBags(const int32_t* offsets, int32_t first, int32_t last, int32_t* bags) {
  const int64_t limit = offsets[last];
  for (int64_t bag = first; bag < last;) {
    const int64_t stop = bag + kLanes < last ? bag + kLanes : last;
    const auto starts = [&](int later) JEMBED_LAMBDA { return LoadLanes<Ints>(offsets + bag + later, kLanes); };
    if (stop - bag == kLanes && !BitsOfMask(starts(1) - starts(0) != 1)) {
      StoreLanes(bags + offsets[bag], LaneNumbers() + static_cast<int32_t>(bag), kLanes);
      bag = stop;
    }
    // Most bags are short, and a fill of whole vectors has few branches to mispredict.
    for (; bag < stop; ++bag) {
      const int64_t end = offsets[bag + 1];
      int64_t at = offsets[bag];
      if (end + kLanes > limit) {
        for (; at < end; ++at) bags[at] = bag;
      } else {
        do StoreLanes(bags + at, Ints{} + static_cast<int32_t>(bag), kLanes);
        while ((at += kLanes) < end);
      }
    }
  }
}

Span SpanOf(const int32_t* targets, int64_t size, uint32_t num_rows) {
  uint32_t low = INT32_MAX;
  int32_t high = kNoRow;
  for (int64_t i = 0; i < size; ++i) {
    low = static_cast<uint32_t>(targets[i]) < low ? targets[i] : low;
    high = targets[i] > high ? targets[i] : high;
  }
  return {static_cast<int32_t>(low), high < static_cast<int32_t>(num_rows) ? high : static_cast<int32_t>(num_rows - 1)};
}

int64_t Pick(const Picking& shared, int64_t first, int64_t last, Item* items) {
  const Picking picking = shared;  // A local copy cannot be changed by the stores below.
  int32_t keys[kEntriesInABlock + kSpareLanes], payloads[kEntriesInABlock + kSpareLanes];
  const auto read = [&](int64_t at, int lanes) JEMBED_LAMBDA {
    const Bits own = LoadLanes<Bits>(picking.targets + first + at, lanes) - picking.first_row;
    const Bits sources = LoadLanes<Bits>(picking.sources + first + at, lanes);
    const Bits positions = (Bits)LaneNumbers() + static_cast<uint32_t>(first + at);
    return Candidates{(own < picking.num_rows) & (sources < picking.num_values), own,
                      picking.wants_positions ? positions : sources};
  };
  const int64_t size = Keep(last - first, read, keys, payloads);
  for (int64_t i = 0; i < size; ++i) items[i].key = keys[i], items[i].payload = payloads[i];
  return size;
}

int64_t Split(const Item* items, int64_t size, uint32_t first_row, int32_t* rows, int32_t* starts,
              int32_t* __restrict payloads) {
  // A block's rows come after the last one of the block before.
  alignas(64) int32_t room[kSpareLanes + kEntriesInABlock];
  int32_t* const own = room + kSpareLanes;
  own[-1] = kNoRow;
  int64_t num_runs = 0;
  for (int64_t first = 0; first < size; first += kEntriesInABlock) {
    const int64_t count = size - first < kEntriesInABlock ? size - first : kEntriesInABlock;
    for (int64_t i = 0; i < count; ++i) {
      own[i] = items[first + i].key + first_row;
      payloads[first + i] = items[first + i].payload;
    }
    const auto read = [&](int64_t at, int lanes) JEMBED_LAMBDA {
      const Bits these = LoadLanes<Bits>(own + at, lanes);
      return Candidates{these != LoadLanes<Bits>(own + at - 1, lanes), these,
                        (Bits)LaneNumbers() + static_cast<uint32_t>(first + at)};
    };
    num_runs += Keep(count, read, rows + num_runs, starts + num_runs);
    own[-1] = own[count - 1];
  }
  return num_runs;
}

// A `kWidth` of 0 stands for any.
template <int kWidth, class T>
void AccumulateRows(const T*, const Accumulators& shared, const Item* items, int64_t size) {
  constexpr int64_t kItemsAhead = 16, kKeysAtOnce = 4;
  const Accumulators to = shared;
  const int64_t width = kWidth ? kWidth : to.values.width;
  const T* values = static_cast<const T*>(to.values.data);
  // The hardware foresees rows of values that follow each other.
  const int64_t spread = items[size - 1].payload - items[0].payload;
  const int64_t prefetched = spread >= 0 && spread <= size ? 0 : size - kItemsAhead;
  const auto add = [&](int64_t i, int64_t key) JEMBED_LAMBDA {
    if (i < prefetched) {
      Prefetch<kIntoL1>(values + items[i + kItemsAhead].payload * width, width * sizeof(T));
    }
    float* const sum = to.sums + key * width;
    const T* row = values + items[i].payload * width;
    ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
      Store(sum + column, Load(sum + column, lanes) + Load(row + column, lanes), lanes);
    });
    if (__builtin_expect(++to.counts[key] % kLongBag == 0, 0)) to.spill(to.context, key);
  };
  int64_t first = 0;
  for (; first + kKeysAtOnce <= size; first += kKeysAtOnce) {
    uint32_t keys[kKeysAtOnce];
#pragma GCC unroll 8
    for (int i = 0; i < kKeysAtOnce; ++i) keys[i] = items[first + i].key;
#pragma GCC unroll 8
    for (int i = 0; i < kKeysAtOnce; ++i) add(first + i, keys[i]);
  }
  for (; first < size; ++first) add(first, items[first].key);
}

template <int kWidth = 128>
void Accumulate(const Accumulators& to, const Item* items, int64_t size) {
  if constexpr (kWidth > 0) {
    if (to.values.width != kWidth) return Accumulate<kWidth == 16 ? 0 : kWidth / 2>(to, items, size);
  }
  if (size == 0) return;
  WithType(to.values.dtype, [&](auto* type) { AccumulateRows<kWidth>(type, to, items, size); });
}

}  // namespace

JEMBED_DEFINE_LOOPS(EntryLoops, entry) = {WriteRows, WriteBags, SpanOf, Pick, Split, Accumulate<>};

}  // namespace jembed
