// Gathers rows and reduces bags. Only row_loops.cc includes this.
#pragma once

#include "codes.h"
#include "vectors.h"

namespace jembed {
namespace {

// A prefetch waits for its walk of the page tables, and walks overlap only if their prefetches are
// close together. So where a row takes many instructions, this many are asked for at once.
constexpr int64_t kRowsInABurst = 32;
constexpr int64_t kShortBag = 6;

// A row that must be converted fills the processor's window, which then cannot reach the next rows'
// loads. So they are brought from L2 into L1 this many rows ahead.
constexpr int64_t kRowsAheadInL1 = 8;

// The id is not checked, since a prefetch may be of any address.
template <class T>
JEMBED_INLINE const T* AddressToPrefetch(const void* table, int32_t id, int64_t row_bytes) {
  const uintptr_t offset = static_cast<uintptr_t>(id) * row_bytes;
  return reinterpret_cast<const T*>(reinterpret_cast<uintptr_t>(table) + offset);
}

// Hands out a job's rows in order, and prefetches ahead of them across bag boundaries.
// Given `kAboutBytes`, a row's size rounded up to whole vectors, the prefetches are unrolled.
template <class T, int64_t kAboutBytes = 0>
class RowReader {
 public:
  JEMBED_INLINE explicit RowReader(const PoolJob& job)
      : table_(static_cast<const T*>(job.table.data)),
        ids_(job.ids),
        last_(job.num_ids - 1),
        stride_(Stride<T>(job.table.width)),
        ahead_(RowsAhead(kAboutBytes ? kAboutBytes : stride_ * sizeof(T), job.table.rows)),
        num_rows_(static_cast<uint32_t>(job.table.rows)),
        padding_id_(job.padding_id),
        into_l1_(prefetching.into_l1 || IsMostlyCached(stride_ * sizeof(T), job.table.rows)) {}

  // The row of ids[position], or null if it has none.
  JEMBED_INLINE const T* Read(int64_t position) {
    const int64_t bytes = stride_ * sizeof(T);
    const int64_t about_bytes = kAboutBytes ? kAboutBytes : bytes;
    if (into_l1_) Prefetch<kIntoL1>(Ahead(position), bytes, about_bytes);
    else Prefetch(Ahead(position), bytes, about_bytes);
    return Row(position);
  }

  // The row that is worth prefetching at `position`.
  JEMBED_INLINE const T* Ahead(int64_t position) const {
    return Address(position + ahead_ < last_ ? position + ahead_ : last_);
  }

  // Asks for the rows from `position` on that Read would take to be on their way already.
  JEMBED_INLINE void Start(int64_t position) const {
    for (int64_t at = position; at < position + ahead_ && at <= last_; ++at) {
      Prefetch(Address(at), stride_ * sizeof(T));
    }
  }

  // Asks for a burst of rows when it is time. Short bags put too much between their prefetches.
  JEMBED_INLINE void Scout(int64_t position) {
    if (position < scouted_) return;
    scouted_ = position + kRowsInABurst;
    for (int64_t at = position + ahead_; at < scouted_ + ahead_ && at <= last_; ++at) {
      Prefetch(Address(at), stride_ * sizeof(T));
    }
  }

  // As Read, without the prefetch.
  JEMBED_INLINE const T* Row(int64_t position) {
    const int32_t id = ids_[position];
    if (id == padding_id_) return nullptr;
    if (__builtin_expect(static_cast<uint32_t>(id) >= num_rows_, 0)) {
      met_stray_id_ = true;
      return nullptr;
    }
    const T* row = table_ + id * stride_;
    if (row == nullptr) __builtin_unreachable();
    return row;
  }

  JEMBED_INLINE bool met_stray_id() const { return met_stray_id_; }

 private:
  JEMBED_INLINE const T* Address(int64_t position) const {
    return AddressToPrefetch<T>(table_, ids_[position], stride_ * sizeof(T));
  }

