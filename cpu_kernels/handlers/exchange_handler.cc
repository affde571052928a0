// XLA's handler that moves records out of offloaded tables' caches and others into them.
// It touches only its operands, so it knows nothing of where a store keeps its records.
#include <cstring>
#include <vector>

#include "buffers.h"
#include "tasks/threads.h"

namespace jembed {
namespace {

using Words = ffi::Buffer<ffi::U32>;

constexpr int64_t kHeaderBytes = 8, kRowsAhead = 8, kMostPrefetchedBytes = 1024;

struct Column {
  char* data;
  int64_t bytes, start;
};

struct Cache {
  std::vector<Column> columns;
  uint32_t* tags = nullptr;
  int64_t num_rows = 0;

  bool Has(int32_t slot) const { return slot >= 0 && slot < num_rows; }

  [[gnu::always_inline]] void Prefetch(int32_t slot) const {
    if (!Has(slot)) return;
    for (const Column& column : columns) {
      const char* row = column.data + slot * column.bytes;
      for (int64_t at = 0; at < std::min(column.bytes, kMostPrefetchedBytes); at += 64) {
        __builtin_prefetch(row + at, 1);
      }
    }
  }
};

// Row-wise state is one word, which a call of memcpy would take longer over than over the row.
inline void Copy(void* to, const void* from, int64_t bytes) {
  bytes == 4 ? std::memcpy(to, from, 4) : std::memcpy(to, from, bytes);
}

// Calls move(cache, i) for each i that has a slot. Cache c has those from starts[c] on.
template <typename Move>
void ForEachSlot(const std::vector<Cache>& caches, const Int32s& slots,
                 const int32_t* starts, int64_t width, const Move& move) {
  const int64_t size = starts[caches.size()];
  Require(starts[0] == 0 && std::is_sorted(starts, starts + caches.size() + 1) &&
              size <= SizeOf(slots),
          "the caches' slots one after the other");
  const int64_t tasks = std::min(TasksFor(size * width), 2 * ThreadCount());
  const int32_t* slot = slots.typed_data();
  RunTasks(tasks, [&](int64_t task) {
    for (size_t c = 0; c < caches.size(); ++c) {
      const int64_t end = std::min<int64_t>(PartStart(size, task + 1, tasks), starts[c + 1]);
      for (int64_t i = std::max<int64_t>(PartStart(size, task, tasks), starts[c]); i < end; ++i) {
        if (i + kRowsAhead < end) caches[c].Prefetch(slot[i + kRowsAhead]);
        if (caches[c].Has(slot[i])) move(caches[c], i);
      }
    }
  });
}

// Each cache's arrays are its columns, and then its tags if there are any. The results are the
// records that leave, and those arrays.
ffi::Error Exchange(ffi::ThreadPool pool, Int32s starts, Int32s leaving, Words headers,
                    Int32s arriving, Words records, Words tags, ffi::RemainingArgs arrays,
                    ffi::Result<Words> taken, ffi::RemainingRets results) {
  return Guarded(pool, [&] {
    const int64_t count = SizeOf(starts) / 2 - 1;
    Require(count > 0 && arrays.size() == results.size() && arrays.size() % count == 0,
            "as many arrays for each cache");
    Require(records.dimensions().size() == 2, "a matrix of records");
    const int64_t each = arrays.size() / count, width = 4 * records.dimensions()[1];
    Require(SizeOf(arriving) == records.dimensions()[0] && SizeOf(headers) == 2 * SizeOf(leaving) &&
                4 * SizeOf(*taken) == width * SizeOf(leaving),
            "a record for each slot");
    const uint32_t* new_tags = DataOrNull(tags, SizeOf(arriving));
    std::vector<Cache> caches(count);
    for (int64_t c = 0; c < count; ++c) {
      int64_t end = kHeaderBytes;
      for (int64_t a = 0; a < each; ++a) {
        const ffi::AnyBuffer array = *arrays.get<ffi::AnyBuffer>(c * each + a);
        char* data = static_cast<char*>(array.untyped_data());
        Require(data == (*results.get<ffi::AnyBuffer>(c * each + a))->untyped_data(),
                "a cache to be written in place");
        const int64_t rows = array.dimensions().size() ? array.dimensions()[0] : 0;
        Require(rows > 0 && (a == 0 || rows == caches[c].num_rows), "a row for each slot");
        caches[c].num_rows = rows;
        const int64_t bytes = array.size_bytes() / rows;
        if (new_tags && a == each - 1) {
          Require(bytes == 4, "tags of one word");
          caches[c].tags = reinterpret_cast<uint32_t*>(data);
        } else {
          caches[c].columns.push_back({data, bytes, end});
          end += (bytes + 3) & ~3;
        }
      }
      Require(end == width, "records as wide as a cache's columns");
    }

    char* out = static_cast<char*>(taken->untyped_data());
    const char* in = static_cast<const char*>(records.untyped_data());
    const int32_t *from = leaving.typed_data(), *to = arriving.typed_data();
    ForEachSlot(caches, leaving, starts.typed_data(), width, [&](auto& cache, int64_t i) {
      char* record = out + i * width;
      std::memcpy(record, headers.typed_data() + 2 * i, kHeaderBytes);
      for (const Column& column : cache.columns) {
        if (column.bytes % 4) std::memset(record + column.start + (column.bytes & ~3), 0, 4);
        Copy(record + column.start, column.data + from[i] * column.bytes, column.bytes);
      }
    });
    const int32_t* arriving_starts = starts.typed_data() + count + 1;
    ForEachSlot(caches, arriving, arriving_starts, width, [&](auto& cache, int64_t i) {
      for (const Column& column : cache.columns) {
        Copy(column.data + to[i] * column.bytes, in + i * width + column.start, column.bytes);
      }
      if (cache.tags) cache.tags[to[i]] = new_tags[i];
    });
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jembed_exchange, Exchange,
                              BindThreads()
                                  .Arg<Int32s>()
                                  .Arg<Int32s>()
                                  .Arg<Words>()
                                  .Arg<Int32s>()
                                  .Arg<Words>()
                                  .Arg<Words>()
                                  .RemainingArgs()
                                  .Ret<Words>()
                                  .RemainingRets());

#pragma GCC visibility pop

}  // namespace jembed
