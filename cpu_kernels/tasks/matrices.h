// The sizes of rows, and the check that a call's arrays fit together.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "loops/row_loops.h"

namespace jembed {

inline void Require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("jembed's CPU kernels need ") + what);
}

inline int64_t RowBytes(const Matrix& matrix) {
  if (matrix.dtype == Dtype::kCode8) return matrix.width + 8;
  if (matrix.dtype == Dtype::kCode4) return (matrix.width + 1) / 2 + 4;
  if (matrix.dtype == Dtype::kFloat8) return matrix.width + (matrix.width + 127) / 128 * 4;
  return matrix.width * (matrix.dtype == Dtype::kFloat32 ? 4 : 2);
}

inline Matrix WindowOf(const Matrix& table, int64_t first_row, int64_t num_rows) {
  Require(first_row >= 0 && num_rows > 0 && num_rows <= table.rows - first_row,
          "a window inside the table");
  return {static_cast<char*>(table.data) + first_row * RowBytes(table), table.dtype, num_rows, table.width};
}

// A row costs as much as this, however small it is.
constexpr int64_t kLeastRowBytes = 128;

}  // namespace jembed
