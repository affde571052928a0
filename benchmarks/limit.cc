// Touches each cache line of some rows, with no arithmetic to speak of. See limit.py.
#include <cstdint>

namespace {

template <bool kWrites, int kHint>
uint64_t Touch(char* const* arrays, const int64_t* row_bytes, int count, const int32_t* rows,
               int64_t size, int64_t ahead) {
  uint64_t seen = 0;
#pragma omp parallel for reduction(^ : seen) schedule(static) if (size > 1000)
  for (int64_t i = 0; i < size; ++i) {
    const int64_t next = rows[i + ahead < size ? i + ahead : i];
    for (int a = 0; a < count; ++a) {
      const int64_t bytes = row_bytes[a];
      const char* later = arrays[a] + next * bytes;
      for (int64_t at = 0; at < bytes && at < 1024; at += 64) __builtin_prefetch(later + at, 0, kHint);
      if (bytes % 64) __builtin_prefetch(later + bytes - 1, 0, kHint);
      char* row = arrays[a] + rows[i] * bytes;
      for (int64_t at = 0; at < bytes; at += 64) seen ^= kWrites ? ++row[at] : row[at];
      if (bytes % 64) seen ^= kWrites ? ++row[bytes - 1] : row[bytes - 1];
    }
  }
  return seen;
}

}  // namespace

extern "C" uint64_t touch(char* const* arrays, const int64_t* row_bytes, int count,
                          const int32_t* rows, int64_t size, int writes, int ahead, int hint) {
  const auto function = writes ? (hint == 3 ? Touch<true, 3> : Touch<true, 2>)
                               : (hint == 3 ? Touch<false, 3> : Touch<false, 2>);
  return function(arrays, row_bytes, count, rows, size, ahead);
}
