// Touches each cache line of some rows, with no arithmetic to speak of. See limit.py.
#include <omp.h>

#include <cstdint>

namespace {

// A kLines of 0 stands for a number that is known only when it runs.
template <bool kWrites, int kHint, int kLines>
char Touch(char* array, int64_t bytes, const int32_t* rows, int64_t size, int64_t ahead) {
  const int64_t lines = kLines ? kLines : (bytes + 63) / 64, fetched = lines < 16 ? lines : 16;
  const bool straddles = bytes % 64 != 0 && 64 % bytes != 0;
  char seen = 0;
  for (int64_t i = 0; i < ahead && i < size; ++i) __builtin_prefetch(array + rows[i] * bytes, 0, kHint);
  for (int64_t i = 0; i < size; ++i) {
    const char* later = array + rows[i + ahead < size ? i + ahead : i] * bytes;
    char* row = array + rows[i] * bytes;
    for (int64_t line = 0; line < fetched; ++line) __builtin_prefetch(later + 64 * line, 0, kHint);
    for (int64_t line = 0; line < lines; ++line) seen ^= kWrites ? ++row[64 * line] : row[64 * line];
    if (!straddles) continue;
    __builtin_prefetch(later + bytes - 1, 0, kHint);
    seen ^= kWrites ? ++row[bytes - 1] : row[bytes - 1];
  }
  return seen;
}

template <bool kWrites, int kHint, int kLines = 8>
auto Choose(int64_t bytes) {
  if constexpr (kLines > 0) {
    if ((bytes + 63) / 64 != kLines) return Choose<kWrites, kHint, kLines - 1>(bytes);
  }
  return &Touch<kWrites, kHint, kLines>;
}

}  // namespace

extern "C" int touch(char* const* arrays, const int64_t* row_bytes, int count, const int32_t* rows,
                     int64_t size, int writes, int ahead, int hint) {
  int seen = 0;
#pragma omp parallel reduction(^ : seen) if (size > 500)
  for (int i = 0; i < count; ++i) {
    const int64_t bytes = row_bytes[i], own = omp_get_thread_num(), all = omp_get_num_threads();
    const int64_t first = size * own / all, last = size * (own + 1) / all;
    const auto function = writes ? (hint == 3 ? Choose<true, 3>(bytes) : Choose<true, 2>(bytes))
                                 : (hint == 3 ? Choose<false, 3>(bytes) : Choose<false, 2>(bytes));
    seen ^= function(arrays[i], bytes, rows + first, last - first, bytes < 64 ? 128 : ahead);
  }
  return seen;
}
