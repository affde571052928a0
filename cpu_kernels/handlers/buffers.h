// Views XLA's buffers as the loops' plain structs, and checks that their shapes fit together.
//
// Python has already checked the user's input, so these checks fail only for a hand-made call.
// An operand that a call does not use is passed as an empty array.
#pragma once

#include <cstdint>
#include <new>
#include <stdexcept>

#include "tasks/matrices.h"
#include "tasks/threads.h"
#include "xla/ffi/api/ffi.h"

namespace jembed {

namespace ffi = xla::ffi;

using Int32s = ffi::Buffer<ffi::S32>;
using Float32s = ffi::Buffer<ffi::F32>;

template <class Buffer>
int64_t SizeOf(const Buffer& buffer) {
  return buffer.element_count();
}

template <class Buffer>
auto* DataOrNull(const Buffer& buffer, int64_t size) {
  Require(SizeOf(buffer) == 0 || SizeOf(buffer) == size, "operands whose sizes agree");
  return SizeOf(buffer) == 0 ? nullptr : buffer.typed_data();
}

// A buffer of any rank, as rows of `width`.
inline Matrix AsMatrix(const ffi::AnyBuffer& buffer, int64_t width) {
  const int64_t rows = width > 0 ? SizeOf(buffer) / width : 0;
  Require(rows > 0 && rows <= INT32_MAX && rows * width == SizeOf(buffer),
          "matrices of 1 to 2^31 - 1 whole rows");
  const auto type = buffer.element_type();
  Require(type == ffi::F32 || type == ffi::BF16 || type == ffi::F16,
          "float32, bfloat16 or float16 rows");
  const Dtype dtype = type == ffi::F32    ? Dtype::kFloat32
                      : type == ffi::BF16 ? Dtype::kBfloat16
                                          : Dtype::kFloat16;
  return {buffer.untyped_data(), dtype, rows, width};
}

inline Matrix AsMatrix(const ffi::AnyBuffer& buffer) {
  Require(buffer.dimensions().size() == 2, "matrices");
  return AsMatrix(buffer, buffer.dimensions()[1]);
}

// As AsMatrix, but bytes are quantized rows. At any width, the two integer codecs' rows differ in size.
inline Matrix AsTable(const ffi::AnyBuffer& buffer, int64_t width, bool is_float8) {
  if (buffer.element_type() != ffi::U8) return AsMatrix(buffer, width);
  const auto shape = buffer.dimensions();
  Require(shape.size() == 2 && shape[0] > 0 && shape[0] <= INT32_MAX, "a matrix of quantized rows");
  Matrix table = {buffer.untyped_data(), Dtype::kCode8, shape[0], width};
  if (is_float8) table.dtype = Dtype::kFloat8;
  else if (RowBytes(table) != shape[1]) table.dtype = Dtype::kCode4;
  Require(RowBytes(table) == shape[1], "quantized rows as wide as the result");
  return table;
}

inline auto BindThreads() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

// Runs a handler's body with XLA's threads to help. No exception may cross XLA's C interface.
template <class Body>
ffi::Error Guarded(ffi::ThreadPool pool, Body body) {
  try {
    const BorrowedThreads threads([&](auto work) { pool.Schedule(std::move(work)); });
    body();
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jembed's CPU kernels ran out of memory");
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
}

}  // namespace jembed
