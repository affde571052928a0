// XLA's handlers for pool, gather_each and locate.
#include <atomic>
#include <deque>
#include <string_view>
#include <vector>

#include "buffers.h"
#include "ids.h"
#include "machine.h"
#include "threads.h"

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

// The first bag of a task, such that all tasks read and write about as many rows.
int64_t FirstBag(const Lookup& lookup, int64_t task, int64_t tasks) {
  const int64_t rows_before = PartStart(lookup.num_ids_in_bags() + lookup.num_bags(), task, tasks);
  int64_t low = 0, high = lookup.num_bags();
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (lookup.BagStart(middle) + middle < rows_before) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// One table's share of a call.
struct Pooling {
  Pooling(const ffi::AnyBuffer& table, Lookup screened, IdPolicy policy, const ffi::AnyBuffer& out)
      : lookup(std::move(screened)), policy(policy) {
    job.out = AsMatrix(out);
    job.table = AsTable(table, job.out.width);
    job.ids = lookup.ids();
    job.num_ids = lookup.num_ids_in_bags();
    job.padding_id = lookup.padding_id();
    job.offsets = lookup.offsets();
    Require(job.table.rows == policy.num_rows && job.out.rows == lookup.num_bags(),
            "one output row for each bag");
  }

  // A row costs as much as this, however small it is.
  static constexpr int64_t kLeastRowBytes = 64;

  int64_t Bytes() const {
    return (job.num_ids + job.out.rows) * std::max<int64_t>(RowBytes(job.table), kLeastRowBytes);
  }

  void Run(int64_t task, int64_t tasks) {
    const auto scratch = Uninitialized<float>(job.table.width + kScratchStep);
    const int64_t first = FirstBag(lookup, task, tasks), last = FirstBag(lookup, task + 1, tasks);
    if (Loops().pool(job, first, last, scratch.get())) met_stray_id = true;
  }

  const Lookup lookup;
  const IdPolicy policy;
  PoolJob job = {};
  std::atomic<bool> met_stray_id{false};
};

ffi::Error Pool(ffi::ThreadPool pool, ffi::AnyBuffer table, ffi::AnyBuffer ids,
                ffi::AnyBuffer offsets, Float32s weights, IdPolicy policy, int64_t features,
                ffi::Result<ffi::AnyBuffer> out, ffi::Result<Int32s> counts,
                ffi::Result<Int32s> winners) {
  return Guarded([&] {
    Pooling pooling(table, Screen(ids, AsIntegers(offsets), policy), policy, *out);
    pooling.job.weights = DataOrNull(weights, SizeOf(ids));
    pooling.job.counts = DataOrNull(*counts, pooling.lookup.num_bags());
    pooling.job.winners = DataOrNull(*winners, SizeOf(*out));
    pooling.job.features = features;
    Require(features == 1 || (features > 1 && pooling.job.out.rows % features == 0 &&
                              pooling.job.offsets && !pooling.job.winners),
            "sums of one batch for each feature");
    PrepareToWrite(out->untyped_data(), out->size_bytes());
    Threads threads(pool);
    const int64_t tasks = threads.TasksFor(pooling.Bytes());
    threads.Run(tasks, [&](int64_t task) { pooling.Run(task, tasks); });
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
  return Guarded([&] {
    struct Task {
      Pooling* pooling;
      int64_t part, parts;
    };
    Threads threads(pool);
    std::deque<Pooling> poolings;
    std::vector<Task> tasks;
    int64_t bytes = 0;
    for (size_t i = 0; i < results.size(); ++i) {
      auto table = arrays.get<ffi::AnyBuffer>(i), ids = arrays.get<ffi::AnyBuffer>(results.size() + i);
      auto out = results.get<ffi::AnyBuffer>(i);
      Require(table.has_value() && ids.has_value() && out.has_value(), "ids for each table");
      const IdPolicy policy = {AsMatrix(*table).rows, false, 0, TakeLine(policies), TakeLine(policies)};
      Pooling& pooling = poolings.emplace_back(*table, Screen(*ids, {}, policy), policy, **out);
      const int64_t parts = threads.TasksFor(pooling.Bytes());
      for (int64_t part = 0; part < parts; ++part) tasks.push_back({&pooling, part, parts});
      bytes += pooling.Bytes();
    }
    const int64_t batches = threads.TasksFor(bytes), size = tasks.size();
    threads.Run(batches, [&](int64_t batch) {
      for (int64_t i = PartStart(size, batch, batches); i < PartStart(size, batch + 1, batches); ++i) {
        tasks[i].pooling->Run(tasks[i].part, tasks[i].parts);
      }
    });
    for (const Pooling& each : poolings) Report(each.lookup, each.met_stray_id, each.policy);
  });
}

ffi::Error Locate(ffi::AnyBuffer ids, ffi::AnyBuffer offsets, IdPolicy policy,
                  ffi::Result<Int32s> rows_out, ffi::Result<Int32s> bags_out) {
  return Guarded([&] {
    const Lookup lookup = Screen(ids, AsIntegers(offsets), policy);
    const int64_t size = SizeOf(ids), in_bags = lookup.num_ids_in_bags();
    Require(SizeOf(*rows_out) == size && SizeOf(*bags_out) == size, "one result for each id");
    int32_t *rows = rows_out->typed_data(), *bags = bags_out->typed_data();

    const int32_t* narrow_ids = lookup.ids();
    const uint32_t num_rows = policy.num_rows;
    const int32_t padding_id = lookup.padding_id();
    const bool has_padding = padding_id == lookup.padding_id();
    int32_t met_stray_id = 0;
    for (int64_t i = 0; i < in_bags; ++i) {
      const bool padding = has_padding & (narrow_ids[i] == padding_id);
      const bool in_range = static_cast<uint32_t>(narrow_ids[i]) < num_rows;
      rows[i] = in_range & !padding ? narrow_ids[i] : kNoRow;
      met_stray_id |= !in_range & !padding;
    }
    for (int32_t bag = 0; bag < lookup.num_bags(); ++bag) {
      // Most bags are short, and a fill of a fixed length has no branch to mispredict.
      constexpr int64_t kFill = 8;
      int64_t at = lookup.BagStart(bag);
      const int64_t end = lookup.BagStart(bag + 1);
      if (end + kFill > size) std::fill(bags + at, bags + end, bag);
      else do std::fill_n(bags + at, kFill, bag); while ((at += kFill) < end);
    }
    std::fill(rows + in_bags, rows + size, kNoRow);
    std::fill(bags + in_bags, bags + size, lookup.num_bags());
    Report(lookup, met_stray_id, policy);
  });
}

}  // namespace

JEMBED_EXPORT void jembed_set_fault_hook(FaultHook hook) { fault_hook = hook; }

}  // namespace jembed

namespace ffi = xla::ffi;
using jembed::Float32s;
using jembed::Int32s;

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jembed::IdPolicy, ffi::StructMember<int64_t>("num_rows"),
                                      ffi::StructMember<bool>("has_padding"),
                                      ffi::StructMember<int64_t>("padding_id"),
                                      ffi::StructMember<std::string_view>("out_of_range"),
                                      ffi::StructMember<std::string_view>("table_name"));

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jembed_pool, jembed::Pool,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Float32s>()
                                  .Attr<jembed::IdPolicy>("policy")
                                  .Attr<int64_t>("features")
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<Int32s>()
                                  .Ret<Int32s>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jembed_gather_each, jembed::GatherEach,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .Attr<std::string_view>("policies")
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jembed_locate, jembed::Locate,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Attr<jembed::IdPolicy>("policy")
                                  .Ret<Int32s>()
                                  .Ret<Int32s>());

#pragma GCC visibility pop
