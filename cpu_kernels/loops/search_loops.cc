// Compiled once for each instruction set, which JEMBED_ISA names.
#include "search_loops.h"

#include "codes.h"
#include "vectors.h"

namespace jembed {
namespace {

typedef float Four __attribute__((vector_size(16)));

// The sum of the lanes of each of four vectors.
JEMBED_INLINE Four SumsOfLanes(const Floats* x) {
#if defined(__AVX2__)
  __m256 halves[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
#if defined(__AVX512F__)
    halves[i] = _mm512_maskz_extractf32x8_ps(0xFF, x[i], 0) + _mm512_maskz_extractf32x8_ps(0xFF, x[i], 1);
#else
    halves[i] = x[i];
#endif
  }
  const __m256 both =
      _mm256_hadd_ps(_mm256_hadd_ps(halves[0], halves[1]), _mm256_hadd_ps(halves[2], halves[3]));
  return _mm256_castps256_ps128(both) + _mm256_extractf128_ps(both, 1);
#else
  return Four{SumOfLanes(x[0]), SumOfLanes(x[1]), SumOfLanes(x[2]), SumOfLanes(x[3])};
#endif
}

// The hardware's own prefetcher stops at the end of each page. The address may be any.
JEMBED_INLINE void PrefetchAfter(const void* start, int64_t distance, int64_t bytes) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(start) + distance;
  KeepPrefetches();
  for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(reinterpret_cast<const void*>(first + at));
}

// Whether any lane may be above the threshold, as a NaN may.
JEMBED_INLINE bool MayBeat(Four scores, float threshold) {
  typedef uint64_t Two __attribute__((vector_size(16)));
  const Two losers = (Two)(scores <= threshold);
  return ~(losers[0] & losers[1]);
}

// The lanes are columns, and four rows are under way at once.
template <class T>
JEMBED_INLINE Four Products(const T* const* rows, const float* query, int64_t width) {
  Floats sums[4] = {};
  Affine affines[4];
#pragma GCC unroll 4
  for (int r = 0; r < 4; ++r) affines[r] = AffineOf(rows[r], width);
  ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
    const Floats wanted = Load(query + column, lanes);
#pragma GCC unroll 4
    for (int r = 0; r < 4; ++r) {
      const Floats values = LoadValues(rows[r], affines[r], column, lanes);
      sums[r] += wanted * (lanes == kLanes ? values : Select(LaneNumbers() < lanes, values, Floats{}));
    }
  });
  return SumsOfLanes(sums);
}

// Bounds a query's products with 8-bit rows from above, by rounding the query to 16-bit integers.
// That takes a third of the instructions, and rules out nearly all the rows that would lose.
class Ceiling {
 public:
  static constexpr int kCodes = 2 * kLanes;

  // `room` has a number for each column, and kCodes more.
  void Prepare(const float* query, int64_t width, int16_t* room) {
    float largest = 0, size = 0;
    for (int64_t column = 0; column < width; ++column) {
      const float magnitude = __builtin_fabsf(query[column]);
      largest = magnitude > largest ? magnitude : largest, size += magnitude, sum_ += query[column];
    }
    if (kLanes < 8 || width < kCodes || width > 1 << 14 || !(size > 1e-20f && size < 1e20f)) return;
    const int64_t most = INT32_MAX / 256 / width;  // So that no sum overflows.
    unit_ = largest / (most < INT16_MAX ? most : INT16_MAX);
    // The last vector of codes overlaps the one before it, and those lanes count for nothing.
    const int64_t last = (width - 1) / kCodes * kCodes, overlap = last + kCodes - width;
    for (int64_t lane = 0; lane < overlap; ++lane) room[last + lane] = 0;
    for (int64_t column = 0; column < width; ++column) {
      room[column + (column < last ? 0 : overlap)] = query[column] / unit_;
    }
    steps_ = room;
    // These allow for the rounding of floats, and for up to a unit in each column.
    for_bias_ = (width + 8) * 0x1p-22f * size;
    for_scale_ = 256 * (width * unit_ + for_bias_);
  }

  JEMBED_INLINE bool is_usable() const { return steps_; }

