// Compiled once for each instruction set, which JEMBED_ISA names, and with no fused multiplication
// that is not written out.
//
// XLA makes each of these one long chain of steps that wait for each other. Here several chains are
// under way at once.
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

// With one rounding, on a processor on which XLA has only one.
JEMBED_INLINE Floats MultiplyAdd(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}

template <class... Lower>
JEMBED_INLINE Floats Polynomial(Floats x, Floats highest, Lower... lower) {
  ((highest = MultiplyAdd(highest, x, Splat(lower))), ...);
  return highest;
}

// Of a number in (0, 1], with the coefficients of Moshier's Cephes.
JEMBED_INLINE Floats Log(Floats number) {
  const Floats mantissa = (Floats)(((Bits)number & 0x007FFFFF) | 0x3F000000);
  const Ints is_low = mantissa < 0.70710677f;
  const Floats exponent = __builtin_convertvector(((Ints)number >> 23) - 126 + is_low, Floats);
  const Floats x = mantissa - 1.0f + Select(is_low, mantissa, Floats{}), square = x * x, cube = square * x;
  Floats y = Polynomial(x, Splat(0.070376836f), -0.1151461f, 0.116769984f);
  y = MultiplyAdd(y, cube, Polynomial(x, Splat(-0.12420141f), 0.14249323f, -0.16668057f));
  y = MultiplyAdd(y, cube, Polynomial(x, Splat(0.20000714f), -0.24999994f, 0.3333333f));
  y = MultiplyAdd(y, cube, exponent * -0.00021219444f);
  return MultiplyAdd(exponent, Splat(0.6933594f), MultiplyAdd(square, Splat(-0.5f), x) + y);
}

// log(1 + x) for a small x, with the coefficients of Cephes.
JEMBED_INLINE Floats LogNearOne(Floats x) {
  const Floats above = Polynomial(x, Splat(4.527e-05f), 0.49854103f, 6.5787325f, 29.911919f, 60.94967f,
                                  57.112965f, 20.039553f);
  const Floats below = Polynomial(x, Splat(1.0f), 15.062909f, 83.04757f, 221.7624f, 309.09872f,
                                  216.42789f, 60.11866f);
  return x + MultiplyAdd(x * x, Splat(-0.5f), x * x * x * (above / below));
}

// Giles's two polynomials in w = -log(1 - x²).
JEMBED_INLINE Floats ErfInvOf(Floats x, Floats w) {
  const Floats central = Polynomial(w - 2.5f, Splat(2.8102264e-08f), 3.4327394e-07f, -3.5233877e-06f,
                                    -4.3915065e-06f, 0.00021858087f, -0.001253725f, -0.0041776816f,
                                    0.24664073f, 1.5014094f);
  const Ints is_central = (w < 5.0f) & (Abs(x) < 1.0f);
  if (__builtin_expect(!BitsOfMask(~is_central), 1)) return x * central;
  const Floats tail = Polynomial(Sqrt(w) - 3.0f, Splat(-0.00020021426f), 0.00010095056f, 0.0013493432f,
                                 -0.0036734284f, 0.0057395077f, -0.0076224613f, 0.0094388705f, 1.001674f,
                                 2.8329768f);
  const Floats outside = Select(Abs(x) == 1.0f, Splat(__builtin_inff()), Splat(__builtin_nanf("")));
  return x * Select(is_central, central, Select(Abs(x) < 1.0f, tail, outside));
}

void ErfInv(const float* all, int64_t size, float* out) {
  constexpr int64_t kBlock = 1024;
  alignas(64) float logs[kBlock];
  for (int64_t first = 0; first < size; first += kBlock) {
    // Each pass is short enough for the processor to overlap several of its vectors.
    const auto pass = [&](auto visit) JEMBED_LAMBDA {
      ForEachVector(size - first < kBlock ? size - first : kBlock, [&](int64_t at, int lanes) JEMBED_LAMBDA {
        visit(Load(all + first + at, lanes), at, lanes);
      });
    };
    pass([&](Floats x, int64_t at, int) JEMBED_LAMBDA { Store(logs + at, Log(1.0f - x * x), kLanes); });
    pass([&](Floats x, int64_t at, int) JEMBED_LAMBDA {
      Store(logs + at, Select(x * x < 0.41421357f, LogNearOne(-(x * x)), Load(logs + at, kLanes)), kLanes);
    });
    pass([&](Floats x, int64_t at, int lanes) JEMBED_LAMBDA {
      Store(out + first + at, ErfInvOf(x, -Load(logs + at, kLanes)), lanes);
    });
  }
}

}  // namespace

JEMBED_DEFINE_LOOPS(RandomLoops, random) = {RandomBits, ErfInv};

}  // namespace jembed