  const T* table_;
  const int32_t* ids_;
  int64_t last_, stride_, ahead_, scouted_ = 0;
  uint32_t num_rows_;
  int64_t padding_id_;
  bool into_l1_, met_stray_id_ = false;
};

template <class T>
JEMBED_INLINE void WriteRow(const Matrix& out, int64_t index, const T* row) {
  const int64_t width = out.width;
  const Affine affine = row ? AffineOf(row, width) : Affine{};
  WithType(out.dtype, [&](auto* type) JEMBED_LAMBDA {
    auto* to = static_cast<decltype(type)>(out.data) + index * width;
    ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
      Store(to + column, row ? LoadValues(row, affine, column, lanes) : Floats{}, lanes);
    });
  });
}

__attribute__((noinline)) void WriteSums(const Matrix& out, int64_t index, const float* sums) {
  WriteRow(out, index, sums);
}

// For a row of a line or more. Asking for one line of a `later` row with each line that is copied
// keeps reads and writes under way together, which asking for all of it before a memcpy does not.
JEMBED_INLINE void CopyAndPrefetch(void* to, const void* from, const void* later, int64_t bytes) {
  const auto copy_line = [&](int64_t at, int64_t wanted) JEMBED_LAMBDA {
    PrefetchLine(static_cast<const char*>(later) + wanted);
    for (int64_t part = 0; part < kCacheLine; part += sizeof(Bits)) {
      const Bits bits = LoadLanes<Bits>(static_cast<const char*>(from) + at + part, kLanes);
      StoreLanes(static_cast<char*>(to) + at + part, bits, kLanes);
    }
  };
  int64_t at = 0;
  for (; at + kCacheLine <= bytes; at += kCacheLine) copy_line(at, at);
  if (at == bytes) return;
  PrefetchLine(static_cast<const char*>(later) + at);
  copy_line(bytes - kCacheLine, bytes - 1);
}

template <class T>
bool CopyRows(const PoolJob& job, int64_t first, int64_t last, float*) {
  const Matrix out = job.out;
  const bool same_dtype = out.dtype == job.table.dtype;
  const int64_t bytes = out.width * sizeof(T);
  const bool by_lines = same_dtype && bytes >= kCacheLine;
  RowReader<T> reader(job);
  for (int64_t position = first; position < last; ++position) {
    const T* row = by_lines ? reader.Row(position) : reader.Read(position);
    if (row && same_dtype) {
      T* to = static_cast<T*>(out.data) + position * out.width;
      if (by_lines) CopyAndPrefetch(to, row, reader.Ahead(position), bytes);
      else __builtin_memcpy(to, row, bytes);
    } else {
      WriteRow(out, position, row);
    }
    if (job.counts) job.counts[position] = row != nullptr;
  }
  return reader.met_stray_id();
}

// Each count of vectors up to the most has loops of its own, which take half of the build's time.
#if defined(JEMBED_FEW_WIDTHS)
constexpr int kMostVectorsInRegisters = 4;
constexpr int kVectorsInAPass = 4;
#else
// With 16 registers a few of these sums spill, which still costs less than keeping all in memory.
constexpr int kMostVectorsInRegisters = 16;
constexpr int kVectorsInAPass = 8;
#endif

// The biases of quantized rows are summed apart. They and the scaled codes mostly cancel, so a long
// bag joins the two this often, before either has grown.
constexpr int kRowsBetweenBiases = 32;

constexpr int64_t kBagsAhead = 24;

