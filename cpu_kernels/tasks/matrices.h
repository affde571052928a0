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

// A row costs as much as this, however small it is.
constexpr int64_t kLeastRowBytes = 128;

}  // namespace jembed
