// Vectors of float32 as wide as the target allows, and their loads and stores in each dtype.
// Only the files that are compiled for each instruction set include this, and all of it has
// internal linkage.
#pragma once

#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "row_loops.h"

#define JEMBED_LAMBDA __attribute__((always_inline))
#define JEMBED_INLINE inline __attribute__((always_inline))

// Starts the definition of this instruction set's loops of one kind, which machine.cc declares.
#define JEMBED_DEFINE_LOOPS(Type, kind) JEMBED_EXPAND_AND_DEFINE(Type, JEMBED_ISA, kind)
#define JEMBED_EXPAND_AND_DEFINE(Type, isa, kind) JEMBED_DEFINE(Type, isa, kind)
#define JEMBED_DEFINE(Type, isa, kind) extern const Type isa##_##kind##_loops

namespace jembed {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;  // SSE2 and NEON
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};

JEMBED_INLINE Floats Splat(float value) { return value - Floats{}; }

JEMBED_INLINE Ints LaneNumbers() {
  static constexpr int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Ints lanes;
  __builtin_memcpy(&lanes, numbers, sizeof lanes);
  return lanes;
}

template <class Vector>
JEMBED_INLINE Vector Select(Ints mask, Vector yes, Vector no) {
  return (Vector)((mask & (Ints)yes) | (~mask & (Ints)no));
}

// One bit for each lane.
JEMBED_INLINE uint32_t BitsOfMask(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}

JEMBED_INLINE Floats Abs(Floats x) { return (Floats)((Bits)x & 0x7FFFFFFFu); }

JEMBED_INLINE Floats Sqrt(Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xFFFF, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  return Floats{__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]),
                __builtin_sqrtf(x[3])};
#endif
}

JEMBED_INLINE float SumOfLanes(Floats x) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  __builtin_memcpy(parts, &x, sizeof x);
  for (int i = 1; i < kLanes / 4; ++i) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// Reads `lanes` elements and no more; the other lanes are zero.
template <class Vector>
JEMBED_INLINE Vector LoadLanes(const void* from, int lanes) {
  constexpr int kSize = sizeof(Vector) / kLanes;
  Vector vector = {};
  if (lanes == kLanes) {
    __builtin_memcpy(&vector, from, sizeof vector);
    return vector;
  }
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << lanes) - 1;
  if constexpr (kSize == 4) return (Vector)_mm512_maskz_loadu_epi32(mask, from);
  if constexpr (kSize == 2) return (Vector)_mm256_maskz_loadu_epi16(mask, from);
#elif defined(__AVX2__)
  if constexpr (kSize == 4) {
    return (Vector)_mm256_maskload_epi32(static_cast<const int*>(from),
                                         (__m256i)(LaneNumbers() < lanes));
  }
#endif
  for (int i = 0; i < kLanes - 1; ++i) {
    if (i >= lanes) break;
    auto element = vector[0];
    __builtin_memcpy(&element, static_cast<const char*>(from) + i * kSize, kSize);
    vector[i] = element;
  }
  return vector;
}

template <class Vector>
JEMBED_INLINE void StoreLanes(void* to, Vector vector, int lanes) {
  constexpr int kSize = sizeof(Vector) / kLanes;
  if (lanes == kLanes) {
    __builtin_memcpy(to, &vector, sizeof vector);
    return;
  }
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << lanes) - 1;
  if constexpr (kSize == 4) _mm512_mask_storeu_epi32(to, mask, (__m512i)vector);
  if constexpr (kSize == 2) _mm256_mask_storeu_epi16(to, mask, (__m256i)vector);
#else
  for (int i = 0; i < kLanes - 1; ++i) {
    if (i >= lanes) break;
    const auto element = vector[i];
    __builtin_memcpy(static_cast<char*>(to) + i * kSize, &element, kSize);
  }
#endif
}

JEMBED_INLINE Bits Widen(Halves halves) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xFFFF, (__m256i)halves);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

