// Compiled once for each instruction set, which JEMBED_ISA names.
//
// XLA makes Threefry one long chain of steps that wait for each other. Here several chains are under
// way at once.
#include "random_loops.h"

#include "vectors.h"

namespace jembed {
namespace {

constexpr int kChains = 4;

// As _bits_at in jembed/_core/_threefry.py.
void RandomBits(const uint32_t* keys, const uint32_t* starts, int64_t rows, int64_t width,
                uint32_t* out) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  constexpr uint32_t kKeyParity = 0x1BD11BDA;
  for (int64_t first = 0; first < rows; first += kChains) {
    const auto for_each_chain = [](auto visit) JEMBED_LAMBDA {
#pragma GCC unroll 4
      for (int c = 0; c < kChains; ++c) visit(c);
    };
    int64_t row[kChains];
    Bits key[kChains][3];
    for_each_chain([&](int c) JEMBED_LAMBDA {
      row[c] = first + c < rows ? first + c : first;
      key[c][0] = Bits{} + keys[2 * row[c]], key[c][1] = Bits{} + keys[2 * row[c] + 1];
      key[c][2] = key[c][0] ^ key[c][1] ^ kKeyParity;
    });
    ForEachVector(width, [&](int64_t column, int lanes) JEMBED_LAMBDA {
      const Bits columns = (Bits)LaneNumbers() + static_cast<uint32_t>(column);
      Bits high[kChains], low[kChains];
      for_each_chain([&](int c) JEMBED_LAMBDA {
        const Bits counters = columns + starts[2 * row[c]], minus_carries = (Bits)(counters < columns);
        high[c] = key[c][0] + starts[2 * row[c] + 1] - minus_carries;
        low[c] = key[c][1] + counters;
      });
#pragma GCC unroll 5
      for (uint32_t block = 1; block <= 5; ++block) {
#pragma GCC unroll 4
        for (const int rotation : kRotations[(block - 1) % 2]) {
          for_each_chain([&](int c) JEMBED_LAMBDA {
            high[c] += low[c];
            low[c] = (low[c] << rotation | low[c] >> (32 - rotation)) ^ high[c];
          });
        }
        for_each_chain([&](int c) JEMBED_LAMBDA {
          high[c] += key[c][block % 3];
          low[c] += key[c][(block + 1) % 3] + block;
        });
      }
      for_each_chain([&](int c) JEMBED_LAMBDA {
        StoreLanes(out + row[c] * width + column, high[c] ^ low[c], lanes);
      });
    });
  }
}

}  // namespace

JEMBED_DEFINE_LOOPS(RandomLoops, random) = {RandomBits};

}  // namespace jembed
