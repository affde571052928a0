// XLA's handler for best_rows.
#include "buffers.h"
#include "tasks/search.h"

namespace jembed {
namespace {

// Rows count from `first_row`. Query owners[i] must not get the row excluded[i].
ffi::Error BestRows(ffi::ThreadPool pool, ffi::AnyBuffer table, Float32s queries, Float32s bias,
                    ffi::Buffer<ffi::PRED> is_present, Int32s owners, Int32s excluded,
                    int64_t first_row, int64_t num_rows, int64_t padding_row, bool is_float8,
                    ffi::Result<Int32s> out) {
  return Guarded(pool, [&] {
    const auto shape = queries.dimensions();
    Require(shape.size() == 2 && SizeOf(queries) > 0 && SizeOf(*out) > 0 && SizeOf(*out) % shape[0] == 0,
            "as many results for each query");
    Require(SizeOf(owners) == SizeOf(excluded), "a query for each excluded row");
    Search search = {WindowOf(AsTable(table, shape[1], is_float8), first_row, num_rows),
                     queries.typed_data(),
                     shape[0],
                     SizeOf(*out) / shape[0],
                     DataOrNull(bias, num_rows),
                     DataOrNull(is_present, num_rows),
                     padding_row};
    if (SizeOf(owners) > 0) search.excluded.resize(search.num_queries);
    for (int64_t i = 0; i < SizeOf(owners); ++i) {
      const int64_t query = owners.typed_data()[i];
      if (query >= 0 && query < search.num_queries) search.excluded[query].push_back(excluded.typed_data()[i]);
    }
    for (std::vector<int32_t>& own : search.excluded) std::sort(own.begin(), own.end());
    FindBestRows(search, out->typed_data());
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jembed_best_rows, BestRows,
                              BindThreads()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Float32s>()
                                  .Arg<Float32s>()
                                  .Arg<ffi::Buffer<ffi::PRED>>()
                                  .Arg<Int32s>()
                                  .Arg<Int32s>()
                                  .Attr<int64_t>("first_row")
                                  .Attr<int64_t>("num_rows")
                                  .Attr<int64_t>("padding_row")
                                  .Attr<bool>("is_float8")
                                  .Ret<Int32s>());

#pragma GCC visibility pop

}  // namespace jembed
