// XLA's handlers for coalesce, scatter, update, put and dots.
#include <cstring>
#include <numeric>
#include <optional>

#include "buffers.h"
#include "tasks/machine.h"
#include "tasks/runs.h"
#include "tasks/threads.h"

namespace jembed {
namespace {

Entries AsEntries(const Int32s& targets, const Int32s& sources, const ffi::AnyBuffer& values,
                  const Float32s& weights, const Int32s& argmax) {
  const int64_t size = SizeOf(targets);
  Require(SizeOf(sources) == size && size <= INT32_MAX, "one source for each target");
  return {targets.typed_data(), sources.typed_data(),      size,
          AsMatrix(values),     DataOrNull(weights, size), DataOrNull(argmax, SizeOf(values))};
}

void Apply(const UpdateJob& job, const Entries& entries) {
  Require(entries.values.width == job.table.width, "gradients as wide as the table");
  const RowRanges ranges(entries, job.table.rows);
  RunTasks(ranges.size(), [&](int64_t part) {
    const Runs runs(entries, ranges, part);
    const AlignedFloats scratch(3 * (job.table.width + kScratchStep));
    Loops().rows.update(job, runs.job(), runs.rows(), runs.count(), scratch.data());
  });
}

void FillWithZeros(void* data, int64_t bytes) {
  if (bytes == 0) return;
  const int64_t tasks = TasksFor(bytes);
  RunTasks(tasks, [&](int64_t task) {
    const int64_t start = PartStart(bytes, task, tasks);
    std::memset(static_cast<char*>(data) + start, 0, PartStart(bytes, task + 1, tasks) - start);
  });
}

ffi::Error Coalesce(ffi::ThreadPool pool, Int32s targets, Int32s sources, ffi::AnyBuffer values,
                    Float32s weights, Int32s argmax, int64_t num_rows,
                    ffi::Result<Int32s> rows_out, ffi::Result<Float32s> sums_out) {
  return Guarded(pool, [&] {
    const Entries entries = AsEntries(targets, sources, values, weights, argmax);
    const int64_t size = SizeOf(*rows_out), width = entries.values.width;
    Require(num_rows > 0 && num_rows <= INT32_MAX && size == std::min(entries.size, num_rows) && SizeOf(*sums_out) == size * width,
            "room for every distinct row");
    int32_t* all_rows = rows_out->typed_data();
    float* all_sums = sums_out->typed_data();

    const RowRanges ranges(entries, num_rows);
    std::vector<std::optional<Runs>> runs(ranges.size());
    std::vector<int64_t> starts(ranges.size() + 1);
    RunTasks(runs.size(), [&](int64_t part) { starts[part + 1] = runs[part].emplace(entries, ranges, part).count(); });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    RunTasks(runs.size(), [&](int64_t part) {
      std::copy_n(runs[part]->rows(), runs[part]->count(), all_rows + starts[part]);
      PoolJob sums = runs[part]->job();
      sums.out.data = all_sums + starts[part] * width;
      Loops().rows.pool(sums, 0, runs[part]->count(), AlignedFloats(width + kScratchStep).data());
    });
    const int64_t used = starts.back();
    std::fill(all_rows + used, all_rows + size, kNoRow);
    FillWithZeros(all_sums + used * width, (size - used) * width * sizeof(float));
  });
}

ffi::Error Scatter(ffi::ThreadPool pool, Int32s targets, Int32s sources, ffi::AnyBuffer values,
                   Float32s weights, Int32s argmax, ffi::Result<ffi::AnyBuffer> out) {
  return Guarded(pool, [&] {
    UpdateJob job = {};
    job.rule = Rule::kAssign;
    job.table = AsMatrix(*out);
    PrepareToWrite(job.table.data, out->size_bytes());
    FillWithZeros(job.table.data, out->size_bytes());
    Apply(job, AsEntries(targets, sources, values, weights, argmax));
  });
}

// `arrays` are the table and the rule's slots, each of which shares its buffer with a result.
ffi::Error Update(ffi::ThreadPool pool, Int32s targets, Int32s sources, ffi::AnyBuffer values,
                  Float32s weights, Int32s argmax, Float32s settings, ffi::Buffer<ffi::U32> seed,
                  ffi::Buffer<ffi::U32> tags, ffi::RemainingArgs arrays, int32_t rule,
                  int64_t first_row, int64_t num_rows, ffi::RemainingRets results) {
  return Guarded(pool, [&] {
    auto in_place = [&](size_t index) {
      auto array = arrays.get<ffi::AnyBuffer>(index);
      auto result = results.get<ffi::AnyBuffer>(index);
      Require(array.has_value() && result.has_value() &&
                  array->untyped_data() == (*result)->untyped_data(),
              "the table and its state to be updated in place");
      return *array;
    };
    UpdateJob job = {};
    Require(rule >= 0 && rule < static_cast<int32_t>(Rule::kCount), "a known rule");
    job.rule = static_cast<Rule>(rule);
    Require(settings.size_bytes() == sizeof job.settings, "all of a rule's settings");
    std::memcpy(&job.settings, settings.typed_data(), sizeof job.settings);
    job.stochastic = SizeOf(seed) > 0;
    job.seed = job.stochastic ? *seed.typed_data() : 0;
    job.table = WindowOf(AsMatrix(in_place(0), AsMatrix(values).width), first_row, num_rows);
    job.tags = DataOrNull(tags, num_rows);
    for (int slot = 0; slot < 2; ++slot) {
      const int64_t size = job.table.rows * Loops().rows.slot_width(job.rule, slot, job.table.width);
      if (size == 0) continue;
      const ffi::AnyBuffer state = in_place(slot + 1);
      Require(state.element_type() == ffi::F32 && SizeOf(state) == size, "float32 state for each row");
      job.slots[slot] = state.typed_data<float>();
    }
    Apply(job, AsEntries(targets, sources, values, weights, argmax));
  });
}

// Copies each row of `values` into the table, of any dtype. The `rows` are distinct.
ffi::Error Put(ffi::ThreadPool pool, ffi::AnyBuffer table, Int32s rows, ffi::AnyBuffer values,
               ffi::Result<ffi::AnyBuffer> result) {
  return Guarded(pool, [&] {
    const int64_t size = SizeOf(rows), row_bytes = size ? values.size_bytes() / size : 0;
    Require(table.untyped_data() == result->untyped_data(), "the table to be written in place");
    Require(row_bytes > 0 && table.size_bytes() % row_bytes == 0, "values as wide as the table");
    const int64_t num_rows = table.size_bytes() / row_bytes;
    const int32_t* targets = rows.typed_data();
    const auto row_of = [&](int64_t i) {
      const bool is_row = targets[i] >= 0 && targets[i] < num_rows;
      return is_row ? static_cast<char*>(table.untyped_data()) + targets[i] * row_bytes : nullptr;
    };
    constexpr int64_t kRowsAhead = 16, kMostPrefetchedBytes = 512;
    const int64_t prefetched = std::min(row_bytes, kMostPrefetchedBytes);
    const int64_t tasks = TasksFor(size * std::max<int64_t>(row_bytes, 64));
    RunTasks(tasks, [&](int64_t task) {
      const char* from = static_cast<const char*>(values.untyped_data());
      for (int64_t i = PartStart(size, task, tasks), end = PartStart(size, task + 1, tasks); i < end; ++i) {
        if (const char* next = row_of(std::min(i + kRowsAhead, end - 1))) {
          for (int64_t at = 0; at < prefetched; at += 64) __builtin_prefetch(next + at, 1, 2);
        }
        if (char* row = row_of(i)) std::memcpy(row, from + i * row_bytes, row_bytes);
      }
    });
  });
}

ffi::Error Dots(ffi::ThreadPool pool, ffi::AnyBuffer table, Int32s rows, Float32s by_bag,
                Int32s bags, Int32s argmax, ffi::Result<Float32s> out) {
  return Guarded(pool, [&] {
    const int64_t size = SizeOf(rows);
    DotJob job = {};
    job.rows.table = AsMatrix(table);
    job.rows.ids = rows.typed_data();
    job.rows.num_ids = size;
    job.rows.padding_id = kNoRow;
    job.by_bag = by_bag.typed_data();
    job.num_bags = SizeOf(by_bag) / job.rows.table.width;
    job.bags = bags.typed_data();
    job.argmax = DataOrNull(argmax, SizeOf(by_bag));
    job.out = out->typed_data();
    Require(SizeOf(bags) == size && SizeOf(*out) == size && size <= INT32_MAX, "a bag for each row");
    const int64_t tasks = TasksFor(size * std::max(RowBytes(job.rows.table), kLeastRowBytes));
    RunTasks(tasks, [&](int64_t task) {
      Loops().rows.dots(job, PartStart(size, task, tasks), PartStart(size, task + 1, tasks));
    });
  });
}

auto BindEntries() {
  return BindThreads()
      .Arg<Int32s>()
      .Arg<Int32s>()
      .Arg<ffi::AnyBuffer>()
      .Arg<Float32s>()
      .Arg<Int32s>();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jembed_coalesce, Coalesce,
                              BindEntries().Attr<int64_t>("num_rows").Ret<Int32s>().Ret<Float32s>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jembed_scatter, Scatter, BindEntries().Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jembed_update, Update,
                              BindEntries()
                                  .Arg<Float32s>()
                                  .Arg<ffi::Buffer<ffi::U32>>()
                                  .Arg<ffi::Buffer<ffi::U32>>()
                                  .RemainingArgs()
                                  .Attr<int32_t>("rule")
                                  .Attr<int64_t>("first_row")
                                  .Attr<int64_t>("num_rows")
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jembed_put, Put,
                              BindThreads()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Int32s>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jembed_dots, Dots,
                              BindThreads()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Int32s>()
                                  .Arg<Float32s>()
                                  .Arg<Int32s>()
                                  .Arg<Int32s>()
                                  .Ret<Float32s>());

#pragma GCC visibility pop

}  // namespace jembed
