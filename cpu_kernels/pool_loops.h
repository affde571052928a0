// Gathers rows and reduces bags. Only row_loops.cc includes this.
#pragma once

#include "vectors.h"

namespace jembed {
namespace {

// Hands out a job's rows in order, and prefetches ahead of them across bag boundaries.
template <class T>
class RowReader {
 public:
  JEMBED_INLINE RowReader(const PoolJob& job, int64_t width)
      : table_(static_cast<const T*>(job.table.data)),
        ids_(job.ids),
        last_(job.num_ids - 1),
        width_(width),
        ahead_(RowsAhead(width * sizeof(T))),
        num_rows_(static_cast<uint32_t>(job.table.rows)),
        padding_id_(job.padding_id) {}

  // The row of ids[position], or null if it has none.
  JEMBED_INLINE const T* Read(int64_t position) {
    const uint32_t next = ids_[position + ahead_ < last_ ? position + ahead_ : last_];
    Prefetch(table_ + (next < num_rows_ ? next : 0) * width_, width_ * sizeof(T));
    const int32_t id = ids_[position];
    if (id == padding_id_) return nullptr;
    if (__builtin_expect(static_cast<uint32_t>(id) >= num_rows_, 0)) {
      met_stray_id_ = true;
      return nullptr;
    }
    const T* row = table_ + id * width_;
    if (row == nullptr) __builtin_unreachable();
    return row;
  }

  JEMBED_INLINE bool met_stray_id() const { return met_stray_id_; }

 private:
  const T* table_;
  const int32_t* ids_;
  int64_t last_, width_, ahead_;
  uint32_t num_rows_;
  int64_t padding_id_;
  bool met_stray_id_ = false;
};

template <class T>
JEMBED_INLINE void WriteRow(const Matrix& out, int64_t index, const T* row) {
  const int64_t width = out.width;
  WithType(out.dtype, [&](auto* type) JEMBED_LAMBDA {
    auto* to = static_cast<decltype(type)>(out.data) + index * width;
    ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
      Store(to + column, row ? Load(row + column, lanes) : Floats{}, lanes);
    });
  });
}

template <class T>
bool CopyRows(const PoolJob& job, int64_t first, int64_t last) {
  const Matrix out = job.out;
  const bool same_dtype = out.dtype == job.table.dtype;
  RowReader<T> reader(job, out.width);
  for (int64_t position = first; position < last; ++position) {
    const T* row = reader.Read(position);
    if (row && same_dtype) {
      __builtin_memcpy(static_cast<T*>(out.data) + position * out.width, row, out.width * sizeof(T));
    } else {
      WriteRow(out, position, row);
    }
    if (job.counts) job.counts[position] = row != nullptr;
  }
  return reader.met_stray_id();
}

constexpr int kMostVectorsInRegisters = 8;

template <class T, int kVectors, bool kLastIsFull>
bool SumInRegisters(const PoolJob& shared_job, int64_t first, int64_t last) {
  const PoolJob job = shared_job;  // A local copy cannot be changed by the stores below.
  const int64_t width = kLastIsFull ? kVectors * kLanes : job.table.width;
  const int last_lanes = static_cast<int>(width - (kVectors - 1) * kLanes);
  if (!kLastIsFull && (last_lanes < 1 || last_lanes >= kLanes)) __builtin_unreachable();
  RowReader<T> reader(job, width);
  for (int64_t bag = first; bag < last; ++bag) {
    Floats sums[kVectors] = {};
    int32_t count = 0;
    for (int64_t position = job.offsets[bag], end = job.offsets[bag + 1]; position < end;
         ++position) {
      const T* row = reader.Read(position);
      if (!row) continue;
      const Floats weight = Splat(job.weights ? job.weights[position] : 1.0f);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        sums[v] += weight * Load(row + v * kLanes, v == kVectors - 1 ? last_lanes : kLanes);
      }
      ++count;
    }
    WithType(job.out.dtype, [&](auto* type) JEMBED_LAMBDA {
      auto* to = static_cast<decltype(type)>(job.out.data) + bag * width;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        Store(to + v * kLanes, sums[v], v == kVectors - 1 ? last_lanes : kLanes);
      }
    });
    if (job.counts) job.counts[bag] = count;
  }
  return reader.met_stray_id();
}

enum class Reduction { kSum, kMaskedSum, kMax };

// For wide rows and the rarer reductions, the bag's result so far lives in `scratch`.
template <class T, Reduction kReduction>
bool ReduceInScratch(const PoolJob& shared_job, int64_t first, int64_t last, float* scratch) {
  const PoolJob job = shared_job;
  const int64_t width = job.table.width;
  RowReader<T> reader(job, width);
  for (int64_t bag = first; bag < last; ++bag) {
    int32_t* winners = kReduction == Reduction::kMax ? job.winners + bag * width : nullptr;
    ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
      Store(scratch + column, Floats{}, kLanes);
      if constexpr (kReduction == Reduction::kMax) StoreLanes(winners + column, Ints{} - 1, lanes);
    });
    int32_t count = 0;
    for (int32_t position = job.offsets[bag]; position < job.offsets[bag + 1]; ++position) {
      const T* row = reader.Read(position);
      if (!row) continue;
      const Floats weight = Splat(job.weights ? job.weights[position] : 1.0f);
      ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
        const Floats value = weight * Load(row + column, lanes);
        Floats result = Load(scratch + column, kLanes);
        if constexpr (kReduction == Reduction::kSum) {
          result += value;
        } else if constexpr (kReduction == Reduction::kMaskedSum) {
          const Ints mask = LoadLanes<Ints>(job.mask + job.ids[position] * width + column, lanes);
          result += Select(mask == job.positions[position], value, Floats{});
        } else {
          // The first NaN wins, and else the first of the largest values.
          const Ints wins = count == 0 ? Ints{} - 1 : (result == result) & ~(value <= result);
          const Ints before = LoadLanes<Ints>(winners + column, lanes);
          StoreLanes(winners + column, Select(wins, Ints{} + position, before), lanes);
          result = Select(wins, value, result);
        }
        Store(scratch + column, result, kLanes);
      });
      ++count;
    }
    WriteRow(job.out, bag, scratch);
    if (job.counts) job.counts[bag] = count;
  }
  return reader.met_stray_id();
}

template <class T, int kVectors = 1>
bool Sum(const PoolJob& job, int64_t first, int64_t last, float* scratch) {
  if constexpr (kVectors > kMostVectorsInRegisters) {
    return ReduceInScratch<T, Reduction::kSum>(job, first, last, scratch);
  } else {
    const int64_t width = job.table.width;
    if (width == kVectors * kLanes) return SumInRegisters<T, kVectors, true>(job, first, last);
    if (width < kVectors * kLanes) return SumInRegisters<T, kVectors, false>(job, first, last);
    return Sum<T, kVectors + 1>(job, first, last, scratch);
  }
}

template <class T>
bool PoolRowsOf(const T*, const PoolJob& job, int64_t first, int64_t last, float* scratch) {
  if (!job.offsets) return CopyRows<T>(job, first, last);
  if (job.winners) return ReduceInScratch<T, Reduction::kMax>(job, first, last, scratch);
  if (job.mask) return ReduceInScratch<T, Reduction::kMaskedSum>(job, first, last, scratch);
  return Sum<T>(job, first, last, scratch);
}

bool Pool(const PoolJob& job, int64_t first, int64_t last, float* scratch) {
  return WithType(job.table.dtype,
                  [&](auto* type) { return PoolRowsOf(type, job, first, last, scratch); });
}

}  // namespace
}  // namespace jembed
