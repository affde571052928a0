// XLA's handler for random_bits.
#include "buffers.h"
#include "tasks/machine.h"

namespace jembed {
namespace {

using Uint32s = ffi::Buffer<ffi::U32>;

// A number takes as long to make as this many bytes of rows take to read.
constexpr int64_t kBytesForANumber = 8;

// Each row of `out` has two words in `keys` and in `starts`.
ffi::Error RandomBits(ffi::ThreadPool pool, Uint32s keys, Uint32s starts, ffi::Result<Uint32s> out) {
  return Guarded(pool, [&] {
    const int64_t rows = SizeOf(keys) / 2, width = rows ? SizeOf(*out) / rows : 0;
    Require(SizeOf(starts) == SizeOf(keys) && rows * width == SizeOf(*out), "a key for each row");
    const int64_t tasks = TasksFor(rows * width * kBytesForANumber);
    RunTasks(tasks, [&](int64_t task) {
      const int64_t first = PartStart(rows, task, tasks), last = PartStart(rows, task + 1, tasks);
      Loops().random.bits(keys.typed_data() + 2 * first, starts.typed_data() + 2 * first, last - first,
                          width, out->typed_data() + first * width);
    });
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jembed_random_bits, RandomBits,
                              BindThreads().Arg<Uint32s>().Arg<Uint32s>().Ret<Uint32s>());

#pragma GCC visibility pop

}  // namespace jembed