JEMBED_INLINE int64_t ElementBytes(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

// Steps through the output rows of consecutive bags.
class Places {
 public:
  JEMBED_INLINE Places(const PoolJob& job, int64_t bag)
      : out_(job.out), step_(job.features > 1 ? job.features : 1), next_(bag) {
    if (step_ > 1) next_ = bag % (out_.rows / step_) * step_ + bag / (out_.rows / step_);
  }

  JEMBED_INLINE int64_t Next() {
    if (__builtin_expect(step_ == 1, 1)) return next_++;
    if (next_ >= out_.rows) next_ -= out_.rows - 1;
    // The hardware does not foresee writes that are so far apart.
    const int64_t later = next_ + kBagsAhead * step_, bytes = out_.width * ElementBytes(out_.dtype);
    if (later < out_.rows) Prefetch(static_cast<char*>(out_.data) + later * bytes, bytes);
    return (next_ += step_) - step_;
  }

 private:
  const Matrix out_;
  const int64_t step_;
  int64_t next_;
};

// How a row compares with the vectors that are summed at once.
enum class Fit { kNarrower, kAbout, kWider };

// Sums `kVectors` vectors of each row in registers. Unless a row of floats is narrower than one
// vector, its last vector overlaps the one before in place of being partial. A wider row takes
// several passes over its bag, of which the last overlaps likewise.
template <class T, int kVectors, Fit kFit = Fit::kAbout>
bool SumInRegisters(const PoolJob& shared_job, int64_t first, int64_t last, float* scratch) {
  const PoolJob job = shared_job;  // A local copy cannot be changed by the stores below.
  const int64_t width = job.table.width;
  constexpr int64_t kColumns = kVectors * kLanes, kBytes = Stride<T>(kColumns) * sizeof(T);
  constexpr bool kInPasses = kFit == Fit::kWider;
  const int64_t last_column = kIsCode<T> || kFit != Fit::kAbout ? kColumns - kLanes : width - kLanes;
  const int last_lanes = kInPasses ? kLanes : static_cast<int>(width - last_column);
  // A pass cannot start in the middle of a byte, and a vector cannot have two scales.
  constexpr int kStartsAt = std::is_same_v<T, Code4> ? 2 : kIsFloat8<T> ? kLanes : 1;
  const int spare = kInPasses ? -width & (kStartsAt - 1) : 0;
  const int64_t last_start = kInPasses ? width + spare - kColumns : 0;
  const bool direct = job.out.dtype == Dtype::kFloat32 && last_lanes == kLanes && !spare;
  const bool as_stored = sizeof(T) == 2 && kFit == Fit::kAbout && job.out.dtype == job.table.dtype;
  RowReader<T, kBytes> reader(job);
  Places places(job, first);
  const bool has_short_bags = !kInPasses && last - first >= kRowsInABurst &&
                              job.offsets[last] - job.offsets[first] < kShortBag * (last - first);
  for (int64_t bag = first; bag < last; ++bag) {
    const int64_t place = places.Next();
    float* to = direct ? static_cast<float*>(job.out.data) + place * width : scratch;
    int32_t count;
    for (int64_t start = 0;; start = start + kColumns < last_start ? start + kColumns : last_start) {
      const int64_t skipped = std::is_same_v<T, Code4> ? start / 2 : start;
      const int left_out = kIsFloat8<T> && start == last_start ? spare : 0;
      Floats sums[kVectors];
      const auto for_each_sum = [&](auto visit) JEMBED_LAMBDA {
#pragma GCC unroll 16
        for (int v = 0; v < kVectors - 1; ++v) visit(sums[v], v * kLanes, kLanes);
        visit(sums[kVectors - 1], last_column, last_lanes - left_out);
      };
      for_each_sum([](Floats& sum, int64_t, int) JEMBED_LAMBDA { sum = Floats{}; });
      float bias = 0;
      const auto add_bias = [&](Floats& sum, int64_t, int) JEMBED_LAMBDA { sum += bias; };
      int64_t position = job.offsets[bag];
      const int64_t end = job.offsets[bag + 1];
      if (has_short_bags) reader.Scout(position);
      for (count = 0; position < end; ++position) {
        if constexpr (kInPasses) PrefetchSpan<kBytes>(reader.Ahead(position) + skipped);
        if constexpr (kInPasses && kIsFloat8<T>) PrefetchLine(reader.Ahead(position) + width);
        const T* row = kInPasses ? reader.Row(position) : reader.Read(position);
        if (!row) continue;
        Affine affine = AffineOf(row, width);
        if (job.weights) affine.scale *= job.weights[position], affine.bias *= job.weights[position];
        for_each_sum([&](Floats& sum, int64_t column, int lanes) JEMBED_LAMBDA {
          sum += affine.ScaleAt<T>((kInPasses ? start : 0) + column) * LoadStored(row + skipped, column, lanes);
        });
        ++count;
        if constexpr (kHasBias<T>) {
          bias += affine.bias;
          if (__builtin_expect(count % kRowsBetweenBiases == 0, 0)) for_each_sum(add_bias), bias = 0;
        }
      }
      if constexpr (kHasBias<T>) for_each_sum(add_bias);
      if constexpr (sizeof(T) == 2 && kFit == Fit::kAbout) {
        if (as_stored) {
          for_each_sum([&](Floats& sum, int64_t column, int) JEMBED_LAMBDA {
            Store(static_cast<T*>(job.out.data) + place * width + column, sum, kLanes);
          });
          break;
        }
      }
      for_each_sum([&](Floats& sum, int64_t column, int) JEMBED_LAMBDA {
        Store(to + start + column, sum, kLanes);
      });
      if (start == last_start) break;
    }
    if (!direct && !as_stored) WriteSums(shared_job.out, place, scratch);
    if (job.counts) job.counts[place] = count;
  }
  return reader.met_stray_id();
}

JEMBED_INLINE bool HaveOneIdEach(const int32_t* offsets, int64_t first, int64_t last) {
  if (offsets[last] - offsets[first] != last - first) return false;
  int32_t others = 0;
  for (int64_t bag = first; bag < last; ++bag) others |= (offsets[bag + 1] - offsets[bag]) ^ 1;
  return others == 0;
}

// The usual case of SumInRegisters, in as few instructions as can be: the fewer there are, the more
// rows are under way at once.
template <class T, class Out, int kVectors>
bool SumPlainBags(const PoolJob& job, int64_t bag, int64_t last, float*) {
  constexpr int64_t kBytes = Stride<T>(kVectors * kLanes) * sizeof(T);
  constexpr bool kByGroups = kIsFloat8<T> && kLanes == 16 && kVectors % 2 == 0;
  const int64_t ahead = RowsAhead(kBytes, job.table.rows), last_ahead = job.num_ids - ahead;
  const int64_t width = kIsCode<T> ? kVectors * kLanes : job.table.width, last_column = width - kLanes;
  const int64_t stride = Stride<T>(width), row_bytes = stride * sizeof(T);
  const T* const table = static_cast<const T*>(job.table.data);
  const uintptr_t starts = reinterpret_cast<uintptr_t>(table) | row_bytes | kCacheLine;
  const int64_t latest_start = kCacheLine - (starts & -starts);  // of a row, in its first line
  const bool straddles = latest_start + row_bytes > (kBytes + kCacheLine - 1) / kCacheLine * kCacheLine;
  const bool into_l1 = prefetching.into_l1 || IsMostlyCached(kBytes, job.table.rows);
  const bool in_two_stages = sizeof(T) < 4 && kBytes >= kCacheLine && !into_l1 && ahead > kRowsAheadInL1;
  const uint32_t num_rows = job.table.rows;
  const int32_t *const ids = job.ids, *const offsets = job.offsets;
  int32_t* const counts = job.counts;
  Out* const out = static_cast<Out*>(job.out.data);
  Places places(job, bag);
  bool met_stray_id = false;
  const auto sum_bag = [&](int64_t position, int64_t end) JEMBED_LAMBDA {
    Floats sums[kVectors] = {};
    const auto for_each_sum = [&](auto visit) JEMBED_LAMBDA {
#pragma GCC unroll 16
      for (int v = 0; v < kVectors - 1; ++v) visit(sums[v], v * kLanes);
      visit(sums[kVectors - 1], last_column);
    };
    float bias = 0;
    const auto add_bias = [&](Floats& sum, int64_t) JEMBED_LAMBDA { sum += bias; };
    int32_t count = end - position, until_bias = kRowsBetweenBiases;
    for (; position < end; ++position) {
      if (__builtin_expect(position < last_ahead, 1)) {
        const char* later = AddressToPrefetch<char>(table, ids[position + ahead], row_bytes);
        if (into_l1) Prefetch<kIntoL1>(later, kCacheLine, kBytes);
        else Prefetch(later, kCacheLine, kBytes);
        if (straddles) PrefetchLine(later + row_bytes - 1);
        if (in_two_stages) {
          const int32_t soon = ids[position + kRowsAheadInL1];
          Prefetch<kIntoL1>(AddressToPrefetch<char>(table, soon, row_bytes), kCacheLine, kBytes);
        }
      }
      const uint32_t id = ids[position];
      if (__builtin_expect(id >= num_rows, 0)) {
        met_stray_id |= ids[position] != job.padding_id;
        --count;
        continue;
      }
      const T* row = table + id * stride;
      const Affine affine = AffineOf(row, width);
      if constexpr (kByGroups) {
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; v += 2) {
          AddGroup(row + v * kLanes, affine.ScaleAt<T>(v * kLanes), sums[v], sums[v + 1]);
        }
      } else {
        for_each_sum([&](Floats& sum, int64_t column) JEMBED_LAMBDA {
          sum += affine.ScaleAt<T>(column) * LoadStored(row, column, kLanes);
        });
      }
      if constexpr (kHasBias<T>) {
        bias += affine.bias;
        if (__builtin_expect(--until_bias == 0, 0)) {
          for_each_sum(add_bias);
          bias = 0, until_bias = kRowsBetweenBiases;
        }
      }
    }
    if constexpr (kHasBias<T>) for_each_sum(add_bias);
    if constexpr (kByGroups) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; v += 2) PutGroupInOrder(sums[v], sums[v + 1]);
    }
    const int64_t place = places.Next();
    Out* to = out + place * width;
    for_each_sum([&](Floats& sum, int64_t column) JEMBED_LAMBDA { Store(to + column, sum, kLanes); });
    if (counts) counts[place] = count;
  };
  if (HaveOneIdEach(offsets, bag, last)) {
    for (int64_t at = offsets[bag], end = offsets[last]; at < end; ++at) sum_bag(at, at + 1);
  } else {
    for (; bag < last; ++bag) sum_bag(offsets[bag], offsets[bag + 1]);
  }
  return met_stray_id;
}

