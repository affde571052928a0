// The products that make the gradient of per-id weights. Only row_loops.cc includes this.
#pragma once

#include "pool_loops.h"
#include "vectors.h"

namespace jembed {
namespace {

void Dots(const DotJob& job, int64_t first, int64_t last) {
  WithType(job.rows.table.dtype, [&](auto* type) {
    const int64_t width = job.rows.table.width;
    RowReader<std::remove_pointer_t<decltype(type)>> reader(job.rows);
    reader.Start(first);
    for (int32_t position = first; position < last; ++position) {
      const auto* row = reader.Read(position);
      const int64_t bag = job.bags[position];
      Floats sum = {};
      if (row && bag >= 0 && bag < job.num_bags) {
        ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
          const int64_t at = bag * width + column;
          const Floats product = Load(row + column, lanes) * Load(job.by_bag + at, lanes);
          sum += !job.argmax ? product
                              : Select(LoadLanes<Ints>(job.argmax + at, lanes) == position, product, Floats{});
        });
      }
      job.out[position] = SumOfLanes(sum);
    }
  });
}

}  // namespace
}  // namespace jembed