JEMBED_INLINE Floats Load(const float* from, int lanes) { return LoadLanes<Floats>(from, lanes); }

JEMBED_INLINE Floats Load(const Bfloat16* from, int lanes) {
  return (Floats)(Widen(LoadLanes<Halves>(from, lanes)) << 16);
}

constexpr float kSmallestNormalFloat16 = 0x1p-14f;
constexpr uint32_t kExponentGap = (127 - 15) << 23;

JEMBED_INLINE Floats Load(const Float16* from, int lanes) {
  const Halves halves = LoadLanes<Halves>(from, lanes);
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, (__m256i)halves);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)halves);
#else
  const Bits bits = Widen(halves);
  const Bits magnitude = bits & 0x7FFF;
  Bits wide = (magnitude << 13) + kExponentGap;
  wide = Select(magnitude >= 0x7C00, wide + kExponentGap, wide);
  // XLA's threads flush float32 subnormals, so these are made by a subtraction of normal numbers.
  const Floats subnormal = (Floats)(wide + (1u << 23)) - kSmallestNormalFloat16;
  return (Floats)(Select(magnitude < 0x0400, (Bits)subnormal, wide) | ((bits & 0x8000) << 16));
#endif
}

JEMBED_INLINE void Store(float* to, Floats x, int lanes) { StoreLanes(to, x, lanes); }

JEMBED_INLINE void Store(Bfloat16* to, Floats x, int lanes) {
  const Bits bits = (Bits)x;
  const Bits nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  const Bits quiet_nan = (bits >> 16) | 0x40;
  StoreLanes(to, __builtin_convertvector(Select(x == x, nearest_even, quiet_nan), Halves), lanes);
}

JEMBED_INLINE void Store(Float16* to, Floats x, int lanes) {
#if defined(__AVX512F__)
  StoreLanes(to, (Halves)_mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT), lanes);
#elif defined(__AVX2__)
  StoreLanes(to, (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT), lanes);
#else
  const Floats magnitude = Abs(x);
  const Bits bits = (Bits)magnitude;
  Bits half = (bits - kExponentGap + 0xFFF + ((bits >> 13) & 1)) >> 13;
  // Beside 0.5, float32's last bit is worth as much as a float16 subnormal's.
  const Bits subnormal = (Bits)(magnitude + 0.5f) - (Bits)Splat(0.5f);
  half = Select(magnitude < kSmallestNormalFloat16, subnormal, half);
  half = Select(magnitude >= 65536.0f, Bits{} + 0x7C00, half);
  half = Select(x == x, half, Bits{} + 0x7E00);
  StoreLanes(to, __builtin_convertvector(half | (((Bits)x >> 16) & 0x8000), Halves), lanes);
#endif
}

// The rest is jembed/_core/_rounding.py, bit for bit.
template <class Unsigned>
JEMBED_INLINE Unsigned Mix(Unsigned bits) {
  bits = (bits ^ (bits >> 16)) * 0x85EBCA6Bu;
  bits = (bits ^ (bits >> 13)) * 0xC2B2AE35u;
  return bits ^ (bits >> 16);
}

JEMBED_INLINE Bits Noise(uint32_t row_seed, int64_t first_column) {
  const uint32_t step = Mix(row_seed + 0x9E3779B9u);
  return row_seed + ((Bits)LaneNumbers() + static_cast<uint32_t>(first_column)) * step;
}

JEMBED_INLINE Floats CarryAndCut(Floats x, Bits noise, int dropped_bits) {
  return (Floats)(((Bits)x + (noise >> (32 - dropped_bits))) & (~0u << dropped_bits));
}

JEMBED_INLINE Floats RoundStochastically(const float*, Floats x, Bits) { return x; }

JEMBED_INLINE Floats RoundStochastically(const Bfloat16*, Floats x, Bits noise) {
  return Select(x == x, CarryAndCut(x, noise, 16), x);
}