bool IsPlain(const PoolJob& job) {
  const bool pads_with_a_row = job.padding_id >= 0 && job.padding_id < job.table.rows;
  return !job.weights && !pads_with_a_row &&
         (job.out.dtype == Dtype::kFloat32 || job.out.dtype == job.table.dtype);
}

enum class Reduction { kMaskedSum, kMax };

// For the rarer reductions, the bag's result so far lives in `scratch`.
template <class T, Reduction kReduction>
bool ReduceInScratch(const PoolJob& shared_job, int64_t first, int64_t last, float* scratch) {
  const PoolJob job = shared_job;
  const int64_t width = job.table.width;
  RowReader<T> reader(job);
  for (int64_t bag = first; bag < last; ++bag) {
    int32_t* argmax = kReduction == Reduction::kMax ? job.argmax + bag * width : nullptr;
    ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
      Store(scratch + column, Floats{}, kLanes);
      if constexpr (kReduction == Reduction::kMax) StoreLanes(argmax + column, Ints{} - 1, lanes);
    });
    int32_t count = 0;
    for (int32_t position = job.offsets[bag]; position < job.offsets[bag + 1]; ++position) {
      const T* row = reader.Read(position);
      if (!row) continue;
      const Floats weight = Splat(job.weights ? job.weights[position] : 1.0f);
      const Affine affine = AffineOf(row, width);
      ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
        const Floats value = weight * LoadValues(row, affine, column, lanes);
        Floats result = Load(scratch + column, kLanes);
        if constexpr (kReduction == Reduction::kMaskedSum) {
          const Ints mask = LoadLanes<Ints>(job.mask + job.ids[position] * width + column, lanes);
          result += Select(mask == job.positions[position], value, Floats{});
        } else {
          // The first NaN wins, and else the first of the largest values.
          const Ints wins = count == 0 ? Ints{} - 1 : (result == result) & ~(value <= result);
          const Ints before = LoadLanes<Ints>(argmax + column, lanes);
          StoreLanes(argmax + column, Select(wins, Ints{} + position, before), lanes);
          result = Select(wins, value, result);
        }
        Store(scratch + column, result, kLanes);
      });
      ++count;
    }
    WriteSums(shared_job.out, bag, scratch);
    if (job.counts) job.counts[bag] = count;
  }
  return reader.met_stray_id();
}

