// XLA's handlers for pool, gather_each, locate and join.
#include <atomic>
#include <deque>
#include <string_view>
#include <vector>

#include "buffers.h"
#include "tasks/pooling.h"

namespace jembed {
namespace {

// Tells Python of a fault. Returns true, with a message, if the call is to fail.
using FaultHook = bool (*)(const Fault* fault, int64_t num_rows, const char* table_name,
                           const char* out_of_range, char* message, int64_t message_size);
std::atomic<FaultHook> fault_hook{nullptr};

// As IdPolicy in jembed/_core/_kernel_types.py.
struct IdPolicy {
  int64_t num_rows;
  bool has_padding;
  int64_t padding_id;
  std::string_view out_of_range, table_name;
};

}  // namespace
}  // namespace jembed

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jembed::IdPolicy, xla::ffi::StructMember<int64_t>("num_rows"),
                                      xla::ffi::StructMember<bool>("has_padding"),
                                      xla::ffi::StructMember<int64_t>("padding_id"),
                                      xla::ffi::StructMember<std::string_view>("out_of_range"),
                                      xla::ffi::StructMember<std::string_view>("table_name"));

namespace jembed {
namespace {

Integers AsIntegers(const ffi::AnyBuffer& buffer) {
  const bool wide = buffer.element_type() == ffi::S64;
  Require(wide || buffer.element_type() == ffi::S32, "int32 or int64 ids and offsets");
  Require(SizeOf(buffer) <= INT32_MAX, "fewer than 2^31 ids and offsets");
  return Integers(buffer.untyped_data(), SizeOf(buffer), wide);
}

Lookup Screen(const ffi::AnyBuffer& ids, Integers offsets, const IdPolicy& policy) {
  return Lookup(AsIntegers(ids), offsets, policy.num_rows,
                policy.has_padding ? std::optional(policy.padding_id) : std::nullopt);
}

void Report(const Lookup& lookup, bool met_stray_id, const IdPolicy& policy) {
  if (policy.out_of_range == "skip") return;
  const std::optional<Fault> fault = lookup.FirstFault(met_stray_id);
  if (!fault) return;
  char message[1024] = "an id or an offset is out of range";
  const FaultHook hook = fault_hook;
  const bool fails = hook ? hook(&*fault, policy.num_rows, std::string(policy.table_name).c_str(),
                                 std::string(policy.out_of_range).c_str(), message, sizeof message)
                          : policy.out_of_range == "error";
  if (fails) throw std::out_of_range(message);
}

// Only float8 rows have the attribute "is_float8", since programs were exported before it existed.
ffi::Error Pool(ffi::ThreadPool pool, ffi::AnyBuffer table, ffi::AnyBuffer ids,
                ffi::AnyBuffer offsets, Float32s weights, ffi::Dictionary attributes,
                ffi::Result<ffi::AnyBuffer> out, ffi::Result<Int32s> counts,
                ffi::Result<Int32s> argmax) {
  return Guarded(pool, [&] {
    const auto given_policy = attributes.get<IdPolicy>("policy");
    const auto given_features = attributes.get<int64_t>("features");
    Require(given_policy.has_value() && given_features.has_value(), "a policy and features");
    const IdPolicy policy = *given_policy;
    const int64_t features = *given_features;
    const Matrix result = AsMatrix(*out);
    const Matrix rows = AsTable(table, result.width, attributes.contains("is_float8"));
    Pooling pooling(rows, Screen(ids, AsIntegers(offsets), policy), result);
    pooling.job.weights = DataOrNull(weights, SizeOf(ids));
    pooling.job.counts = DataOrNull(*counts, pooling.lookup.num_bags());
    pooling.job.argmax = DataOrNull(*argmax, SizeOf(*out));
    pooling.job.features = features;
    Require(features == 1 || (features > 1 && pooling.job.out.rows % features == 0 &&
                              pooling.job.offsets && !pooling.job.argmax),
            "sums of one batch for each feature");
    pooling.Run();
    Report(pooling.lookup, pooling.met_stray_id, policy);
  });
}

std::string_view TakeLine(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

// `arrays` are all the tables and then all their ids. `policies` has two lines for each table: its
// out_of_range and its name.
ffi::Error GatherEach(ffi::ThreadPool pool, ffi::RemainingArgs arrays, std::string_view policies,
                      ffi::RemainingRets results) {
  return Guarded(pool, [&] {
    struct Task {
      Pooling* pooling;
      int64_t part, parts;
    };
    std::deque<Pooling> poolings;
    std::vector<IdPolicy> each_policy;
    std::vector<Task> tasks;
    int64_t bytes = 0;
    for (size_t i = 0; i < results.size(); ++i) {
      auto table = arrays.get<ffi::AnyBuffer>(i), ids = arrays.get<ffi::AnyBuffer>(results.size() + i);
      auto out = results.get<ffi::AnyBuffer>(i);
      Require(table.has_value() && ids.has_value() && out.has_value(), "ids for each table");
      const IdPolicy policy = {AsMatrix(*table).rows, false, 0, TakeLine(policies), TakeLine(policies)};
      each_policy.push_back(policy);
      Pooling& pooling = poolings.emplace_back(AsMatrix(*table), Screen(*ids, {}, policy), AsMatrix(**out));
      const int64_t parts = TasksFor(pooling.Bytes());
      for (int64_t part = 0; part < parts; ++part) tasks.push_back({&pooling, part, parts});
      bytes += pooling.Bytes();
    }
    const int64_t batches = TasksFor(bytes), size = tasks.size();
    RunTasks(batches, [&](int64_t batch) {
      for (int64_t i = PartStart(size, batch, batches); i < PartStart(size, batch + 1, batches); ++i) {
        tasks[i].pooling->RunTask(tasks[i].part, tasks[i].parts);
      }
    });
    for (size_t i = 0; i < poolings.size(); ++i) {
      Report(poolings[i].lookup, poolings[i].met_stray_id, each_policy[i]);
    }
  });
}

ffi::Error Locate(ffi::ThreadPool pool, ffi::AnyBuffer ids, ffi::AnyBuffer offsets, IdPolicy policy,
                  ffi::Result<Int32s> rows_out, ffi::Result<Int32s> bags_out) {
  return Guarded(pool, [&] {
    const Lookup lookup = Screen(ids, AsIntegers(offsets), policy);
    const int64_t size = SizeOf(ids), in_bags = lookup.num_ids_in_bags();
    Require(SizeOf(*rows_out) == size && SizeOf(*bags_out) == size, "one result for each id");
    int32_t *rows = rows_out->typed_data(), *bags = bags_out->typed_data();
    const int64_t tasks = std::min(TasksFor(8 * size), ThreadCount()), num_bags = lookup.num_bags();
    std::atomic<bool> met_stray_id{false};
    RunTasks(tasks, [&](int64_t task) {
      const int64_t first = PartStart(size, task, tasks), last = PartStart(size, task + 1, tasks);
      if (lookup.WriteRows(first, last, 0, rows)) met_stray_id = true;
      lookup.WriteBags(PartStart(num_bags, task, tasks), PartStart(num_bags, task + 1, tasks), bags);
    });
    std::fill(bags + in_bags, bags + size, num_bags);
    Report(lookup, met_stray_id, policy);
  });
}

// `arrays` are all the features' ids and then all their offsets. `numbers` has each one's num_rows,
// has_padding, padding_id and first row, and `policies` is as for GatherEach.
ffi::Error Join(ffi::ThreadPool pool, ffi::RemainingArgs arrays, ffi::Span<const int64_t> numbers,
                std::string_view policies, ffi::Result<Int32s> rows, ffi::Result<Int32s> offsets) {
  return Guarded(pool, [&] {
    const size_t count = arrays.size() / 2;
    Require(numbers.size() == 4 * count, "a policy for each feature");
    int64_t num_ids = 0, num_bags = 0;
    for (size_t i = 0; i < count; ++i) {
      auto ids = arrays.get<ffi::AnyBuffer>(i), given = arrays.get<ffi::AnyBuffer>(count + i);
      Require(ids.has_value() && given.has_value(), "ids and offsets for each feature");
      const int64_t* own = &numbers[4 * i];
      const IdPolicy policy = {own[0], own[1] != 0, own[2], TakeLine(policies), TakeLine(policies)};
      const Lookup lookup = Screen(*ids, AsIntegers(*given), policy);
      const bool is_even = ids->dimensions().size() == 2;
      const int64_t size = SizeOf(*ids), bags = is_even ? ids->dimensions()[0] : lookup.num_bags();
      Require(num_ids + size <= SizeOf(*rows) && num_bags + bags < SizeOf(*offsets), "room for all");
      Report(lookup, lookup.WriteRows(0, size, own[3], rows->typed_data() + num_ids), policy);
      int32_t* starts = offsets->typed_data() + num_bags;
      for (int64_t bag = 0; bag < bags; ++bag) {
        starts[bag] = num_ids + (is_even ? bag * ids->dimensions()[1] : lookup.BagStart(bag));
      }
      num_ids += size, num_bags += bags;
    }
    Require(num_ids == SizeOf(*rows) && num_bags + 1 == SizeOf(*offsets), "no room to spare");
    offsets->typed_data()[num_bags] = num_ids;
  });
}

}  // namespace

JEMBED_EXPORT void jembed_set_fault_hook(FaultHook hook) { fault_hook = hook; }

}  // namespace jembed

namespace ffi = xla::ffi;
using jembed::Float32s;
using jembed::Int32s;

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jembed_pool, jembed::Pool,
                              jembed::BindThreads()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Float32s>()
                                  .Attrs()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<Int32s>()
                                  .Ret<Int32s>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jembed_gather_each, jembed::GatherEach,
                              jembed::BindThreads()
                                  .RemainingArgs()
                                  .Attr<std::string_view>("policies")
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jembed_locate, jembed::Locate,
                              jembed::BindThreads()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Attr<jembed::IdPolicy>("policy")
                                  .Ret<Int32s>()
                                  .Ret<Int32s>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jembed_join, jembed::Join,
                              jembed::BindThreads()
                                  .RemainingArgs()
                                  .Attr<ffi::Span<const int64_t>>("numbers")
                                  .Attr<std::string_view>("policies")
                                  .Ret<Int32s>()
                                  .Ret<Int32s>());

#pragma GCC visibility pop