JEMBED_INLINE Floats RoundStochastically(const Float16*, Floats x, Bits noise) {
  const Floats smallest = Splat(kSmallestNormalFloat16);
  const Floats lift = Select(Abs(x) < smallest, Select(x < 0.0f, -smallest, smallest), Floats{});
  return Select(x == x, CarryAndCut(x + lift, noise, 13) - lift, x);
}

// Calls visit(column, lanes) for each vector of a row; `lanes` is a constant for the full ones.
template <class Visit>
JEMBED_INLINE void ForEachVector(int64_t width, Visit visit) {
  int64_t column = 0;
  for (; column + kLanes <= width; column += kLanes) visit(column, kLanes);
  if (column < width) visit(column, static_cast<int>(width - column));
}

constexpr int64_t kCacheLine = 64;

// Beyond this much of a row, the hardware's own prefetcher has caught on.
constexpr int64_t kMostPrefetchedBytes = 1024;

// A row that is far ahead goes where `prefetching` says.
constexpr int kIntoL2 = 2;
constexpr int kIntoL1 = 3;

// GCC takes a function that does nothing but prefetch for one without effects, and drops its calls.
JEMBED_INLINE void KeepPrefetches() { asm volatile(""); }

JEMBED_INLINE void PrefetchLine(const void* at) {
  KeepPrefetches();
  if (prefetching.into_l1) __builtin_prefetch(at, 0, kIntoL1);
  else __builtin_prefetch(at, 0, kIntoL2);
}

// `about_bytes` is less than a line more than `bytes`, and may be a constant where that is not.
template <int kInto = kIntoL2>
JEMBED_INLINE void Prefetch(const void* row, int64_t bytes, int64_t about_bytes) {
  if constexpr (kInto == kIntoL2) {
    if (prefetching.into_l1) return Prefetch<kIntoL1>(row, bytes, about_bytes);
  }
  KeepPrefetches();
  const char* start = static_cast<const char*>(row);
  if (about_bytes > kMostPrefetchedBytes) bytes = about_bytes = kMostPrefetchedBytes;
  for (int64_t at = 0; at < about_bytes; at += kCacheLine) __builtin_prefetch(start + at, 0, kInto);
  // Such a row may start in the middle of a line, and so end in one more.
  if (bytes % kCacheLine != 0) __builtin_prefetch(start + bytes - 1, 0, kInto);
}

template <int kInto = kIntoL2>
JEMBED_INLINE void Prefetch(const void* row, int64_t bytes) {
  Prefetch<kInto>(row, bytes, bytes);
}

// For a part of a row, which may start anywhere in a line.
template <int64_t kBytes>
JEMBED_INLINE void PrefetchSpan(const void* start) {
  Prefetch(start, kBytes);
  if (kBytes % kCacheLine == 0) PrefetchLine(static_cast<const char*>(start) + kBytes - 1);
}

// Such a table's rows come soon, and are asked into L1. Asking them into L2 would gain nothing.
JEMBED_INLINE bool IsMostlyCached(int64_t row_bytes, int64_t num_rows) {
  return row_bytes * num_rows <= (4 << 20);
}

// How many rows ahead to prefetch, so that about the same number of lines is always in flight.
JEMBED_INLINE int64_t RowsAhead(int64_t row_bytes, int64_t num_rows) {
  const int64_t bytes = IsMostlyCached(row_bytes, num_rows) ? 4096 : prefetching.bytes_ahead;
  const int64_t rows = bytes / (row_bytes < kCacheLine ? kCacheLine : row_bytes);
  return rows < 4 ? 4 : rows;
}

// Calls visit with a null pointer of the C++ type that stands for `dtype`.
template <class Visit>
JEMBED_INLINE auto WithType(Dtype dtype, Visit visit) {
  if (dtype == Dtype::kFloat32) return visit(static_cast<float*>(nullptr));
  if (dtype == Dtype::kBfloat16) return visit(static_cast<Bfloat16*>(nullptr));
  return visit(static_cast<Float16*>(nullptr));
}

}  // namespace
}  // namespace jembed