using PoolFunction = bool (*)(const PoolJob& job, int64_t first, int64_t last, float* scratch);

template <class T, int kVectors = 1>
PoolFunction SumFor(const PoolJob& job) {
  if constexpr (kVectors > kMostVectorsInRegisters) {
    return SumInRegisters<T, kVectorsInAPass, Fit::kWider>;
  } else {
    if constexpr (kVectors == 1 && !kIsCode<T>) {
      if (job.table.width < kLanes) return SumInRegisters<T, 1, Fit::kNarrower>;
    }
    if (job.table.width > kVectors * kLanes) return SumFor<T, kVectors + 1>(job);
    if constexpr (!kIsCode<T>) {
      const bool as_stored = job.out.dtype == job.table.dtype;
      if (IsPlain(job)) return as_stored ? SumPlainBags<T, T, kVectors> : SumPlainBags<T, float, kVectors>;
    } else if constexpr (kIsFloat8<T> ? kVectors * kLanes % 32 == 0 : (kVectors & (kVectors - 1)) == 0) {
      // More widths would slow the build.
      if (IsPlain(job) && job.table.width == kVectors * kLanes) return SumPlainBags<T, float, kVectors>;
    }
    return SumInRegisters<T, kVectors>;
  }
}

template <class T>
PoolFunction PoolFunctionFor(const T*, const PoolJob& job) {
  if (!job.offsets) return CopyRows<T>;
  if (job.argmax) return ReduceInScratch<T, Reduction::kMax>;
  if constexpr (!kIsCode<T>) {
    if (job.mask) return ReduceInScratch<T, Reduction::kMaskedSum>;
  }
  return SumFor<T>(job);
}

