// The random bits of initial rows. As row_loops.h, it has no inline functions.
#pragma once

#include <cstdint>

namespace jembed {

struct RandomLoops {
  // For each row: the bits that Threefry gives its key for `width` counters, from its start on.
  // A key is two words, and so is a start, with the low one first.
  void (*bits)(const uint32_t* keys, const uint32_t* starts, int64_t rows, int64_t width,
               uint32_t* out);
};

}  // namespace jembed
