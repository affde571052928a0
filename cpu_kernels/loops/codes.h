// Reads rows in any format: floats, or codes as Codec in jembed/_core/_kernel_types.py has them.
// As vectors.h, it has internal linkage.
#pragma once

#include <type_traits>

#include "vectors.h"

namespace jembed {
namespace {

enum class Code8 : uint8_t {};
enum class Code4 : uint8_t {};  // two columns
enum class Float8 : uint8_t {};

template <class T>
constexpr bool kIsCode = sizeof(T) == 1;
template <class T>
constexpr bool kIsFloat8 = std::is_same_v<T, Float8>;
template <class T>
constexpr bool kHasBias = kIsCode<T> && !kIsFloat8<T>;

// How many of T there are from one row to the next.
template <class T>
constexpr int64_t Stride(int64_t width) {
  if (std::is_same_v<T, Code8>) return width + 8;
  if (std::is_same_v<T, Code4>) return (width + 1) / 2 + 4;
  if (kIsFloat8<T>) return width + (width + 127) / 128 * 4;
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

// A code's bits, moved into a float16, are its value over 256, also if it is subnormal. So the
// scales are 256 times as large.
struct Float8Values {
  constexpr Float8Values() {
    float scale = 0x1p-118f;
    for (int byte = 1; byte < 256; ++byte) {
      scales[byte] = byte > 246 ? __builtin_inff() : scale;
      if (byte < 246) scale *= 2;
    }
    for (int byte = 0; byte < 128; ++byte) {
      const int steps = byte < 8 ? byte : (8 + byte % 8) << (byte / 8 - 1);
      codes[byte] = steps * 0x1p-17f, codes[byte + 128] = -codes[byte];
    }
  }
  float scales[256] = {}, codes[256] = {};
};
constexpr Float8Values kFloat8Values;

JEMBED_INLINE Floats LoadStored(const Float8* row, int64_t column, [[maybe_unused]] int lanes) {
  const Float8* from = row + column;
#if defined(__AVX512F__)
  const __m128i bytes =
      lanes == kLanes ? Unaligned<__m128i>(from) : _mm_maskz_loadu_epi8((1u << lanes) - 1, from);
  const Halves halves = ((Halves)_mm256_cvtepi8_epi16(bytes) << 7) & 0xBFFF;
  return _mm512_maskz_cvtph_ps(0xFFFF, (__m256i)halves);
#elif defined(__AVX2__)
  const __m128i bytes = lanes > 4 ? _mm_loadu_si64(from) : _mm_cvtsi32_si128(Unaligned<int32_t>(from));
  return _mm256_cvtph_ps((__m128i)(((Halves)_mm_cvtepi8_epi16(bytes) << 7) & 0xBFFF));
#else
  const auto value = [&](int lane) JEMBED_LAMBDA { return kFloat8Values.codes[uint8_t(from[lane])]; };
  return Floats{value(0), value(1), value(2), value(3)};
#endif
}

#if defined(__AVX512F__)
// Adds a group of 32 codes to the sums of its even and of its odd columns. In that order no byte
// leaves its half of a word, which saves a fifth of the time.
JEMBED_INLINE void AddGroup(const Float8* codes, float scale, Floats& even, Floats& odd) {
  const __m256i pairs = Unaligned<__m256i>(codes);
  const Halves low = (Halves)_mm256_maddubs_epi16(_mm256_set1_epi16(128), pairs) & 0xBF80;
  const Halves high = (Halves)_mm256_srai_epi16(pairs, 1) & 0xBF80;
  even += scale * (Floats)_mm512_maskz_cvtph_ps(0xFFFF, (__m256i)low);
  odd += scale * (Floats)_mm512_maskz_cvtph_ps(0xFFFF, (__m256i)high);
}

JEMBED_INLINE void PutGroupInOrder(Floats& even, Floats& odd) {
  const Ints places = (LaneNumbers() >> 1) + (LaneNumbers() & 1) * kLanes;
  const Floats first = _mm512_permutex2var_ps(even, (__m512i)places, odd);
  odd = _mm512_permutex2var_ps(even, (__m512i)(places + kLanes / 2), odd);
  even = first;
}
#else
JEMBED_INLINE void AddGroup(const Float8*, float, Floats&, Floats&) {}
JEMBED_INLINE void PutGroupInOrder(Floats&, Floats&) {}
#endif

// A value is scale * code + bias. Each 32 codes of a Float8 row have one more scale.
struct Affine {
  float scale, bias;
  const Float8* exponents = nullptr;

  template <class T>
  JEMBED_INLINE float ScaleAt(int64_t column) const {
    if constexpr (kIsFloat8<T>) return scale * kFloat8Values.scales[uint8_t(exponents[column >> 5])];
    return scale;
  }
};

template <class T>
JEMBED_INLINE Affine AffineOf(const T*, int64_t) {
  return {1, 0};
}

JEMBED_INLINE Affine AffineOf(const Code8* row, int64_t width) {
  return {Unaligned<float>(row + width), Unaligned<float>(row + width + 4)};
}

JEMBED_INLINE Affine AffineOf(const Float8* row, int64_t width) { return {1, 0, row + width}; }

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
  if constexpr (kIsFloat8<T>) return affine.ScaleAt<T>(column) * stored;
  return kIsCode<T> ? affine.scale * stored + affine.bias : stored;
}

// As WithType, for a table that may be quantized.
template <class Visit>
JEMBED_INLINE auto WithTableType(Dtype dtype, Visit visit) {
  if (dtype == Dtype::kCode8) return visit(static_cast<Code8*>(nullptr));
  if (dtype == Dtype::kCode4) return visit(static_cast<Code4*>(nullptr));
  if (dtype == Dtype::kFloat8) return visit(static_cast<Float8*>(nullptr));
  return WithType(dtype, visit);
}

}  // namespace
}  // namespace jembed