  JEMBED_INLINE Four Of(const Code8* const* rows, int64_t width) const {
    Ints sums[4] = {};
    for (int64_t at = 0; at < width; at += kCodes) {
      const int64_t column = at + kCodes < width ? at : width - kCodes;
#pragma GCC unroll 4
      for (int r = 0; r < 4; ++r) sums[r] += PairedProducts(rows[r] + column, steps_ + at);
    }
    Floats products[4];
    Four scales = {}, biases = {};
#pragma GCC unroll 4
    for (int r = 0; r < 4; ++r) {
      products[r] = __builtin_convertvector(sums[r], Floats);
      scales[r] = AffineOf(rows[r], width).scale, biases[r] = AffineOf(rows[r], width).bias;
    }
    const Four slack = (scales < 0 ? -scales : scales) * for_scale_ + (biases < 0 ? -biases : biases) * for_bias_;
    return scales * (SumsOfLanes(products) * unit_) + biases * sum_ + slack;
  }

 private:
  static JEMBED_INLINE Ints PairedProducts([[maybe_unused]] const Code8* codes,
                                           [[maybe_unused]] const int16_t* steps) {
#if defined(__AVX512F__)
    return (Ints)_mm512_madd_epi16(_mm512_cvtepu8_epi16(Unaligned<__m256i>(codes)), Unaligned<__m512i>(steps));
#elif defined(__AVX2__)
    return (Ints)_mm256_madd_epi16(_mm256_cvtepu8_epi16(Unaligned<__m128i>(codes)), Unaligned<__m256i>(steps));
#else
    return Ints{};  // It is never usable here.
#endif
  }

  const int16_t* steps_ = nullptr;
  float unit_ = 0, sum_ = 0, for_scale_ = 0, for_bias_ = 0;
};

template <class T>
void ScanForFew(const T*, const SearchJob& shared, int64_t first, int64_t last, float* scratch) {
  constexpr int64_t kBytesAhead = 4096;
  constexpr bool kHasCeiling = std::is_same_v<T, Code8>;
  const SearchJob job = shared;
  const int64_t width = job.table.width, stride = Stride<T>(width);
  Ceiling ceilings[kFewQueries];
  for (int64_t query = 0; kHasCeiling && query < job.num_queries; ++query) {
    int16_t* room = reinterpret_cast<int16_t*>(scratch) + query * (width / 32 + 2) * 32;
    ceilings[query].Prepare(job.queries + query * width, width, room);
  }
  for (int64_t start = first; start < last; start += 4) {
    const T* rows[4];
    Four biases = {};
#pragma GCC unroll 4
    for (int r = 0; r < 4; ++r) {
      const int64_t row = start + r < last ? start + r : last - 1;
      rows[r] = static_cast<const T*>(job.table.data) + row * stride;
      if (job.bias) biases[r] = job.bias[row];
    }
    PrefetchAfter(rows[0], kBytesAhead, 4 * stride * sizeof(T));
    for (int64_t query = 0; query < job.num_queries; ++query) {
      const float& threshold = job.thresholds[query];
      if constexpr (kHasCeiling) {
        const Ceiling& ceiling = ceilings[query];
        if (ceiling.is_usable() && !MayBeat(ceiling.Of(rows, width) + biases, threshold)) continue;
      }
      const Four scores = Products(rows, job.queries + query * width, width) + biases;
      if (__builtin_expect(!MayBeat(scores, threshold), 1)) continue;
      for (int r = 0; r < 4 && start + r < last; ++r) {
        if (scores[r] > threshold) job.offer(job.context, query, start + r, scores[r]);
      }
    }
  }
}

// A block is [vectors of a row, rows, lanes], so that one pointer reaches a column of all its rows.
constexpr int64_t kBlockStride = kRowsInASearchBlock * kLanes;

template <class T>
void Decode(const T*, const Matrix& table, int64_t first, int64_t count, float* block) {
  const int64_t width = table.width;
  for (int64_t r = 0; r < kRowsInASearchBlock; ++r) {
    const T* row = static_cast<const T*>(table.data) + (first + (r < count ? r : 0)) * Stride<T>(width);
    const Affine affine = AffineOf(row, width);
    float* to = block + r * kLanes;
    ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
      Store(to, LoadValues(row, affine, column, lanes), kLanes);
      to += kBlockStride;
    });
  }
}

