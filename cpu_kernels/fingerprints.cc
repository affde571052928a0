// The fingerprints of rows, which docs/formats.md defines. jembed/storage/_digests.py calls this.
#include <cstring>

#include "host_exports.h"
#include "host_threads.h"

namespace jembed {
namespace {

struct Rows {
  const uint8_t* data;
  int64_t num_words;
  // The multipliers' halves, since vector units multiply 32 bits far faster than 64.
  const uint32_t *low, *high;
  uint64_t* prints;
};

template <typename Word>
[[gnu::always_inline]] inline void Loop(Rows rows, int64_t start, int64_t end) {
  for (int64_t i = start; i < end; ++i) {
    const uint8_t* row = rows.data + i * rows.num_words * sizeof(Word);
    uint64_t low = 0;
    uint32_t high = 0;
    for (int64_t j = 0; j < rows.num_words; ++j) {
      Word word;
      std::memcpy(&word, row + j * sizeof word, sizeof word);
      low += uint64_t{rows.low[j]} * uint32_t{word};
      high += rows.high[j] * uint32_t{word};
    }
    rows.prints[i] = low + (uint64_t{high} << 32);
  }
}

#if defined(__x86_64__)
template <typename Word>
[[gnu::target("avx2")]] void WideLoop(Rows rows, int64_t start, int64_t end) {
  Loop<Word>(rows, start, end);
}
#endif

template <typename Word>
void Fingerprints(Rows rows, int64_t n) {
  InParts(n, (1 << 20) / rows.num_words + 1, [&](int64_t start, int64_t end) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) return WideLoop<Word>(rows, start, end);
#endif
    Loop<Word>(rows, start, end);
  });
}

}  // namespace

JEMBED_EXPORT void jembed_fingerprints(const uint8_t* data, int64_t n, int64_t num_words,
                                       int64_t word_bytes, const uint32_t* low,
                                       const uint32_t* high, uint64_t* prints) {
  const Rows rows = {data, num_words, low, high, prints};
  word_bytes == 1 ? Fingerprints<uint8_t>(rows, n) : Fingerprints<uint16_t>(rows, n);
}

}  // namespace jembed
