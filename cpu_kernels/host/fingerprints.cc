// The fingerprints of rows, which docs/formats.md defines. jembed/_blocks/_digests.py calls this.
#include <cstring>

#include "host_exports.h"
#include "host_threads.h"

namespace jembed {
namespace {

// A row is taken 64 bits at a time. Shifting those by one word after the other spares unpacking the
// words, and `of_shifts` has multipliers that make up for the higher words that each shift leaves.
struct Rows {
  const uint8_t* data;
  int64_t num_words;
  const uint64_t *of_words, *of_shifts;
  uint64_t* prints;
};

template <typename Word>
[[gnu::always_inline]] inline void Loop(Rows rows, int64_t start, int64_t end) {
  constexpr int kWords = 8 / sizeof(Word);
  const int64_t groups = rows.num_words / kWords;
  for (int64_t i = start; i < end; ++i) {
    const uint8_t* row = rows.data + i * rows.num_words * sizeof(Word);
    uint64_t sum = 0;
    for (int64_t j = 0; j < groups; ++j) {
      uint64_t group;
      std::memcpy(&group, row + 8 * j, 8);
      for (int k = 0; k < kWords; ++k) {
        sum += (group >> 8 * sizeof(Word) * k) * rows.of_shifts[k * groups + j];
      }
    }
    for (int k = 0; k < rows.num_words % kWords; ++k) {
      Word word;
      std::memcpy(&word, row + 8 * groups + k * sizeof word, sizeof word);
      sum += word * rows.of_words[groups * kWords + k];
    }
    rows.prints[i] = sum;
  }
}

#if defined(__x86_64__)
template <typename Word>
[[gnu::target("avx512f,avx512dq,avx512vl")]] void WideLoop(Rows rows, int64_t start, int64_t end) {
  Loop<Word>(rows, start, end);
}
#endif

template <typename Word>
void Fingerprints(Rows rows, int64_t n) {
  InParts(n, (1 << 19) / rows.num_words + 1, [&](int64_t start, int64_t end) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      return WideLoop<Word>(rows, start, end);
    }
#endif
    Loop<Word>(rows, start, end);
  });
}

}  // namespace

JEMBED_EXPORT void jembed_fingerprints(const uint8_t* data, int64_t n, int64_t num_words,
                                       int64_t word_bytes, const uint64_t* of_words,
                                       const uint64_t* of_shifts, uint64_t* prints) {
  const Rows rows = {data, num_words, of_words, of_shifts, prints};
  word_bytes == 1 ? Fingerprints<uint8_t>(rows, n) : Fingerprints<uint16_t>(rows, n);
}

}  // namespace jembed
