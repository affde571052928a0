// Reads rows in any format: floats, or codes as Codec in jembed/_core/_kernel_types.py has them.
// Only row_loops.cc includes this.
#pragma once

#include <type_traits>

#include "vectors.h"

namespace jembed {
namespace {

enum class Code8 : uint8_t {};
enum class Code4 : uint8_t {};  // two columns

template <class T>
constexpr bool kIsCode = sizeof(T) == 1;

// How many of T there are from one row to the next.
template <class T>
constexpr int64_t Stride(int64_t width) {
  if (std::is_same_v<T, Code8>) return width + 8;
  if (std::is_same_v<T, Code4>) return (width + 1) / 2 + 4;
  return width;
}

template <class Value>
JEMBED_INLINE Value Unaligned(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

// A row's numbers from `column` on, as they are stored. Lanes past `lanes` may hold anything: a
// load of codes may run on into the scale and the bias, though never past them.
template <class T>
JEMBED_INLINE Floats LoadStored(const T* row, int64_t column, int lanes) {
  return Load(row + column, lanes);
}

JEMBED_INLINE Floats LoadStored(const Code8* row, int64_t column, [[maybe_unused]] int lanes) {
#if defined(__AVX512F__)
  const __m128i bytes = _mm_maskz_loadu_epi8((1u << lanes) - 1, row + column);
  const Ints codes = (Ints)_mm512_maskz_cvtepu8_epi32(0xFFFF, bytes);
#elif defined(__AVX2__)
  const Ints codes = (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(row + column));
#else
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  const Ints codes = __builtin_convertvector(Unaligned<Bytes>(row + column), Ints);
#endif
  return __builtin_convertvector(codes, Floats);
}

JEMBED_INLINE Floats LoadStored(const Code4* row, int64_t column, int lanes) {
  const Code4* from = row + (column >> 1);
  Ints words = Ints{} + Unaligned<int32_t>(from);
  if constexpr (kLanes == 4) {
    // SSE2 cannot shift each lane by its own amount.
    const Floats in_place = __builtin_convertvector(words & (15 << 4 * LaneNumbers()), Floats);
    return in_place * (1.0f / __builtin_convertvector(1 << 4 * LaneNumbers(), Floats));
  }
  if (kLanes > 8 && lanes > 8) {
    words = LaneNumbers() < 8 ? words : Ints{} + Unaligned<int32_t>(from + 4);
  }
  return __builtin_convertvector((words >> 4 * (LaneNumbers() & 7)) & 15, Floats);
}

// A value is scale * code + bias.
struct Affine {
  float scale, bias;
};

template <class T>
JEMBED_INLINE Affine AffineOf(const T*, int64_t) {
  return {1, 0};
}

JEMBED_INLINE Affine AffineOf(const Code8* row, int64_t width) {
  return {Unaligned<float>(row + width), Unaligned<float>(row + width + 4)};
}

JEMBED_INLINE Affine AffineOf(const Code4* row, int64_t width) {
  const void* ends = row + ((width + 1) >> 1);
#if defined(__AVX2__)
  const __m128 both = _mm_cvtph_ps(_mm_cvtsi32_si128(Unaligned<int32_t>(ends)));
#else
  const Floats both = Load(static_cast<const Float16*>(ends), 2);
#endif
  return {both[0], both[1]};
}

template <class T>
JEMBED_INLINE Floats LoadValues(const T* row, Affine affine, int64_t column, int lanes) {
  const Floats stored = LoadStored(row, column, lanes);
  return kIsCode<T> ? affine.scale * stored + affine.bias : stored;
}

// As WithType, for a table that may be quantized.
template <class Visit>
JEMBED_INLINE auto WithTableType(Dtype dtype, Visit visit) {
  if (dtype == Dtype::kCode8) return visit(static_cast<Code8*>(nullptr));
  if (dtype == Dtype::kCode4) return visit(static_cast<Code4*>(nullptr));
  return WithType(dtype, visit);
}

}  // namespace
}  // namespace jembed