struct Block {
  const float* values;
  int64_t first, count;
  // The rows of the next block are asked for, bit by bit, while the first queries meet this one.
  const void* stored;
  int64_t row_bytes;
};

constexpr int kMostVectors = kLanes == 16 ? 4 : 2;

// The lanes are the queries from `query` on. The sums of kRows rows stay in registers.
template <int kVectors>
void MeetBlock(const SearchJob& job, const Block& block, int64_t query) {
  constexpr int kRows = kVectors <= kMostVectors / 2 ? 12 : 6;
  const int64_t width = job.table.width, num_parts = (width + kLanes - 1) / kLanes;
  const int64_t ahead = query ? 0 : (kRows * block.row_bytes / num_parts / kCacheLine + 1) * kCacheLine;
  const float* panels[kVectors];
  for (int v = 0; v < kVectors; ++v) {
    const int64_t own = query + v * kLanes, within = own % kQueriesInAPanel;
    panels[v] = job.panels + (own - within) * width + within;
  }
  for (int64_t start = 0; start < block.count; start += kRows) {
    Floats sums[kRows][kVectors];
    const auto for_each_sum = [&](auto visit) JEMBED_LAMBDA {
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) visit(r, v);
      }
    };
    for_each_sum([&](int r, int v) JEMBED_LAMBDA { sums[r][v] = Floats{}; });
    for (int64_t part = 0, column = 0; part < num_parts; ++part) {
      PrefetchAfter(block.stored, (kRowsInASearchBlock + start) * block.row_bytes + part * ahead, ahead);
      const float* values = block.values + part * kBlockStride + start * kLanes;
      const int64_t end = column + kLanes < width ? column + kLanes : width;
#pragma GCC unroll 1
      for (; column < end; ++column, ++values) {
        for_each_sum([&](int r, int v) JEMBED_LAMBDA {
          sums[r][v] += values[r * kLanes] * Load(panels[v] + column * kQueriesInAPanel, kLanes);
        });
      }
    }
    if (job.bias) {
      for_each_sum([&](int r, int v) JEMBED_LAMBDA {
        sums[r][v] += job.bias[block.first + (start + r < block.count ? start + r : 0)];
      });
    }
    Floats scores[kRows][kVectors];
    uint64_t wins[kRows] = {}, any = 0;
    for_each_sum([&](int r, int v) JEMBED_LAMBDA {
      scores[r][v] = sums[r][v];
      const Floats thresholds = Load(job.thresholds + query + v * kLanes, kLanes);
      any |= wins[r] |= uint64_t{BitsOfMask(sums[r][v] > thresholds)} << v * kLanes;
    });
    if (__builtin_expect(!any, 1)) continue;
    for (int r = 0; r < kRows && start + r < block.count; ++r) {
      for (uint64_t bits = wins[r]; bits; bits &= bits - 1) {
        const int lane = __builtin_ctzll(bits);
        job.offer(job.context, query + lane, block.first + start + r, scores[r][lane / kLanes][lane % kLanes]);
      }
    }
  }
}

template <int kVectors = kMostVectors>
void MeetQueries(const SearchJob& job, const Block& block, int64_t query) {
  for (; job.num_queries - query > (kVectors - 1) * kLanes; query += kVectors * kLanes) {
    MeetBlock<kVectors>(job, block, query);
  }
  if constexpr (kVectors > 1) MeetQueries<kVectors - 1>(job, block, query);
}

void Scan(const SearchJob& job, int64_t first, int64_t last, float* scratch) {
  WithTableType(job.table.dtype, [&](auto* type) {
    if (job.num_queries <= kFewQueries) return ScanForFew(type, job, first, last, scratch);
    const int64_t row_bytes = Stride<std::remove_pointer_t<decltype(type)>>(job.table.width) * sizeof *type;
    for (; first < last; first += kRowsInASearchBlock) {
      const int64_t count = last - first < kRowsInASearchBlock ? last - first : kRowsInASearchBlock;
      Decode(type, job.table, first, count, scratch);
      const char* stored = static_cast<const char*>(job.table.data) + first * row_bytes;
      MeetQueries(job, {scratch, first, count, stored, row_bytes}, 0);
    }
  });
}

}  // namespace

JEMBED_DEFINE_LOOPS(SearchLoops, search) = {Scan};

}  // namespace jembed