PoolFunction PoolFunctionFor(const PoolJob& job) {
  return WithTableType(job.table.dtype, [&](auto* type) { return PoolFunctionFor(type, job); });
}

// Not a container of the standard library, whose code the instruction sets' builds would share.
template <class T>
struct Zeros {
  explicit Zeros(int64_t size) : data(new T[size]()) {}
  Zeros(const Zeros&) = delete;
  ~Zeros() { delete[] data; }
  T* const data;
};

__attribute__((noinline)) bool SumLongBag(const PoolJob& job, int64_t bag, float* scratch) {
  const int64_t width = job.table.width;
  const Zeros<float> sums(width + kScratchStep);
  const Zeros<double> totals(width);
  int32_t bounds[2] = {0, job.offsets[bag]}, count, total_count = 0;
  PoolJob chunk = job;
  chunk.offsets = bounds;
  chunk.out = {sums.data, Dtype::kFloat32, 1, width};
  chunk.counts = &count;
  chunk.features = 1;
  const PoolFunction sum = PoolFunctionFor(chunk);
  bool met_stray_id = false;
  for (int32_t left; (left = job.offsets[bag + 1] - bounds[1]) > 0; total_count += count) {
    bounds[0] = bounds[1];
    bounds[1] += left < kLongBag ? left : kLongBag;
    met_stray_id |= sum(chunk, 0, 1, scratch);
    for (int64_t column = 0; column < width; ++column) totals.data[column] += sums.data[column];
  }
  for (int64_t column = 0; column < width; ++column) sums.data[column] = totals.data[column];
  const int64_t place = Places(job, bag).Next();
  WriteSums(job.out, place, sums.data);
  if (job.counts) job.counts[place] = total_count;
  return met_stray_id;
}

// The first long bag from `bag` on, or `last`. It passes over short bags many at a time.
int64_t NextLongBag(const int32_t* offsets, int64_t bag, int64_t last) {
  for (int64_t stride = 1; bag < last;) {
    const int64_t end = bag + stride < last ? bag + stride : last;
    const int32_t size = offsets[end] - offsets[bag];
    if (size > kLongBag && stride == 1) break;
    if (size <= kLongBag) bag = end;
    stride = size > kLongBag ? stride / 2 : size < kLongBag / 2 ? stride * 2 : stride;
  }
  return bag;
}

bool Pool(const PoolJob& job, int64_t first, int64_t last, float* scratch) {
  WithTableType(job.table.dtype, [&](auto* type) {
    RowReader<std::remove_pointer_t<decltype(type)>>(job).Start(job.offsets ? job.offsets[first] : first);
  });
  const PoolFunction reduce = PoolFunctionFor(job);
  if (!job.offsets || job.argmax) return reduce(job, first, last, scratch);
  bool met_stray_id = false;
  for (int64_t bag; first < last; first = bag + 1) {
    bag = NextLongBag(job.offsets, first, last);
    if (first < bag) met_stray_id |= reduce(job, first, bag, scratch);
    if (bag < last) met_stray_id |= SumLongBag(job, bag, scratch);
  }
  return met_stray_id;
}

}  // namespace
}  // namespace jembed
